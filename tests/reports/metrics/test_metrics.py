import numpy as np
import pytest
from pytest import approx

from reports.errors import ReportError
from reports.metrics import formulas
from reports.metrics.slo import parse_slo
from reports.store.records import Outcome, Series


def test_the_clocks_of_one_request(make):
    m = make.cell([make.row(sent=1, ttft=0.3, gap=0.02, tokens=11, lag=0.005)]).metrics
    assert (m.ttft_ms.p50, m.tpot_ms.p50, m.itl_ms.p50, m.e2e_ms.p50) == approx((300, 20, 20, 500))
    assert (m.ttft_from_due_ms.p50, m.e2e_from_due_ms.p50, m.send_lag_ms.p50) == approx((305, 505, 5))
    assert (m.requests_per_s, m.output_tokens_per_s, m.total_tokens_per_s) == approx((2, 22, 222))


def test_events_of_four_tokens_give_tpot_and_itl_apart(make):
    m = make.cell([make.row(tokens=400, events=0.1 + 0.04 * np.arange(100))]).metrics
    assert (m.tpot_ms.p50, m.itl_ms.p50, m.itl_ms.n) == approx((9.925, 40, 99), rel=1e-3)


def test_a_missing_value_is_none(make):
    m = make.cell([make.row(tokens=1)]).metrics
    assert m.tpot_ms.p50 is m.itl_ms.p50 is m.goodput_per_s is m.joules_per_output_token is None
    empty = make.cell([make.lost()])
    assert empty.metrics.output_tokens_per_s is empty.metrics.ttft_ms.mean is empty.tokens.output is None


def test_warm_up_and_failures_stay_out_of_the_figures(make):
    broken = make.row(2, gap=0.05, outcome=Outcome.FAILED, error=0)
    cell = make.cell([make.row(0, ttft=0.8, gap=0.02, warmup=True), make.row(1), make.lost(1.5), broken, make.row(3)])
    assert (cell.requests.sent, cell.requests.succeeded, cell.requests.failed, cell.tokens.output) == (4, 2, 2, 20)
    assert (cell.metrics.ttft_ms.p99, cell.metrics.itl_ms.p99, cell.metrics.itl_ms.n) == approx((100, 10, 18))
    assert cell.metrics.output_tokens_per_s == approx(20 / 2.19)
    assert cell.errors == {"http: 500": 2}


def test_distributions_agree_with_numpy():
    values = np.random.default_rng(0).lognormal(size=137)
    summary = formulas.distribution(values[:50], np.array([np.nan]), values[50:])
    expected = [137, *1000 * np.array([values.mean(), values.std(), *np.percentile(values, [50, 90, 95, 99])])]
    assert [summary.n, summary.mean, summary.std, summary.p50, summary.p90, summary.p95, summary.p99] == approx(
        expected
    )


def test_repeats_pool(make):
    (cell,) = make.results([(make.trial(), make.steady(1, ttft=0.91)), (make.trial(repeat=1), make.steady(3))]).cells
    assert (cell.requests.sent, cell.metrics.ttft_ms.p50, cell.metrics.ttft_ms.n) == approx((4, 100, 4))
    assert cell.metrics.output_tokens_per_s == approx(40 / (1 + 2.19))
    assert [repeat.metrics.ttft_ms.p50 for repeat in cell.repeats] == approx([910, 100])


@pytest.mark.parametrize("warmup", [False, True])
def test_a_window_counts_the_tokens_that_arrive_in_it(make, warmup):
    stream = make.row(0.9, tokens=40, events=1.05 + np.arange(40) / 10, warmup=warmup)
    assert make.cell([stream], window=(2.0, 4.0)).metrics.output_tokens_per_s == approx(10)


def test_tokens_in_a_window_agree_with_counting_them_one_by_one(make):
    random = np.random.default_rng(1)
    rows = [make.row(0, tokens=3 * n, events=np.sort(random.integers(0, 10, n))) for n in random.integers(0, 30, 200)]
    expected = [3 * sum(3 <= time < 7 for time in row["events"]) for row in rows]
    assert formulas.output_between(make.records(rows), 3, 7) == approx(expected)


@pytest.mark.parametrize(("ttft", "tokens"), [(0.4, 101), (3.9, 3), (4.0, 1)])
@pytest.mark.parametrize("window", [(4.0, 14.0), (5.3, 12.1), (7.95, 16.05)])
def test_the_window_s_edges_do_not_quantise_a_synchronous_rate(make, ttft, tokens, window):
    rows = make.steady(6, every=4, ttft=ttft, tokens=tokens, gap=(4 - ttft) / max(tokens - 1, 1))
    m = make.cell(rows, window=window).metrics
    assert m.requests_per_s == approx(0.25)
    assert m.total_tokens_per_s - m.output_tokens_per_s == approx(25)


@pytest.mark.parametrize("rate", [11, 20, 50])
def test_a_saturated_engine_gets_no_credit_for_its_queue(make, rate):
    m = make.cell(make.queued(rate, 0.1, 10), rate=rate, window=(1.03, 10.0)).metrics
    assert (m.requests_per_s, m.output_tokens_per_s, m.total_tokens_per_s) == approx((10, 100, 1100), rel=0.005)
    assert m.sent_per_s == approx(rate)


def test_waves_of_requests_and_a_faster_drain_do_not_bias_the_rate(make):
    wave = [make.row(0, ttft=0.1, gap=0.1, tokens=100)] * 8
    draining = np.concatenate((10.1 + 0.1 * np.arange(50), 15.01 + 0.01 * np.arange(50)))
    m = make.cell(wave + [make.row(10, tokens=100, events=draining)] * 8, window=(0.0, 15.0)).metrics
    assert (m.requests_per_s, m.total_tokens_per_s) == approx((0.8, 160), rel=0.01)


def test_a_probe_that_was_stopped_is_measured_until_then(make):
    cell = make.cell(make.queued(5, 0.2, 4), rate=5, window=(0.0, 30.0), stopped_early=True)
    assert cell.metrics.requests_per_s == approx(5, rel=0.01)


def test_back_to_back_requests_do_not_overlap(make):
    assert make.cell([make.row(i, events=[i + 1], tokens=1) for i in range(8)]).metrics.peak_concurrency == 1
    assert make.cell(make.steady(8, every=0.07)).metrics.peak_concurrency == 3


def test_an_itl_objective_forbids_bunched_tokens_that_tpot_lets_through(make):
    bunched = [make.row(at, tokens=400, events=at + 0.1 + 0.08 * np.arange(50)) for at in (20, 30)]
    smooth = make.steady(2, every=10, tokens=400)
    assert make.cell(bunched, slo="tpot.p99<20ms").slo_met is True
    assert make.cell(smooth, slo="itl.p99<20ms").slo_met is True
    mixed = make.cell(smooth + bunched, slo="itl.p99<20ms")
    assert (mixed.slo_met, mixed.metrics.slo_attainment) == (False, 0.5)
    # The percentile is of all gaps, as in itl_ms: 98 of the 896 are long.
    assert make.cell(smooth + bunched, slo="itl.p85<20ms").slo_met is True
    assert make.cell([*smooth, make.lost(40, asked_output=400)], slo="itl.p85<20ms").slo_met is False


def test_an_slo_is_timed_from_due_and_failures_miss_it(make):
    rows = [*make.steady(8), make.row(8, lag=0.15), make.lost(9)]
    cell = make.cell(rows, slo="ttft.p50<200ms")
    assert cell.metrics.slo_attainment == approx(0.8)
    assert cell.metrics.goodput_per_s == approx(8 / 8.19)
    one_lost = [*make.steady(199), make.lost(200, Outcome.UNFINISHED)]
    assert make.cell(one_lost, slo="ttft.p99<200ms,tpot.p99<11ms").slo_met is True
    assert make.cell(one_lost, slo="ttft.p99.9<100s").slo_met is False
    assert make.cell(one_lost, slo="ttft.p99<200ms,tpot.p50<9ms").slo_met is False


def test_goodput_in_a_window_is_the_good_share_of_the_rate(make):
    m = make.cell(make.queued(20, 0.1, 10), rate=20, window=(0.0, 10.0), slo="ttft.p99<1s").metrics
    assert (m.slo_attainment, m.goodput_per_s) == approx((0.1, 1), rel=0.01)


def test_slos_are_read_in_seconds():
    assert parse_slo("TTFT.p99.9 < 500ms, e2e.p50<=2.5s") == (("ttft", 99.9, 0.5), ("e2e", 50, 2.5))


@pytest.mark.parametrize("text", ["", "ttft<5ms", "ttft.p99<500", "gap.p99<5ms", "ttft.p101<1s", "ttft.p99<0ms"])
def test_a_bad_slo_is_refused(text):
    with pytest.raises(ReportError, match="SLO"):
        parse_slo(text)


def test_energy_utilisation_preemptions_and_cost(make):
    times = [-1.0, 0.0, 1.0, 2.0, 3.0]
    series = {
        "gpu_joules": Series(times, [5000 + 300 * time for time in times]),
        "gpu_utilisation": Series(times, [0, 0.8, 0.9, 1, 0]),
        "preemptions": Series(times, [7, 9, 10, 12, 20]),
    }
    rows = [make.row(0, ttft=0.02, gap=0.02, tokens=100, ended=2.0, events=np.linspace(0.02, 2, 100))]
    m = make.results([(make.trial(series=series), rows)], price_per_hour=3.6).cells[0].metrics
    assert (m.joules_per_output_token, m.gpu_utilisation, m.preemptions) == approx((6, 0.9, 3))
    assert m.cost_per_million_output_tokens == approx(20)


def test_the_acceptance_rate_pools_the_tokens_drafted_during_the_load(make):
    times, rows = [-1.0, 0.0, 1.0, 2.0], [make.row(0, events=np.linspace(0.1, 1, 10))]

    def trial(repeat, drafted, accepted):
        series = {"draft_tokens": Series(times, drafted), "accepted_tokens": Series(times, accepted)}
        return make.trial(repeat=repeat, series=series), rows

    trials = [trial(0, [0, 50, 60, 99], [0, 50, 59, 98]), trial(1, [0, 0, 30, 30], [0, 0, 0, 0])]
    [cell] = make.results([*trials, trial(2, [5] * 4, [5] * 4)]).cells
    assert [repeat.metrics.acceptance_rate for repeat in cell.repeats] == [0.9, 0, None]
    assert cell.metrics.acceptance_rate == 9 / 40
    assert make.cell(rows).metrics.acceptance_rate is None
