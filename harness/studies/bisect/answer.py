"""A bisection's answer, as bisect.json holds it."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct

from harness.studies.bisect.search import Decision, Outcome, Side, Verdict
from harness.studies.bisect.starts import Figure, Stored
from harness.studies.bisect.turns import Failure, Stage, Turns
from reports.analysis.objective import direction
from reports.store.outputs import write_output

NAME = "bisect.json"
_OPENING = r'\{\n "first_bad": .*\n "candidates": '


class Change(Struct, kw_only=True):
    """From one commit to a later one. Above 1 is better, for a latency too. All null where it was not measured."""

    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    before: float | None = None
    after: float | None = None


class Step(Struct, kw_only=True):
    stage: Stage
    commit: str
    against: str
    verdict: Side | None  # None: it was not decided, or the search went another way
    turns: int
    change: Change
    failure: Failure | None
    note: str
    starts: list[str]  # their folders, relative to the bisection's


class Answer(Struct, kw_only=True):
    first_bad: str | None
    candidates: list[str]
    change: Change
    outcome: Outcome
    metric: str | None
    load: str | None
    failure: Failure | None
    note: str  # why that commit, or the good end, failed
    good: str
    bad: str
    threshold: float
    run_id: str
    steps: list[Step]


def figure_of(key: str, starts: Sequence[Stored]) -> Figure | None:
    return next((each.figures[key] for each in starts if key in each.figures), None)


def change_in(turns: Turns, key: str, starts: Sequence[Stored]) -> Change:
    if not (costs := turns.costs(key)) or not (figure := figure_of(key, starts)):
        return Change()
    after, before = (math.exp(-direction(figure.metric) * fmean(side)) for side in zip(*costs, strict=True))
    loss = turns.loss(key)
    high, low = (math.exp(min(-end, 50)) if len(costs) > 1 else None for end in loss.bounds())
    return Change(ratio=math.exp(-loss.value), low=low, high=high, before=before, after=after)


def steps_of(decision: Decision, key: str, starts: Sequence[Stored]) -> list[Step]:
    steps = []
    for pair, turns in decision.turns.items():
        own = [each for each in starts if each.start.pair == pair]
        failed = [] if turns.works(pair.commit) else [s for s in own if s.failure and s.start.revision == pair.commit]
        step = Step(
            stage=pair.stage,
            commit=pair.commit,
            against=pair.base,
            verdict=decision.sides.get(pair),
            turns=len(turns.whole()),
            change=change_in(turns, key, starts),
            failure=failed[-1].failure if failed else None,
            note=failed[-1].note if failed else "",
            starts=[f"steps/{each.folder.name}" for each in own],
        )
        steps += [step] if own else []
    return steps


def answer_of(decision: Decision, starts: Sequence[Stored], threshold: float, run_id: str) -> Answer:
    verdict, ends = decision.action, starts[0].start.pair
    assert isinstance(verdict, Verdict)
    key, failure = verdict.symptom.figure, verdict.symptom.failure
    figure = figure_of(key, starts)
    at_fault = verdict.pair.base if verdict.outcome == "good_end_failed" else failure and verdict.pair.commit
    return Answer(
        first_bad=verdict.candidates[0] if verdict.outcome == "found" else None,
        candidates=list(verdict.candidates),
        change=change_in(decision.turns[verdict.pair], key, starts),
        outcome=verdict.outcome,
        metric=figure.metric if figure else None,
        load=figure.load if figure else None,
        failure=failure,
        note=next((each.note for each in starts[::-1] if each.failure and each.start.revision == at_fault), ""),
        good=ends.base,
        bad=ends.commit,
        threshold=threshold,
        run_id=run_id,
        steps=steps_of(decision, key, starts),
    )


def write_answer(out: Path, answer: Answer) -> Path:
    return write_output(out / NAME, msgspec.json.format(msgspec.json.encode(answer), indent=1) + b"\n", _OPENING)
