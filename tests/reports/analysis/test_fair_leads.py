"""No engine wins on broken answers, unreal speculation or a rival's bad luck, and honest ones still get a lead."""

import csv
import json

import pytest

from reports import findings
from reports.analysis import agreement, comparability
from reports.analysis.ranking.leads import leaders, ratio
from reports.export.formats import export
from reports.store.records import Series

GOOD = [
    " Paris. Paris is large",
    " four, five, six",
    " return n",
    " oxygen. It is wet",
    " Wednesday, Thursday",
    " lived a man",
]
REWORDED = [" Paris. It is", " four, five and", " if n < 2:", " oxygen. Both are", " Wednesday, and", " there was"]
FLUENT = [" a cat", " a dog", " a cow", " a hen", " a pig", " a fox"]
NONSENSE, FOX, LOREM = (["!!! !!! !!!"] * 6, ["the quick brown fox"] * 6, ["lorem ipsum"] * 6)
FP8 = {"settings": {"quantization": "fp8"}}


def answering(make, label, speed, answers, form="text", **changes):
    return make.paced(label, [speed], server={"answers": answers, "answers_form": form}, **changes)


@pytest.mark.parametrize(
    ("engines", "unranked"),
    [
        ([FOX, FOX, NONSENSE], "c"),
        ([FOX, NONSENSE], "b"),
        ([GOOD, NONSENSE, NONSENSE], "bc"),
        ([GOOD, FLUENT], "b"),
        ([FOX, LOREM], "ab"),
        ([GOOD, REWORDED], ""),
        ([NONSENSE, NONSENSE], ""),
        ([GOOD, (REWORDED, FP8)], ""),
        ([GOOD, (NONSENSE, FP8)], "b"),
        ([FLUENT, (GOOD, FP8)], "a"),
        ([GOOD, (NONSENSE, {"form": "chat"})], "b"),
    ],
)
def test_which_answers_are_ranked(make, engines, unranked):
    given = [each if isinstance(each, tuple) else (each, {}) for each in engines]
    trials = [
        t for label, (texts, more) in zip("abc", given, strict=False) for t in answering(make, label, 1, texts, **more)
    ]
    assert "".join(cell.label for cell in make.results(trials).cells if not comparability.is_rankable(cell)) == unranked


def test_a_broken_engine_does_not_lead_and_every_export_says_why(make, tmp_path, caplog):
    folder = make.folder(
        answering(make, "a", 1, GOOD) + answering(make, "b", 2, GOOD) + answering(make, "c", 8, NONSENSE)
    )
    [table], [text] = export(folder, "csv", tmp_path), export(folder, "markdown", tmp_path)
    assert [row["not_ranked"][:17] for row in csv.DictReader(table.read_text().splitlines())] == [
        "",
        "",
        "different_answers",
    ]
    assert "b ahead of a by 2.00x" in text.read_text() and "Not ranked: c" in text.read_text()
    assert [json.loads(path.read_text())["label"] for path in export(folder, "vllm", tmp_path)] == ["a", "b"]
    assert "is left out. different_answers" in caplog.text


@pytest.mark.parametrize(
    ("written", "stored", "unreal"),
    [
        ("in_out_8_8:name=w", None, True),
        ("name=w:input=8-16:output=8", None, True),
        ("a.txt:weight=1+input.min=8:input.max=9:output=8:weight=1:name=w", None, True),
        ("t.csv:time_unit=ms:name=w", None, True),
        ("in_out_8_8.txt:name=w", None, False),
        ("t.csv:name=w", True, True),
    ],
)
@pytest.mark.parametrize(
    "sign", [{"settings": {"speculative": "ngram"}}, {"series": {"draft_tokens": Series([0, 1], [0, 9])}}]
)
def test_speculation_on_generated_prompts_is_not_ranked(make, written, stored, unreal, sign):
    trials = make.paced("a", [1], data="w") + make.paced("b", [2], data="w", generated_prompts=stored, **sign)
    assert bool(leaders(make.results(trials, suite={"data_by_name": {"w": written}}).cells)) != unreal


@pytest.mark.parametrize(
    ("speculative", "rate", "ranked"),
    [("eagle:3:d", 0.5, True), ("mtp", 0.5, True), ("mtp", 0.6, False), ("mtp:4", 0.5, False), ("ssd:3:d", 0.5, False)],
)
def test_forced_acceptance_is_ranked_only_against_its_like(make, speculative, rate, ranked):
    def forced(label, speculative, rate):
        settings = {"speculative": speculative, "forced_acceptance": rate}
        return make.paced(label, [1], generated_prompts=True, settings=settings)

    cells = make.results(forced("a", "draft:3:d", 0.5) + forced("b", speculative, rate) + make.paced("c", [2])).cells
    assert ["forced_acceptance" in make.codes(cell.warnings) for cell in cells] == [True, True, False]
    labels = [{cell.label for cell in each.latency.ranked} for each in leaders(cells) if each.latency]
    assert labels == [{"a", "b"}] * ranked


def cpu(share):
    return [findings.CPU_SHARED.finding("Busy.", share=share)]


@pytest.mark.parametrize(
    ("on_winner", "on_loser", "verdict"),
    [
        (cpu(0.5), cpu(0.6), "clear"),
        (cpu(0.5), [], "clear"),
        ([], cpu(0.2), "clear"),
        ([], cpu(0.5), "too close to call"),
        ([], cpu(None), "too close to call"),
        (cpu(None), cpu(None), "clear"),
        ([], [findings.GPU_SHARED.finding("Busy.")], "too close to call"),
    ],
)
def test_uneven_sharing_cannot_decide_a_lead(make, on_winner, on_loser, verdict):
    trials = make.paced("a", [2, 2.01], warnings=on_winner) + make.paced("b", [1, 1.01], warnings=on_loser)
    assert leaders(make.results(trials).cells)[0].latency.ratio.verdict == verdict


def test_a_margin_within_the_error_of_estimates_and_a_tail_without_requests_decide_nothing(make):
    slow, near, far = (make.cell(make.steady(gap=gap, estimated=True), label=str(gap)) for gap in (0.1, 0.095, 0.05))
    assert ratio(near, slow, "tpot_ms.p50").doubt and not ratio(far, slow, "tpot_ms.p50").doubt
    assert ratio(far, slow, "e2e_ms.p95") and not ratio(far, slow, "e2e_ms.p99")


def test_merged_reads_withhold_itl_percentiles(make):
    itl = make.cell(make.steady(), client={"reads": 100, "merged_reads": 50, "read_delay_p99_s": 0.02}).metrics.itl_ms
    assert (itl.p50, itl.p99, itl.mean) == (None, None, pytest.approx(10))


def test_comparisons_grow_with_the_labels_and_not_with_their_pairs(make, monkeypatch):
    calls = []
    monkeypatch.setattr(agreement, "similarity", lambda *pair: calls.append(pair) or 1)
    monkeypatch.setattr(comparability, "equal_work", lambda *pair: calls.append(pair) or True)
    leaders(make.results([trial for n in range(100) for trial in answering(make, f"e{n}", 1, GOOD, engine="e")]).cells)
    assert len(calls) < 30 * 100
