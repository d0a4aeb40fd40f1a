"""Run this file as a program to print the tables in docs/regressions.md."""

import numpy as np
import pytest

from reports.analysis.ranking.leads import ratio
from reports.metrics.ratios import log_ratio, repeat_pairs
from reports.regression.compare import compare
from reports.regression.significance import Sample, decide

PROMPTS = [1, 1.07, 0.95]
SLOWER = [speed / loss for speed, loss in zip(PROMPTS, (1.069, 1.075, 1.072), strict=True)]


def draws(trials, figures, repeats, noise, prompts, slower):
    """For each trial and figure, (new, base) times. A repeat's prompts move both, and `slower` the first figure."""
    random = np.random.default_rng(0)
    shared = random.normal(0, prompts, (trials, figures, 1, repeats))
    times = np.exp(shared + random.normal(0, noise, (trials, figures, 2, repeats)))
    times[:, 0, 0] *= slower
    return times.tolist()


def pairs_of(new, base, paired):
    return list(zip(new, base, strict=True)) if paired else ()


def clear_leads(trials, repeats, prompts, slower=1, paired=True):
    sides = (figures[0] for figures in draws(trials, 1, repeats, 0.02, prompts, slower))
    bounds = (log_ratio(new, base, pairs=pairs_of(new, base, paired)).bounds() for new, base in sides)
    return np.mean([low > 0 or high < 0 for low, high in bounds])


def failed_gates(trials, repeats, prompts, slower=1, paired=True, figures=3, noise=0.02, threshold=0.05):
    def fails(times):
        samples = [Sample(None, "ttft_ms.p50", base, new, pairs=pairs_of(new, base, paired)) for new, base in times]
        return any(change.verdict == "worse" for change in decide(samples, threshold))

    return np.array([fails(times) for times in draws(trials, figures, repeats, noise, prompts, slower)])


@pytest.mark.parametrize("prompts", [0, 0.1])
def test_equal_servers_rarely_get_a_lead_or_fail_the_gate(prompts):
    assert clear_leads(4000, 3, prompts) <= 0.05
    assert failed_gates(2000, 3, prompts, threshold=0).mean() <= 0.05


def test_pairing_costs_the_gate_nothing_and_a_lead_little_where_prompts_do_not_vary():
    paired, unpaired = (failed_gates(400, 3, 0, 1.07, paired) for paired in (True, False))
    assert unpaired.mean() > 0.5 and paired[unpaired].all()
    assert clear_leads(1000, 3, 0, 1.07) >= clear_leads(1000, 3, 0, 1.07, paired=False) - 0.03


def test_pairing_finds_what_the_variation_between_prompts_hides():
    assert clear_leads(400, 5, 0.1, 1.1, paired=False) < 0.3
    assert clear_leads(400, 5, 0.1, 1.1) > 0.8


def selected(make, label, speeds, selections):
    trials = make.paced(label, speeds)
    for (trial, _), selection in zip(trials, selections, strict=True):
        trial.selection = selection
    return trials


@pytest.mark.parametrize("selections", ["xyz", [None] * 3])
def test_a_steady_loss_of_seven_percent_is_a_clear_lead(make, selections):
    old, new = make.results(selected(make, "a", PROMPTS, selections) + selected(make, "b", SLOWER, selections)).cells
    lead = ratio(old, new, "e2e_ms.p50")
    assert lead.verdict == "clear" and 1.05 < lead.low < lead.high < 1.09


@pytest.mark.parametrize(
    ("ours", "theirs", "verdict"),
    [("xyz", "xyz", "worse"), ("xyz", "uvw", "undecided"), ([None] * 3,) * 2 + ("undecided",)],
)
def test_two_runs_are_paired_only_if_they_got_the_same_requests(make, ours, theirs, verdict):
    base, new = make.results(selected(make, "a", PROMPTS, ours)), make.results(selected(make, "a", SLOWER, theirs))
    assert [change.verdict for change in compare(base, new).changes] == [verdict] * 3


def test_repeats_are_paired_by_their_requests_and_each_only_once(make):
    one, other = make.results(selected(make, "a", [1, 2, 4, 5], "xyxz") + selected(make, "b", [2, 1], "yx")).cells
    assert np.allclose(repeat_pairs(one, other, "ttft_ms.p50"), [(100, 100), (50, 50)])


if __name__ == "__main__":
    for repeats in (3, 5):
        for prompts in (0, 0.02, 0.1):
            rates = [
                clear_leads(20000, repeats, prompts),
                *(clear_leads(4000, repeats, prompts, 1.07, paired) for paired in (False, True)),
                failed_gates(10000, repeats, prompts, threshold=0).mean(),
                *(failed_gates(4000, repeats, prompts, 1.1, paired).mean() for paired in (False, True)),
            ]
            print(f"| {repeats} | {prompts:.0%} |", " | ".join(f"{rate:.1%}" for rate in rates), "|")
