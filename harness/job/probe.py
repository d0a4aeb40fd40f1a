"""Finds out, before any load, what a server accepts. That it obeys is checked on every reply of the load."""

import copy
import itertools
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from engines.redact import redact_answer
from engines.spec import Dialect, EngineError
from harness.loadgen.generate import send_one
from harness.loadgen.protocols import protocol_for, task_of
from harness.loadgen.spec import Reply, Target
from reports.analysis.agreement import QUESTIONS
from workloads.request import PromptForm, PromptKind, Request
from workloads.tokenizer.overhead import expected_overhead, sample_prompt

PROBE_TOKENS = 16
ANSWER_TOKENS = 16
REPLY_TOKENS = 2
ROOMY_REPLY_TOKENS = 512
_LIMIT_TOO_LOW = re.compile(r"output limit was reached|minimum value", re.IGNORECASE)
THROTTLED_TRIES = 4
THROTTLED_PAUSE_S = 1.0  # where the server does not say how long to wait

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Route:
    """A way of sending prompts that the server has answered."""

    target: Target
    form: PromptForm
    forces_length: bool
    model: str | None = None  # as the probe's reply named it

    @property
    def greedy(self) -> bool:
        return self.target.body.get("temperature") == 0


def find_route(
    target: Target,
    dialect: Dialect,
    kinds: Sequence[PromptKind],
    tokenizer: str | None,
    *,
    bases: Sequence[str] = ("/v1",),
    ignore_eos: bool,
    sampling: Mapping[str, Any] = {},
    key_remedy: str = "Check it.",
    still_starting: Callable[[], bool],
) -> Route:
    """The first of `kinds` on which the length can be forced, else the first that answers at all.

    It tries all the fields that a request should carry, then fewer, for servers that reject those they do not know.
    The user's own, which are `sampling` and `target.body`, are never left out. A null among those removes a field.
    """
    refusals: dict[str, str] = {}
    given_up: set[tuple[str, ...]] = set()  # URLs that are absent or broken, and length fields that a URL ignores
    tried: list[tuple[Target, PromptKind]] = []
    first = protocol_for(target.api, kinds[0])
    can_force = first.forces_length and first.name not in dialect.unforced_apis
    forcing = (True, False) if ignore_eos and can_force else (False,)
    target = structs.replace(target, withheld_tokens=dialect.withheld_tokens.get(first.name, 0))
    own = {dialect.spellings.get(key, key): value for key, value in sampling.items()} | target.body
    for base, levelled, length_field, optional, forced, kind in itertools.product(
        bases, (True, False), first.length_fields, (True, False), forcing, kinds
    ):
        protocol = protocol_for(target.api, kind)
        body = {"temperature": 1 if sampling else 0} if levelled else {}
        body |= dialect.greedy if (body | own).get("temperature") == 0 else {}
        body |= {**dialect.body, **(protocol.optional_fields if optional else {})}
        body |= dialect.ignore_eos if forced else {}
        body = {key: value for key, value in (body | own).items() if value is not None}
        candidate = structs.replace(target, base=base, length_field=length_field, body=body)
        url = candidate.address(protocol.route).partition("?")[0]
        if {(url, kind), (url, length_field)} & given_up or (candidate, kind) in tried:
            continue
        tried.append((candidate, kind))
        reply = send_until_ready(candidate, kind, tokenizer, still_starting)
        if reply.error is None:
            form = PromptForm(kind, overhead(candidate, kind, tokenizer, reply))
            forces_length = all(body.get(key) == value for key, value in dialect.ignore_eos.items())
            return Route(with_obeyed_limit(candidate, kind, tokenizer, reply), form, forces_length, reply.model)
        raise_if_hopeless(reply, url, key_remedy if base == bases[0] else None)
        if reply.error.startswith("overrun"):
            given_up.add((url, length_field))
        elif reply.status in (401, 403, 404, 405) or ((reply.status or 0) >= 500 and not (optional or forced)):
            given_up.add((url, kind))
        if length_field == first.length_fields[0] or url not in refusals or reply.error.startswith("overrun"):
            refusals[url] = reply.error  # what it still objects to in the plainest request
    said = "; ".join(f"{url} gave {error}" for url, error in refusals.items())
    if any(error.startswith("overrun") for error in refusals.values()):
        raise EngineError(f"The server's replies do not end: {said}. It must honour the limit on their length.")
    also = " It may not take --sampling, or the setting body." if own else ""
    raise EngineError(
        f"The server generated nothing for {target.model!r}: {said}. Check the URL, --model and --api.{also}"
    )


def raise_if_hopeless(reply: Reply, url: str, key_remedy: str | None) -> None:
    """For a failure that another form of request cannot mend. Without `key_remedy`, a refused key is not one."""
    if reply.status in (401, 403) and key_remedy:
        raise EngineError(f"The server refused the key ({reply.error}). {key_remedy}")
    if reply.status == 429:
        raise EngineError(f"{url} keeps refusing a first request as over its rate limit ({reply.error}). Try later.")
    if reply.status is None or (reply.error or "").startswith("timeout"):
        raise EngineError(f"{url} did not answer a first request ({reply.error}). Check that the server works.")


def with_obeyed_limit(target: Target, kind: PromptKind, tokenizer: str | None, reply: Reply) -> Target:
    """A server may withhold fewer tokens than other releases of it do, or heed only the newer name for max_tokens."""
    if 0 < (excess := (reply.output_tokens or 0) - REPLY_TOKENS) <= target.withheld_tokens:
        return structs.replace(target, withheld_tokens=target.withheld_tokens - excess)
    newest = protocol_for(target.api, kind).length_fields[-1]
    if (reply.output_tokens or 0) <= REPLY_TOKENS or target.length_field == newest:
        return target
    other = structs.replace(target, length_field=newest)
    again = send_patiently(other, probe_prompt(kind, tokenizer, PROBE_TOKENS), REPLY_TOKENS)
    return other if again.error is None and again.output_tokens == REPLY_TOKENS else target


def send_until_ready(
    target: Target, kind: PromptKind, tokenizer: str | None, still_starting: Callable[[], bool]
) -> Reply:
    """A server may pass its health check before it can generate."""
    for attempt in itertools.count():
        reply = send_short(target, first_prompt(target, kind, tokenizer))
        refused = reply.status is not None and 400 <= reply.status < 500
        refused = refused or (reply.error or "").startswith(("overrun", "timeout"))
        unready = reply.status in (None, 502, 503)
        # Any other error gets a second try, or a passing one would cost the whole job its best route.
        if reply.error is None or refused or (attempt and not unready) or not still_starting():
            break
        time.sleep(0.25)
    return reply


def send_short(target: Target, prompt: Any) -> Reply:
    """A reasoning model may refuse a limit that leaves it no room to think."""
    reply = send_patiently(target, prompt, REPLY_TOKENS)
    return send_patiently(target, prompt, ROOMY_REPLY_TOKENS) if _LIMIT_TOO_LOW.search(reply.error or "") else reply


def send_patiently(target: Target, prompt: Any, max_tokens: int) -> Reply:
    """A request that is not measured may wait out a rate limit, and says that it does."""
    for _ in range(THROTTLED_TRIES - 1):
        if (reply := send_within_budget(target, prompt, max_tokens)).status != 429:
            return reply
        wait_s = min(reply.retry_after_s or THROTTLED_PAUSE_S, target.timeout_s)
        log.warning("The server throttled a probe (status 429). It is sent again in %.3g s.", wait_s)
        time.sleep(wait_s)
    return send_within_budget(target, prompt, max_tokens)


def send_within_budget(target: Target, prompt: Any, max_tokens: int) -> Reply:
    if (budget := copy.copy(target.budget)) is None:  # probes may be sent from several threads
        return send_one(target, prompt, max_tokens)
    budget.begin()
    if not budget.admit([prompt if isinstance(prompt, Request) else Request(prompt, None, max_tokens)]):
        raise budget.refusal("the rest is too little for a probe")
    reply = send_one(target, prompt, max_tokens)
    budget.settle_one(reply.input_tokens, sent=not (reply.error or "").startswith(("connect", "tls")))
    return reply


def first_prompt(target: Target, kind: PromptKind, tokenizer: str | None) -> Any:
    """For a server that embeds or ranks, it is a whole request with one text."""
    prompt = probe_prompt(kind, tokenizer, PROBE_TOKENS)
    return Request("A query", None, 0, documents=(prompt,)) if task_of(target.api) else prompt


def probe_prompt(kind: PromptKind, tokenizer: str | None, tokens: int) -> Any:
    if tokenizer:
        return sample_prompt(tokenizer, kind, tokens, time.time_ns())
    return as_prompt(next(iter(QUESTIONS)), kind)


def as_prompt(text: str, kind: PromptKind) -> Any:
    return [{"role": "user", "content": text}] if kind == "chat" else text


def overhead(target: Target, kind: PromptKind, tokenizer: str | None, reply: Reply) -> int:
    """The tokens that the server adds to a prompt. With the right tokenizer, they don't depend on the prompt."""
    if tokenizer is None:
        return 0
    if reply.input_tokens is None:
        return expected_overhead(tokenizer, kind)
    added = reply.input_tokens - PROBE_TOKENS
    if added == 0 and kind == "ids":
        return 0
    longer = send_short(target, probe_prompt(kind, tokenizer, 3 * PROBE_TOKENS)).input_tokens
    if added < 0 or longer not in (None, 3 * PROBE_TOKENS + added):
        raise EngineError(
            f"The server counted prompts of {PROBE_TOKENS} and {3 * PROBE_TOKENS} tokens as {reply.input_tokens} and "
            f"{longer}, so it has another tokenizer. Name the right one with --tokenizer. "
            "If that is not public, give a file of prompts as --data, and no --tokenizer."
        )
    return added


def collect_answers(route: Route) -> list[str] | None:
    """Greedy replies that can be set beside other engines'. A request that fails answers nothing."""
    if not route.greedy:
        return None
    answers = []
    for question in QUESTIONS:
        reply = send_patiently(route.target, as_prompt(question, route.form.kind), ANSWER_TOKENS)
        if reply.status == 429:  # which says nothing of its answers
            return None
        answers.append(redact_answer(reply.text))
    return answers
