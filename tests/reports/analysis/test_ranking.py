import io
import shlex

import pytest
from pytest import approx
from rich.console import Console
from scipy import stats

from reports.analysis.comparability import unranked_reasons
from reports.analysis.ranking import leads
from reports.analysis.ranking.caveats import precision_notes
from reports.analysis.ranking.leads import leaders, pareto_front, ratio
from reports.regression.nightly.job import add_night
from reports.store.records import Finding
from reports.text.terminal import cell_line, print_results

PAIRS = {"rate_type": "concurrency", "concurrency": 2}


def test_intervals_are_student_s_across_repeats(make):
    (cell,) = make.results(make.paced("a", [1, 1.1, 0.9])).cells
    values = [100, 100 / 1.1, 100 / 0.9]
    interval = cell.intervals["ttft_ms.p50"]
    assert (interval.low, interval.high) == approx(stats.t.interval(0.95, 2, sum(values) / 3, stats.sem(values)))
    assert interval.repeats == 3 and not interval.single_start
    (shared,) = make.results(make.paced("a", [1, 1.1], server={"start_id": "one"})).cells
    assert shared.intervals["output_tokens_per_s"].single_start
    assert make.results(make.paced("a", [1])).cells[0].intervals == {}


@pytest.mark.parametrize(
    ("slow", "fast", "verdict"),
    [
        ([1, 1.02, 0.98], [1.5, 1.53, 1.47], "clear"),
        ([1, 1.5, 0.7], [1.5, 2.25, 1.05], "clear"),
        ([1, 1.5, 0.7], [2.25, 1.05, 1.5], "too close to call"),
        ([1], [1.5], "one repeat"),
    ],
)
def test_the_leader_its_ratio_and_how_sure_that_is(make, slow, fast, verdict):
    (standing,) = leaders(make.results(make.paced("slow", slow, **PAIRS) + make.paced("fast", fast, **PAIRS)).cells)
    for lead in (standing.latency, standing.throughput):
        assert [cell.label for cell in lead.ranked] == ["fast", "slow"]
        assert (lead.ratio.value, lead.ratio.verdict) == (approx(1.5), verdict)


@pytest.mark.parametrize(
    "difference",
    [
        {"model": "other"},
        {"data_digest": "x"},
        {"concurrency": 2},
        {"duration_s": 9},
        {"server": {"hardware": "CPU"}},
        {"planned_requests": 99},
        {"settings": {"dummy_weights": True}},
        {"server": {"version": "simulated"}},
    ],
)
def test_unlike_or_invalid_cells_are_not_ranked(make, difference):
    cells = make.results(make.paced("a", [1]) + make.paced("b", [2], **difference)).cells
    assert ratio(*cells, "ttft_ms.p50") is None
    assert not any(standing.latency or standing.throughput for standing in leaders(cells))


def test_unequal_gpu_counts_are_ranked_per_gpu_only(make):
    two = make.paced("two", [1.5, 1.5], gpus=2, server={"hardware": "2 x GPU"}, **PAIRS)
    (standing,) = leaders(make.results(make.paced("one", [1, 1], **PAIRS) + two).cells)
    assert standing.latency is None and standing.throughput.ranked[0].label == "one"
    margin = standing.throughput.ratio
    assert margin.per_gpu and (margin.low, margin.value, margin.high) == approx((4 / 3,) * 3)


def test_nobody_leads_in_throughput_below_saturation(make):
    def standing(rate):
        trials = [(make.trial(name, rate=rate), make.queued(rate, s, 10)) for name, s in (("a", 0.1), ("b", 0.05))]
        return leaders(make.results(trials).cells)[0]

    assert standing(5).throughput is None and standing(5).latency.ranked[0].label == "b"
    assert standing(40).throughput.ratio.value == approx(2)


def test_a_chat_template_on_one_engine_is_unequal_work(make):
    def served(count, extra):
        return [make.row(index, asked_input=-1, input_tokens=100 + 50 * index + extra) for index in range(count)]

    trials = [(make.trial("a"), served(10, 0)), (make.trial("b"), served(20, 1)), (make.trial("c"), served(10, 30))]
    cells = make.results(trials).cells
    assert {cell.label for cell in leaders(cells)[0].throughput.ranked} == {"a", "b"}
    assert cells[2].valid and "Not ranked against a, b" in cells[2].warnings[-1].message


def test_the_pareto_front_leaves_out_what_is_beaten(make):
    shapes = {"quick": (0.1, 1), "big": (0.5, 0.2), "beaten": (0.6, 0.5)}
    cells = make.results([(make.trial(n), make.steady(every=e, ttft=t)) for n, (t, e) in shapes.items()]).cells
    assert [cell.label for cell in pareto_front(cells, "ttft_ms.p50", "requests_per_s")] == ["quick", "big"]


def answering(make, label, answers, form="text", **changes):
    return make.paced(label, [1], server={"answers": answers, "answers_form": form}, **changes)


def test_a_broken_engine_stands_out_and_late_divergence_does_not(make):
    story = " upon a time there was a little girl who lived in"
    trials = answering(make, "a", [story + " Paris", "4"]) + answering(make, "b", [story + " a hut", "4"])
    results = make.results(trials + answering(make, "c", [" up!!!!!!!!!!!!", "!"]))
    assert [(each.score > 0.9, each.stands_out) for each in results.agreement] == [(True, False)] * 2 + [(False, True)]
    assert [make.codes(cell.warnings) for cell in results.cells] == [set(), set(), {"different_answers"}]
    assert [each.note for each in results.agreement[:2]] == ["Agrees with b.", "Agrees with a."]
    assert {cell.label for cell in leaders(results.cells)[0].latency.ranked} == {"a", "b"}


def test_quantization_is_named_in_a_lead_and_casts_no_doubt_on_an_engine_without_it(make):
    results = make.results(answering(make, "a", ["x"]) + answering(make, "b", ["y"], settings={"kv_cache": "int2"}))
    assert [make.codes(cell.warnings) for cell in results.cells] == [set(), {"different_answers"}]
    assert "others are quantized" in results.agreement[0].note
    assert "kv_cache=int2 may explain" in results.agreement[1].note

    def lead(one, other):
        cells = make.results(make.paced("a", [1], settings=one) + make.paced("b", [2], settings=other)).cells
        return "".join(precision_notes(leaders(cells)[0].latency.ranked))

    assert lead({"kv_cache": "auto"}, {"quantization": "fp8"}).endswith("accuracy: b quantization=fp8.")
    assert lead({}, {"gguf": "/q4/m-Q4_K_M.gguf"}).endswith("accuracy: b gguf=m-Q4_K_M.gguf.")
    assert not lead({}, {"gguf": "/q4/m-f16.gguf"}) + lead({"kv_cache": "fp8"}, {"kv_cache": "fp8"})
    assert lead({"dtype": "float32"}, {"dtype": "half"}).endswith("b 16-bit, a 32-bit.")
    assert not lead({"dtype": "bfloat16"}, {"dtype": "half"}) + lead({"dtype": "auto"}, {"dtype": "half"})
    assert not make.codes(make.cell(make.steady(), settings={"speculative": "ngram"}, data="mine").warnings)


def test_agreement_says_when_it_does_not_apply(make):
    dummy = answering(make, "c", ["z"], settings={"dummy_weights": True})
    rows = make.results(answering(make, "a", ["x"]) + answering(make, "b", ["y"], "chat") + dummy).agreement
    rows += make.results(answering(make, "a", ["x"])).agreement
    for row, reason in zip(rows, ("form", "form", "dummy weights", "no other engine"), strict=True):
        assert row.score is None and reason in row.note


def test_the_command_that_reproduces_a_cell_is_quoted(make):
    trial = make.trial(rate=4.0, duration_s=30.0, data="mine", model="a b; rm", settings={"eager": True})
    suite = {"data": ["my prompts.jsonl"], "timeout": 300, "api": "chat"}
    command = make.results([(trial, make.steady())], suite=suite).cells[0].reproduce
    assert shlex.split(command) == [
        *("harness", "run", "--engine", "a", "--model", "a b; rm", "--set", "eager=true", "--data", "my prompts.jsonl"),
        *("--rate-type", "constant", "--rate", "4", "--duration", "30", "--repeats", "1", "--api", "chat"),
    ]
    suite = {"engines": [{"label": "prod", "engine": "url", "url": "http://localhost:1"}]}
    command = make.results([(make.trial("prod", engine="url"), make.steady())], suite=suite).cells[0].reproduce
    assert "--url prod=http://localhost:1" in command and "--engine" not in command


def test_the_terminal_gives_figures_verdicts_and_remedies_as_plain_text(make):
    failing = make.trial("[/bold]x", errors=["\x1b[2Jwiped"]), [make.lost()]
    results = make.results([*make.paced("a", [1]), *make.paced("b", [2]), failing])
    console = Console(file=io.StringIO(), width=40)
    print_results(console, results)
    text = console.file.getvalue()
    assert "b ahead of a by 2.00x; one repeat" in text and "--no-ignore-eos" in text and "50.5" in text
    assert "[/bold]x" in text and "\x1b" not in text and "…" not in text
    assert "a, in_out_100_10, synchronous: 5/5 ok, 50.5 tok/s, TTFT 100 ms, TPOT 10.0 ms, valid" in [
        cell_line(cell).plain for cell in results.cells
    ]


def test_the_terminal_gives_a_lone_engines_cost_and_no_agreement(make):
    console = Console(file=io.StringIO())
    print_results(console, make.results(make.paced("a", [1]), price_per_hour=2))
    text = console.file.getvalue()
    assert "1M tok" in text and " 11.0 " in text and "Agreement" not in text


def test_a_cell_with_a_caveat_is_valid_and_gated_but_never_ranked(make, tmp_path):
    def night(speed):
        doubtful = make.paced("a", [speed, speed * 1.001, speed * 0.999], warnings=[Finding("caveat", "A stand-in.")])
        return make.results(doubtful + make.paced("b", [1]) + make.paced("c", [0.5]))

    results = night(4)
    assert all(cell.valid for cell in results.cells)
    assert [cell.label for cell in leads.leaders(results.cells)[0].latency.ranked] == ["b", "c"]
    assert unranked_reasons(results.cells) == [("a", "A stand-in.")]
    for earlier in (results, night(4.01), night(3.99)):
        add_night(tmp_path / "history", earlier)
    comparison = add_night(tmp_path / "history", night(2)).comparison
    assert {change.cell.label for change in comparison.regressions} == {"a"}


def test_a_latency_lead_leaves_out_saturated_cells(make):
    def at(rate, **services):
        return [(make.trial(name, rate=rate), make.queued(rate, each, 10)) for name, each in services.items()]

    overloaded = at(15, a=0.1, b=0.05)
    [standing] = leaders(make.results(overloaded).cells)
    assert standing.latency is None and "Latency is not ranked: a fell behind" in standing.notes[0]
    lead = leaders(make.results(overloaded + at(20, c=0.01, d=0.02)).cells)[0].latency
    assert lead.ranked[0].label == "c"


def test_one_request_at_a_time_gives_no_throughput_lead(make):
    (standing,) = leaders(make.results(make.paced("a", [1]) + make.paced("b", [2])).cells)
    assert standing.latency and standing.throughput is None and "--rate-type throughput" in standing.notes[0]
