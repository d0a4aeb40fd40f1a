"""Reduces one engine's cells to a verdict and the figures by which a study compares it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from reports import findings
from reports.analysis.capacity import bounds_capacity, capacities
from reports.findings import has_finding
from reports.results import HIGHER_IS_BETTER, METRIC_PATHS, CellResult, value_of
from reports.store.identity import cell_key
from reports.store.records import Cell, Part, Run

CAPACITY = "capacity"
OBJECTIVES = (*METRIC_PATHS, CAPACITY)
# These two keep an engine from being ranked against rivals, and not against itself.
_BY_RIVALS = {findings.DIFFERENT_ANSWERS.code, findings.CAVEAT.code}
_UNRANKABLE = {code for code, kind in findings.KINDS.items() if kind.ranked == "never"} - _BY_RIVALS

Outcome = Literal["measured", "invalid", "missed_slo", "did_not_start"]


@dataclass(frozen=True)
class Measurement:
    outcome: Outcome
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)  # by load, or by search. All are above 0
    is_bound: bool = False  # a figure was 0, and is given as the most that it can have been without showing
    resolution: float = 0.0  # the log of the factor by which the true figures may be higher, as in a bracket
    ended_early: bool = False
    gpus: int | None = None


def load_key(cell: Cell) -> str:
    """Equal for cells with the same workload and load, whatever the engine and the seed."""
    return repr((cell.data, cell_key(cell, Part.LOAD | Part.CONDITIONS | Part.SEARCH)))


def was_asked_for(cell: Cell, run: Run) -> bool:
    """False for a load that a search chose, the unpaced ones with which it begins included."""
    if cell.search or cell.rate_type not in ("synchronous", "throughput"):
        return not cell.search
    return any(
        load.rate_type == cell.rate_type
        and cell.data in load.data
        and load.concurrency in (None, cell.concurrency)
        and load.requests in (None, cell.planned_requests)
        and load.duration in (None, cell.duration_s)
        for load in run.suite.loads
    )


def measure(cells: Sequence[CellResult], run: Run, objective: str) -> Measurement:
    """A load that was asked for must be valid and meet the SLO. A search may overload the engine, as it is meant to."""
    asked = [cell for cell in cells if was_asked_for(cell, run)]
    searched = [cell for cell in cells if not was_asked_for(cell, run)]
    stopped = any(has_finding(cell, findings.STOPPED_EARLY) for cell in asked)
    for cell in cells:
        overloaded = has_finding(cell, findings.STOPPED_EARLY) or (cell in searched and bounds_capacity(cell))
        faults = [*([] if overloaded else cell.problems), *(w for w in cell.warnings if w.code in _UNRANKABLE)]
        if faults:
            return Measurement("invalid", f"{faults[0].code}: {faults[0].message}")

    figures: dict[str, float] = {}
    is_bound, widths = False, []
    missed = any(cell.slo_met is False for cell in asked)
    if run.slo:
        within = {cell.data for cell in searched if cell.valid and cell.slo_met}
        missed |= any(cell.data not in within for cell in searched)
    if objective == CAPACITY:
        for found in capacities(cells, run.slo or ""):
            is_bound, missed = is_bound or not found.low, missed or not found.low
            if rate := found.low or found.high:
                figures[f"{found.data} {found.arrivals}"] = rate
            widths.append(math.log(found.high / found.low) if found.low and found.high else 0.0)
    else:
        for cell in (*asked, *(cell for cell in searched if cell.valid)):
            value = value_of(cell, objective)
            if value == 0 and objective in ("goodput_per_s", "slo_attainment"):  # as if one request had been good
                per_s = cell.metrics.requests_per_s or 0 if objective == "goodput_per_s" else 1
                value, is_bound = per_s / cell.requests.sent, is_bound or cell in asked
            # Each setting's search chooses other rates, so it counts by its peak.
            key = load_key(cell) if cell in asked or objective not in HIGHER_IS_BETTER else f"{cell.data} peak"
            if value:
                figures[key] = max(value, figures.get(key, 0))
            elif cell in asked and not stopped and not missed:
                return Measurement("invalid", f"It has no figure for {objective}.")
    if not (figures or stopped or missed):
        return Measurement("invalid", f"It has no figure for {objective}.")
    reason = "It was ended once that was certain." if missed else "It was under half as fast as the best so far."
    note = reason if stopped else ""
    outcome: Outcome = "missed_slo" if missed else "measured"
    return Measurement(outcome, note, figures, is_bound, fmean(widths or [0]), stopped, cells[0].gpus)


def direction(objective: str) -> int:
    return 1 if objective in (*HIGHER_IS_BETTER, CAPACITY) else -1


def size_ratio(one: Measurement, other: Measurement, objective: str) -> float:
    """How many times the other's GPUs it has, if the objective is a rate. Rates are compared for each GPU."""
    is_rate = objective == CAPACITY or objective.endswith("_per_s")
    return one.gpus / other.gpus if is_rate and one.gpus and other.gpus else 1.0


def scores(one: Measurement, other: Measurement, objective: str) -> tuple[float, float] | None:
    """The log of each one's geometric mean over the figures that both have, signed so that more is better."""
    if not (shared := sorted(one.figures.keys() & other.figures.keys())):
        return None
    ours, theirs = (
        direction(objective) * fmean(math.log(each.figures[key]) for key in shared) for each in (one, other)
    )
    return ours - math.log(size_ratio(one, other, objective)), theirs
