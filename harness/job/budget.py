"""--token-budget: counts the input and the asked output that go to one server, and refuses what would overspend.

Tokens are charged before they are sent, in a file of the run's folder. So the count holds across repeats, processes
and --resume, and a crash can only leave it too high.
"""

import fcntl
import functools
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from engines.launchers.url import host_and_port
from engines.spec import Engine
from harness.errors import InputError
from reports.store.records import UNKNOWN, Records
from workloads.request import History, Load, Request
from workloads.tokenizer.tokens import token_counter
from workloads.workload import Workload

# Generous allowances, for prompts that only the server can count. Its own counts replace them as replies come.
TEMPLATE_TOKENS = 64
MESSAGE_TOKENS = 8
IMAGE_TOKENS = 4096
BYTES_PER_TOKEN = 2
REMEDY = "To go on, raise --token-budget and add --resume."


class OverBudgetError(InputError):
    """The next request would pass the budget."""


def account_of(engine: Engine) -> str:
    """Settings and models that are measured at one host share its budget."""
    return host_and_port(engine.url) or engine.label


def planned_sessions(load: Load, workload: Workload) -> int | None:
    """With the warm-up. None for a timed closed loop, where the server's speed decides."""
    if load.requests:
        return load.warmup + load.requests
    if load.rate and load.duration_s:
        return load.warmup + math.ceil(load.rate * load.duration_s)
    if load.rate_type == "replay" and load.duration_s and workload.arrival_s is not None:
        return load.warmup + int(np.searchsorted(workload.arrival_s, load.duration_s * (load.replay_speed or 1)))
    return None


def session_tokens(workload: Workload) -> float:
    return (workload.mean_input + workload.mean_output) * workload.mean_turns


def is_exact(workload: Workload) -> bool:
    """Whether all its sessions have the same length."""
    same = workload.longest * workload.batch == workload.mean_input + workload.mean_output
    return same and workload.mean_turns == 1 and not workload.images


def least_tokens(workload: Workload, load: Load) -> float:
    """What a load is sure to need, so that none is begun only to be cut short. Lengths that vary tell nothing sure."""
    sessions = planned_sessions(load, workload) if load.requests or load.rate_type == "constant" else None
    return (sessions or load.warmup + 1) * session_tokens(workload) if is_exact(workload) else 0


class Budget:
    def __init__(self, limit: int, folder: Path, engine: Engine, tokenizer: str | None = None) -> None:
        self.limit, self.tokenizer = limit, tokenizer
        self._path = folder / "spent" / hashlib.sha256(account_of(engine).encode()).hexdigest()[:16]
        self._count: Callable[[str], int] = functools.lru_cache(4096)(self._count_text)  # requests repeat their tools
        self.begin()

    def begin(self) -> None:
        """Starts a load or a probe, which `settle` or `settle_one` ends."""
        self._charged = self._sessions = 0
        self._requests = 0
        self._guesses: dict[int, int] = {}  # the inputs that are charged by an estimate, by the request's number
        self.refused = False

    def admit(self, session: Iterable[Request], *, can_wait: bool = False) -> bool:
        """Charges for the session, unless that would pass the limit.

        That sets `refused` for good, unless the caller can wait to ask again, and `recount` may yet make room.
        """
        requests = list(session)
        histories: dict[History | None, int] = {None: 0}
        inputs = [self._input(request, histories) for request in requests]
        tokens = sum(inputs) + sum(request.output_tokens for request in requests)
        if self.refused or self._add(tokens) + tokens > self.limit:
            self.refused = self.refused or not (can_wait and self._guesses)
            return False
        for number, (guess, request) in enumerate(zip(inputs, requests, strict=True), self._requests):
            if request.input_tokens is None:
                self._guesses[number] = guess
        self._charged += tokens
        self._sessions, self._requests = self._sessions + 1, self._requests + len(requests)
        return True

    def recount(self, number: int, input_tokens: int | None) -> None:
        """Puts the server's count in the place of an estimate. Requests are numbered as they were admitted."""
        if input_tokens is not None and number in self._guesses:
            self._add(change := input_tokens - self._guesses.pop(number), force=True)
            self._charged += change

    def settle(self, records: Records) -> bool:
        """Gives back what was built and not sent. Returns whether the load ran out of sessions for want of budget."""
        guess = math.ceil(sum(self._guesses.values()) / max(len(self._guesses), 1))
        inputs = np.where(records.input_tokens == UNKNOWN, records.asked_input, records.input_tokens)
        tokens = np.where(inputs == UNKNOWN, guess, inputs) + records.asked_output
        self._add(int(tokens[~np.isnan(records.sent)].sum()) - self._charged, force=True)
        return self.refused and len(np.unique(records.session)) >= self._sessions

    def settle_one(self, input_tokens: int | None, sent: bool) -> None:
        if not sent:
            self._add(-self._charged, force=True)
        else:
            self.recount(0, input_tokens)

    def require(self, tokens: float, what: str) -> None:
        if tokens > self.limit - self._add(0):
            raise self.refusal(f"{what} needs {tokens:,.0f} more")

    def refusal(self, reason: str) -> OverBudgetError:
        return OverBudgetError(
            f"{self._add(0):,} of the {self.limit:,} budgeted tokens are spent, and {reason}. {REMEDY}"
        )

    def _add(self, tokens: int, force: bool = False) -> int:
        """Returns what had been spent before. Adds nothing that would pass the limit, unless forced."""
        self._path.parent.mkdir(exist_ok=True)
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            spent = int(file.read() or 0)
            if force or spent + tokens <= self.limit:
                os.pwrite(file.fileno(), b"%19d\n" % (spent + tokens), 0)
        return spent

    def _input(self, request: Request, histories: dict[History | None, int]) -> int:
        if request.input_tokens is not None:
            return request.input_tokens
        prompt: Any = request.prompt
        if request.documents:
            return sum(MESSAGE_TOKENS + self._count(prompt) + self._count(text) for text in request.documents)
        if isinstance(prompt, str):
            return MESSAGE_TOKENS + self._count(prompt)
        if not (prompt and isinstance(prompt[0], dict)):
            return len(prompt)
        tools = TEMPLATE_TOKENS * 2 + self._count(json.dumps(request.chat_fields)) if request.chat_fields else 0
        uncounted, link = [], request.history
        while link and link not in histories:
            uncounted.append(link)
            link = link.before
        for each in reversed(uncounted):
            histories[each] = histories[each.before] + self._messages(each.part)
        return TEMPLATE_TOKENS + tools + histories[request.history] + self._messages(prompt)

    def _messages(self, messages: Any) -> int:
        return sum(MESSAGE_TOKENS + self._within(message) for message in messages)

    def _within(self, value: Any) -> int:
        if isinstance(value, dict):
            return IMAGE_TOKENS if "image_url" in value else sum(map(self._within, value.values()))
        if isinstance(value, list):
            return sum(map(self._within, value))
        return self._count(value) if isinstance(value, str) else 0

    def _count_text(self, text: str) -> int:
        if self.tokenizer:
            return token_counter(self.tokenizer)(text)
        return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)
