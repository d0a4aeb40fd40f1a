"""The history: a small file for each night."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec import structs

from reports.analysis.verdicts import run_failed
from reports.errors import NewerSchemaError, ReportError
from reports.metrics.intervals import cell_intervals
from reports.results import CellResult, Mask, Repeat, Results, unmasked
from reports.store.files import read_file, write_file
from reports.store.records import SCHEMA_VERSION
from reports.store.strays import originals
from reports.store.suite import RecordedSuite
from reports.store.versioned_json import decode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Night:
    results: Results  # with the figures of each cell and repeat, but without records, logs or the suite
    regressions: set[tuple[str, str]]  # (cell id, metric path)
    accepted: set[str] = field(default_factory=set)  # the ids of the cells that start a new baseline
    failed_checks: set[str] = field(default_factory=set)  # those that failed on anything but speed; not stored
    verdict: str | None = None  # the gate's headline on that night; the first release did not store it

    @property
    def broken(self) -> bool:
        return not (self.results.complete and self.results.cells) or run_failed(self.results)


Past = Sequence[tuple[Night, CellResult]]
"""One cell on each earlier night that measured it, oldest first."""


class _File(msgspec.Struct):
    schema_version: int
    results: Results
    regressions: list[tuple[str, str]]
    accepted: list[str] = []
    verdict: str | None = None


def write_night(history: Path, night: Night) -> None:
    results = _without_details(night.results)
    stored = _File(SCHEMA_VERSION, results, sorted(night.regressions), sorted(night.accepted), night.verdict)
    path = history / f"{Path(results.run.id).name}.json"
    write_file(path, msgspec.json.encode(stored), replace=True)  # a resumed night comes again


def read_history(history: Path, mask: Mask = unmasked) -> list[Night]:
    """Oldest first."""
    nights = {}
    for path in history.glob("[!.]*.json"):
        try:
            stored = decode(read_file(path), _File, path)
        except NewerSchemaError:
            raise
        except ReportError as error:
            log.warning("A night is left out of the history. %s", error)
        else:
            nights[path] = Night(
                mask(stored.results), set(stored.regressions), set(stored.accepted), verdict=stored.verdict
            )
    kept, copies = originals(nights, lambda path: nights[path].results.run.id)
    for path, reason in copies.items():
        log.warning("%s is left out of the history: it is %s.", path, reason)
    return sorted((nights[path] for path in kept), key=lambda night: order(night.results))


def results_of_night(content: str, path: Path) -> Results:
    """The results in a night's file, with the intervals that it leaves out."""
    results = decode(content, _File, path).results
    for cell in results.cells:
        cell.intervals = cell_intervals(cell)
    return results


def order(results: Results) -> tuple[str, str]:
    return results.run.started_at, results.run.id


def _without_details(results: Results) -> Results:
    failures = [structs.replace(failure, log_tail="") for failure in results.failures]
    run = structs.replace(results.run, suite=RecordedSuite())
    cells = list(map(_short_cell, results.cells))
    return structs.replace(results, run=run, cells=cells, failures=failures, standings=[], scores=[], unscored=[])


def _short_cell(cell: CellResult) -> CellResult:
    tokens = structs.replace(cell.tokens, first_inputs=[], first_outputs=[])
    return structs.replace(cell, repeats=list(map(_short_repeat, cell.repeats)), intervals={}, errors={}, tokens=tokens)


def _short_repeat(repeat: Repeat) -> Repeat:
    server = repeat.server and structs.replace(repeat.server, command=None, effective_settings={}, details={})
    return structs.replace(repeat, server=server, records=None)
