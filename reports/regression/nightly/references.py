"""The earlier nights that tonight's answers, stream, capacity and SLO are held against, by the checks of `compare`."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import structs

from reports.grouping import group_by, listed
from reports.regression.checks import check_answers, check_capacity, check_slo
from reports.regression.matching import Pair, Sides
from reports.regression.nightly.nights import Night, Past
from reports.regression.outcome import Check
from reports.results import CellResult, Results

Checked = tuple[list[Check], list[CellResult]]
"""The checks, and the cells that a failed one concerns."""


def check_servers(unbroken: Sequence[Night], results: Results, threshold: float) -> Checked:
    """Each server's answers and capacities, against the first night of its baseline that has them."""
    checks, failing, first_timers = [], [], []
    for (label, model), cells in group_by(results.cells, lambda cell: (cell.label, cell.model)).items():
        tonight = _of_server(results, label, model)
        if not (past := _since_accepted(unbroken, label, model)):
            first_timers.append(label)
            continue
        alike = [each for each in past if each.cells[0].hardware == cells[0].hardware]
        # Garbage is garbage on any hardware, but a capacity holds on one kind only.
        answered = next(filter(_has_answers, [*alike, *past]), past[0])
        searched = next((each for each in alike if each.capacity), structs.replace(past[0], capacity=[]))
        own = [*check_answers(Sides(answered, tonight)), *check_capacity(Sides(searched, tonight), threshold)]
        checks += own
        failing += cells if any(check.outcome == "failed" for check in own) else []
    if first_timers:
        names = listed([*dict.fromkeys(first_timers)])
        checks.append(Check("not judged", f"the answers of {names}, because there is no baseline yet."))
    return checks, failing


def check_slos(cells: Sequence[tuple[Past, CellResult]], results: Results) -> Checked:
    """Each cell against the last night of its baseline that met the SLO, so that a miss goes on failing."""
    references = [(_last_met(past, results.run.slo), cell) for past, cell in cells if past]
    runs = {night.results.run.id: night.results.run for (night, _), _ in references}
    base = structs.replace(results, merged_runs=list(runs.values()))
    pairs = [(structs.replace(before, run_id=night.results.run.id), cell) for (night, before), cell in references]
    sides = Sides(base, results)
    failing = [pair[1] for pair in pairs if any(check.outcome == "failed" for check in check_slo(sides, [pair]))]
    checks = list(check_slo(sides, pairs))
    if results.run.slo and len(pairs) < len(cells):
        checks = [check for check in checks if check.outcome != "passed"]
        checks.append(Check("not judged", "the SLO of the cells that have no baseline."))
    return checks, failing


def losses(
    cells: Sequence[tuple[Past, CellResult]], has_lost: Callable[[CellResult, CellResult], object]
) -> list[Pair]:
    """The cells that have lost something, each after the last night of its baseline that had it."""
    pairs = []
    for past, cell in cells:
        for night, before in reversed(past):
            if has_lost(before, cell):
                pairs.append((before, cell))
                break
            if cell.id in night.accepted:
                break
    return pairs


def _last_met(past: Past, slo: str | None) -> tuple[Night, CellResult]:
    for night, cell in reversed(past):
        if cell.slo_met and night.results.run.slo == slo:
            return night, cell
        if cell.id in night.accepted:
            break
    return past[-1]


def _since_accepted(nights: Sequence[Night], label: str, model: str) -> list[Results]:
    """A server's part of each night, from the last on which all its cells were accepted."""

    def newest_first() -> Iterator[Results]:
        for night in reversed(nights):
            if (part := _of_server(night.results, label, model)).cells:
                yield part
                if all(cell.id in night.accepted for cell in part.cells):
                    return

    return [*newest_first()][::-1]


def _of_server(results: Results, label: str, model: str) -> Results:
    return structs.replace(
        results,
        cells=[cell for cell in results.cells if cell.label == label and cell.model == model],
        capacity=[each for each in results.capacity if each.label == label and each.model == model],
    )


def _has_answers(results: Results) -> bool:
    return any(repeat.server and repeat.server.answers for cell in results.cells for repeat in cell.repeats)
