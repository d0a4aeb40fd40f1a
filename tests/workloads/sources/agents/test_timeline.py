import random
from collections import Counter

from workloads.definition import FileData
from workloads.sources.agents import timeline
from workloads.sources.agents.timeline import Span, steps_of, subagent


def steps(spans, **options):
    return [tuple(step) for step in steps_of(spans, FileData("f", **options), Counter())]


def test_calls_that_overlapped_are_sent_together_and_the_next_waits_for_both():
    spans = [Span(6, 9, "d"), Span(0, 2, "a"), Span(2.5, 4.5, "b"), Span(3, 5, "c")]
    assert steps(spans) == [("a", (), 0), ("b", (0,), 0.5), ("c", (0,), 0.5), ("d", (1, 2), 1)]
    assert steps(spans, max_think=0.6, turns=4)[1:] == [("b", (0,), 0.5), ("c", (0,), 0.5), ("d", (1, 2), 0.6)]


def test_subagents_do_not_wait_for_each_other():
    one, other = subagent([Span(2, 3, "x1"), Span(6, 7, "x2")]), subagent([Span(2, 4, "y1"), Span(4, 5, "y2")])
    assert steps([Span(0, 1, "a"), one, other, Span(9, 10, "b")]) == [
        *(("a", (), 0), ("x1", (0,), 1), ("x2", (1,), 3)),
        *(("y1", (0,), 1), ("y2", (3,), 0), ("b", (2, 4), 2)),
    ]


def test_a_call_comes_after_exactly_those_that_had_ended_before_it():
    draw = random.Random(1)
    for _ in range(50):
        times = [(start := draw.uniform(0, 20), start + draw.expovariate(0.5)) for _ in range(15)]
        earlier = []
        for (start, _), after, _ in (found := steps([Span(*each, each) for each in times])):
            earlier.append(set().union(*(earlier[each] | {found[each][0]} for each in after)))
            assert earlier[-1] == {each for each in times if each[1] <= start}


def test_a_session_with_too_many_waits_is_counted(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_WAITS", 8)
    skipped = Counter()
    assert steps_of([Span(n // 3, n // 3 + 0.5, n) for n in range(6)], FileData("f"), skipped) == []
    assert skipped == {"too many calls at once in a session": 6}
