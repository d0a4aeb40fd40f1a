"""One cell's raw records, reduced to what its charts need."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reports.errors import ReportError
from reports.metrics import formulas
from reports.page.captions import rounded
from reports.results import CellResult
from reports.store.records import Floats, Ints, Outcome, Records, Series
from reports.store.trial_file import read_trial

log = logging.getLogger(__name__)

QUANTILES = (0, 0.1, 1, 2.5, *range(5, 95, 5), 92.5, 95, 97.5, 99, 99.9, 100)
DISTRIBUTIONS = ("ttft_ms", "tpot_ms", "itl_ms", "e2e_ms")
REQUEST_KINDS = ("measured", "warm-up", "failed")
GAUGES = (
    {"id": "queue", "name": "Server queue", "title": "Requests (count)", "lines": ["running", "waiting"]},
    {"id": "kv", "name": "KV cache", "title": "In use (%)", "lines": ["kv_usage"]},
    {"id": "power", "name": "GPU power", "title": "Power (W)", "lines": ["gpu_watts"]},
)
GAUGE_SCALES = {"running": 1, "waiting": 1, "kv_usage": 100, "gpu_watts": 1}

# Shared out between the cells, so that the page's size does not grow with the number of requests.
TIMELINE_ROWS = 40_000
GAUGE_POINTS = 20_000
MOST_PER_CHART = 600
LONGEST_GAP_S = 3  # between samples that a line joins. They are taken at least once a second

Span = tuple[float, float]


def details(cells: Sequence[CellResult], records: Mapping[str, Path]) -> list[dict[str, Any] | None]:
    """One for each cell; None where it has no records."""
    share = 1 / max(1, sum(cell.id in records for cell in cells))
    return [_detail(cell, records[cell.id], share) if cell.id in records else None for cell in cells]


def _detail(cell: CellResult, path: Path, share: float) -> dict[str, Any] | None:
    try:
        trial, records = read_trial(path)
    except ReportError as error:  # a damaged file costs its cell's charts, and not the page
        log.warning("The report has no request charts for %s. %s", cell.id, error)
        return None
    if not len(records.due):
        return None
    rows, points = (min(MOST_PER_CHART, max(4, int(budget * share))) for budget in (TIMELINE_ROWS, GAUGE_POINTS))
    loaded = float(records.due.min()), float(np.fmax(records.ended, records.due).max())
    measured = formulas.span(trial, records) or loaded
    return {
        "repeat": f"charts of repeat {trial.repeat + 1}" if len(cell.repeats) > 1 else "",
        "window": trial.window,
        "distributions": _distributions(cell, records),
        "timeline": _timeline(records, rows) | {"streamed": not cell.task},
        "series": {
            name: _gauge(series, GAUGE_SCALES[name], points, loaded, measured)
            for name, series in trial.series.items()
            if name in GAUGE_SCALES and series.times
        },
    }


def _distributions(cell: CellResult, records: Records) -> dict[str, Any]:
    rows = formulas.counted(records)
    found = {}
    for path in DISTRIBUTIONS:
        seconds = formulas.itl(records) if path == "itl_ms" else formulas.PER_REQUEST[path](records)[rows]
        ordered = np.sort(seconds[np.isfinite(seconds)])
        if len(ordered) and getattr(cell.metrics, path).n:
            milliseconds = [1000 * formulas.percentile(ordered, rank) for rank in QUANTILES]
            found[path] = {"n": len(ordered), "x": [rounded(value, 5) for value in milliseconds]}
    return found


def _timeline(records: Records, most: int) -> dict[str, Any]:
    """Evenly spaced requests. Failures get up to a quarter of the rows, since even spacing would miss rare ones."""
    failed = records.outcome != Outcome.SUCCEEDED
    rows = np.arange(len(failed))
    if len(rows) > most:
        failures = _spaced(np.flatnonzero(failed), most // 4)
        rows = np.union1d(_spaced(rows, most - len(failures)), failures)
    kind = np.where(failed, REQUEST_KINDS.index("failed"), records.warmup * REQUEST_KINDS.index("warm-up"))
    return {
        "total": len(failed),
        "number": (rows + 1).tolist(),
        "kind": kind[rows].tolist(),
        "due": _to_places(records.due[rows], 3),
        "sent": _to_places(records.sent[rows], 3),
        "first": _to_places(records.first_event[rows], 3),
        "ended": _to_places(np.where(failed, records.ended, records.last_event)[rows], 3),
    }


def _gauge(series: Series, scale: float, most: int, loaded: Span, measured: Span) -> dict[str, Any]:
    """The highest sample of each stretch, so that thinning never hides a spike. A null breaks the line.

    The samples from before and after the load are of an idle server, and a line from them would invent the rest.
    """
    times, values = np.array(series.times), np.array(series.values)
    if not ((times > measured[0]) & (times < measured[1])).any():
        return {"x": [], "y": []}
    during = (times > min(loaded[0], measured[0])) & (times < max(loaded[1], measured[1]))
    times, values = times[during], values[during]
    edges = np.linspace(0, len(values), min(most, len(values)) + 1).astype(np.int64)
    stretch = np.searchsorted(edges, np.arange(len(values)), side="right")
    peaks = np.lexsort((values, stretch))[edges[1:] - 1]
    gaps_before = np.cumsum(np.diff(times, prepend=times[0]) > LONGEST_GAP_S)[peaks]
    breaks = np.flatnonzero(np.diff(gaps_before)) + 1
    x, y = (np.insert(each[peaks], breaks, np.nan) for each in (times, scale * values.astype(np.float64)))
    return {"x": _to_places(x, 2), "y": _to_places(y, 2)}


def _spaced(rows: Ints, most: int) -> Ints:
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(np.int64)]


def _to_places(values: Floats, digits: int) -> list[float]:
    """NaN stays, and becomes null in the JSON."""
    listed: list[float] = np.round(values, digits).tolist()
    return listed
