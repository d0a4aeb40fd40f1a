"""Throughput and capacity against their true values, on records from models of an engine in virtual time."""

import heapq
import json

import pytest
from msgspec import structs
from pytest import approx

from reports.export.vllm import vllm_files
from reports.store.cell_names import describe_load
from reports.store.records import UNKNOWN
from reports.text.conclusions import describe_capacity

DATA = "in_out_100_10:turns=3:think=20"


@pytest.mark.parametrize("warmup", [0, 1])
@pytest.mark.parametrize("duration", [1.5, 3.4, 7.0])
@pytest.mark.parametrize(("ttft", "gap"), [(0.02, 0.005), (1.2, 0.002)])
def test_a_closed_loop_gives_its_true_throughput_wherever_its_window_ends(make, ttft, gap, duration, warmup):
    latency = ttft + 511 * gap
    rounds = range(-warmup, int(duration / latency) + 1)
    rows = [make.row(n * latency, ttft, gap, 512, warmup=n < 0) for n in rounds for _ in range(4)]
    cell = make.cell(rows, rate_type="concurrency", concurrency=4, window=(0.0, duration))
    assert cell.metrics.output_tokens_per_s == approx(4 * 512 / latency, rel=0.002)
    assert cell.metrics.concurrent_users == approx(4, rel=0.002) and not make.codes(cell.warnings)


def test_a_closed_loop_without_a_whole_round_has_no_throughput(make):
    rows = [make.row(sent, ttft=3, gap=0.1, warmup=sent < 0) for sent in (-3.9, -3, -2, -1, 0, 0.9)]
    cell = make.cell(rows, rate_type="concurrency", concurrency=4, window=(0.0, 1.0))
    assert cell.metrics.output_tokens_per_s is None and make.codes(cell.warnings) == {"short_window"}


def test_an_open_loops_ramp_is_left_out(make):
    cell = make.cell(make.steady(60, 0.5, gap=0.1, tokens=150), rate=2, window=(0.0, 30.0))
    assert cell.metrics.output_tokens_per_s == approx(300, rel=0.01) and not make.codes(cell.warnings)


def conversations(make, rate, think, measured, until, slots=1000, numbered=True):
    """Sessions of three turns into an engine whose slots take 0.5 s a request. Nothing is sent after `until`."""
    due, free, rows = [(index / rate, index, 0) for index in range(int(until * rate))], [0.0] * slots, {}
    while due and due[0][0] < until:
        sent, index, turn = heapq.heappop(due)
        start = max(sent, heapq.heappop(free))
        row = rows[index, turn] = make.row(
            sent,
            ttft=start - sent + 0.05,
            gap=0.05,
            session=index if numbered else UNKNOWN,
            warmup=not measured[0] <= index / rate < measured[1],
            asked_input=100 + 110 * turn,
            input_tokens=100 + 110 * turn,
            planned_cached=turn and 110 * turn - 10,
        )
        heapq.heappush(free, row["ended"])
        if turn < 2:
            heapq.heappush(due, (row["ended"] + think, index, turn + 1))
    return [rows[key] for key in sorted(rows)]


def held(make, rate, think, slots=1000):
    start = 2 * think + 1
    end = start + 5 + 2 * think + 1.5
    load = {"rate": rate, "unit": "sessions", "data": DATA, "search": "capacity"}
    rows = conversations(make, rate, think, (start, start + 5), end, slots)
    return make.trial(window=(start, end), held_load=True, **load), rows


@pytest.mark.parametrize("think", [0, 2, 20])
def test_three_turns_at_ten_sessions_a_second_are_thirty_requests(make, think):
    results = make.results([held(make, 10, think)])
    [cell], [(_, exported)] = results.cells, vllm_files(results)
    metrics = cell.metrics
    assert (metrics.requests_per_s, metrics.sent_per_s, metrics.sessions_per_s) == approx((30, 30, 10), rel=0.02)
    assert metrics.concurrent_users == approx(10 * (2 * think + 1.5), rel=0.02)
    assert describe_load(cell) == "constant 10 sessions/s" and json.loads(exported)["request_rate"] == approx(30)


def test_capacity_is_that_of_the_steady_state_and_has_its_unit(make):
    probes = [held(make, rate, 20, slots=16) for rate in (10, 12, 28)]  # 16 slots serve 10.67 sessions/s
    [capacity] = make.results(probes, slo="ttft.p95<500ms").capacity
    assert (capacity.low, capacity.high, capacity.unit) == (10, 12, "sessions")
    assert (capacity.requests_per_s, capacity.concurrent_users) == approx((30, 415), rel=0.02)
    assert describe_capacity(capacity).startswith("between 10 and 12 sessions/s. At 10 sessions/s it served 30.0 req")
    assert "2.5 sessions/s for each of its 4 GPUs" in describe_capacity(structs.replace(capacity, gpus=4))


@pytest.mark.parametrize("data", ["in_out_100_10:turns=3", "chats.json"])
def test_a_version_1_run_of_sessions_gets_its_unit(make, data):
    rows = conversations(make, 10, 0, (2, 12), 12, numbered=False)
    trial = make.trial(rate=10, duration_s=10, data=data, search="capacity", window=(2.0, 12.0))
    [capacity] = make.results([(trial, rows)], slo="ttft.p95<500ms").capacity
    assert (capacity.low, capacity.unit, capacity.requests_per_s) == (10, "sessions", approx(30, rel=0.02))


@pytest.mark.parametrize("duration", [5, 30])
def test_a_version_1_probe_that_ended_before_the_last_turns_sets_no_capacity(make, duration):
    rows = conversations(make, 12, 20, (1, 1 + duration), 1 + duration, slots=16, numbered=False)
    trial = make.trial(rate=12, duration_s=duration, data=DATA, search="capacity", window=(1.0, 1.0 + duration))
    results = make.results([(trial, rows)], slo="ttft.p95<500ms")
    assert results.cells[0].slo_met and results.cells[0].metrics.requests_per_s is None
    assert (results.capacity[0].low, results.capacity[0].unit) == (None, "sessions")


def test_loads_and_searches_that_differ_in_warm_up_or_burstiness_stay_apart(make):
    changes = [{}, {"warmup": 0}, {"rate_type": "poisson", "burstiness": 0.5}]
    trials = [(make.trial(rate=1, search="capacity", **change), make.steady()) for change in changes]
    results = make.results(trials, slo="ttft.p95<500ms")
    names = {"constant 1 req/s", "constant 1 req/s, warm-up 0", "poisson 1 req/s, burstiness 0.5"}
    assert set(map(describe_load, results.cells)) == names
    assert {each.arrivals for each in results.capacity} == {"", "warm-up 0", "poisson, burstiness 0.5"}
