"""Several runs' results as one. Cells of different runs are never pooled as repeats."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from msgspec import structs

from reports.analysis.agreement import agreement, asked_trial, flag_odd_answers
from reports.analysis.capacity import with_unranked_reasons
from reports.analysis.comparability import flag_unequal_work
from reports.analysis.quality import beside_speed
from reports.analysis.validity import flag_invalid_replies
from reports.grouping import group_by
from reports.results import Agreement, Capacity, CellResult, Results
from reports.store.cell_names import tell_sizes_apart
from reports.store.identity import cell_id, cell_key
from reports.store.records import Part

Labelled = TypeVar("Labelled", CellResult, Capacity, Agreement)
T = TypeVar("T")


def merge(parts: Sequence[Results]) -> Results:
    """A run that comes twice counts once. A label that two runs use for the same load gets each run's id added."""
    parts = _without_repeated_runs(parts)
    measured = (cell for part in parts for cell in part.cells if not cell.imported_from)
    twins = group_by(measured, lambda c: (c.label, c.hardware, cell_key(c, Part.WORKLOAD | Part.LOAD)))
    clashes = {(c.run_id, c.label) for same in twins.values() if len({c.run_id for c in same}) > 1 for c in same}

    def renamed(item: Labelled, run_id: str) -> Labelled:
        clash = (run_id, item.label) in clashes
        return structs.replace(item, label=f"{item.label} ({run_id})" if clash else item.label)

    cells = [renamed(cell, cell.run_id) for part in parts for cell in part.cells]
    seen: Counter[str] = Counter()
    for cell in cells:
        cell.id = cell_id(cell)
        seen[cell.id] += 1
        if seen[cell.id] > 1:
            cell.id += f"-{seen[cell.id]}"
    agreements = _across_runs(cells, [renamed(each, part.run.id) for part in parts for each in part.agreement])
    capacities = [renamed(each, part.run.id) for part in parts for each in part.capacity]
    flag_invalid_replies(cells)
    flag_unequal_work(cells)
    tell_sizes_apart(cells)
    runs = {run.id: run for part in parts for run in (part.run, *part.merged_runs)}.values()
    # An imported file has no machine to show, and an evaluation no SLO or price.
    main, *others = sorted(runs, key=lambda run: (not run.harness_version, run.is_evaluation))
    merged = Results(
        run=main,
        complete=all(part.complete for part in parts),
        missing=_distinct([name for part in parts for name in part.missing]),
        left_out={name: reason for part in parts for name, reason in part.left_out.items()},
        cells=cells,
        failures=_distinct([failure for part in parts for failure in part.failures]),
        capacity=_distinct(with_unranked_reasons(capacities, cells)),
        agreement=_distinct(agreements),
        tuning=_distinct([each for part in parts for each in part.tuning]),
        scores=[score for part in parts for score in part.scores],
        unscored=_distinct([failure for part in parts for failure in part.unscored]),
        merged_runs=others,
    )
    return beside_speed(merged)


def _across_runs(cells: Sequence[CellResult], rows: list[Agreement]) -> list[Agreement]:
    """Judges anew the answers on each model that several runs asked, as if one run had held all their servers."""
    for model, of_model in group_by(cells, lambda cell: cell.model).items():
        servers = group_by(of_model, lambda cell: (cell.label, cell.run_id))
        uses = Counter(label for label, _ in servers)
        names = {(label, run): f"{label} ({run})" if uses[label] > 1 else label for label, run in servers}
        asked = {key: trial for key, own in servers.items() if (trial := asked_trial(own, label=names[key]))}
        if len({run for _, run in asked}) < 2:
            continue
        judged = agreement(asked.values())
        for key, row in zip(asked, judged, strict=True):
            flag_odd_answers(servers[key], [structs.replace(row, label=key[0])])
        outdated = {name for key in asked for name in (key[0], names[key])}
        rows = [*(row for row in rows if row.model != model or row.label not in outdated), *judged]
    return rows


def _without_repeated_runs(parts: Sequence[Results]) -> list[Results]:
    kept: list[Results] = []
    seen: set[str] = set()
    for part in parts:
        kept.append(structs.replace(part, cells=[cell for cell in part.cells if cell.run_id not in seen]))
        seen |= {cell.run_id for cell in part.cells if cell.run_id}
    return kept


def _distinct(items: list[T]) -> list[T]:
    return list({repr(item): item for item in items}.values())
