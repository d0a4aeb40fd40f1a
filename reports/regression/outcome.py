"""The outcome of a regression gate, and which cells count as lost."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from reports.errors import ReportError
from reports.regression.significance import Change
from reports.results import METRIC_PATHS, CellResult
from reports.store.cell_names import describe_cell
from reports.store.identity import cell_key
from reports.store.records import Failure, Part


class Fact(NamedTuple):
    """One thing about the two sides, such as their versions."""

    name: str
    base: str
    new: str


class Check(NamedTuple):
    """What became of one thing that is gated besides speed, or of a figure that could not be judged."""

    outcome: Literal["passed", "failed", "not judged", "warning"]
    text: str


@dataclass(kw_only=True)
class Comparison:
    threshold: float
    basis: str  # what the noise was taken from
    several_models: bool = False
    failed_jobs: list[Failure] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    became_invalid: list[CellResult] = field(default_factory=list)
    vanished: list[CellResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    compared: list[Fact] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)  # that made the runs, the base's first
    bisect: list[str] = field(default_factory=list)  # a sentence and a command, where both commits are known

    def checked(self, outcome: str) -> list[str]:
        return list(dict.fromkeys(check.text for check in self.checks if check.outcome == outcome))

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.verdict == "worse"]

    @property
    def failed(self) -> bool:
        return any((self.regressions, self.became_invalid, self.vanished, self.failed_jobs, self.checked("failed")))


DEFAULT_METRICS = ("output_tokens_per_s", "ttft_ms.p50", "tpot_ms.p50")
MOST_NAMED = 12


def check_gate(threshold: float, metrics: Sequence[str]) -> None:
    if not threshold >= 0:
        raise ReportError(f"The threshold cannot be {threshold:g}. Give 0 or more.")
    for path in metrics:
        if path not in METRIC_PATHS:
            raise ReportError(f"{path!r} cannot be gated. Choose from {', '.join(METRIC_PATHS)}.")


def name_cells(cells: Iterable[CellResult], with_model: bool) -> str:
    names = list(dict.fromkeys(describe_cell(cell, with_model) for cell in cells))
    return "; ".join(names[:MOST_NAMED]) + (f"; and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else "")


def vanished_cells(expected: Sequence[CellResult], new: Sequence[CellResult]) -> list[CellResult]:
    """Those of the unmatched cells that count as lost. A search that ran again may have chosen other loads."""
    searched = {(cell.label, cell_key(cell, Part.WORKLOAD | Part.SEARCH)) for cell in new if cell.search}
    return [cell for cell in expected if (cell.label, cell_key(cell, Part.WORKLOAD | Part.SEARCH)) not in searched]
