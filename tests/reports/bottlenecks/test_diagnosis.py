"""Hand-built trials. benchmarks/bottlenecks.py causes the same codes in real engines."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs
from pytest import approx

from engines import catalog
from engines.deployment import local_site, member_at
from engines.spec import Engine
from reports.analysis.ranking.leads import leaders
from reports.bottlenecks.remedies import SETTINGS
from reports.bottlenecks.separation import separation
from reports.export.frame import flat_rows
from reports.export.markdown import markdown_files
from reports.loading import load_results
from reports.store.records import Finding, Gpu, Machine, MemberSamples, ModelFacts, ProcessSamples, Series
from reports.text.why import describe_why

TIMES = np.arange(0, 4, 0.25).tolist()
FIRST_RELEASE = Path(__file__).parents[1] / "stored" / "v1" / "runs" / "20261225-123209-21223dd"
H100 = "NVIDIA H100 80GB HBM3"
QWEN3_8B = load_results(FIRST_RELEASE.parents[1] / "results.json").cells[0].repeats[0].server.model


def gauges(**values):
    return {name: Series(TIMES, np.resize(value, len(TIMES)).astype(float).tolist()) for name, value in values.items()}


def using(cores, name):
    counter = Series(TIMES, [cores * time for time in TIMES])
    return ProcessSamples(name=name, cpu_seconds=counter, thread="main", thread_seconds=counter)


def on_h100(model=QWEN3_8B, cache=None, **effective):
    machine = Machine(cores=16, gpus=[Gpu(H100, 80 * 2**30)])
    facts = {"model": model, "machine": machine, "kv_cache_tokens": cache, "effective_settings": effective}
    return {"hardware": f"1 x {H100}"} | facts


def in_rounds(make, size, rounds=4):
    """All are sent at once, and `size` at a time stream for a second."""
    return [make.row(0, ttft=0.02 + index // size, gap=0.02, tokens=50) for index in range(size * rounds)]


def streaming(make, requests=1, gap=0.02, **changes):
    return [make.row(0, ttft=gap, gap=gap, tokens=round(4 / gap), **changes)] * requests


def code(cell):
    return cell.bottleneck and cell.bottleneck.code


def pasted(cell):
    return shlex.split(cell.bottleneck.remedy.split("`")[1])


@pytest.mark.parametrize(
    ("fraction", "settings", "remedy"),
    [
        (0.9, {}, "llmeng.memory_fraction=0.91"),
        (0.97, {}, "llmeng.kv_cache=fp8,llmeng.quantization=fp8"),
        (0.97, {"kv_cache": "fp8"}, "llmeng.tensor_parallel=2"),
        (0.9, {"args": ["--max-total-tokens", "1000"]}, "llmeng.args=--max-total-tokens 4400"),
    ],
)
def test_a_full_cache_gets_the_cheapest_remedy_that_is_enough(make, fraction, settings, remedy):
    server, series = on_h100(cache=1200, max_running=256, memory_fraction=fraction), gauges(running=8, waiting=9)
    series |= gauges(kv_usage=0.99)
    cell = make.cell(in_rounds(make, 8), label="llmeng", server=server, series=series, settings=settings)
    assert (code(cell), pasted(cell)[1::2]) == ("kv_cache_full", remedy.split(","))
    assert "8 filled 99% of the KV cache of 1,200 tokens" in cell.bottleneck.evidence


def test_a_remedy_does_not_repeat_other_args(make):
    settings = {"args": ["--api-key", "hunter2", "--max-total-tokens", "1000"]}
    cell = make.cell(in_rounds(make, 8), series=gauges(running=8, waiting=9, kv_usage=1), settings=settings)
    assert "--max-total-tokens 4400" in cell.bottleneck.remedy and "hunter2" not in cell.bottleneck.remedy


@pytest.mark.parametrize(
    ("cap", "series", "expected"),
    [
        (8, gauges(running=8, waiting=9, kv_usage=0.99), "batch_cap"),  # the cache was sized for that batch
        (8, gauges(running=8, waiting=9), "batch_cap"),
        (None, gauges(running=8, waiting=9, kv_usage=0.1), "batch_cap"),
        (None, gauges(running=8, waiting=9), None),  # it could be either
        (None, gauges(running=[8, 7, 6], waiting=9, kv_usage=0.1), None),
        (256, gauges(running=8, waiting=9, kv_usage=0.6), None),
        (256, gauges(running=8, waiting=0, kv_usage=0.99), None),
        (256, gauges(running=8, waiting=0, kv_usage=0.9, preemptions=range(16)), "kv_cache_full"),
        (256, gauges(running=8, waiting=[9, *[0] * 15], kv_usage=1), None),
        (32, gauges(running=32, waiting=9), None),  # not our requests
        (8, {}, None),
    ],
)
def test_a_queue_is_blamed_only_on_what_the_samples_show(make, cap, series, expected):
    server = {"effective_settings": {"max_running": cap}}
    assert code(make.cell(in_rounds(make, 8), server=server, series=series)) == expected


def test_a_remedy_names_the_label_without_its_axes_and_no_setting_for_a_url(make):
    facts = {"server": {"effective_settings": {"max_running": 8}}, "series": gauges(running=8, waiting=9)}
    cell = make.cell(in_rounds(make, 8), engine="vllm", label="it's $mine max_running=8", **facts)
    assert pasted(cell) == ["--set", "it's $mine.max_running=32"]
    assert "--set" not in make.cell(in_rounds(make, 8), engine="url", **facts).bottleneck.remedy


@pytest.mark.parametrize(
    ("busy", "cores", "changes", "expected"),
    [
        (0.4, 1.0, {}, "host"),
        (0.98, 1.0, {}, None),  # it spins while the GPU works
        (0.4, 0.5, {}, None),
        (0.4, 1.0, {"gpus": 2, "settings": {"data_parallel": 2}}, None),
        (0.4, 1.0, {"warnings": [Finding("gpu_shared", "")]}, None),
    ],
)
def test_the_host_needs_both_a_full_core_and_an_idle_gpu(make, busy, cores, changes, expected):
    facts = {
        "series": gauges(gpu_utilisation=busy),
        "processes": [using(cores, "vllm"), using(0.3, "VLLM::EngineCore")],
    }
    cell = make.cell(streaming(make, 64), label="vllm", server=on_h100(ModelFacts()), **facts, **changes)
    assert code(cell) == expected
    if expected:
        assert "idle for 60%" in cell.bottleneck.evidence and "vllm used 1.00 cores" in cell.bottleneck.evidence
        assert pasted(cell) == ["--set", "vllm.api_server_count=4"]


def test_an_engine_that_spins_between_requests_is_underloaded(make):
    series = gauges(gpu_utilisation=0.1, running=0, waiting=0)
    cell = make.cell(make.steady(4), rate=1, series=series, processes=[using(1, "sglang::scheduler")])
    assert (code(cell), pasted(cell)) == ("underloaded", ["--rate-type", "constant", "--rate", "4.2"])


def test_the_gpus_bounds(make):
    def diagnosed(rows, model=QWEN3_8B, **changes):
        series = gauges(gpu_utilisation=1, running=1, waiting=0)
        return make.cell(rows, label="sglang", server=on_h100(model), series=series, **changes)

    decoding = diagnosed(streaming(make, gap=0.005))
    assert (code(decoding), pasted(decoding)) == ("memory_bandwidth", ["--set", "sglang.quantization=fp8"])
    long_contexts = diagnosed(streaming(make, 64, asked_input=4000, input_tokens=4000))
    assert long_contexts.metrics.bandwidth_share > 0.6 and pasted(long_contexts) == ["--set", "sglang.kv_cache=fp8"]
    shared = streaming(make, 64, asked_input=4000, input_tokens=4000, cached_tokens=3900, planned_cached=3900)
    assert code(diagnosed(shared)) is None
    assert code(diagnosed(make.steady(20, 0.2, ttft=0.19, tokens=2, asked_input=8000, input_tokens=8000))) == "compute"
    assert code(diagnosed(streaming(make))) == "underloaded"
    assert code(diagnosed(streaming(make), ModelFacts())) is None


def test_a_split_needs_the_cache_that_its_tokens_take(make):
    series, rows = gauges(running=2, waiting=30, kv_usage=0.99), in_rounds(make, 8)
    members = [MemberSamples(role=role, series=series) for role in ("prefill", "decode")]
    server = on_h100(cache=2400, max_running=256)
    one, split = (make.cell(rows, label="vllm", server=server, series=series, members=m) for m in ([], members))
    assert "16.0 times the cache" in one.bottleneck.remedy and "2.0 times the cache" in split.bottleneck.remedy


def stalled(make, stall_s):
    """A prompt comes every half second, and holds up the one long reply."""
    gaps = np.tile([stall_s + 0.01, *[0.01] * round((0.49 - stall_s) / 0.01)], 8)
    prompts = [make.row(0.001 + index / 2, ttft=stall_s + 0.009, tokens=1) for index in range(8)]
    return [make.row(-0.001, events=np.cumsum([0, *gaps]), tokens=len(gaps) + 1), *prompts]


def test_uneven_steps_beside_a_queue_are_not_prefill(make):
    gaps = np.tile([0.01, 0.01, 0.08], 10)
    rows = [make.row(0, events=index + 0.01 + np.cumsum(gaps) * 0.99, tokens=30) for index in range(4)]
    cell = make.cell(rows)
    assert code(cell) is None and cell.time_split.prefill < 0.1


def test_prefill_is_seen_where_every_step_but_the_last_holds_a_prompt(make):
    rows = [make.row(0, events=[0.2 * n, 0.2 * n + (0.2 if n < 12 else 0.005)], tokens=2) for n in range(1, 13)]
    cell = make.cell(rows)
    assert code(cell) == "prefill" and cell.time_split.prefill > 0.9
    assert code(make.cell(rows, server={"effective_settings": {"max_running": 12}})) == "prefill"
    assert code(make.cell(rows, server={"effective_settings": {"max_running": 2}})) is None


def test_prefill_is_told_from_queueing_by_the_stalls(make):
    cell = make.cell(stalled(make, 0.2))
    assert code(cell) == "prefill"
    assert "for 40% of their time" in cell.bottleneck.evidence and "every 10.0 ms" in cell.bottleneck.evidence
    assert code(make.cell(stalled(make, 0.05))) is None
    assert code(make.cell(stalled(make, 0.2), server={"on": "url"})) is None
    assert structs.astuple(make.cell(in_rounds(make, 8)).time_split) == approx((0.59, 0.02, 0.39), abs=0.015)


@pytest.mark.parametrize(
    ("other", "role", "expected"),
    [
        (gauges(running=2, waiting=0, kv_usage=0.1), "server", "uneven_replicas"),
        (gauges(running=8, waiting=5), "server", None),
        (gauges(running=8, waiting=0), "server", None),
        (gauges(running=2, waiting=0, kv_usage=0.99), "server", None),
        (gauges(running=2, waiting=0), "decode", None),
        ({}, "server", None),
    ],
)
def test_replicas_are_uneven_if_one_queues_while_its_like_has_room(make, other, role, expected):
    members = [
        MemberSamples(role="server", series=gauges(running=8, waiting=9)),
        MemberSamples(role=role, series=other),
    ]
    cell = make.cell(in_rounds(make, 8), members=members)
    assert code(cell) == expected
    assert not expected or pasted(cell) == ["--set", "a.router=least_loaded"]


def test_most_repeats_must_agree_and_a_broken_cell_has_none(make):
    server, capped = {"effective_settings": {"max_running": 8}}, gauges(running=8, waiting=9)

    def repeated(*series):
        trials = [(make.trial(repeat=n, server=server, series=own), in_rounds(make, 8)) for n, own in enumerate(series)]
        return make.results(trials).cells[0]

    assert repeated({}, capped, capped).bottleneck.evidence.startswith("Repeat 2: In 12 of 16 samples")
    assert code(repeated({}, capped)) is None
    assert (
        code(make.cell(in_rounds(make, 8), server=server, series=capped, problems=[Finding("lost_worker", "")])) is None
    )


def test_what_separates_two_engines(make):
    def cell(label, rows, **changes):
        return make.cell(rows, label=label, **changes)

    def cause(leader, other):
        found = separation(leader, other)
        return found and found.cause

    quick = cell("a", make.steady(20, 0.5))
    assert cause(quick, cell("b", make.steady(20, 0.5, ttft=0.3))) == "prefill"
    assert cause(quick, cell("b", make.steady(20, 0.5, gap=0.03))) == "decode"
    assert cause(quick, cell("b", make.steady(20, 0.5, ttft=0.101))) is None
    assert cause(quick, cell("b", make.steady(20, 0.5, ttft=0.19, gap=0.02))) == "prefill and decode"
    hits, misses = (make.steady(20, 0.5, ttft=t, planned_cached=80, cached_tokens=n) for t, n in ((0.1, 80), (0.3, 0)))
    assert cause(cell("a", hits), cell("b", misses)) == "cache hits"
    roomy = cell("a", in_rounds(make, 16, 2), server={"kv_cache_tokens": 2400})
    assert cause(roomy, cell("b", in_rounds(make, 8))) == "queueing"
    full = cell(
        "b", in_rounds(make, 8), server={"kv_cache_tokens": 1200}, series=gauges(running=8, waiting=9, kv_usage=1)
    )
    assert separation(roomy, full) == ("capacity", "Requests waited for b's 1,200 tokens of KV cache, and a had 2,400.")
    roomy.repeats[0].server = structs.replace(roomy.repeats[0].server, kv_cache_tokens=None)
    assert cause(roomy, full) is None
    assert cause(cell("a", in_rounds(make, 32, 1)), full) == "capacity"


def test_waiting_for_a_place_is_not_taken_for_slow_prefill(make):
    """Both take 20 ms for a prompt and 4 ms for a token. One serves two requests at a time."""
    at_once = make.cell([make.row(0, ttft=0.02, gap=0.004, tokens=4)] * 12, label="a")
    in_pairs = make.cell([make.row(0, ttft=0.02 + 0.032 * (n // 2), gap=0.004, tokens=4) for n in range(12)], label="b")
    assert separation(at_once, in_pairs) is None


VALUES = {"kv_cache": "fp8", "quantization": "fp8", "memory_fraction": 0.95, "tensor_parallel": 2, "eager": False}
VALUES |= {"max_running": 16, "max_batch_tokens": 8192, "prefix_cache": True, "chunked_prefill": True}


@pytest.mark.parametrize(("name", "key"), [(name, key) for name, keys in SETTINGS.items() for key in sorted(keys)])
def test_an_engine_honours_each_setting_that_a_remedy_may_name(name, key):
    settings = {key: VALUES.get(key, 4)}
    engine = Engine(name=name, label=name, model="a/b-gguf", device="cuda", gpu_ids=(0, 1), settings=settings)
    adapter = catalog.adapter_for(engine)
    effective = member_at(local_site(engine, adapter), engine, adapter).launch.effective
    assert effective.get(key, False) == settings[key]


def test_a_run_from_the_first_release_is_diagnosed_and_shown():
    results = load_results(FIRST_RELEASE)
    assert {row["bottleneck.code"] for row in flat_rows(results)} == {"memory_bandwidth"}
    gap, _, limit, *_ = describe_why(results.cells, leaders(results.cells))
    assert gap[0].startswith("What separates llmeng from sglang (in_out_128_1024, synchronous): decode.")
    assert "92% of the GPU's peak bandwidth" in limit[0]
    assert "`--set vllm.quantization=fp8`" in next(markdown_files(results))[1].decode()
