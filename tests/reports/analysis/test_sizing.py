import pytest
from pytest import approx

from reports.analysis.capacity import sized
from reports.errors import ReportError
from reports.publish import report
from reports.text.conclusions import describe_capacity

SLO = "ttft.p90<200ms"


def search(make, *rates):
    """Each request takes 0.25 s, one at a time."""
    return [(make.trial(rate=rate, search="capacity"), make.queued(rate, 0.25, 20)) for rate in rates]


def test_a_peak_gives_servers_and_their_cost_and_an_overloaded_probe_has_none(make):
    results = make.results(search(make, 2, 8), slo=SLO, price_per_hour=3.6, peak=4.5)
    (found,), (met, overloaded) = results.capacity, sorted(results.cells, key=lambda cell: cell.rate)
    assert (found.low, found.servers, found.cost_per_hour) == (2, 3, 10.8)
    assert found.cost_per_million_output_tokens == met.metrics.cost_per_million_output_tokens == approx(50, rel=0.02)
    assert overloaded.metrics.output_tokens_per_s
    assert {each.metrics.cost_per_million_output_tokens for each in (overloaded, *overloaded.repeats)} == {None}
    assert "A peak of 4.5 requests/s needs 3 servers, at 10.80 an hour" in describe_capacity(found)
    assert "for evenly spaced arrivals" in describe_capacity(found)
    found.arrivals = "poisson"
    assert "evenly" not in describe_capacity(found)


@pytest.mark.parametrize(("low", "peak", "servers"), [(0.7, 2.1, 3), (0.7, 2.11, 4), (9, 1e-12, 1), (None, 5, None)])
def test_servers_are_rounded_up_but_not_by_floating_point(make, low, peak, servers):
    (found,) = make.results(search(make, 2), slo=SLO).capacity
    found.low = low
    assert [(each.servers, each.cost_per_hour) for each in sized([found], peak)] == [(servers, None)]


def test_a_report_can_be_sized_anew_and_each_run_keeps_its_price(make, tmp_path, stub_page):
    folders = [make.folder(search(make, 2), tmp_path / f"{price}", slo=SLO, price_per_hour=price) for price in (1, 5)]
    assert [each.cost_per_hour for each in report(folders, tmp_path / "out", peak=20).capacity] == [10, 50]
    with pytest.raises(ReportError, match="no capacity search"):
        report([make.folder(make.paced("a", [1]))], tmp_path / "other", peak=20)
