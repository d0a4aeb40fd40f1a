"""A trial's use of its hardware: sampled counters and gauges, and the share of the GPU's peak."""

import re
from typing import NamedTuple

import numpy as np

from reports.metrics import formulas
from reports.metrics.precision import quantization_settings, speculates
from reports.store.records import Floats, Records, Series, Trial

Span = tuple[float, float]


class Peak(NamedTuple):
    gigabytes_per_s: float
    teraflops: float  # dense, 16-bit


# The makers' data sheets, by the exact name that NVML gives: variants of one chip differ by up to 2x.
# Sheets since Hopper quote arithmetic with sparsity, which is twice the dense figure.
PEAKS = {
    "NVIDIA H200": Peak(4800, 989),
    "NVIDIA H200 NVL": Peak(4800, 835),
    "NVIDIA H100 80GB HBM3": Peak(3350, 989),
    "NVIDIA H100 NVL": Peak(3900, 835),
    "NVIDIA H100 PCIe": Peak(2000, 756),
    "NVIDIA A100-SXM4-80GB": Peak(2039, 312),
    "NVIDIA A100 80GB PCIe": Peak(1935, 312),
    "NVIDIA A100-SXM4-40GB": Peak(1555, 312),
    "NVIDIA A100-PCIE-40GB": Peak(1555, 312),
    "NVIDIA L40S": Peak(864, 362),
    "NVIDIA A10": Peak(600, 125),
    "NVIDIA L4": Peak(300, 121),
    "Tesla T4": Peak(320, 65),
}
_VALUE_BYTES = {"bfloat16": 2, "float16": 2, "half": 2, "float32": 4, "float": 4}
_UNSET: tuple[object, ...] = (None, False, "", "auto", "none", {})


def device_of(hardware: str) -> str:
    """The kind of device, without its count: "2 x NVIDIA L4" gives "NVIDIA L4"."""
    return re.sub(r"^\d+ x ", "", hardware)


def within(series: Series | None, span: Span | None) -> list[float]:
    if series is None or span is None:
        return []
    samples = zip(series.times, series.values, strict=False)
    return [float(value) for time, value in samples if span[0] <= time <= span[1]]


def increase(counter: Series | None, span: Span | None = None) -> float | None:
    """How far a counter rose, between the samples that enclose `span`. A fall is a reset, and adds nothing."""
    if counter is None or len(counter.values) < 2:
        return None
    rises, times = np.maximum(np.diff(counter.values), 0), np.array(counter.times)
    return float((rises[(times[1:] > span[0]) & (times[:-1] < span[1])] if span else rises).sum())


def gpu_ratios(trial: Trial, records: Records, span: Span, work: Floats, output: Floats) -> dict[str, Span]:
    """Numerator and denominator by field of Metrics. `work` and `output` are each row's part within `span`."""
    ratios = _bound_shares(trial, records, span, work, output)
    if busy := within(trial.series.get("gpu_utilisation"), span):
        ratios["gpu_utilisation"] = (sum(busy), len(busy))
    if watts := _mean_watts(trial, span):
        ratios["joules_per_output_token"] = (watts * (span[1] - span[0]), output.sum())
    return ratios


def _mean_watts(trial: Trial, span: Span) -> float | None:
    joules = trial.series.get("gpu_joules")
    if joules and len(within(joules, span)) > 1 and (np.diff(joules.values) >= 0).all():
        start, end = max(span[0], joules.times[0]), min(span[1], joules.times[-1])
        before, after = np.interp([start, end], joules.times, joules.values)
        if after > before:
            return float((after - before) / (end - start))
    watts = within(trial.series.get("gpu_watts"), span)
    return sum(watts) / len(watts) if len(watts) > 1 else None


def _bound_shares(trial: Trial, records: Records, span: Span, work: Floats, output: Floats) -> dict[str, Span]:
    """The least memory traffic and arithmetic that the tokens need, over the GPUs' peak for that time."""
    model, peak = trial.server.model, PEAKS.get(device_of(trial.server.hardware))
    settings = trial.cell.settings | trial.server.effective_settings
    dtype = model.dtype if settings.get("dtype") in _UNSET else settings["dtype"]
    size = _VALUE_BYTES.get(str(dtype).removeprefix("torch."))
    plain = not (quantization_settings(settings) or speculates(settings) or "gguf" in settings)
    plain = plain and settings.get("data_parallel") in (None, 1) and model.quantization in (None, "none")
    if not (peak and size and plain and trial.cell.gpus and model.active_parameters):
        return {}
    gpu_seconds = trial.cell.gpus * (span[1] - span[0])
    prompt = formulas.prompt_tokens(records)
    cached = np.minimum(np.maximum(records.cached_tokens, records.planned_cached).clip(0), prompt)
    decoded = np.maximum(output - work, 0)  # the first token comes from the prefill
    attended = (decoded * (prompt + np.maximum(records.output_tokens, 0) / 2)).sum()
    shares = {}
    # The tokens of a batch go to different experts, and how many a step then reads is not known.
    idle_experts = (model.parameters or 0) > model.active_parameters + (model.head_parameters or 0)
    if model.kv_values_per_token and (not idle_experts or formulas.peak_concurrency(records) == 1):
        values = _decode_steps(records, span) * model.active_parameters + attended * model.kv_values_per_token
        shares["bandwidth_share"] = (values * size, gpu_seconds * peak.gigabytes_per_s * 1e9)
    if model.attention_width and size == 2:
        head = model.head_parameters or 0
        products = ((work * (prompt - cached)).sum() + decoded.sum()) * (model.active_parameters - head)
        pairs = attended + (work * (prompt**2 - cached**2) / 2).sum()
        operations = 2 * (products + output.sum() * head) + 4 * pairs * model.attention_width
        shares["compute_share"] = (operations, gpu_seconds * peak.teraflops * 1e12)
    # Over the bound, the engine did less than this model of it assumes, and the figure would mean nothing.
    return {name: share for name, share in shares.items() if 0 < share[0] <= share[1]}


def _decode_steps(records: Records, span: Span) -> float:
    """A lower bound on the decode steps: at each moment, the mean token rate of the requests that are decoding."""
    pace = formulas.tpot(records)
    rows = pace > 0
    edges = np.concatenate((records.first_event[rows], records.last_event[rows])).clip(*span)
    order = np.argsort(edges, kind="stable")
    signs = np.repeat([1, -1], rows.sum())
    decoding = np.cumsum(signs[order])[:-1]
    tokens_per_s = np.cumsum((signs / np.tile(pace[rows], 2))[order])[:-1]
    return float((np.diff(edges[order]) * tokens_per_s / np.maximum(decoding, 1))[decoding > 0].sum())
