import json

import pytest
from pytest import approx

from reports.analysis.ranking.leads import leaders
from reports.errors import ReportError
from reports.loading import load_results

VLLM = {
    "backend": "vllm",
    "model_id": "m",
    "num_prompts": 10,
    "request_rate": "inf",
    "max_concurrency": 4,
    "duration": 2.0,
    "completed": 10,
    "total_input_tokens": 1000,
    "total_output_tokens": 200,
    "output_throughput": 100.0,
    "median_ttft_ms": 30.0,
    "median_tpot_ms": 5.0,
    "median_itl_ms": 4.0,
    "median_e2el_ms": 125.0,
}


@pytest.fixture
def load(tmp_path):
    def cells(content, encoding="utf-8"):
        path = tmp_path / "theirs.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return load_results(path).cells

    return cells


def figures(cell):
    m = cell.metrics
    return m.requests_per_s, m.output_tokens_per_s, m.ttft_ms.p50, m.tpot_ms.p50, m.e2e_ms.p50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ["", "\n", "\r\n\r\n"])
def test_vllm_s_appended_runs_are_unverified_and_unranked(load, encoding, separator):
    cells = load(separator.join(json.dumps(VLLM | {"label": label}) for label in "aab"), encoding)
    assert [figures(cell) for cell in cells] == [(5, 100, 30, 5, 125)] * 3
    assert (cells[0].rate_type, cells[0].concurrency, cells[0].metrics.total_tokens_per_s) == ("concurrency", 4, 600)
    assert cells[0].imported_from and cells[0].warnings[0].code == "unverified" and not leaders(cells)
    assert len({cell.id for cell in cells}) == 3


def test_vllm_s_older_files(load):
    (cell,) = load(VLLM | {"completed": 6, "request_inthroughput": 3, "request_rate": 2})
    assert (cell.requests.failed, cell.valid, cell.rate_type, cell.metrics.tpot_ms.p50) == (4, False, "poisson", None)
    (offline,) = load({"elapsed_time": 2, "num_requests": 4, "requests_per_second": 2, "tokens_per_second": 900})
    assert (offline.metrics.total_tokens_per_s, offline.metrics.output_tokens_per_s) == (900, None)


def test_sglang_s_lines_hold_infinity_and_lengths_that_may_not_apply(load):
    line = {"backend": "sglang", "request_rate": float("inf"), "duration": 2, "completed": 10, "output_throughput": 100}
    line |= {
        "median_e2e_latency_ms": 125,
        "median_ttft_ms": float("nan"),
        "random_input_len": 8,
        "random_output_len": 4,
    }
    kinds = [{"dataset_name": "sharegpt"}, {"dataset_name": "random", "random_range_ratio": 1.0}]
    cells = load("\n".join(json.dumps(line | kind) for kind in kinds))
    assert [(cell.data, cell.rate_type) for cell in cells] == [("sharegpt", "throughput"), ("in_out_8_4", "throughput")]
    assert figures(cells[0]) == (5, 100, None, None, 125)


@pytest.mark.parametrize("old", [False, True])
def test_guidellm_s_inter_token_latency_is_tpot_and_its_latency_is_in_seconds(load, old):
    values = {"requests_per_second": 5, "output_tokens_per_second": 100, "time_to_first_token_ms": 30}
    values |= {"inter_token_latency_ms": 5, "time_per_output_token_ms": 6.25, "request_latency": 0.125}
    metrics = {name: {"successful": {"mean": value, "median": value}} for name, value in values.items()}
    totals, strategy = {"request_totals": {"successful": 10, "incomplete": 1}}, {"type_": "concurrent", "streams": 4}
    benchmark = {"config": {"strategy": strategy, "backend": {"model": "m"}}, "metrics": metrics | totals}
    if old:
        benchmark = {"args": {"strategy": strategy}, "worker": {"backend_model": "m"}, "metrics": metrics} | totals
    (cell,) = load({"benchmarks": [benchmark]})
    assert figures(cell) == (5, 100, 30, 5, 125) and cell.metrics.itl_ms.p50 is None
    assert (cell.model, cell.concurrency, cell.requests.sent) == ("m", 4, 11)


@pytest.mark.parametrize(
    "config",
    [
        {"endpoint": {"model_names": ["m"]}, "loadgen": {"request_rate": 5, "request_rate_mode": "constant"}},
        {"models": {"items": [{"name": "m"}]}, "phases": [{"kind": "warmup"}, {"type": "constant", "rate": 5}]},
    ],
)
def test_aiperf_s_units_are_read(load, config):
    values = {
        "request_throughput": ("requests/sec", 5),
        "output_token_throughput": ("tokens/sec", 100),
        "time_to_first_token": ("ms", 30),
        "inter_token_latency": ("us", 5000),
        "inter_chunk_latency": ("ms", 10),
        "request_latency": ("sec", 0.125),
        "request_count": ("requests", 10),
    }
    export = {name: {"unit": unit, "avg": value, "p50": value} for name, (unit, value) in values.items()}
    (cell,) = load(export | {"schema_version": "1.4", "input_config": config})
    assert figures(cell) == approx((5, 100, 30, 5, 125)) and cell.metrics.itl_ms.p50 == 10
    assert (cell.model, cell.rate_type, cell.rate) == ("m", "constant", 5)


def test_the_nightly_s_older_layout(load):
    record = {"Test name": "trt_llama8B_tp1_qps_0.5", "GPU": "A100\nA100", "Successful req.": 500, "Engine": "trt"}
    (cell,) = load([record | {"Input Tput (tok/s)": 700, "Output Tput (tok/s)": 300, "Mean ITL (ms)": 9}])
    assert (cell.engine, cell.data, cell.rate, cell.gpus, cell.hardware) == ("trt", "llama8B_tp1", 0.5, 1, "A100")
    assert (cell.metrics.total_tokens_per_s, cell.metrics.itl_ms.mean, cell.metrics.tpot_ms.mean) == (1000, 9, None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no results"),
        ("[]", "holds no results"),
        ("[" * 100_000, "not JSON"),
        ("a,b\n1,2", "not JSON"),
        ('{"prompt": "hi"}', "not results"),
        (json.dumps(VLLM) + "\n{", "line 2"),
        (json.dumps(VLLM) + "\n" + json.dumps(VLLM | {"duration": "1,5"}), "line 2: duration is '1,5'"),
        ('{"schema_version": 2, "cells": 7}', "Upgrade"),
        ('{"schema_version": 1, "cells": 7}', "damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_its_cause(load, content, message):
    with pytest.raises(ReportError, match=message):
        load(content)
