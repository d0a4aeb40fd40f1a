"""Two commits measured in turns. In each turn both start afresh and get the same requests."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal, NamedTuple

from msgspec import Struct

from reports.metrics.intervals import Estimate
from reports.metrics.ratios import PairedEstimate, difference

Stage = Literal["ends", "search", "confirmation"]
Failure = Literal["did_not_build", "did_not_start", "invalid", "different_answers"]


class Pair(Struct, frozen=True):
    stage: Stage
    base: str
    commit: str


class Start(Struct, frozen=True):
    """A bisection's choice: one start of one side of a pair."""

    pair: Pair
    turn: int
    revision: str


class Result(NamedTuple):
    start: Start
    costs: Mapping[str, float]  # the log of each figure, signed so that more is worse
    failure: Failure | None = None


@dataclass
class Turns:
    pair: Pair
    results: dict[tuple[int, str], Result] = field(default_factory=dict)  # by turn and revision

    def of(self, revision: str) -> list[Result]:
        return [result for (_, own), result in self.results.items() if own == revision]

    def failure(self, revision: str) -> Failure | None:
        """How it fails, if it has done so twice and more often than not. Once may be bad luck."""
        own = self.of(revision)
        failures = [result.failure for result in own if result.failure]
        return failures[-1] if len(failures) >= 2 and 2 * len(failures) > len(own) else None

    def works(self, revision: str) -> bool:
        return not self.failure(revision) and any(not result.failure for result in self.of(revision))

    def whole(self) -> list[tuple[Mapping[str, float], Mapping[str, float]]]:
        """The costs of the commit and of the base, in each turn in which both worked."""
        both = ((own, self.results.get((own.start.turn, self.pair.base))) for own in self.of(self.pair.commit))
        return [(own.costs, base.costs) for own, base in both if base and not (own.failure or base.failure)]

    def costs(self, figure: str) -> list[tuple[float, float]]:
        return [(own[figure], base[figure]) for own, base in self.whole() if figure in own and figure in base]

    def losses(self, figure: str) -> list[float]:
        return [own - base for own, base in self.costs(figure)]

    def loss(self, figure: str) -> Estimate | PairedEstimate:
        """By how much the commit is worse, as a log. It needs one whole turn."""
        pairs = self.costs(figure)
        estimate = difference([own for own, _ in pairs], [base for _, base in pairs], pairs)
        return estimate or Estimate(fmean(self.losses(figure)), math.inf, 1)

    def next_start(self) -> Start:
        """The sides swap places at each turn, so that a drifting machine favours neither.

        Until the commit has worked it goes first, so that the base starts between two of its failures.
        """
        base, commit = self.pair.base, self.pair.commit
        turn = 0
        while (turn, base) in self.results and (turn, commit) in self.results:
            turn += 1
        order = (base, commit) if turn % 2 and self.works(commit) else (commit, base)
        return Start(self.pair, turn, next(each for each in order if (turn, each) not in self.results))
