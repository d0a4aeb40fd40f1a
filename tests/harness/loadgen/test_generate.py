"""When requests leave, and which are counted. Bounds hold on a busy machine; benchmarks/ has the tight ones."""

import json

import numpy as np
import pytest

from harness.loadgen.generate import generate
from harness.loadgen.spec import LoadError
from reports.metrics import sessions
from reports.store.records import Check, Outcome
from workloads.catalog import open_workload
from workloads.parse import parse_data
from workloads.request import History, Load, PromptForm, Request, Selection


def peak_open(records):
    return max(((records.sent <= time) & (time < records.ended)).sum() for time in records.sent)


def test_times_are_those_of_the_server(sim, send):
    server = sim("--ttft-ms 60 --itl-ms 100")
    observed = send(server.target(), tokens=3, rate=25, requests=15)
    records, truth = observed.records, server.truth()["requests"]
    for name, times in (("arrived", records.sent), ("first", records.events[::3]), ("last", records.events[2::3])):
        errors = np.sort(times) + observed.origin - sorted(row[name] for row in truth)
        assert abs(np.median(errors)) < 0.02


def test_due_times_are_absolute_and_a_slow_server_does_not_move_them(sim, send):
    records = send(sim("--gather 200 --itl-ms 0").target(), rate=400, requests=200, workers=2).records
    assert records.due == pytest.approx(np.arange(200) / 400, abs=1e-6)
    assert (records.sent >= records.due).all() and np.median(records.sent - records.due) < 0.1
    assert (records.outcome == Outcome.SUCCEEDED).all() and peak_open(records) == 200


@pytest.mark.parametrize("workers", [1, 3])
def test_a_slot_refills_at_once_and_the_cap_holds(sim, send, workers):
    server = sim("--ttft-ms 30 --itl-ms 1 --fault slow --fault-share 0.25")
    records = send(server.target(), concurrency=4, requests=24, workers=workers).records
    assert peak_open(records) == server.truth()["peak_open"] == 4
    refills = records.due > 0
    assert refills.sum() == 20 and np.isin(records.due[refills], records.ended).all()
    assert np.median(records.sent - records.due) < 0.1


def test_one_at_a_time(sim, send):
    assert peak_open(send(sim("--ttft-ms 1").target(), concurrency=1, requests=8, workers=4).records) == 1


@pytest.mark.parametrize("load", [{}, {"rate": 100}, {"concurrency": 3}])
def test_with_a_count_the_warm_up_ends_first(sim, send, load):
    observed = send(sim().target(), requests=5, warmup=2, **load)
    records = observed.records
    assert list(records.warmup) == [True] * 2 + [False] * 5 and observed.window is None
    assert records.ended[:2].max() < records.sent[2:].min()


def test_an_open_loop_flows_into_its_window_and_drains(sim, send):
    observed = send(sim("--ttft-ms 20 --itl-ms 20").target(), rate=20, warmup=8, duration_s=0.5)
    records = observed.records
    assert observed.window == pytest.approx((0.4, 0.9)) and records.due == pytest.approx(np.arange(18) / 20)
    assert (records.outcome == Outcome.SUCCEEDED).all() and records.ended.max() > 0.9 and not observed.held_load


def test_an_open_loop_is_held_until_requests_longer_than_its_window_have_ended(sim, send):
    observed = send(sim("--itl-ms 200").target(), rate=20, duration_s=0.2)
    records, (start, end) = observed.records, observed.window
    assert observed.held_load and list(records.session[~records.warmup]) == [0, 1, 2, 3]
    assert start == 0 and end >= records.ended[~records.warmup].max() > records.due.max() - 0.5 > 0.2


def test_an_overloaded_open_loop_is_not_held_for_as_long_as_its_backlog_lasts(sim, send, monkeypatch):
    monkeypatch.setattr("harness.loadgen.parent.window._SPARE_S", 0)
    monkeypatch.setattr("harness.loadgen.parent.window._GRACE_S", 0)
    observed = send(sim("--slots 1 --ttft-ms 150 --itl-ms 0").target(), rate=100, duration_s=0.2)
    records, measured = observed.records, ~observed.records.warmup
    assert (records.outcome[measured] == Outcome.SUCCEEDED).all() and measured.sum() == 20
    assert records.due.max() < records.ended[measured].max() - 0.5 and not observed.held_load


def test_a_closed_loops_window_is_a_whole_number_of_rounds(sim, send):
    observed = send(sim("--itl-ms 100").target(), concurrency=2, warmup=3, duration_s=0.1)
    records, (start, end) = observed.records, observed.window
    assert start == pytest.approx(records.sent[3]) and end > start + 0.3 and np.isclose(records.ended, end).any()
    assert len(records.due) == 5 and (records.outcome == Outcome.SUCCEEDED).all()


def test_what_outlasts_the_drain_is_unfinished(sim, send):
    records = send(sim().target(drain_s=0.5), tokens=100_000, concurrency=2, duration_s=0.3).records
    assert list(records.outcome) == [Outcome.UNFINISHED] * 2
    assert records.estimated.all() and (records.output_tokens > 0).all() and (records.ended >= 0.8).all()


def test_a_trace_that_ends_early_ends_the_window(sim, send):
    observed = send(sim().target(), arrivals=iter([5.0, 5.0, 5.1]), duration_s=600)
    assert observed.records.due == pytest.approx([0, 0, 0.1]) and observed.window[1] < 60


@pytest.mark.parametrize("load", [{"rate": 50}, {"concurrency": 2}])
def test_a_turn_follows_the_last_ones_end_and_the_think_time(sim, send, load):
    def conversation(index):
        return tuple(Request([index, turn], 2, 3, think_s=think) for turn, think in enumerate([0, 0.1, 0]))

    records = send(sim().target(), source=conversation, requests=3, **load).records
    due, ended = records.due.reshape(3, 3), records.ended.reshape(3, 3)
    assert due[:, 1:] - ended[:, :2] == pytest.approx(np.tile([0.1, 0], (3, 1)))
    assert (records.sent >= records.due).all() and (records.outcome == Outcome.SUCCEEDED).all()


@pytest.mark.parametrize("load", [{"rate": 50}, {"concurrency": 1}])
def test_a_request_waits_for_those_that_it_names_and_the_others_overlap(sim, send, load):
    start = History(None, [7, 8])
    graph = (
        Request([1], 1, 2),
        Request([2], 1, 2, after=()),
        Request([3], 3, 40, think_s=0.05, after=(0, 1), history=start),
        Request([4], 3, 2, think_s=0.05, after=(0, 1), history=start),
        Request([5], 4, 2, after=(2, 3), history=History(start, [9])),
    )
    records = send(sim().target(), source=lambda index: graph, requests=2, **load).records
    due, ended = records.due.reshape(2, 5), records.ended.reshape(2, 5)
    assert (due[:, 0] == due[:, 1]).all() and (due[:, 2] == due[:, 3]).all()
    assert due[:, 2] == pytest.approx(ended[:, :2].max(1) + 0.05, abs=0.005)
    assert due[:, 4] == pytest.approx(ended[:, 2:4].max(1), abs=0.005)
    assert list(records.input_tokens) == [1, 1, 3, 3, 4] * 2
    assert sessions.longest_think_s(records) == pytest.approx(0.05, abs=0.005)
    assert "rate" in load or due[1, 0] == ended[0, 4]


@pytest.mark.parametrize(
    "load", [{"rate": 20, "duration_s": 0.1}, {"rate": 20, "requests": 2}, {"concurrency": 2, "duration_s": 0.1}]
)
def test_sessions_are_measured_whole_while_later_ones_hold_the_load(sim, send, load):
    turns = (Request([1], 1, 2), Request([2], 1, 2, think_s=0.4))
    observed = send(sim().target(), source=lambda index: turns, think_s=0.4, warmup=2, **load)
    records, measured = observed.records, ~observed.records.warmup
    assert list(records.session[measured]) == [2, 2, 3, 3] and (records.outcome[measured] == Outcome.SUCCEEDED).all()
    assert observed.held_load and records.session.max() > 3 and observed.window[1] - observed.window[0] > 0.4


def test_the_watcher_sees_limits_missed_and_ends_the_load(sim, send):
    seen = []

    def watch(progress):
        seen.append(progress)
        return progress.over_limit["ttft"] >= 3

    limits = {"ttft": 0.05, "e2e": 600}
    observed = send(sim("--ttft-ms 600000").target(), rate=20, requests=100_000, limits=limits, watch=watch)
    assert observed.stopped and seen[-1].sent >= 3 and seen[-1].over_limit["e2e"] == 0
    assert 3 <= len(observed.records.due) < 1000 and (observed.records.outcome == Outcome.UNFINISHED).all()


def test_bodies_are_built_a_bounded_distance_ahead(sim, send):
    built = []

    def source(index):
        built.append(index)
        return (Request([index], 1, 2),)

    observed = send(sim().target(), source=source, rate=10, duration_s=3600, watch=lambda progress: progress.sent > 0)
    assert len(built) <= len(observed.records.due) + 30


def test_the_requests_do_not_depend_on_the_number_of_workers(sim, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"question {n}", "output_tokens": 2}) + "\n" for n in range(30)))
    workload, load = (
        open_workload(parse_data(str(prompts)), None, None),
        Load(rate_type="poisson", rate=200, requests=20),
    )
    seen = []
    for workers in (1, 3):
        log = tmp_path / f"{workers}.log"
        observed = generate(
            sim("--log", log).target(), workload, PromptForm("text"), Selection(1, "s"), load, workers=workers
        )
        assert observed.client.workers == workers
        bodies = sorted(json.dumps(json.loads(line)["body"]) for line in log.read_text().splitlines())
        seen.append((bodies, list(observed.records.due.round(6))))
    assert seen[0] == seen[1] and len(set(seen[0][0])) == 20


def test_a_load_without_an_end_is_refused(sim, send):
    with pytest.raises(LoadError, match="all at once"):
        send(sim().target(), duration_s=1)


def test_replies_to_tools_and_schemas_are_checked_after_the_load(sim, send):
    messages = [{"role": "user", "content": "one two three"}]
    tools = [{"type": "function", "function": {"name": "ls"}}]
    turns = (
        Request(messages, None, 3, tools=tools),
        Request(messages, None, 3, shared_tokens=1, likely_tokens=2, tools=tools, tool_choice="required"),
        Request(messages, None, 3, response_format={"type": "json_object"}),
    )
    observed = send(sim().target(), source=lambda index: turns, concurrency=1, requests=1, warmup=1)
    records = observed.records
    assert list(records.tool_call[3:]) == [Check.NOT_COUNTED, Check.INVALID, -1]
    assert list(records.json_reply[3:]) == [-1, -1, Check.INVALID]
    assert observed.invalid_replies == {"cut off at the length limit": 2}
    assert list(records.planned_cached[3:]) == [0, records.input_tokens[4] - 1, 0]
