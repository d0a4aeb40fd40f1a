"""The standings: every engine against a baseline, over all the workloads that they share."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from reports.analysis.comparability import comparison_groups, is_rankable, split_by_work, substitutes, workload_key
from reports.analysis.ranking.caveats import finding_notes, precision_notes, unequal_precisions
from reports.analysis.ranking.confounders import doubt
from reports.analysis.ranking.leads import LATENCY, THROUGHPUTS, Lead, certainty, contests, deciding_lead
from reports.analysis.ranking.rivals import CONFIDENCE, Match, is_tuned, match
from reports.errors import ReportError
from reports.grouping import group_by, listed
from reports.metrics.intervals import single_start
from reports.metrics.ratios import log_ratio
from reports.metrics.resources import device_of
from reports.results import CellResult, Certainty, Results, Standing, StandingRow, metric, value_of
from reports.store.cell_names import describe_load

Entrant = tuple[str, int | None]
"""A label and its number of GPUs."""
Row = list[CellResult]
"""One entrant's cell on each workload."""

_WEAKEST_FIRST: tuple[Certainty, ...] = ("too close to call", "one repeat", "single start", "too few requests", "clear")


class Margin(NamedTuple):
    """How many times better one row is than another."""

    ratios: list[float]  # on each workload
    ratio: float
    bounds: tuple[float, float] | None
    verdict: Certainty
    doubts: list[str]  # what else could account for it


def standings(results: Results) -> list[Standing]:
    """Throughput and latency for each model and kind of hardware. Simulated and dummy-weight cells stand apart."""
    same_work = [part for group in comparison_groups(results.cells) for part in split_by_work(group)]
    fields = group_by(same_work, lambda group: (group[0].model, device_of(group[0].hardware), substitutes(group[0])))
    runs, chosen = (results.run, *results.merged_runs), results.run.baseline
    given = dict.fromkeys((run.id, engine.label) for run in runs for engine in run.suite.engines)
    places = {each: place for place, each in enumerate(given)}
    unranked = [cell for cell in results.cells if not is_rankable(cell)]
    found = []
    for groups in fields.values():
        cells = [cell for group in groups for cell in group]
        order = _in_order(cells, places, chosen)
        wanted = next(iter(order)) if any(_is_named(chosen, cell) for cell in cells) else None
        for path in (*THROUGHPUTS, LATENCY):
            shared = _shared_workloads(contests(groups, path), path, order, wanted)
            found += [_standing(_without_stand_ins(leads, unranked), order, chosen) for leads in shared]
    return found


def check_baseline(name: str, results: Results) -> None:
    if not any(_is_named(name, cell) for cell in results.cells):
        raise unknown_baseline(name, (cell.label for cell in results.cells))


def unknown_baseline(name: str, labels: Iterable[str]) -> ReportError:
    known = listed([*map(repr, dict.fromkeys(labels))], 30)
    return ReportError(
        f"--baseline {name!r} is no engine's label. " + (f"Choose from {known}." if known else "Drop it.")
    )


def _is_named(name: str | None, cell: CellResult) -> bool:
    """Whether --baseline NAME means this cell's label, to which a merge may have added its run's id."""
    return name in (cell.label, cell.label.removesuffix(f" ({cell.run_id})"))


def entrant(cell: CellResult) -> Entrant:
    return cell.label, cell.gpus


def _in_order(
    cells: Sequence[CellResult], places: dict[tuple[str, str], int], chosen: str | None
) -> dict[Entrant, int]:
    """The chosen baseline first, and then as the engines were given. `places` is by run and label."""

    def precedence(cell: CellResult) -> tuple[bool, bool, int]:
        own = cell.run_id, cell.label.removesuffix(f" ({cell.run_id})")
        return cell.label != chosen, not _is_named(chosen, cell), places.get(own, len(places))

    entrants = dict.fromkeys(map(entrant, sorted(cells, key=precedence)))
    return {each: place for place, each in enumerate(entrants)}


def _shared_workloads(
    groups: Sequence[Row], path: str, order: dict[Entrant, int], wanted: Entrant | None
) -> Iterator[list[Lead]]:
    """For the largest set of engines that met under one load, the lead on each workload where all of them met.

    A set that holds `wanted` comes first. Engines that are still without a standing get further ones likewise.
    """
    rivals = [(members, group) for group in groups if len(members := frozenset(map(entrant, group))) > 1]
    meetings = Counter(members for members, _ in {(members, workload_key(group[0])): 0 for members, group in rivals})
    waiting = set[Entrant]().union(*meetings)
    while waiting:
        rows = max(
            (each for each in meetings if each & waiting),
            key=lambda each: (wanted in each & waiting, len(each), meetings[each], -min(map(order.__getitem__, each))),
        )
        waiting -= rows
        shared = ([cell for cell in group if entrant(cell) in rows] for members, group in rivals if members >= rows)
        by_workload = group_by(shared, lambda group: workload_key(group[0])).values()
        if leads := [lead for loads in by_workload if (lead := deciding_lead(loads, path))]:
            yield leads


def _without_stand_ins(leads: list[Lead], unranked: Sequence[CellResult]) -> list[Lead]:
    """Less those that fell to another load because a row's cell at the deciding one is not ranked, if any remain.

    A latency under a full load can be many times that of one request, so one such workload could turn the mean.
    """

    def decides(cell: CellResult) -> bool:
        return cell.concurrency == 1 if leads[0].path == LATENCY else cell.rate_type == "throughput"

    lost = {(entrant(cell), workload_key(cell)) for cell in unranked if decides(cell)}
    return [
        lead
        for lead in leads
        if decides(lead.ranked[0]) or lost.isdisjoint((entrant(cell), workload_key(cell)) for cell in lead.ranked)
    ] or leads


def _standing(leads: Sequence[Lead], order: dict[Entrant, int], chosen: str | None) -> Standing:
    path, per_gpu = leads[0].path, leads[0].ratio.per_gpu
    cells = [cell for lead in leads for cell in lead.ranked]
    rows = sorted(group_by(cells, entrant).values(), key=lambda row: order[entrant(row[0])])
    baseline = rows[0]
    margins = sorted(((_margin(row, baseline, path, per_gpu), row) for row in rows), key=lambda pair: -pair[0].ratio)
    ranked = [row for _, row in margins]
    labels = [row[0].label for row in ranked]
    held = match(labels, lambda one, other, level: _margin(ranked[one], ranked[other], path, per_gpu, level).verdict)
    over_others = {
        entrant(ranked[other][0]): _margin(ranked[held.leader], ranked[other], path, per_gpu, held.confidence)
        for other in held.others
    }
    too_close = {other for other, margin in over_others.items() if margin.verdict == "too close to call"}
    wins, precisions = Counter(entrant(lead.ranked[0]) for lead in leads), unequal_precisions(cells)
    doubts = (each for margin in (*over_others.values(), *(margin for margin, _ in margins)) for each in margin.doubts)
    first = baseline[0]
    # A tuning asks who wins, so there a baseline that nobody chose is not the one to beat.
    against_baseline = _is_named(chosen, first) or not any(map(is_tuned, labels))
    stand_in = [f"Where {chosen} is not ranked, {first.label} is the baseline."]
    return Standing(
        model=first.model,
        metric="latency" if path == LATENCY else "throughput",
        task=first.task,
        hardware=device_of(first.hardware) if per_gpu else first.hardware,
        per_gpu=per_gpu,
        baseline=first.label,
        workloads=len(leads),
        data=[cell.data for cell in baseline],
        loads=[describe_load(cell) for cell in baseline],
        rows=[
            StandingRow(
                label=row[0].label,
                engine=row[0].engine,
                gpus=row[0].gpus,
                precision=precisions.get(row[0].label),
                ratio=margin.ratio,
                low=margin.bounds and margin.bounds[0],
                high=margin.bounds and margin.bounds[1],
                worst=min(margin.ratios),
                best=max(margin.ratios),
                wins=wins[entrant(row[0])],
                too_close=entrant(row[0]) in too_close,
                ratios=margin.ratios,
            )
            for margin, row in margins
        ],
        leader=held.leader,
        rival=_best_of(ranked.index(baseline), held) if against_baseline else held.others[0],
        verdict=min((margin.verdict for margin in over_others.values()), key=_WEAKEST_FIRST.index),
        caveats=[
            *(stand_in if chosen and not _is_named(chosen, first) else []),
            *(f"{each}." for each in dict.fromkeys(doubts)),
            *precision_notes(cells),
            *_mixed_settings(rows),
            *finding_notes(cells).values(),
        ],
    )


def _best_of(row: int, held: Match) -> int:
    """The best row of this row's engine; or, if that is the leader's, of the next one."""
    return next((rows[0] for rows in held.rivals if row in rows), held.others[0])


def _margin(row: Row, other: Row, path: str, per_gpu: bool, confidence: float = CONFIDENCE) -> Margin:
    above, below = (other, row) if path == LATENCY else (row, other)
    pairs = zip(above, below, strict=True)
    ratios = [(value_of(top, path, per_gpu) or 1) / (value_of(bottom, path, per_gpu) or 1) for top, bottom in pairs]
    overall = geometric_mean(ratios)
    shared = any(len(cell.repeats) > 1 and single_start(cell) for cell in (*row, *other))
    bounds = None if shared else _bounds(above, below, path, overall, confidence)
    if row is other:
        return Margin(ratios, 1.0, bounds and (1.0, 1.0), "too close to call", [])
    ahead, behind = (row, other) if overall >= 1 else (other, row)
    reasons = (doubt(*pair, path, max(overall, 1 / overall)) for pair in zip(ahead, behind, strict=True))
    doubts = list(filter(None, reasons))
    requests = min(cell.metrics.e2e_ms.n for cell in (*row, *other))  # each workload has the same weight
    low, high = bounds or (None, None)
    verdict = "single start" if shared else certainty(low, high, requests, path)
    return Margin(ratios, overall, bounds, "too close to call" if doubts else verdict, doubts)


def _bounds(above: Row, below: Row, path: str, overall: float, confidence: float) -> tuple[float, float] | None:
    """One start of a server serves all the workloads, and moves them together. So the starts are the sample."""
    tops, bottoms = _starts(above, path), _starts(below, path)
    if min(len(tops), len(bottoms)) < 2:
        return None
    pairs = [(top, bottoms[requests]) for requests, top in tops.items() if requests in bottoms]
    if (estimate := log_ratio([*tops.values()], [*bottoms.values()], pairs)) is None:
        return None
    scale = (below[0].gpus or 1) / (above[0].gpus or 1)
    low, high = (scale * math.exp(min(bound, 50)) for bound in estimate.bounds(confidence))
    return min(low, overall), max(high, overall)


def _starts(row: Row, path: str) -> dict[Hashable, float]:
    """The geometric mean over the workloads of each repeat that has them all, keyed by the requests that it got."""
    figures = (
        (repeat.repeat, repeat.selection or cell.run_id, value)
        for cell in row
        for repeat in cell.repeats
        if (value := metric(repeat.metrics, path))
    )
    return {
        (number, *(requests for _, requests, _ in own)): geometric_mean(value for _, _, value in own)
        for number, own in group_by(figures, lambda figure: figure[0]).items()
        if len(own) == len(row)
    }


def _mixed_settings(rows: Iterable[Row]) -> list[str]:
    mixed = [row[0].label for row in rows if any(cell.settings != row[0].settings for cell in row)]
    return [f"Merged from runs with different settings: {listed(mixed)}."] if mixed else []
