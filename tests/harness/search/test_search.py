import pytest

from harness.search import measure_step
from harness.search.capacity import long_enough
from harness.search.sweep import sweep_rates
from harness.suite.loads import Step
from reports.results import CellResult, Metrics, Requests
from reports.store.records import Finding

SATURATED = [Finding("saturated", "")]


def visit(step, capacity, saturated_rate, alone=1.0, turns=1, warnings=SATURATED):
    """Drives a search over an ideal engine, and returns the rates that it tried."""
    rates = []

    def measure(load, search):
        rates.append(load.rate)
        over = bool(load.rate) and load.rate > capacity
        served = load.rate or {"synchronous": alone, "throughput": saturated_rate}[load.rate_type]
        return CellResult(
            engine="e",
            label="e",
            model="m",
            gpus=0,
            settings={},
            data="d",
            id="i",
            rate_type=load.rate_type,
            hardware="h",
            valid=True,
            slo_met=not over,
            warnings=warnings if over else [],
            requests=Requests(sent=9, succeeded=9),
            metrics=Metrics(
                requests_per_s=served * turns,
                sessions_per_s=served,
                concurrent_users=256,
                peak_concurrency=1 if load.rate and load.rate < alone else 5,
            ),
            unit="sessions" if turns > 1 else "requests",
        )

    measure_step(step, measure)
    return [rate for rate in rates if rate]


@pytest.mark.parametrize("capacity", [1.3, 7.0, 19.9, 20.1, 90.0, 700.0])
def test_capacity_is_bracketed_within_a_tenth_wherever_the_search_starts(capacity):
    rates = visit(Step(rate_type="capacity"), capacity, saturated_rate=20, alone=0.1)
    low, high = max(r for r in rates if r <= capacity), min(r for r in rates if r > capacity)
    assert high / low < 1.1
    assert len(rates) <= (3 if 18 < capacity < 22 else 10)


@pytest.mark.parametrize(
    ("size", "service_s", "lengthened"),
    [({"requests": 20}, 1, (320, None)), ({"duration": 30}, 40, (None, 240)), ({"duration": 30}, 2, (None, 30))],
)
def test_a_probe_is_too_long_to_be_swallowed_as_a_burst(size, service_s, lengthened):
    probe = long_enough(Step(rate_type="constant", rate=40, **size), service_s)
    assert (probe.requests, probe.duration) == lengthened
    assert probe.requests or probe.warmup >= 40 * service_s


def test_an_slo_that_a_lone_request_misses_ends_the_search():
    rates = visit(Step(rate_type="capacity"), capacity=0, saturated_rate=20, alone=5)
    assert [rate < 5 for rate in rates].count(True) == 1


def test_an_slo_on_a_withheld_figure_ends_the_search_soon():
    buffered = [Finding("buffered_stream", "")]
    assert len(visit(Step(rate_type="capacity"), capacity=0, saturated_rate=20, alone=0, warnings=buffered)) == 4


def test_default_rates_stop_once_saturated():
    assert visit(Step(rate_type="constant"), capacity=1.7, saturated_rate=2) == [0.5, 1, 1.5, 2]


def test_engines_of_different_speeds_share_their_sweep_points():
    slow = visit(Step(rate_type="sweep"), capacity=9, saturated_rate=9, alone=1.2)
    fast = visit(Step(rate_type="sweep"), capacity=14, saturated_rate=14, alone=1.7)
    assert (slow, fast) == ([1.5, 2, 3, 4, 6, 8], [2, 3, 4, 6, 8, 12])
    assert sweep_rates(0.1, 400) == [8, 16, 32, 64, 128, 192, 256, 384]
    assert sweep_rates(5, 5.1) == [2, 3, 4]


@pytest.mark.slow
def test_the_bracket_holds_the_known_capacity_of_a_simulated_engine(harness, sim):
    url = sim("--slots 4 --ttft-ms 200 --itl-ms 0")  # four requests every 200 ms
    harness.run(f"--url {url} --data in_out_16_2 --rate-type capacity --requests 32 --slo ttft.p90<350ms")
    [capacity] = harness.results["capacity"]
    assert capacity["low"] <= 20 <= capacity["high"] <= 1.1 * capacity["low"]
    assert capacity["probes"] <= 4


def test_a_hopeless_probe_is_ended_early(harness, sim):
    url = sim("--ttft-ms 100 --itl-ms 0 --slots 2")
    harness.run(f"--url {url} --data in_out_16_2 --rate-type capacity --requests 30 --warmup 0 --slo ttft.p99<50ms")
    assert harness.results["capacity"][0]["low"] is None
    assert any("stopped_early" in harness.codes(cell) and cell["requests"]["sent"] < 30 for cell in harness.cells)


@pytest.mark.parametrize("kind", ["sweep", "capacity"])
def test_a_search_over_sessions_counts_sessions_and_reaches_the_limit_despite_think_time(kind):
    rates = visit(Step(rate_type=kind), capacity=11, saturated_rate=5.5, alone=0.02, turns=3)
    assert rates[0] < 5.5 and any(8 <= rate <= 11 for rate in rates) and any(11 < rate <= 12 for rate in rates)
