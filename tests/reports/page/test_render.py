import html
import re
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from reports.analysis.ranking import leads
from reports.page import detail, render, styles
from reports.results import Agreement, Capacity, Metrics
from reports.store import run_folder
from reports.store.records import Failure, Finding, Outcome, Series, Skipped
from reports.store.trial_file import read_trial


def section(page, name):
    """A section's words, as a reader without JavaScript gets them."""
    markup = re.search(rf'<(section) id="{name}".*?</\1>|<({name}) .*?</\2>', page, re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", markup)).split())


def sections(page):
    return re.findall(r'<section id="(\w+)"', page)


@pytest.fixture
def duel(results):
    results.cells = [cell for cell in results.cells if (cell.model, cell.data) == ("big", "in_out_128_128")]
    return results


def test_the_answer_gives_the_leader_its_ratio_and_its_interval(duel):
    (standing,) = leads.leaders(duel.cells)
    answer = section(render(duel), "answer")
    for ratio in (standing.throughput.ratio, standing.latency.ratio):
        margin = f"{ratio.value:.2f}\N{MULTIPLICATION SIGN}"
        assert f"vllm leads by {margin} over sglang; 95% interval {ratio.low:.2f} to {ratio.high:.2f}" in answer


def test_equal_engines_are_too_close_to_call(duel, find):
    for load in (1, 4, 16):
        find("sglang", load).metrics = find("vllm", load).metrics
        find("sglang", load).repeats = find("vllm", load).repeats
    answer = section(render(duel), "answer")
    assert answer.count("Too close to call") == 2
    assert "leads" not in answer


def test_one_repeat_names_no_leader(duel):
    for cell in duel.cells:
        cell.repeats, cell.intervals = cell.repeats[:1], {}
    answer = section(render(duel), "answer")
    assert answer.count("One repeat gives no interval") == answer.count("may be noise. Raise") == 1
    assert "leads" not in answer
    assert "95%" not in answer


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"valid": False, "problems": [Finding("client_bound", "The client fell behind.")]}, "The client fell behind."),
        ({"imported_from": "other.json"}, "from other.json, unverified"),
    ],
)
def test_an_unranked_engine_wins_nothing_and_is_explained(duel, payload, change, shown):
    duel.cells = [structs.replace(cell, **change) if cell.label == "vllm" else cell for cell in duel.cells]
    page = render(duel)
    assert "leads" not in section(page, "answer")
    assert shown in section(page, "answer")
    data = payload(page)
    (panel,) = data["panels"]
    places = {place for fronts in panel["fronts"].values() for front in fronts for place in front}
    on_front = {data["cells"][panel["cells"][place]]["style"] for place in places}
    assert [data["styles"][style]["label"] for style in on_front] == ["sglang"]


def test_a_lead_says_who_is_missing_from_it(duel, find):
    duel.cells += [structs.replace(find("vllm", 16), id="third", engine="llmeng", label="llmeng", valid=False)]
    assert "Without llmeng: no valid, comparable cell" in section(render(duel), "answer")


def test_a_larger_layout_is_told_why_its_latency_is_not_ranked(duel, find):
    larger = {"id": "third", "label": "pair", "gpus": 2, "hardware": "2 x Made-up GPU"}
    duel.cells += [structs.replace(find("vllm", 16), **larger)]
    assert "Without pair: latency is ranked only between equal counts" in section(render(duel), "answer")


def test_unequal_gpu_counts_meet_only_per_gpu(duel, payload):
    for cell in duel.cells:
        if cell.label == "vllm":
            cell.gpus, cell.hardware = 2, "2 x Made-up GPU"
    page = render(duel)
    assert re.search(r"sglang leads by \S+ per GPU", section(page, "answer"))
    (panel,) = payload(page)["panels"]
    assert set(panel["fronts"]) == {panel["throughput"]} == {"output_tokens_per_s_per_gpu"}


def test_mishaps_and_stand_ins_are_said_plainly(duel, find):
    duel.complete = False
    duel.run.skipped = [Skipped("tgi", "It needs Docker", "Use --on docker.")]
    duel.failures = [Failure(label="llmeng", model="big", repeat=0, message="It exited.", log_tail="out of memory")]
    find("vllm", 1).warnings = [Finding("dummy_weights", "Random.")]
    find("sglang", 1).warnings = [Finding("simulated", "A simulator.")]
    page = render(duel)
    for text in ("cut short", "1 failed job", "Dummy weights: vllm", "Simulated: sglang"):
        assert text in section(page, "header")
    for text in ("It needs Docker. Use --on docker.", "It exited.", "out of memory"):
        assert text in section(page, "answer")


def test_an_overloaded_capacity_probe_raises_no_alarm(duel, find):
    probe = find("vllm", 16)
    probe.search, probe.valid, probe.problems = "capacity", False, [Finding("stopped_early", "It missed.")]
    page = render(duel)
    assert "invalid" not in section(page, "header")
    assert "1 capacity probe overload" in section(page, "answer")


def test_sections_appear_only_with_their_data(results, records, nights):
    everything = ["answer", "why", "tradeoff", "grid", "cell", "resources", "cells", "setup", "history"]
    assert sections(render(results, records, nights(results))) == everything
    history = nights(results)[:1]
    results.cells = results.cells[:1]
    results.cells[0].metrics.cost_per_million_output_tokens = results.cells[0].metrics.joules_per_output_token = None
    page = render(results, history=history)
    assert sections(page) == ["answer", "cells", "setup"]
    assert len(page) < 100_000, "a page without charts needs no plotly"
    results.cells = []
    assert sections(render(results)) == ["setup"]


def test_capacity_and_agreement(duel):
    where = {"label": "vllm", "model": "big"}
    duel.capacity = [
        Capacity(**where, data="in_out_128_128", hardware="1 x Made-up GPU", gpus=1, slo="s", low=12, high=13, probes=7)
    ]
    duel.agreement = [Agreement(**where, score=0.25, note="They differ.", stands_out=True)]
    text = section(render(duel), "resources")
    assert "between 12 and 13 requests/s" in text
    assert "between 12 and 13 requests/s" in section(render(duel), "answer")
    assert "stands out" in text
    assert "25.0 They differ." in text


def test_a_missing_figure_is_never_zero(duel, find, payload):
    cell = find("vllm", 1)
    cell.metrics, cell.intervals = Metrics(), {}
    page = render(duel)
    assert "concurrency x1 - - - - - - -" in section(page, "cells")
    assert set(next(each for each in payload(page)["cells"] if each["id"] == cell.id)["figures"]) == {None}


def test_a_colour_and_a_marker_for_each_label(find):
    entrants = [("url", "a"), ("url", "b"), ("vllm", "vllm"), ("vllm", "vllm eager"), ("tgi", "tgi")]
    cells = [structs.replace(find("vllm", 1), engine=engine, label=label) for engine, label in entrants]
    a, b, plain, eager, tgi = styles.assign(cells).values()
    assert plain.colour == styles.assign([find("vllm", 1)])["vllm", 1].colour
    assert len({a.colour, b.colour, plain.colour, eager.colour, tgi.colour}) == 5
    assert len({style.shape for style in (a, b, plain, eager, tgi)}) == 5


def test_a_damaged_trial_costs_only_its_own_charts(duel, records, find, tmp_path, payload, caplog):
    damaged = records[find("vllm", 1).id] = tmp_path / "damaged.npz"
    damaged.write_bytes(b"not a zip")
    without = [cell["id"] for cell in payload(render(duel, records))["cells"] if not cell["detail"]]
    assert without == [find("vllm", 1).id]
    assert "damaged.npz" in caplog.text


def test_thinning_keeps_rare_failures_and_spikes(records, find, tmp_path, monkeypatch):
    cell = find("vllm", 4)
    trial, raw = read_trial(records[cell.id])
    raw = replace(raw, outcome=np.where(np.arange(32) == 13, Outcome.FAILED, raw.outcome))
    trial.series = {
        "waiting": Series([sample / 1000 for sample in range(1000)], [9.0 * (sample == 617) for sample in range(1000)])
    }
    monkeypatch.setattr(detail, "MOST_PER_CHART", 8)
    (found,) = detail.details([cell], {cell.id: run_folder.write_trial(tmp_path, trial, raw)})
    timeline, waiting = found["timeline"], found["series"]["waiting"]
    assert len(timeline["number"]) <= 8 == len(waiting["x"])
    assert detail.REQUEST_KINDS[timeline["kind"][timeline["number"].index(14)]] == "failed"
    assert waiting["x"][np.argmax(waiting["y"])] == 0.62


def test_distributions_agree_with_the_repeat_that_they_come_from(records, find):
    cell = find("vllm", 4)
    (found,) = detail.details([cell], records)
    assert set(found["distributions"]) == set(detail.DISTRIBUTIONS)
    for path, curve in found["distributions"].items():
        summary = getattr(cell.repeats[0].metrics, path)
        assert curve["n"] == summary.n
        assert curve["x"][detail.QUANTILES.index(99)] == pytest.approx(summary.p99, rel=1e-4)


def test_a_caveat_is_named_and_the_acceptance_rate_shown(results):
    assert "% of drafted tokens" not in render(results)
    for cell in results.cells:
        cell.metrics.acceptance_rate = 0.6125
        if cell.label == "vllm":
            cell.warnings = [Finding("caveat", "Its kernels are stand-ins.")]
    page = render(results)
    assert "% of drafted tokens" in page and ">61.2<" in page
    assert "leads by" not in page
    assert "Its kernels are stand-ins." in page.partition('id="unranked"')[2].partition("</ul>")[0]


def test_a_lead_carries_its_caveats(duel):
    for cell in duel.cells:
        cell.warnings = [Finding("saturated" if cell.label == "sglang" else "answers_vary", "Doubtful.")]
    answer = section(render(duel), "answer")
    assert answer.count("Latency is not ranked: sglang fell behind") == 1
    assert answer.count("Answers worded differently: vllm") == 1
