"""`harness history`: judges and stores the latest night, accepts it if asked, and says what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reports.errors import ReportError
from reports.grouping import listed
from reports.regression.nightly.gate import judge_night
from reports.regression.nightly.nights import Night, order, read_history, write_night
from reports.regression.outcome import DEFAULT_METRICS, Comparison, check_gate
from reports.regression.output import MARKDOWN_OPENING, headline, markdown
from reports.results import CellResult, Mask, Results, unmasked
from reports.store.cell_names import describe_cell
from reports.store.outputs import write_output
from reports.text.formatting import escape_markdown

MOST_NAMED = 20
_ACCEPTED = "## Accepted as the new baseline"
_SUMMARY_OPENING = f"{MARKDOWN_OPENING}|{_ACCEPTED}\n|No earlier valid night on this hardware"


@dataclass(frozen=True)
class Judgement:
    history: Path
    night: Night
    comparison: Comparison
    refused: bool  # it was to be accepted, but is broken

    @property
    def unaccepted(self) -> list[CellResult]:
        """The cells that fail the night until they are mended or accepted."""
        found = self.comparison
        checked = [cell for cell in self.night.results.cells if cell.id in self.night.failed_checks]
        cells = [*(change.cell for change in found.regressions), *checked, *found.vanished]
        return list({cell.id: cell for cell in cells if cell.id not in self.night.accepted}.values())

    @property
    def failed(self) -> bool:
        return bool(self.night.broken or self.comparison.became_invalid or self.unaccepted)


def add_night(
    history: Path,
    results: Results,
    *,
    threshold: float = 0.05,
    accept: bool = False,
    cells: Sequence[str] = (),
    mask: Mask = unmasked,
) -> Judgement:
    """Judges and stores the night. With `accept` it starts a new baseline for `cells`, or else for all its cells."""
    check_gate(threshold, DEFAULT_METRICS)
    if cells and not accept:
        raise ReportError("--cell says which cells to accept. Add --accept.")
    if results.run.is_evaluation:
        raise ReportError(f"{history.parent} holds only scores, and the history is of speed. Run `harness run` first.")
    nights = read_history(history, mask)
    night, comparison = judge_night([n for n in nights if order(n.results) < order(results)], results, threshold)
    night = replace(night, verdict=headline(comparison))
    if not night.broken:
        night.accepted.update(*(each.accepted for each in nights if each.results.run.id == results.run.id))
        if accept:
            night.accepted.update(_chosen([*results.cells, *comparison.vanished], cells))
    write_night(history, night)
    return Judgement(history, night, comparison, refused=accept and night.broken)


def _chosen(cells: Sequence[CellResult], ids: Sequence[str]) -> Sequence[str]:
    known = [cell.id for cell in cells]
    if unknown := [each for each in ids if each not in known]:
        raise ReportError(f"The latest night has no cell {unknown[0]!r}. Choose from {listed(known, MOST_NAMED)}.")
    return ids or known


def notes(judgement: Judgement) -> Iterator[str]:
    """What follows the comparison: why the night is broken, what was accepted, and what to do next."""
    results, out = judgement.night.results, shlex.quote(str(judgement.history.parent))
    if not results.complete:
        yield "The run is incomplete." if results.missing else "The run was cut short."
    yield from (f"{failure.label} failed: {failure.message}" for failure in results.failures)
    if judgement.refused:
        yield "Nothing was accepted: a broken night cannot be a baseline."
    if accepted := sorted(judgement.night.accepted):
        yield f"Accepted: this night starts a new baseline for {listed(accepted, MOST_NAMED)}."
    if judgement.night.broken or judgement.comparison.became_invalid:
        yield "Next: mend what broke, and run the night again. results.html has the findings and the engines' logs."
    elif cells := judgement.unaccepted:
        several = judgement.comparison.several_models
        yield "Next: run the night again to rule out a busy machine. results.html shows when the change began."
        yield (
            f"If the change is intended, accept it with: harness history --out {out} --accept. Add --cell ID for one "
            'cell. On GitHub, run the Nightly workflow with "all" or the ids as its input.'
        )
        yield from (f"{describe_cell(cell, several)} has the id {cell.id}." for cell in cells[:MOST_NAMED])


def write_summary(path: Path, judgement: Judgement) -> None:
    """The job summary, in Markdown."""
    parts = [markdown(judgement.comparison), *(f"{escape_markdown(note)}\n" for note in notes(judgement))]
    if judgement.night.accepted and not judgement.failed:
        parts.insert(0, f"{_ACCEPTED}\n\nAgainst the old baseline:\n")
    write_output(path, "\n".join(parts).encode(), _SUMMARY_OPENING)
