"""Adds a proposer's guesses to each batch, as long as they pay."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from engines.llmeng.batch import HELD, Batch, Sampled
from engines.llmeng.scheduling.scheduler import Owner, Scheduler
from engines.llmeng.settings import Settings
from engines.llmeng.speculation.payoff import Payoff
from engines.llmeng.speculation.proposer import Proposer, Wanted

MOST_ROWS = 512
"""In a step with guesses. Beyond this, products are bound by arithmetic, so a guess costs as much as a sure token."""


class _Timed(NamedTuple):
    sequences: int  # 0 if the step's time says nothing about guessing
    guessed: bool


class Speculator:
    """Without a `payoff`, it always guesses."""

    def __init__(self, settings: Settings, scheduler: Scheduler, proposer: Proposer, payoff: Payoff | None) -> None:
        self.rounds = self.prepared = 0  # decodes that got guesses, and those of them whose guesses were ready
        self._settings = settings
        self._scheduler = scheduler
        self._proposer = proposer
        self._payoff = payoff
        self._in_flight: deque[_Timed] = deque()
        self._last_end = 0.0  # A step of decodes always follows another, so the host's time between them counts.
        self._owed = 0.0  # guesses that the forced rate has earned, and that have not been accepted yet

    @property
    def needs_tokens(self) -> bool:
        """Whether the next batch must wait for the tokens of the last."""
        return self._proposer.needs_tokens and self._pays(self._scheduler.running)

    def guess(self, batch: Batch, owners: list[Owner]) -> Callable[[], dict[int, list[int]]]:
        """Fill in the chunks' guesses. The result waits for their values, by index of chunk."""
        guessing = self._pays(self._scheduler.running)
        wanted = self._wanted(batch, owners) if guessing else {}
        proposal = self._proposer.propose(list(wanted.values()))
        for (chunk, sequence, _), guesses in zip(wanted.values(), proposal.guesses, strict=True):
            if not guesses:
                continue
            self.rounds += 1
            chunk.guesses = guesses
            sequence.unsure += len(guesses)
            if guesses[0] < 0:
                chunk.tokens = (HELD,)
            if (rate := self._settings.forced_acceptance) is not None and not (
                sequence.guide and sequence.guide.matcher
            ):
                self._owed += rate * len(guesses)
                chunk.forced = min(int(self._owed), len(guesses))
                self._owed -= chunk.forced
        self.prepared += proposal.prepared
        usual = not proposal.catching_up and all(sequence.steps > 1 for sequence, _ in owners)
        self._in_flight.append(_Timed(len(batch) if usual else 0, guessing))
        return lambda: dict(zip(wanted, proposal.values(), strict=True))

    def finished(self, sampled: Sampled) -> None:
        """Told of each batch that `guess` has seen, as soon as its tokens have arrived."""
        (sequences, guessed), now = self._in_flight.popleft(), time.perf_counter()
        if self._payoff and sequences:
            accepted = sum(len(each.accepted) for each in sampled.verified.values())
            self._payoff.record(sequences, guessed, accepted, now - self._last_end)
        self._last_end = now

    def _pays(self, sequences: int) -> bool:
        if self._payoff is None:
            return True
        return sequences * (1 + self._settings.draft_tokens) <= MOST_ROWS and self._payoff.favours_guessing(sequences)

    def _wanted(self, batch: Batch, owners: list[Owner]) -> dict[int, Wanted]:
        """Guesses take only the tokens and blocks that are left over."""
        budget, wanted = self._settings.max_batch_tokens - sum(len(chunk.tokens) for chunk in batch), {}
        for index, (chunk, (sequence, _)) in enumerate(zip(batch, owners, strict=True)):
            if sequence.steps < 2 or (self._proposer.needs_tokens and chunk.tokens[0] < 0):
                continue
            if count := self._scheduler.make_room(sequence, min(self._settings.draft_tokens, budget)):
                wanted[index] = Wanted(chunk, sequence, count)
                budget -= count
        return wanted
