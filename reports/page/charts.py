"""The JSON that the page's scripts draw from. All figures are computed here, and none in the browser."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reports import findings
from reports.analysis.comparability import is_rankable, substitutes, workload_key
from reports.analysis.ranking import leads
from reports.findings import has_finding
from reports.grouping import group_by
from reports.metrics.resources import device_of
from reports.metrics.slo import parse_slo
from reports.page import captions, detail, workloads
from reports.page.grid import DOUBTS, grids, opening_baseline
from reports.page.styles import Styles
from reports.page.trends import trends
from reports.regression.nightly.nights import Night
from reports.results import LATENCIES, METRICS, STATISTICS, CellResult, Results, paths_for, value_of
from reports.store.cell_names import describe_load
from reports.text.answer import UNNAMED

PER_GPU = "_per_gpu"
THROUGHPUTS = (
    {"path": "output_tokens_per_s", "name": "Output tokens", "unit": "output tokens/s"},
    {"path": f"output_tokens_per_s{PER_GPU}", "name": "Output tokens per GPU", "unit": "output tokens/s per GPU"},
    {"path": "inputs_per_s", "name": "Inputs", "unit": "inputs/s"},
    {"path": f"inputs_per_s{PER_GPU}", "name": "Inputs per GPU", "unit": "inputs/s per GPU"},
    {"path": "total_tokens_per_s", "name": "All tokens", "unit": "input and output tokens/s"},
    {"path": "requests_per_s", "name": "Requests", "unit": "requests/s"},
)
LATENCY_PATHS = tuple(f"{name}.{statistic}" for name in LATENCIES for statistic in STATISTICS)
PATHS = (*(throughput["path"] for throughput in THROUGHPUTS), *LATENCY_PATHS)
PERCENTILES = tuple(statistic for statistic in STATISTICS if statistic != "mean")
SLO_PATHS = {"ttft": "ttft_from_due_ms", "tpot": "tpot_ms", "e2e": "e2e_from_due_ms"}


def chart_data(
    results: Results, cells: Sequence[CellResult], styles: Styles, records: Mapping[str, Path], history: Sequence[Night]
) -> dict[str, Any]:
    said_at_the_top = captions.shared_banners(cells)
    entries = [
        {"id": cell.id, "style": styles[cell.label, cell.gpus].index, "detail": charts, **_figures(cell)}
        | {"tags": [tag for tag in captions.tags(cell) if tag not in said_at_the_top]}
        for cell, charts in zip(cells, detail.details(cells, records), strict=True)
    ]
    return {
        "styles": list(dict.fromkeys(styles.values())),
        "paths": PATHS,
        "latencyPaths": LATENCY_PATHS,
        "cells": entries,
        "throughputs": THROUGHPUTS,
        "latencies": _titled(dict.fromkeys(("e2e_ms", *LATENCIES))),  # the first is the default
        "percentiles": PERCENTILES,
        "slo": {"paths": SLO_PATHS, "run": _slo_limits(results)},
        "panels": _panels(cells),
        "grids": grids(cells, styles),
        "baseline": opening_baseline(results),
        "doubts": DOUBTS,
        "distributions": _titled(detail.DISTRIBUTIONS),
        "quantiles": detail.QUANTILES,
        "requestKinds": detail.REQUEST_KINDS,
        "gauges": detail.GAUGES,
        "history": trends(history, styles),
    }


def _titled(names: Iterable[str]) -> list[dict[str, str]]:
    return [{"path": name, "name": METRICS[name].title} for name in names]


def _figures(cell: CellResult) -> dict[str, Any]:
    queries = [_query(path) for path in PATHS]
    intervals = [workloads.interval_of(cell, *query) for query in queries] if cell.intervals else []
    return {
        "engine": cell.label if cell.engine in UNNAMED else cell.engine,
        "model": cell.model,
        "workload": captions.workload(cell.data),
        "hardware": captions.hardware(cell.hardware),
        "load": describe_load(cell),
        "task": cell.task,
        "ranked": is_rankable(cell),
        "saturated": has_finding(cell, findings.SATURATED),
        "sloMet": cell.slo_met,
        "burst": _is_burst(cell),
        "verdict": captions.verdict(cell),
        "figures": [captions.rounded(value_of(cell, *query), 7) for query in queries],
        "intervals": [ends and [captions.rounded(end, 4) for end in ends] for ends in intervals],
    }


def _is_burst(cell: CellResult) -> bool:
    """Whether most of its requests were open together, so that the engine never had to keep up with a flow of them."""
    if cell.duration_s or not cell.planned_requests:
        return False
    if cell.is_open_loop:
        return cell.requests.sent / max(1, len(cell.repeats)) < 2 * (cell.metrics.peak_concurrency or 0)
    return cell.planned_requests < 2 * (cell.concurrency or cell.planned_requests)


def _panels(cells: Sequence[CellResult]) -> list[dict[str, Any]]:
    place = {cell.id: index for index, cell in enumerate(cells)}
    groups = [
        sorted(group, key=_open_requests)
        for group in group_by(cells, workload_key).values()
        if any(cell.metrics.e2e_ms.p50 is not None or cell.metrics.ttft_ms.p50 is not None for cell in group)
    ]
    names = Counter((group[0].model, group[0].data, device_of(group[0].hardware)) for group in groups)
    panels = []
    for group in groups if sum(map(len, groups)) > 1 else ():
        first, device = group[0], device_of(group[0].hardware)
        version = f" ({first.data_digest[:6] or 'imported'})" if names[first.model, first.data, device] > 1 else ""
        unequal = len({cell.gpus for cell in group if is_rankable(cell)}) > 1
        own = paths_for(first.task, (each["path"] for each in THROUGHPUTS if not each["path"].startswith("inputs")))
        fair = [path for path in own if path.endswith(PER_GPU) or not unequal]
        panels.append(
            {
                "model": first.model,
                "workload": captions.workload(first.data) + version,
                "hardware": captions.hardware(device),
                "throughput": fair[0],
                "cells": [place[cell.id] for cell in group],
                "fronts": _fronts(group, fair),
            }
        )
    return panels


def _fronts(group: Sequence[CellResult], throughputs: Sequence[str]) -> dict[str, list[list[int]]]:
    """Pareto fronts as indices into `group`: by throughput path, then in the order of LATENCY_PATHS."""
    kinds = [substitutes(cell) for cell in group if is_rankable(cell)]
    if len(kinds) < 2 or len(set(kinds)) > 1 or any(has_finding(cell, findings.UNEQUAL_WORK) for cell in group):
        return {}  # a front is a ranking, so there is none across unequal work, or between real and simulated engines
    place = {cell.id: index for index, cell in enumerate(group)}
    return {
        rate: [
            [place[cell.id] for cell in leads.pareto_front(group, latency, *_query(rate))] for latency in LATENCY_PATHS
        ]
        for rate in throughputs
    }


def _query(path: str) -> tuple[str, bool]:
    """A metric path, and whether it is wanted per GPU."""
    return path.removesuffix(PER_GPU), path.endswith(PER_GPU)


def _open_requests(cell: CellResult) -> float:
    """Orders the points of a line from light load to heavy, whatever their rate types."""
    return (cell.metrics.requests_per_s or 0) * (cell.metrics.e2e_ms.mean or 0)


def _slo_limits(results: Results) -> list[dict[str, Any]]:
    """The run's SLO as the control would hold it; empty if the control cannot, or merged runs had others."""
    slo = results.run.slo
    if not slo or any(run.slo not in (None, slo) for run in results.merged_runs):
        return []
    objectives = parse_slo(slo)
    limits = {
        metric: {
            "metric": metric,
            "percentile": rank,
            "path": f"{path}.{rank}",
            "limit": round(1000 * objective.limit_s, 6),
        }
        for metric, path in SLO_PATHS.items()
        for objective in objectives
        if objective.metric == metric and (rank := f"p{objective.percentile:g}") in PERCENTILES
    }
    return list(limits.values()) if len(limits) == len(objectives) else []
