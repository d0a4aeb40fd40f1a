"""A trial's use of its hardware, from the sampled counters and gauges."""

import re

import numpy as np

from reports.store.records import Floats, Series, Trial

Span = tuple[float, float]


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


def gpu_ratios(trial: Trial, span: Span, output: Floats) -> dict[str, Span]:
    """Numerator and denominator by field of Metrics. `output` is each row's part within `span`."""
    ratios: dict[str, Span] = {}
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
