"""The least memory traffic and arithmetic that a trial's tokens need, as shares of the GPUs' peak."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from reports.metrics import formulas
from reports.metrics.precision import quantization_settings, speculates
from reports.metrics.resources import Span, device_of
from reports.store.records import Floats, ModelFacts, Records, Trial


class Peak(NamedTuple):
    gigabytes_per_s: float
    teraflops: float  # dense, 16-bit; twice that in 8 bits
    fp8: bool = False  # without it, FP8 weights are multiplied in 16 bits


# The makers' data sheets, by the exact name that NVML gives: variants of one chip differ by up to 2x.
# Sheets since Hopper quote arithmetic with sparsity, which is twice the dense figure.
PEAKS = {
    "NVIDIA H200": Peak(4800, 989, fp8=True),
    "NVIDIA H200 NVL": Peak(4800, 835, fp8=True),
    "NVIDIA H100 80GB HBM3": Peak(3350, 989, fp8=True),
    "NVIDIA H100 NVL": Peak(3900, 835, fp8=True),
    "NVIDIA H100 PCIe": Peak(2000, 756, fp8=True),
    "NVIDIA A100-SXM4-80GB": Peak(2039, 312),
    "NVIDIA A100 80GB PCIe": Peak(1935, 312),
    "NVIDIA A100-SXM4-40GB": Peak(1555, 312),
    "NVIDIA A100-PCIE-40GB": Peak(1555, 312),
    "NVIDIA L40S": Peak(864, 362, fp8=True),
    "NVIDIA A10": Peak(600, 125),
    "NVIDIA L4": Peak(300, 121, fp8=True),
    "Tesla T4": Peak(320, 65),
}
_BITS = {
    16: r"bfloat16|float16|half|bf16|f16",
    32: r"float32|float|f32",
    8: r"(\w+_)?fp8(_\w+)?|int8|q8_0",
    4: r"awq(_marlin)?|int4|q4_[01]",
    2: r"int2",
}
_UNSET: tuple[object, ...] = (None, False, "", "auto", "none", {})


class Widths(NamedTuple):
    """Bytes for each value, without a quantized format's scales."""

    activation: float  # also the output head's weights, which are not quantized
    weight: float
    cache: float | None


def settings_of(trial: Trial) -> dict[str, Any]:
    return trial.cell.settings | trial.server.effective_settings


def widths(model: ModelFacts, settings: Mapping[str, Any]) -> Widths | None:
    activation = _bytes(model.dtype if settings.get("dtype") in _UNSET else settings["dtype"])
    if model.quantization not in _UNSET:
        weight = model.weight_bits / 8 if model.weight_bits else None
    elif quantization_settings({"quantization": settings.get("quantization")}):
        weight = _bytes(settings["quantization"])
    else:
        weight = activation
    cache = activation if settings.get("kv_cache") in _UNSET else _bytes(settings["kv_cache"])
    return Widths(activation, weight, cache) if activation and weight and "gguf" not in settings else None


def _bytes(name: object) -> float | None:
    return next((bits / 8 for bits, names in _BITS.items() if re.fullmatch(rf"(torch\.)?({names})", str(name))), None)


def bound_shares(trial: Trial, records: Records, span: Span, work: Floats, output: Floats) -> dict[str, Span]:
    """Numerator and denominator by field of Metrics. `work` and `output` are each row's part within `span`."""
    model, peak, settings = trial.server.model, PEAKS.get(device_of(trial.server.hardware)), settings_of(trial)
    size = widths(model, settings)
    one_batch = settings.get("data_parallel") in (None, 1) and not trial.members and not speculates(settings)
    if not (peak and size and one_batch and trial.cell.gpus and model.active_parameters):
        return {}
    gpu_seconds, head = trial.cell.gpus * (span[1] - span[0]), model.head_parameters or 0
    prompt = formulas.prompt_tokens(records)
    cached = np.minimum(np.maximum(records.cached_tokens, records.planned_cached).clip(0), prompt)
    decoded = np.maximum(output - work, 0)  # the first token comes from the prefill
    attended = (decoded * (prompt + np.maximum(records.output_tokens, 0) / 2)).sum()
    steps, batches = _decode_steps(records, span)
    shares = {}
    if model.kv_values_per_token and size.cache and (read := _parameters_read(model, batches)) is not None:
        weights = (steps * ((read - head) * size.weight + head * size.activation)).sum()
        traffic = weights + attended * model.kv_values_per_token * size.cache
        shares["bandwidth_share"] = (traffic, gpu_seconds * peak.gigabytes_per_s * 1e9)
    if model.attention_width and size.activation == 2:
        products = ((work * (prompt - cached)).sum() + decoded.sum()) * (model.active_parameters - head)
        pairs = attended + (work * (prompt**2 - cached**2) / 2).sum()
        # An operation that the GPU may do in 8 bits counts as half of one.
        layers, attention = (0.5 if peak.fp8 and width == 1 else 1 for width in (size.weight, size.cache))
        operations = 2 * (products * layers + output.sum() * head) + 4 * pairs * model.attention_width * attention
        shares["compute_share"] = (operations, gpu_seconds * peak.teraflops * 1e12)
    # Over the bound, the engine did less than this model of it assumes, and the figure would mean nothing.
    return {name: share for name, share in shares.items() if 0 < share[0] <= share[1]}


def _parameters_read(model: ModelFacts, batches: Floats) -> Floats | None:
    """By a step of each batch size. Its tokens are taken to choose their experts evenly and independently."""
    active = np.full(len(batches), float(model.active_parameters or 0))
    if model.experts and model.experts_per_token and model.expert_parameters:
        chosen = model.experts_per_token / model.experts
        read: Floats = active + model.expert_parameters * (1 - (1 - chosen) ** batches - chosen)
        return read
    uncounted_experts = (model.parameters or 0) > (model.active_parameters or 0) + (model.head_parameters or 0)
    return None if uncounted_experts and (batches > 1).any() else active


def _decode_steps(records: Records, span: Span) -> tuple[Floats, Floats]:
    """For each stretch of time, a lower bound on its decode steps, and their batch size.

    The bound is the mean token rate of the requests that are decoding.
    """
    pace = formulas.tpot(records)
    rows = pace > 0
    edges = np.concatenate((records.first_event[rows], records.last_event[rows])).clip(*span)
    order = np.argsort(edges, kind="stable")
    signs = np.repeat([1, -1], rows.sum())
    decoding = np.cumsum(signs[order])[:-1]
    tokens = np.diff(edges[order]) * np.cumsum((signs / np.tile(pace[rows], 2))[order])[:-1]
    kept = (decoding > 0) & (tokens > 0)
    return tokens[kept] / decoding[kept], decoding[kept].astype(np.float64)
