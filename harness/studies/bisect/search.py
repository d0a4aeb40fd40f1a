"""Decides a bisection: from the results so far, the next start or the verdict. It does no I/O and keeps no state.

The search is walked again from the top for each start. So a step that later results put in doubt is measured further.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, median
from typing import Literal

from harness.studies.bisect.history import History
from harness.studies.bisect.turns import Failure, Pair, Result, Start, Turns
from reports.metrics.intervals import variance

# benchmarks/bisection.py simulates what these lead to.
CONFIDENCE = 0.98  # of an interval that is looked at after every turn
MOST_TURNS = 15
STEP_TURNS, MOST_STEP_TURNS = 2, 8
STEP_EVIDENCE = 4.0  # the log of the odds at which a step is decided
PASSES = 3  # each pass after a failed confirmation asks for as many more turns, and as much more evidence
CONFIRMING_ERRORS = 3.5  # standard errors, by the pooled noise: a few turns may agree closely by chance
LEAST_NOISE = 0.002
MOST_SKIPPED = 32

Outcome = Literal["found", "no_difference", "undecided", "untestable", "not_confirmed", "good_end_failed"]
Side = Literal["good", "bad", "skipped"]


@dataclass(frozen=True)
class Rules:
    threshold: float = 0.05
    least_turns: int = 3  # for the ends, and for a confirmation


@dataclass(frozen=True)
class Symptom:
    """What is wrong with the bad end: a figure that is worse by `size`, as a log, or else a failure."""

    figure: str = ""
    size: float = 0.0
    failure: Failure | None = None


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    pair: Pair  # the measurement that it rests on
    symptom: Symptom = Symptom()
    candidates: Sequence[str] = ()  # oldest first; just one if it was found


@dataclass(frozen=True)
class Next:
    start: Start
    suspects: int  # the commits of the line that are still in question


@dataclass(frozen=True)
class Decision:
    action: Next | Verdict
    turns: dict[Pair, Turns]
    sides: dict[Pair, Side]  # what each decided pair says of its commit
    symptom: Symptom | None  # once the ends are known to differ


def decide(history: History, results: Sequence[Result], rules: Rules) -> Decision:
    search = _Search(history, rules)
    for result in results:
        search.turns_of(result.start.pair).results[result.start.turn, result.start.revision] = result
    try:
        action: Next | Verdict = search.follow(history.main_line, None)
    except _StartNeeded as needed:
        action = Next(needed.start, search.suspects)
    return Decision(action, search.turns, search.sides, search.symptom)


class _StartNeeded(Exception):
    def __init__(self, turns: Turns) -> None:
        self.start = turns.next_start()


class _BaseFailed(Exception):
    def __init__(self, pair: Pair) -> None:
        self.pair = pair


def _has(turns: Turns, figure: str, count: int) -> bool:
    """Whether so many turns have the figure. A start may withhold one by chance, so up to two turns are made up for."""
    found = len(turns.costs(figure))
    if found < count and len(turns.whole()) - found <= 2:
        raise _StartNeeded(turns)
    return found >= count


@dataclass
class _Search:
    history: History
    rules: Rules
    turns: dict[Pair, Turns] = field(default_factory=dict)
    sides: dict[Pair, Side] = field(default_factory=dict)
    symptom: Symptom | None = None
    suspects: int = 0
    variances: dict[str, float] = field(default_factory=dict)

    def turns_of(self, pair: Pair) -> Turns:
        return self.turns.get(pair) or self.turns.setdefault(pair, Turns(pair))

    def follow(self, line: Sequence[str], known: Symptom | None) -> Verdict:
        """Searches one line of descent, from its good end to its bad one. A merged branch has a `known` symptom."""
        ends, self.suspects = Pair("ends", line[0], line[-1]), len(line) - 1
        try:
            symptom = self.compare_ends(ends, known)
            if isinstance(symptom, Verdict):
                return symptom
            self.sides[ends], self.symptom = "bad", self.symptom or symptom
            for strictness in range(1, PASSES + 1):
                last_good, first_bad = self.narrow(line, symptom, strictness)
                if first_bad - last_good > 1:
                    return Verdict("untestable", ends, symptom, self.history.between(line[last_good], line[first_bad]))
                if self.confirm(pair := Pair("confirmation", line[last_good], line[first_bad]), symptom):
                    return self.within_merge(Verdict("found", pair, symptom, [pair.commit]))
        except _BaseFailed as failed:
            return Verdict("good_end_failed", failed.pair)
        return Verdict("not_confirmed", ends, symptom, self.not_cleared(line, symptom))

    def failure_in(self, turns: Turns) -> Failure | None:
        """How the pair's commit fails. That counts only while the base works, as the machine may be at fault."""
        if turns.failure(turns.pair.base):
            raise _BaseFailed(turns.pair)
        if not turns.works(turns.pair.base):
            raise _StartNeeded(turns)
        return turns.failure(turns.pair.commit)

    def compare_ends(self, pair: Pair, known: Symptom | None) -> Symptom | Verdict:
        """Of the figures that are worse beyond doubt and by more than the threshold, the plainest is followed."""
        turns = self.turns_of(pair)
        if failure := self.failure_in(turns):
            return Symptom(failure=failure) if known in (None, Symptom(failure=failure)) else Verdict("undecided", pair)
        if len(whole := turns.whole()) < self.rules.least_turns:
            raise _StartNeeded(turns)
        if known and known.failure:
            return Verdict("no_difference", pair)
        figures = [known.figure] if known else dict.fromkeys(figure for costs, _ in whole for figure in costs)
        losses = {figure: turns.loss(figure) for figure in figures if _has(turns, figure, self.rules.least_turns)}
        if not losses:
            return Verdict("undecided", pair)

        least = self.least_loss(known)
        lows = {figure: loss.bounds(1 - (1 - CONFIDENCE) / len(losses))[0] for figure, loss in losses.items()}
        if worse := [figure for figure, loss in losses.items() if lows[figure] > 0 and loss.value > least]:
            figure = max(worse, key=lambda figure: lows[figure] / losses[figure].value)
            return Symptom(figure, losses[figure].value)
        nearest = max(losses, key=lambda figure: losses[figure].bounds(CONFIDENCE)[1])
        if losses[nearest].bounds(CONFIDENCE)[1] <= least:
            self.sides[pair] = "good"
            return Verdict("no_difference", pair, Symptom(nearest))
        if len(whole) < MOST_TURNS:
            raise _StartNeeded(turns)
        return Verdict("undecided", pair, Symptom(nearest))

    def least_loss(self, symptom: Symptom | None) -> float:
        """The least that counts. Once the ends differ, a third of their loss does, even under the threshold."""
        return min(math.log1p(self.rules.threshold), symptom.size / 3 if symptom else math.inf)

    def narrow(self, line: Sequence[str], symptom: Symptom, strictness: int) -> tuple[int, int]:
        """The places of the last good commit and the first bad one. Any between them could not be measured."""
        good, bad, skipped = 0, len(line) - 1, list[int]()
        while True:
            self.suspects, skipped = bad - good, [place for place in skipped if good < place < bad]
            # Commits that do not build come in stretches, so the next is chosen far from those that were skipped.
            low, high = max(pairwise(sorted([good, *skipped, bad])), key=lambda gap: gap[1] - gap[0])
            if high - low < 2 or len(skipped) >= MOST_SKIPPED:
                return good, bad
            place = (low + high) // 2
            pair = Pair("search", line[0], line[place])
            side = self.sides[pair] = self.side_of(self.turns_of(pair), symptom, strictness)
            if side == "skipped":
                skipped.append(place)
            else:
                good, bad = (place, bad) if side == "good" else (good, place)

    def side_of(self, turns: Turns, symptom: Symptom, strictness: int) -> Side:
        """Which end the commit is like, by a sequential probability ratio test."""
        built = all(result.failure != "did_not_build" for result in turns.of(turns.pair.commit))
        if not built and symptom.failure != "did_not_build":
            return "skipped"
        if failure := self.failure_in(turns):
            return "bad" if failure == symptom.failure else "skipped"
        if len(turns.whole()) < strictness:
            raise _StartNeeded(turns)
        if symptom.failure:
            return "good"
        if not _has(turns, symptom.figure, strictness * STEP_TURNS):
            return "skipped"
        losses = turns.losses(symptom.figure)
        evidence = len(losses) * symptom.size * (fmean(losses) - symptom.size / 2) / self.variance(symptom.figure)
        if abs(evidence) >= strictness * STEP_EVIDENCE:
            return "bad" if evidence > 0 else "good"
        if len(turns.whole()) < strictness * MOST_STEP_TURNS:
            raise _StartNeeded(turns)
        return "bad" if median(losses) > symptom.size / 2 else "good"

    def variance(self, figure: str) -> float:
        """Of one turn's loss, pooled over all pairs: a step's own few turns say little of the noise."""
        if figure not in self.variances:
            groups = [losses for turns in self.turns.values() if len(losses := turns.losses(figure)) > 1]
            pooled = fmean(map(variance, groups), [len(losses) - 1 for losses in groups])
            self.variances[figure] = max(pooled, LEAST_NOISE**2)
        return self.variances[figure]

    def confirm(self, pair: Pair, symptom: Symptom) -> bool:
        """Against its parent, on starts that had no part in choosing it."""
        turns, confirmed = self.turns_of(pair), False
        if turns.failure(pair.base):
            return False
        if failure := self.failure_in(turns):
            confirmed = failure == symptom.failure
        elif len(whole := turns.whole()) < self.rules.least_turns:
            raise _StartNeeded(turns)
        elif not symptom.failure and _has(turns, symptom.figure, self.rules.least_turns):
            loss, least = turns.loss(symptom.figure), self.least_loss(symptom)
            low, high = loss.bounds(CONFIDENCE)
            error = math.sqrt(self.variance(symptom.figure) / len(turns.losses(symptom.figure)))
            confirmed = low > 0 and loss.value > max(least, CONFIRMING_ERRORS * error)
            if not confirmed and high > least and len(whole) < MOST_TURNS:
                raise _StartNeeded(turns)
        self.sides[pair] = "bad" if confirmed else "good"
        return confirmed

    def within_merge(self, found: Verdict) -> Verdict:
        """A branch is held against the commit that it forked from, whose speed need not be the good end's.

        The merge itself is at fault only if every branch is sound.
        """
        before, merge = found.pair.base, found.pair.commit
        for line in self.history.branches(merge, before):
            inner = self.follow(line, found.symptom)
            if inner.candidates:
                return inner
            if inner.outcome != "no_difference":
                found = replace(found, outcome="untestable", candidates=self.history.between(before, merge))
        return found

    def not_cleared(self, line: Sequence[str], symptom: Symptom) -> list[str]:
        """The commits across which the loss grows from under a quarter of its size to over three quarters."""
        shares = {
            place: fmean(losses) / symptom.size
            for place, commit in enumerate(line)
            if (turns := self.turns.get(Pair("search", line[0], commit))) and (losses := turns.losses(symptom.figure))
        }
        first = max((place for place, share in shares.items() if share < 0.25), default=0)
        last = min((place for place, share in shares.items() if share > 0.75), default=len(line) - 1)
        return self.history.between(*((line[first], line[last]) if last - first > 1 else (line[0], line[-1])))
