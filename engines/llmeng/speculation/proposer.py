"""The seam between the step loop and whatever guesses."""

from collections import abc
from typing import NamedTuple, Protocol

from engines.llmeng.batch import Chunk
from engines.llmeng.scheduling.scheduler import Sequence


class Wanted(NamedTuple):
    """A decode, and how many guesses there is room for after it."""

    chunk: Chunk
    sequence: Sequence
    guesses: int


class Proposal(NamedTuple):
    """Both lists have an entry, which may be empty, for each decode that was asked about."""

    guesses: list[abc.Sequence[int]]  # for its chunk: token ids, or tokens HELD on the device
    values: abc.Callable[[], list[list[int]]]  # waits for the ids
    catching_up: bool = False  # A draft first had to read text, so the step's time says nothing about guessing.
    prepared: int = 0  # decodes whose guesses were ready before they were asked for

    @staticmethod
    def known(guesses: list[list[int]]) -> "Proposal":
        return Proposal(list(guesses), lambda: guesses)


class Proposer(Protocol):
    needs_tokens: bool
    """Whether the host must have a sequence's newest token, so that no step with guesses can be planned ahead."""

    def propose(self, wanted: list[Wanted]) -> Proposal: ...
