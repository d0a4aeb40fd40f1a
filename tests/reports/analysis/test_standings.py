import io
import json
import shlex

import numpy as np
import pytest
from msgspec import structs
from pytest import approx
from rich.console import Console

from reports.analysis.merge import merge
from reports.analysis.ranking.leads import certainty, leaders
from reports.analysis.ranking.standings import standings
from reports.errors import ReportError
from reports.export.markdown import markdown_files
from reports.page import render
from reports.page.grid import opening_baseline
from reports.publish import report
from reports.results import Bottleneck, Metrics
from reports.store.records import Finding
from reports.text.terminal import print_results

PAIRS = {"rate_type": "concurrency", "concurrency": 2}


@pytest.fixture
def engine(make):
    def trials(label, *speeds, starts=(1, 1.01), **changes):
        """A speed on each workload, which each start moves alike."""
        return [
            trial
            for index, speed in enumerate(speeds)
            for trial in make.paced(label, [speed * start for start in starts], data=f"w{index}", **PAIRS | changes)
        ]

    return trials


def in_order(*labels):
    return {"suite": {"engines": [{"label": label} for label in labels]}}


def rows(standing):
    return {row.label: row for row in standing.rows}


def terminal(results):
    console = Console(file=io.StringIO(), width=200)
    print_results(console, results)
    return console.file.getvalue()


def test_rows_are_geometric_means_against_the_first_engine_best_first(make, engine):
    results = make.results(engine("z", 1, 1, 1) + engine("a", 4, 4, 0.5) + engine("m", 0.5, 0.5, 2), **in_order(*"zam"))
    assert [each.metric for each in results.standings] == ["throughput", "latency"]
    for standing in results.standings:
        assert (standing.baseline, standing.workloads, standing.per_gpu, standing.verdict) == ("z", 3, False, "clear")
        assert [(row.label, row.wins) for row in standing.rows] == [("a", 2), ("z", 0), ("m", 1)]
        first = standing.rows[0]
        assert (first.ratio, first.worst, first.best) == approx((2, 0.5, 4)) and first.low <= 2 <= first.high


def test_a_workload_counts_only_if_every_row_is_ranked_on_it(make, engine):
    broken = make.paced("c", [1, 1], data="w1", problems=[Finding("client_bound", "Late.")], **PAIRS)
    results = make.results(engine("a", 1, 1) + engine("b", 2, 8) + engine("c", 1) + broken, **in_order(*"abc"))
    assert (results.standings[0].data, rows(results.standings[0])["b"].ratio) == (["w0"], approx(2))
    assert terminal(results).count("not every engine is ranked. [w1]") == 1


def test_a_heavy_load_does_not_stand_in_for_one_invalid_synchronous_cell(make, engine):
    alone = {"rate_type": "synchronous", "concurrency": 1}
    broken = make.paced("a", [1, 1], data="w1", problems=[Finding("client_bound", "Late.")], **alone)
    trials = engine("a", 1, **alone) + broken + engine("b", 1.2, 1.2, **alone) + engine("a", 1, 1)
    results = make.results(trials + engine("b", 0.2, 0.2), **in_order(*"ab"))
    throughput, latency = results.standings
    assert (throughput.workloads, latency.data, rows(latency)["b"].ratio) == (2, ["w0"], approx(1.2))
    assert "not every engine is ranked. [w1 in latency]" in terminal(results)


@pytest.mark.parametrize(
    "apart", [{"model": "n"}, {"server": {"hardware": "1 x L4"}}, {"settings": {"dummy_weights": 1}}]
)
def test_models_hardware_and_stand_ins_never_share_a_standing(make, engine, apart):
    results = make.results(engine("a", 1) + engine("b", 2) + engine("c", 3, **apart) + engine("d", 4, **apart))
    assert sorted("".join(rows(each)) for each in results.standings) == ["ba", "ba", "dc", "dc"]


def test_unequal_gpu_counts_meet_per_gpu_and_only_in_throughput(make, engine):
    two = {"gpus": 2, "server": {"hardware": "2 x GPU"}}
    trials = engine("one", 1) + engine("two", 1.5, **two) + engine("pair", 3, **two)
    throughput, latency = make.results(trials, **in_order("one", "two", "pair")).standings
    assert (throughput.per_gpu, throughput.hardware) == (True, "GPU")
    assert [(row.label, row.ratio) for row in throughput.rows] == [
        ("pair", approx(1.5)),
        ("one", 1),
        ("two", approx(0.75)),
    ]
    assert (throughput.rows[0].low, throughput.rows[0].high) == approx((1.5, 1.5))
    assert (latency.per_gpu, latency.hardware, [*rows(latency)]) == (False, "2 x GPU", ["pair", "two"])


def test_the_largest_set_of_rivals_comes_first_unless_the_chosen_baseline_is_elsewhere(make, engine):
    few = [each for label in "ab" for each in engine(label, 1, planned_requests=5)]
    results = make.results(few + [each for label in "cde" for each in engine(label, 1)], **in_order(*"abcde"))
    assert [each.baseline for each in results.standings] == ["c", "a", "c", "a"]
    results.run.baseline = "b"
    assert [each.baseline for each in standings(results)] == ["b", "c", "b", "c"]


@pytest.mark.parametrize(
    ("changes", "verdict"), [({"starts": [1]}, "one repeat"), ({"server": {"start_id": "same"}}, "single start")]
)
def test_there_is_no_interval_without_fresh_servers(make, engine, changes, verdict):
    results = make.results(engine("a", 1, 1, 1, **changes) + engine("b", 2, 2.1, 1.9, **changes))
    assert {(row.low, row.high) for row in results.standings[0].rows} == {(None, None)}
    assert results.standings[0].verdict == verdict and "may be noise" in terminal(results).splitlines()[-1]


def test_equal_engines_rarely_get_a_lead_though_a_start_moves_all_its_workloads(make, engine):
    """To count each workload's repeats as independent would give a lead about half of the time."""
    results = make.results([each for label in "ab" for each in engine(label, *[1] * 4, starts=(1, 1, 1))])
    random, leads = np.random.default_rng(0), 0
    for _ in range(300):
        starts = {label: random.lognormal(0, 0.05, 3) for label in "ab"}
        for cell in results.cells:
            rates = starts[cell.label] * random.lognormal(0, 0.01, 3)
            cell.metrics = structs.replace(cell.metrics, output_tokens_per_s=rates.mean())
            for repeat, rate in zip(cell.repeats, rates, strict=True):
                repeat.metrics = Metrics(output_tokens_per_s=rate)
        leads += standings(results)[0].verdict == "clear"
    assert 0 < leads <= 0.07 * 300


def test_the_leader_must_be_clear_of_every_rival(make, engine):
    noisy = engine("c", 1.9, starts=(1.3, 0.7))
    results = make.results(engine("a", 1) + engine("b", 2) + noisy, **in_order(*"abc"))
    assert "b and c are too close to call in throughput, the first 2.00x as fast as a" in terminal(results)
    held = engine("a", 1, warnings=[Finding("batch_limited", "Held.")])
    [standing, _] = make.results(held + engine("b", 2)).standings
    assert standing.verdict == "too close to call" and "held a back" in standing.caveats[0]


def test_a_lead_needs_enough_requests_and_an_interval_that_is_printed_above_1():
    assert certainty(1.003, 2.47, 600, "e2e_ms.p50") == certainty(0.5, 0.998, 600, "e2e_ms.p50") == "too close to call"
    assert certainty(1.2, 2, 6, "output_tokens_per_s") == certainty(1.2, 2, 200, "ttft_ms.p99") == "too few requests"
    assert certainty(1.01, 2, 10, "e2e_ms.p50") == "clear"


def test_unequal_precision_is_said_in_the_sentence_and_in_the_data(make, engine):
    results = make.results(engine("a", 1) + engine("b", 2, settings={"quantization": "fp8"}))
    assert results.standings[0].rows[0].precision == "quantization=fp8"
    assert "b quantization=fp8" in results.standings[0].caveats[0]
    assert "b (quantization=fp8) leads in throughput, 2.00x as fast as a at unequal precision" in terminal(results)


def test_report_takes_another_baseline_and_refuses_an_unknown_one(make, engine, tmp_path, stub_page):
    folder = make.folder(
        engine("a", 1) + engine("b", 2) + engine("c", 1, model="n") + engine("d", 3, model="n"), baseline="a"
    )
    assert report([folder], tmp_path).standings[0].baseline == "a"
    report([tmp_path / "results.json"], tmp_path, baseline="b")
    first, _, other_model, _ = json.loads((tmp_path / "results.json").read_text())["standings"]
    assert (first["baseline"], [row["ratio"] for row in first["rows"]]) == ("b", approx([1, 0.5]))
    assert other_model["caveats"] == ["Where b is not ranked, c is the baseline."]
    with pytest.raises(ReportError, match="Choose from 'a', 'b'"):
        report([folder], tmp_path, baseline="x")


def test_the_terminal_markdown_and_page_give_one_answer_and_each_caveat_once(make, engine):
    shared = {"starts": [1], "warnings": [Finding("unlisted_model", "Reworded.")], "rate_type": "synchronous"}
    results = make.results(
        engine("a", 1, 1, 1, concurrency=1, **shared) + engine("b", 2, 2, 2, concurrency=1, **shared)
    )
    sentence = "b is ahead in latency, 2.00x as fast as a; the gap in latency may be noise."
    [(_, markdown)] = markdown_files(results)
    assert terminal(results).endswith(f"{sentence}\n") and markdown.decode().endswith(f"**{sentence}**\n")
    for text in (terminal(results), markdown.decode(), render(results).partition('<section id="tradeoff"')[0]):
        for once in (
            sentence,
            "One repeat gives",
            "Model not listed",
            "Reworded.",
            "Throughput is not ranked",
        ):
            assert text.count(once) == 1


def test_a_lone_engine_gets_what_its_figures_mean_and_what_to_run_next(make):
    results = make.results(make.paced("vllm", [1], planned_requests=5), suite={"timeout": 300})
    text = terminal(results)
    assert results.standings == [] and "vllm answers a request in 190 ms" in text
    assert "waits 100 ms for the first token (TTFT), gets 100 tokens/s after it" in text
    same = ["--engine", "vllm", "--model", "m", "--data", "in_out_100_10", "--rate-type"]
    assert [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  harness")] == [
        ["run", *same, "throughput"],
        ["run", *same, "capacity", "--slo", "ttft.p95<300ms,tpot.p95<30ms"],
        ["tune", *same, "throughput"],
    ]
    assert "What to run next" in render(results)


@pytest.mark.parametrize(
    ("rates", "claim", "heavier"),
    [
        ({2: 10}, "serves 100 output tokens/s with 2 requests open.", "--concurrency 4,16"),
        ({2: 10, 4: 20}, "serves 200 output tokens/s with 4 requests open.", "--concurrency 8,32"),
        ({2: 10, 4: 10}, "serves up to 100 output tokens/s.", None),
    ],
)
def test_a_lone_engine_has_a_peak_only_if_a_load_filled_it(make, rates, claim, heavier):
    results = make.results(
        [(make.trial(rate_type="concurrency", concurrency=users), make.steady(8, 0.1)) for users in rates]
    )
    for cell in results.cells:
        rate, figures = rates[cell.concurrency], cell.metrics
        figures.peak_concurrency, figures.requests_per_s, figures.output_tokens_per_s = (
            cell.concurrency,
            rate,
            10 * rate,
        )
        cell.reproduce = "harness run --engine vllm"
    text = terminal(results)
    assert claim in text
    assert ("may be able to serve more" in text) == ("Find the most" in text) == bool(heavier)
    assert (heavier or "") in text


def test_a_lone_engine_that_a_setting_held_back_is_told_so_with_the_command_to_try(make):
    results = make.results([(make.trial(rate_type="throughput"), make.steady(8, 0.01))])
    [cell] = results.cells
    cell.bottleneck = Bottleneck(code="batch_cap", evidence="", remedy="Raise it: `--set vllm.max_running=8`.")
    cell.reproduce = "harness run --engine vllm --set max_running=2"
    text = terminal(results)
    assert "Requests waited for a place in the batch" in text
    assert "  harness run --engine vllm --set max_running=2 --set vllm.max_running=8\n" in text
    assert '<code class="flags">--set vllm.max_running=8</code>' in render(results)


def test_the_worst_and_the_best_name_their_workloads(make, engine):
    results = make.results(engine("a", 1, 1, 1) + engine("b", 2, 0.5, 4))
    [(_, markdown)] = markdown_files(results)
    for text in (terminal(results), markdown.decode(), render(results).replace("\u00d7 on", "x on")):
        assert "0.50x on w1" in text and "4.00x on w2" in text


def test_in_a_merge_the_sentence_holds_the_leader_against_a_rival_and_not_its_own_other_run(make, engine):
    first = make.results(engine("a", 2) + engine("b", 1), id="20260101-000000-aaa")
    second = make.results(engine("a", 4), id="20260102-000000-bbb")
    assert "a (run bbb) leads in throughput, 4.00x as fast as b," in terminal(merge([first, second]))
    assert "<h1>a and b on m</h1>" in render(merge([first, second]))


@pytest.mark.parametrize(
    ("speeds", "sentence"),
    [
        ((1, 2, 3, 4), "b-tuned leads in throughput, 2.00x as fast as a-tuned"),
        ((2, 1, 3, 4), "b-tuned leads in throughput, 2.00x as fast as a,"),
        ((1, 6, 2, 3), "a-tuned leads in throughput, 2.00x as fast as b-tuned"),
        ((1, 2, 4, 4.01), "b leads in throughput, 2.00x as fast as a-tuned, and in latency, 2.00x"),
        ((1, 2, 4, 3.99), "b leads in throughput, 2.00x as fast as a-tuned, and in latency, 2.00x"),
        ((4, 4.01, 1, 2), "a leads in throughput, 2.00x as fast as b-tuned, and in latency, 2.00x"),
        ((3.997, 3.998, 3.999, 4), "b-tuned and a-tuned are too close to call in throughput, and in latency."),
        ((1, 3.999, 3.998, 4), "b-tuned and a-tuned are too close to call in throughput, and in latency."),
        ((1, 2, 5, 6, 3, 4), "b-tuned leads in throughput, 1.50x as fast as c-tuned"),
        ((3.99, 4), "a-tuned and a are too close to call in throughput"),
        ((1, 2), "a-tuned leads in throughput, 2.00x as fast as a,"),
    ],
)
def test_after_a_tuning_the_sentence_holds_the_leader_against_a_rival_at_its_best(make, engine, speeds, sentence):
    labels = dict(zip(("a", "a-tuned", "b", "b-tuned", "c", "c-tuned"), speeds, strict=False))
    trials = [trial for label, speed in labels.items() for trial in engine(label, speed)]
    assert sentence in terminal(make.results(trials, **in_order(*labels)))


def test_after_a_tuning_a_chosen_baseline_is_the_rival_at_its_best(make, engine):
    labels = {"a": 1, "a-tuned": 2, "b": 3, "c": 6}
    trials = [trial for label, speed in labels.items() for trial in engine(label, speed)]
    results = make.results(trials, baseline="a", **in_order(*labels))
    assert "c leads in throughput, 3.00x as fast as a-tuned" in terminal(results)
    assert opening_baseline(results) == "a"


def test_a_second_row_gives_an_engine_no_second_chance_of_a_lead(make, engine):
    """A margin that is just clear for an engine with one row is not for the faster of two."""

    def verdicts(**speeds):
        trials = engine("a", 1, starts=(0.98, 1, 1.02))
        for label, speed in speeds.items():
            trials += engine(label.replace("_", "-"), speed, starts=(1, 1.02, 0.98))
        results = make.results(trials)
        return {results.standings[0].verdict, leaders(results.cells)[0].throughput.ratio.verdict}

    assert verdicts(b_tuned=1.058) == {"clear"}
    assert verdicts(b_tuned=1.058, b=1.01) == verdicts(b_tuned=1.01, b=1.058) == {"too close to call"}


def test_what_held_back_an_engines_own_defaults_casts_no_doubt_on_its_lead(make, engine):
    held = engine("b", 1, warnings=[Finding("batch_limited", "Held.")])
    results = make.results(engine("a", 2) + held + engine("b-tuned", 4), **in_order("a", "b", "b-tuned"))
    assert results.standings[0].verdict == leaders(results.cells)[0].throughput.ratio.verdict == "clear"


def test_a_cause_that_recurs_is_given_once_for_each_rival(make):
    def decoding(label, *gaps):
        return [
            (make.trial(label, data=f"w{index}", rate_type="synchronous", concurrency=1), make.steady(20, 1, gap=gap))
            for index, gap in enumerate(gaps)
        ]

    results = make.results(decoding("a", 0.01, 0.01) + decoding("b", 0.02, 0.03) + decoding("c", 0.05, 0.04))
    assert [line.partition(": decode.")[0] for line in terminal(results).splitlines() if "separates" in line] == [
        "What separates a from b (w1, synchronous and 1 more cell)",
        "What separates a from c (w0, synchronous and 1 more cell)",
    ]
