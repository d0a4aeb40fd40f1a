"""What the report says of a real tuning: vLLM, SGLang and llmeng on an H100."""

import html
import io
from pathlib import Path

import pytest
from rich.console import Console

from reports.analysis.ranking.leads import leaders
from reports.export.markdown import markdown_files
from reports.loading import load_results
from reports.page import render
from reports.page.grid import opening_baseline
from reports.text.terminal import print_results
from reports.text.why import gaps

RUN = Path(__file__).parents[2] / "results" / "reference" / "qwen3-0.6b-tuned-h100" / "results.json"


@pytest.fixture(scope="module")
def results():
    return load_results(RUN)


@pytest.fixture(scope="module", params=["terminal", "markdown", "page"])
def text(request, results):
    if request.param == "page":
        return html.unescape(render(results).partition('<section id="tradeoff"')[0])
    if request.param == "markdown":
        return next(markdown_files(results))[1].decode()
    console = Console(file=io.StringIO(), width=200)
    print_results(console, results)
    return console.file.getvalue()


def test_the_answer_is_between_engines(text):
    assert (
        "llmeng leads in throughput, 1.15x as fast as vllm-tuned, and in latency, 1.17x as fast as vllm-tuned." in text
    )
    assert "too close" not in text.lower()
    assert text.count("on a budget of 4 settings. A better setting may exist.") == 1


def test_the_choice_and_the_unconfirmed_gain_explain_themselves(text):
    assert text.count("The best figure") == 1
    assert "that of max_batch_tokens=32768 policy=ljf, is from one start" in text
    assert "gave 1.005x (95% interval 0.996 to 1.013)" in text and "1.00 to 1.01" not in text
    assert "gains 1.08x (95% interval 1.04 to 1.11)" in text


def test_each_rival_is_met_once_and_at_its_best(results):
    [workload] = leaders(results.cells)
    for lead in (workload.throughput, workload.latency):
        assert (lead.leader.label, lead.rival.label, lead.ratio.verdict) == ("llmeng", "vllm-tuned", "clear")
    assert opening_baseline(results) == "vllm-tuned"
    # llmeng's prompts queue for longer, so its prefill alone is not most of either gap.
    assert [(gap.leader.label, gap.other.label, gap.found.cause) for gap in gaps([workload])] == [
        ("llmeng", "vllm-tuned", "prefill and decode"),
        ("llmeng", "sglang-tuned", "prefill and decode"),
    ]
