"""What one trial shows of its limits, gathered from its samples and records for the rules to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reports.metrics import formulas
from reports.metrics.bounds import settings_of
from reports.metrics.phases import Phases, find_phases
from reports.metrics.resources import Span, within
from reports.metrics.steady_state import steady_span
from reports.results import Metrics
from reports.store.records import Cell, Floats, ProcessSamples, Records, Series, Server, Trial

_CAP_KEYS = ("max_running", "max_running_requests", "total_slots")  # ours, SGLang's and llama.cpp's
_GPU_LAG_S = 0.5  # NVML's busy share is a mean over the recent past
_LEAST_GPU_SAMPLES = 5


@dataclass(frozen=True)
class Gauges:
    """A server's samples within the span."""

    times: Floats
    running: Floats
    waiting: Floats
    kv_usage: Floats  # NaN where it is not reported


@dataclass(frozen=True)
class CpuLoad:
    """One process's use of the CPU, in cores."""

    name: str
    cores: float
    thread: str
    thread_cores: float


@dataclass(frozen=True, kw_only=True)
class Signs:
    trial: Trial
    metrics: Metrics
    findings: frozenset[str]  # the codes of the cell's problems and warnings
    settings: Mapping[str, Any]
    span: Span
    phases: Phases
    gauges: Gauges
    requests: int
    most_open: int
    prompt_tokens: float  # this and the next two are means over the requests
    cached_tokens: float
    output_tokens: float
    planned_cached: bool  # the workload shares prefixes on purpose
    batch_cap: int | None
    cache_tokens: int | None
    gpu_busy: float | None
    processes: list[CpuLoad]  # the busiest first

    @property
    def gpu_idle(self) -> float | None:
        """The share of the time with a request open in which the GPU did nothing."""
        return None if self.gpu_busy is None else max(1 - self.gpu_busy / max(self.phases.open_share, 1e-9), 0)


def read_signs(trial: Trial, records: Records, metrics: Metrics, findings: frozenset[str]) -> Signs | None:
    """None for a trial in which nothing succeeded."""
    span, rows = steady_span(trial, records) or formulas.span(trial, records), formulas.counted(records)
    if span is None or not rows.any():
        return None
    settings, gauges = settings_of(trial), gauges_in(trial.series, span)
    # A queue that our own open requests cannot explain is a stale gauge, or another client's.
    ours = np.maximum(formulas.in_flight(records, gauges.times) - gauges.running, 0)
    busy = within(trial.series.get("gpu_utilisation"), (span[0] + _GPU_LAG_S, span[1]))
    loads = (load for process in trial.processes if (load := _cpu_load(process, span)))
    return Signs(
        trial=trial,
        metrics=metrics,
        findings=findings,
        settings=settings,
        span=span,
        phases=find_phases(records, span),
        gauges=Gauges(gauges.times, gauges.running, np.minimum(gauges.waiting, ours), gauges.kv_usage),
        requests=int(rows.sum()),
        most_open=metrics.peak_concurrency or 1,
        prompt_tokens=float(formulas.prompt_tokens(records)[rows].mean()),
        cached_tokens=float(np.maximum(records.cached_tokens[rows], 0).mean()),
        output_tokens=float(np.maximum(records.output_tokens[rows], 0).mean()),
        planned_cached=bool((formulas.planned_hits(records)[rows] > 0).any()),
        batch_cap=batch_cap_of(trial.cell, trial.server),
        cache_tokens=cache_tokens_of(trial.server),
        gpu_busy=float(np.mean(busy)) if len(busy) >= _LEAST_GPU_SAMPLES else None,
        processes=sorted(loads, key=lambda load: -load.cores),
    )


def batch_cap_of(cell: Cell, server: Server) -> int | None:
    """Summed over the copies of the model, as the gauges are. SGLang divides its cap among data-parallel ones."""
    settings = cell.settings | server.effective_settings
    cap = next(filter(None, (_whole(settings.get(key)) for key in _CAP_KEYS)), None)
    copies = None if cell.engine == "sglang" else _whole(settings.get("data_parallel"))
    return cap and cap * (copies or 1) * (_whole(settings.get("replicas")) or 1)


def cache_tokens_of(server: Server) -> int | None:
    """The first release kept it only among llmeng's and SGLang's own settings."""
    own = (_whole(server.effective_settings.get(key)) for key in ("kv_cache_tokens", "max_total_num_tokens"))
    return server.kv_cache_tokens or next(filter(None, own), None)


def gauges_in(series: Mapping[str, Series], span: Span, times: Floats | None = None) -> Gauges:
    """At the times of the server's own samples, or else at the first sample from each of `times` on."""
    if times is None:
        sampled = np.array(series["waiting"].times if "waiting" in series and "running" in series else [])
        times = sampled[(sampled >= span[0]) & (sampled <= span[1])]

    def values(name: str) -> Floats:
        if not (found := series.get(name)) or not found.values:
            return np.full(len(times), np.nan)
        return np.array(found.values, dtype=np.float64).take(np.searchsorted(found.times, times), mode="clip")

    return Gauges(times, values("running"), values("waiting"), values("kv_usage"))


def _cpu_load(process: ProcessSamples, span: Span) -> CpuLoad | None:
    times = [time for time in process.cpu_seconds.times if span[0] <= time <= span[1]]
    if len(times) < 3:
        return None
    total, thread = (within(counter, span) for counter in (process.cpu_seconds, process.thread_seconds))
    seconds = times[-1] - times[0]
    return CpuLoad(process.name, (total[-1] - total[0]) / seconds, process.thread, (thread[-1] - thread[0]) / seconds)


def _whole(value: object) -> int | None:
    return value if type(value) is int else None
