"""A limit that the harness set, or a figure that it could not see, never passes as the engine's limit."""

import pytest

from reports.analysis.capacity import capacities
from reports.analysis.ranking.leads import ratio
from reports.store.records import Finding
from reports.text.conclusions import describe_capacity

CAP_OF_FOUR = {"effective_settings": {"max_running": 4}}


def in_batches(make, size, gap=0.01):
    """Sixteen requests at once, which the engine serves `size` at a time."""
    return [make.row(ttft=0.01 + index // size * 20 * gap, gap=gap, tokens=20) for index in range(16)]


@pytest.mark.parametrize(
    ("size", "header", "limited"),
    [
        pytest.param(4, {}, True, id="at our cap"),
        pytest.param(2, {}, False, id="the KV cache was full first"),
        pytest.param(16, {}, False, id="nothing waited"),
        pytest.param(4, {"settings": {"max_running": 4}}, False, id="the user's cap"),
        pytest.param(4, {"engine": "url"}, False, id="the server's own cap"),
    ],
)
def test_the_harnesss_batch_size_gives_no_rival_a_lead(make, size, header, limited):
    held = make.cell(in_batches(make, size), server=CAP_OF_FOUR, **header)
    assert ("batch_limited" in make.codes(held.warnings)) == limited
    faster, slower = (make.cell(in_batches(make, 16, gap), label="b") for gap in (0.005, 0.1))
    assert ratio(faster, held, "output_tokens_per_s").verdict == ("too close to call" if limited else "one repeat")
    assert ratio(held, slower, "output_tokens_per_s").verdict == "one repeat"


@pytest.mark.parametrize(("tpot", "answer"), [("30ms", "at least 1 requests/s. At 9"), ("7ms", "between 1 and 9")])
def test_it_bounds_no_capacity_unless_a_larger_batch_could_not_help(make, tpot, answer):
    slo = f"ttft.p90<200ms,tpot.p90<{tpot}"
    loads = {1: make.steady(gap=0.005), 9: in_batches(make, 4)}
    probes = [make.cell(rows, slo, rate=rate, search="capacity", server=CAP_OF_FOUR) for rate, rows in loads.items()]
    for probe in probes:
        probe.run_id = ""
    assert describe_capacity(*capacities(probes, slo)).startswith(answer)


@pytest.mark.parametrize("fault", ["buffered", "failing"])
def test_a_capacity_is_unknown_if_no_probe_showed_the_slos_figure(make, fault):
    slo = "tpot.p90<30ms"
    rows = make.steady(gap=0, tokens=40) if fault == "buffered" else [make.lost(sent) for sent in range(20)]
    problems = [] if fault == "buffered" else [Finding("all_failed", "")]
    probes = [make.cell(rows, slo, rate=rate, search="capacity", problems=problems) for rate in (4, 2)]
    probes.append(make.cell(make.steady(), slo, rate=1, search="capacity"))
    for probe in probes:
        probe.run_id = ""
    assert describe_capacity(*capacities(probes[:2], slo)).startswith("unknown. The SLO could not be judged")
    assert describe_capacity(*capacities(probes, slo)) == "between 1 and 2 requests/s."
