"""Reads what became of a stored start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.studies.bisect.turns import Failure, Result, Start
from reports.analysis.agreement import agreement, asked_trial
from reports.analysis.cells import judge
from reports.analysis.objective import direction, load_key, measure
from reports.analysis.tuning import read_cells
from reports.results import CellResult
from reports.store import run_folder, study_folder
from reports.store.cell_names import describe_load

NOT_BUILT = "Not built. "


@dataclass(frozen=True)
class Figure:
    metric: str
    load: str
    value: float

    @property
    def name(self) -> str:
        return f"{self.metric} of {self.load}"


@dataclass(frozen=True)
class Stored:
    start: Start
    folder: Path
    figures: dict[str, Figure] = field(default_factory=dict)
    cells: Sequence[CellResult] = ()
    failure: Failure | None = None
    note: str = ""

    @property
    def result(self) -> Result:
        costs = {key: -direction(each.metric) * math.log(each.value) for key, each in self.figures.items()}
        return Result(self.start, costs, self.failure)


def read_start(folder: Path, metrics: Sequence[str]) -> Stored:
    step = study_folder.read_step(folder, Start)
    stored = Stored(step.choice, folder)
    if step.refused:
        failure: Failure = "did_not_build" if step.refused.startswith(NOT_BUILT) else "did_not_start"
        return replace(stored, failure=failure, note=step.refused.removeprefix(NOT_BUILT))
    trials, fault = read_cells(folder, judge)
    if fault:
        return replace(stored, failure="invalid" if fault.outcome == "invalid" else "did_not_start", note=fault.note)

    cells, run = [cell for _, cell in trials], run_folder.read_run(folder)
    measured = {metric: measure(cells, run, metric) for metric in metrics}
    loads = {load_key(cell): f"{cell.data}, {describe_load(cell)}" for cell in cells}
    figures = {
        f"{metric} {key}": Figure(metric, loads.get(key, key.strip()), value)
        for metric, measurement in measured.items()
        for key, value in measurement.figures.items()
    }
    if not figures:
        return replace(stored, failure="invalid", note=measured[metrics[0]].note)
    return replace(stored, figures=figures, cells=cells)


def with_answers_checked(starts: Sequence[Stored], good: str) -> list[Stored]:
    """The speed of a revision that does not answer as the good end does says nothing."""
    asked = (asked_trial(each.cells, label="the good end") for each in starts if each.start.revision == good)
    reference = next(filter(None, asked), None)

    def checked(stored: Stored) -> Stored:
        own = asked_trial(stored.cells, label="this revision")
        if not (own and reference and any(row.stands_out for row in agreement([reference, own]))):
            return stored
        return replace(stored, failure="different_answers", note="Its greedy answers part from those of the good end.")

    return list(map(checked, starts))
