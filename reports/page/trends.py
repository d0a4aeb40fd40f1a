"""The History section: each cell's figures across runs, the regressions that the gate found, and the acceptances."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from reports.analysis.comparability import is_verified
from reports.grouping import group_by
from reports.page import captions
from reports.page.styles import Styles
from reports.regression.nightly.nights import Night, order
from reports.results import CellResult
from reports.store.cell_names import describe_load
from reports.store.records import Run
from reports.text.columns import Column

PATHS = (
    *(
        "output_tokens_per_s",
        "inputs_per_s",
        "requests_per_s",
        "ttft_ms.p50",
        "ttft_ms.p99",
        "tpot_ms.p50",
        "tpot_ms.p99",
    ),
    *("itl_ms.p99", "e2e_ms.p50", "e2e_ms.p99"),
)
MOST_POINTS = 12_000
"""Cells times runs. Older runs are left off the page beyond it."""
_TALLIED = {"Regression found": "failed", "No regression": "passed", "No verdict stored": "without a stored verdict"}


class Regression(NamedTuple):
    run: Run
    cell: CellResult
    name: str
    unit: str
    value: float | None
    accepted: bool


def recent(history: Sequence[Night]) -> list[Night]:
    """The nights to show, oldest first; none if there is only one."""
    ordered = sorted(history, key=lambda night: order(night.results))
    lines = {_line(cell) for night in ordered for cell in night.results.cells}
    return ordered[-max(2, MOST_POINTS // len(lines)) :] if lines and len(ordered) > 1 else []


def trends(history: Sequence[Night], styles: Styles) -> dict[str, Any] | None:
    """An invalid or missing cell is a gap in its line."""
    metrics = {path: Column(path) for path in (*PATHS, *(p for night in history for _, p in sorted(night.regressions)))}
    measured = [(run, cell) for run, night in enumerate(history) for cell in filter(is_verified, night.results.cells)]
    lines = []
    for pairs in group_by(reversed(measured), lambda pair: _line(pair[1])).values():
        cells, cell = dict(pairs), pairs[0][1]
        values = {
            path: [_figure(cells.get(run), each) for run in range(len(history))] for path, each in metrics.items()
        }
        regressions = {path: [run for run in cells if (cell.id, path) in history[run].regressions] for path in metrics}
        lines.append(
            {
                "style": styles[cell.label, cell.gpus].index,
                "model": cell.model,
                "hardware": captions.hardware(cell.hardware),
                "workload": captions.workload(cell.data),
                "load": describe_load(cell),
                "values": {path: each for path, each in values.items() if any(v is not None for v in each)},
                "regressions": {path: runs for path, runs in regressions.items() if runs},
                "accepted": [run for run in cells if cell.id in history[run].accepted],
            }
        )
    lines = [line for line in reversed(lines) if line["values"]]
    if not lines:
        return None
    return {
        "runs": [_run(night) for night in history],
        "tally": Counter(_TALLIED.get(kind := verdict_of(night).partition(":")[0], kind.lower()) for night in history),
        "metrics": [{"path": path, "name": each.title, "unit": each.unit} for path, each in metrics.items()],
        "lines": lines,
    }


def regressions(history: Sequence[Night]) -> list[Regression]:
    """Newest first."""
    found = []
    for night in reversed(history):
        cells = {cell.id: cell for cell in night.results.cells}
        for cell, path in sorted(night.regressions):
            if cell in cells:
                column = Column(path)
                figure = column.title, column.unit, column.value(cells[cell])
                found.append(Regression(night.results.run, cells[cell], *figure, cell in night.accepted))
    return found


def verdict_of(night: Night) -> str:
    """In the gate's own words. That it marked no regression does not mean that it ruled one out."""
    if night.broken:
        return "Broken: a job failed, a cell is invalid, or the run was cut short"
    return night.verdict or ("Regression found" if night.regressions else "No verdict stored")


def _run(night: Night) -> dict[str, Any]:
    run = night.results.run
    time = captions.moment(run.started_at, "%Y-%m-%d %H:%M:%S")
    return {"id": run.id, "time": time, "verdict": verdict_of(night), "accepted": len(night.accepted)}


def _line(cell: CellResult) -> tuple[str, str]:
    return cell.id, cell.hardware


def _figure(cell: CellResult | None, column: Column) -> float | None:
    return captions.rounded(column.value(cell), 5) if cell else None
