"""Turns the times at which a session's calls were recorded into what each call waits for.

A call waits for those that had ended before it began, and then for the pause that followed the last of them. Calls that
wait for the same ones were all open at once. They are sent together, so that they overlap however fast the engine is.
"""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from workloads.definition import TRACE_OPTIONS, FileData
from workloads.errors import WorkloadError

MAX_CALLS = 100_000  # in a session
MAX_WAITS = 1_000_000  # pairs of a call and one that it waits for
MAX_PAUSE_S = 30 * 86_400
ROUNDING_S = 1e-6
C = TypeVar("C")


@dataclass(frozen=True, slots=True)
class Span(Generic[C]):
    """One call, or the calls of a subagent, which wait only for each other. Times are seconds."""

    start: float
    end: float
    call: "C | list[Span[C]]"
    slack: float = 0.0  # how long before its end the next call can seem to start, because times were rounded
    pause: float | None = None  # since the end of the span before it, where that was recorded


class Step(NamedTuple, Generic[C]):
    call: C
    after: tuple[int, ...]  # earlier steps
    pause_s: float


class _TooWide(Exception):
    pass


def subagent(spans: list[Span[C]]) -> Span[C]:
    end = max(span.end for span in spans)
    return Span(min(span.start for span in spans), end, spans, end - max(span.end - span.slack for span in spans))


def steps_of(spans: list[Span[C]], file: FileData, skipped: Counter[str]) -> list[Step[C]]:
    """A session's calls, each after all that it waits for, with the file's `turns` and `max_think` applied."""
    steps: list[Step[C]] = []
    try:
        _add(spans, (), 0.0, steps, [MAX_WAITS])
    except _TooWide:
        skipped["too many calls at once in a session"] += _calls(spans)
        return []
    if len(steps := steps[: file.turns]) > MAX_CALLS:
        skipped[f"more than {MAX_CALLS:,} calls in a session"] += len(steps)
        return []
    longest = MAX_PAUSE_S if file.max_think is None else file.max_think
    return [Step(call, after, round(min(pause, longest), 6)) for call, after, pause in steps]


def _calls(spans: list[Span[C]]) -> int:
    return sum(_calls(span.call) if isinstance(span.call, list) else 1 for span in spans)


def _add(
    spans: list[Span[C]], after: tuple[int, ...], pause: float, steps: list[Step[C]], room: list[int]
) -> tuple[int, ...]:
    """Adds the spans' steps, the first of which wait for `after`, and returns those that none of them waits for."""
    spans = sorted(spans, key=lambda span: span.start)
    last_steps: list[tuple[int, ...]] = []  # of each span
    running: list[tuple[float, int]] = []
    awaited: dict[int, int] = {}  # the spans that have ended, each with the first span that began after it
    for place, start in enumerate([*(span.start for span in spans), math.inf]):
        ended = []
        while running and running[0][0] <= start:
            ended.append(heapq.heappop(running)[1])
        if ended:  # what these waited for need not be waited for again
            latest = max(ended)
            awaited = {each: first for each, first in awaited.items() if first > latest} | dict.fromkeys(ended, place)
            after = tuple(sorted(step for each in awaited for step in last_steps[each]))
            pause = max(start - max(spans[each].end for each in awaited), 0.0)
        if place == len(spans):
            break
        span = spans[place]
        if span.pause is not None and ended and list(awaited) == [place - 1]:
            pause = span.pause
        if isinstance(span.call, list):
            last_steps.append(_add(span.call, after, pause, steps, room))
        else:
            last_steps.append((len(steps),))
            steps.append(Step(span.call, after, pause))
            room[0] -= len(after)
            if room[0] < 0:
                raise _TooWide
        heapq.heappush(running, (span.end - span.slack - ROUNDING_S, place))
    return after


def check_options(file: FileData) -> None:
    if file.think:
        raise WorkloadError(
            f"{file.path} holds an agent's calls, which keep their own pauses. Cap them with max_think."
        )
    file.refuse(("column", "output_column", *TRACE_OPTIONS), "an agent's calls")


def session_facts(sessions: Sequence[Sequence[Step[Any]]]) -> dict[str, Any]:
    """The fields of a Workload that follow from its sessions' steps."""
    pauses, width = [], 1
    for steps in sessions:
        paused: list[float] = []  # on the longest path to each step
        depths: list[int] = []
        for step in steps:
            paused.append(step.pause_s + max((paused[each] for each in step.after), default=0.0))
            depths.append(1 + max((depths[each] for each in step.after), default=0))
        pauses.append(max(paused))
        width = max(width, *Counter(depths).values())
    return {
        "mean_turns": sum(map(len, sessions)) / len(sessions),
        "think_s": sorted(pauses)[int(0.95 * len(pauses))],
        "width": width,
    }


def pause_note(sessions: Sequence[Sequence[Step[Any]]], file: FileData) -> str:
    longest = max(step.pause_s for steps in sessions for step in steps)
    return f"the longest pause is {round(longest, 2):,g} s" + (
        ", which max_think=SECONDS caps" if file.max_think is None else ""
    )
