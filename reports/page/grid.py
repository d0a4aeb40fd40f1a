"""The heat map's ratios: each engine against each baseline, over the grid of input and output lengths."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from reports.analysis.comparability import comparison_groups
from reports.analysis.ranking import leads
from reports.analysis.ranking.rivals import is_tuned
from reports.analysis.ranking.standings import standings
from reports.grouping import group_by
from reports.metrics.resources import device_of
from reports.page import captions
from reports.page.styles import Styles
from reports.results import CellResult, Results
from reports.store.cell_names import describe_load
from reports.text.columns import columns

METRICS = columns("output_tokens_per_s", "e2e_ms.p50", "ttft_ms.p50", "ttft_ms.p99", "tpot_ms.p50")
DOUBTS = ("", "too close to call", "one repeat", "single start", "too few requests")
MOST_PAIRS = 5000
"""Pairs grow with the square of the engine settings. Past this many, only the first few can be the baseline."""

Rivals = list[CellResult]


def grids(cells: Sequence[CellResult], styles: Styles) -> list[dict[str, Any]]:
    """One for each model, kind of hardware and load with two shapes or more, and a ratio for at least one."""
    shaped = [cell for cell in cells if captions.lengths(cell.data)]
    groups = [group for group in comparison_groups(shaped) if len(group) > 1]
    baselines = max(1, MOST_PAIRS // max(1, sum(map(len, groups))))
    by_load = group_by(groups, lambda group: _where(group[0]))
    ran = group_by(shaped, _where)
    found = []
    for (model, device, load), same_load in by_load.items():
        shapes = {shape for cell in ran[model, device, load] if (shape := captions.lengths(cell.data))}
        if len(shapes) < 2:
            continue
        allowed = sorted({styles[c.label, c.gpus].index for group in same_load for c in group})[:baselines]
        metrics = [
            {"path": column.path, "name": column.title, "ratios": ratios}
            for column in METRICS
            if (ratios := _ratios(same_load, column.path, styles, allowed))
        ]
        if metrics:
            inputs, outputs = (sorted(set(side)) for side in zip(*shapes, strict=True))
            where = {"model": model, "hardware": captions.hardware(device), "load": load}
            busiest = max(cell.metrics.output_tokens_per_s or 0 for group in same_load for cell in group)
            found.append({**where, "busiest": round(busiest), "inputs": inputs, "outputs": outputs, "metrics": metrics})
    return found


def opening_baseline(results: Results) -> str | None:
    """The one that was chosen; or, after a tuning, the leader's rival at its best."""
    if results.run.baseline or not any(is_tuned(cell.label) for cell in results.cells):
        return results.run.baseline
    return next((each.rows[each.rival].label for each in standings(results)), None)


def _where(cell: CellResult) -> tuple[str, str, str]:
    return cell.model, device_of(cell.hardware), describe_load(cell)


def _ratios(groups: Sequence[Rivals], path: str, styles: Styles, baselines: Sequence[int]) -> dict[int, Any]:
    """By the baseline's style, then the contender's, then the workload."""
    ratios: dict[int, Any] = {}
    for group in groups:
        styled = [(styles[c.label, c.gpus].index, c) for c in group]
        for (base, baseline), (own, cell) in product([each for each in styled if each[0] in baselines], styled):
            if base != own and (ratio := leads.ratio(cell, baseline, path)):
                doubt = ratio.verdict if ratio.verdict != "clear" else "single start" * ratio.single_start
                figures = [None if value is None else round(value, 3) for value in (ratio.value, ratio.low, ratio.high)]
                entry = [*figures, DOUBTS.index(doubt), int(ratio.per_gpu)]
                ratios.setdefault(base, {}).setdefault(own, {})[cell.data] = entry
    return ratios
