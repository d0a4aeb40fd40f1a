import numpy as np
import pytest

from reports.analysis.verdicts import run_failed
from reports.store.records import Failure, Finding, Outcome, Series

SYNCHRONOUS = {"rate_type": "synchronous", "concurrency": 1}


def test_a_sound_cell_has_no_finding_but_its_size(make):
    small, large = make.cell(make.steady(60), rate=1), make.cell(make.steady(500), rate=1)
    assert small.valid and [warning.code for warning in small.warnings] == ["few_samples"]
    assert "p95, p99" in small.warnings[0].message and "p90" not in small.warnings[0].message
    assert large.valid and not large.warnings


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"asked_output": 200}, "wrong_output_length"),
        ({"asked_output": 9}, "wrong_output_length"),
        ({"input_tokens": 101}, "wrong_input_length"),
        ({"estimated": True, "asked_output": 40}, "wrong_output_length"),
        ({"cached_tokens": 16}, "unplanned_cache_hits"),
        ({"cached_tokens": 96, "planned_cached": 32}, "unplanned_cache_hits"),
        ({"events": [], "event_count": 0}, "inconsistent_records"),
    ],
)
def test_unequal_work_is_invalid(make, change, code):
    cell = make.cell(make.steady(**change))
    assert not cell.valid and make.codes(cell.problems) == {code}


@pytest.mark.parametrize(
    ("change", "trial", "warnings"),
    [
        ({"asked_output": 200}, {"ignore_eos": False}, set()),
        ({"asked_input": -1}, {}, set()),
        ({"input_tokens": 101}, {"server": {"form": "text"}}, set()),
        ({"estimated": True, "asked_output": 12}, {}, {"estimated_tokens"}),
        ({"cached_tokens": 24}, {"server": {"template_tokens": 30}}, set()),
        ({"cached_tokens": 64, "planned_cached": 50}, {}, set()),
        ({"cached_tokens": 0, "planned_cached": 50}, {}, {"missed_cache_hits"}),
        ({}, {"server": {"version": "simulated"}}, {"simulated"}),
        ({}, {"client": {"clock_steps": 1}}, {"clock_stepped"}),
        ({"connect_s": 1.0, "lag": 1.0}, {"rate": 1}, {"slow_connect"}),
    ],
)
def test_what_is_normal_or_merely_doubtful_is_valid(make, change, trial, warnings):
    cell = make.cell(make.steady(**change), **trial)
    assert cell.valid and make.codes(cell.warnings) == warnings


def test_hits_come_from_the_server_s_counter_where_usage_has_none(make):
    def with_hits(hits, **series):
        rows = [make.row(-1, warmup=True, planned_cached=50), *make.steady(planned_cached=50)]
        return make.cell(rows, series={"prefix_hit_tokens": Series([-2, 21], [900, 900 + hits]), **series})

    assert with_hits(21 * 50).valid
    assert (with_hits(21 * 50).tokens.cached, with_hits(21 * 50).tokens.planned_cached) == (1000, 1000)
    assert make.codes(with_hits(21 * 96).problems) == {"unplanned_cache_hits"}
    assert make.codes(with_hits(21 * 96, preemptions=Series([0, 21], [0, 9])).warnings) == {"unplanned_cache_hits"}


def test_failures_count_from_the_stated_share(make):
    few = make.cell([*make.steady(99), make.lost(99)])
    assert few.valid and make.codes(few.warnings) == {"failed_requests"}
    many = make.cell([*make.steady(98), make.lost(98), make.lost(99, Outcome.UNFINISHED)])
    assert make.codes(many.problems) == {"failed_requests", "unfinished_requests"}
    assert make.codes(make.cell([]).problems) == {"no_success"}


def test_the_generator_s_invariants_are_checked(make):
    assert "over the cap of 2" in make.cell(make.steady(every=0.05), concurrency=2).problems[0].message
    assert "20 of the 21" in make.cell(make.steady(), planned_requests=21).problems[0].message
    assert "no outcome" in make.cell([*make.steady(), make.row(30, outcome=7)]).problems[0].message


def test_one_invalid_repeat_makes_the_cell_invalid(make):
    died = make.trial(repeat=1, problems=[Finding("engine_died", "It exited.")])
    results = make.results([(make.trial(), make.steady()), (died, make.steady())])
    assert results.cells[0].problems == [Finding("engine_died", "Repeat 2: It exited.")]
    assert run_failed(results)


def test_repeats_on_different_hardware_do_not_pool(make):
    other = make.trial(repeat=1, server={"hardware": "1 x Other"})
    (cell,) = make.results([(make.trial(), make.steady()), (other, make.steady())]).cells
    assert make.codes(cell.problems) == {"mixed_hardware"}


def test_a_client_that_shares_its_cores_is_valid(make):
    lags = np.random.default_rng(0).exponential(0.004, 100)
    client = {"longest_stall_s": 0.08, "read_delay_p99_s": 0.03, "reads": 1000, "merged_reads": 20, "busy_share": 0.2}
    rows = [make.row(index / 5, ttft=0.03, lag=lag) for index, lag in enumerate(lags)]
    assert make.cell(rows, rate=5, client=client).valid
    assert make.cell(rows, client=client, **SYNCHRONOUS).valid


@pytest.mark.parametrize(("ttft", "valid"), [(0.02, False), (2.0, True)])
def test_lag_is_judged_against_the_cell_s_latencies(make, ttft, valid):
    assert make.cell(make.steady(ttft=ttft, lag=0.05), rate=1).valid is valid


@pytest.mark.parametrize(("ttft", "valid"), [(0.05, False), (20, True)])
def test_sending_a_batch_may_take_a_small_part_of_the_run(make, ttft, valid):
    assert make.cell([make.row(i / 1000, ttft=ttft, lag=i / 1000) for i in range(1000)]).valid is valid


def test_a_stalled_or_swamped_client_is_client_bound(make):
    stalled = [make.row(max(due, 3) if due > 2 else due, due=due) for due in np.arange(100) / 10]
    cells = [
        make.cell(stalled, rate=10),
        make.cell(make.steady(lag=0.1), **SYNCHRONOUS),
        make.cell(make.steady(), client={"longest_stall_s": 2.0, "reads": 200, "merged_reads": 1}, rate=1),
        make.cell(make.steady(), client={"clock": "monotonic", "read_delay_p99_s": None, "busy_share": 0.99}),
        make.cell(make.steady(), client={"read_delay_p99_s": 0.06, "busy_share": 1.0, "reads": 9, "merged_reads": 5}),
        make.cell(make.steady(ttft=0.01, lag=0.009), rate=1, slo="ttft.p99<15ms"),
    ]
    assert [make.codes(cell.problems) for cell in cells] == [{"client_bound"}] * len(cells)


@pytest.mark.parametrize(("rate", "saturated"), [(5, False), (9.9, False), (10.1, True), (10.5, True), (40, True)])
def test_a_growing_queue_is_saturation(make, rate, saturated):
    cell = make.cell(make.queued(rate, 0.1, 20), rate=rate, window=(0.0, 20.0))
    assert cell.valid and ("saturated" in make.codes(cell.warnings)) is saturated


@pytest.mark.parametrize(("rate", "saturated"), [(0.5, False), (0.9, False), (1.5, True), (4, True)])
def test_an_engine_that_admits_everything_and_slows_down_is_saturated(make, rate, saturated):
    sends = np.arange(0, 30, 1 / rate)
    events, now = [[] for _ in sends], 0.0
    while any(len(each) < 20 for each in events):  # 20 tokens/s, shared by all running requests
        running = [each for sent, each in zip(sends, events, strict=True) if sent <= now and len(each) < 20]
        now += 0.05 * max(len(running), 0.1)
        for each in running:
            each.append(now)
    rows = [make.row(sent, tokens=21, events=[sent + 0.001, *each]) for sent, each in zip(sends, events, strict=True)]
    assert ("saturated" in make.codes(make.cell(rows, rate=rate, window=(0.0, 30.0)).warnings)) is saturated


def test_a_queue_that_starts_late_is_saturation_and_one_hiccup_is_not(make):
    late = [make.row(sent, ttft=0.1 + max(0, sent - 22)) for sent in np.arange(60) / 2]
    hiccup = [make.row(sent, ttft=0.1 + (30 - sent) * (sent > 26)) for sent in np.arange(60) / 2]
    assert [make.codes(make.cell(rows, rate=2).warnings) for rows in (late, hiccup)] == [{"saturated"}, set()]


def test_an_engine_that_slows_down_with_no_request_waiting_has_no_backlog(make):
    rows = [make.row(2 * n, ttft=ttft) for n, ttft in enumerate([0.44, 0.44, 0.55, 0.6, 0.7, 1.0])]
    assert "saturated" not in make.codes(make.cell(rows, rate=0.5).warnings)


def test_first_tokens_that_all_come_after_the_window_are_saturation(make):
    rows = [make.row(-1, ttft=1.5, warmup=True), *(make.row(sent, ttft=30 - sent) for sent in range(8))]
    assert make.codes(make.cell(rows, rate=1, window=(0.0, 8.0)).warnings) == {"saturated"}


def test_a_window_without_a_token_is_invalid_and_has_no_throughput(make):
    cell = make.cell([make.row(-1, warmup=True), make.row(1, ttft=20)], window=(0.0, 8.0))
    assert make.codes(cell.problems) == {"empty_window"}
    assert cell.metrics.output_tokens_per_s is cell.metrics.requests_per_s is cell.metrics.total_tokens_per_s is None


def test_a_random_burst_is_not_saturation(make):
    rows = [make.row(sent, ttft=0.1 + sent / 20) for sent in range(30)]
    assert "saturated" in make.codes(make.cell(rows, rate=1).warnings)
    assert "saturated" not in make.codes(make.cell(rows, rate=1, rate_type="poisson").warnings)


def test_long_requests_that_fill_the_engine_are_a_short_window_and_no_saturation(make):
    cell = make.cell(make.steady(30, gap=0.1, tokens=400), rate=1, window=(0.0, 30.0))
    assert cell.metrics.output_tokens_per_s is cell.metrics.requests_per_s is None
    assert make.codes(cell.warnings) == {"short_window"}


def probe(make, rate, rows=None, **changes):
    return make.trial(rate=rate, search="capacity", **changes), rows or make.queued(rate, 0.1, 10)


def test_capacity_is_a_bracket_and_overload_is_no_failure(make):
    stopped = [*make.steady(5), make.lost(6, Outcome.UNFINISHED), make.lost(7)]
    probes = [probe(make, 8), probe(make, 9.5), probe(make, 10.5), probe(make, 20, stopped, stopped_early=True)]
    results = make.results(probes, slo="ttft.p99<2s")
    (capacity,) = results.capacity
    assert (capacity.low, capacity.high, capacity.probes) == (9.5, 10.5, 4)
    assert "backlog" in capacity.note
    assert [cell.slo_met for cell in results.cells if not cell.valid] == [False]
    assert not run_failed(results)
    results.failures = [Failure(label="b", model="m", repeat=0, message="no start")]
    assert run_failed(results)


def test_a_client_bound_probe_sets_no_bound_and_says_so(make):
    results = make.results([probe(make, 8), probe(make, 9, make.steady(lag=3))], slo="ttft.p99<2s")
    assert (results.capacity[0].low, results.capacity[0].high) == (8, None)
    assert "client_bound" in results.capacity[0].note and run_failed(results)


def test_a_search_in_which_every_probe_fails_is_a_failure(make):
    assert run_failed(make.results([probe(make, rate, [make.lost()]) for rate in (1, 2)], slo="ttft.p99<2s"))


@pytest.mark.parametrize("on", ["local", "url"])
def test_the_remedy_for_cache_hits_names_only_what_the_user_can_set(make, on):
    (problem,) = make.cell(make.steady(cached_tokens=50), server={"on": on}).problems
    assert ("--restart" in problem.message) == ("prefix_cache=false" in problem.message) == (on == "local")


@pytest.mark.parametrize("code", ["rows_reused", "cache_unverified"])
@pytest.mark.parametrize(("cached", "valid"), [(-1, False), (48, False), (0, True)])
def test_a_stored_warning_of_a_warm_cache_withholds_the_figures_unless_no_hits_were_seen(make, code, cached, valid):
    rows = make.steady(cached_tokens=cached, planned_cached=50)
    cell = make.cell(rows, warnings=[Finding(code, "Seen.")])
    assert cell.valid == valid
    assert code in make.codes(cell.warnings if valid else cell.problems)
