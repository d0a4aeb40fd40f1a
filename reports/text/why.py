"""Bottlenecks, and what separates the engines, as the terminal, Markdown and the page show them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reports.analysis.ranking.leads import Lead, Leaders
from reports.bottlenecks.separation import Separation, separation
from reports.grouping import group_by
from reports.results import Bottleneck, CellResult, throughput
from reports.store.cell_names import describe_cell, describe_load
from reports.text.formatting import counted

MOST_LINES = 12  # of each kind, where a report is plain text
MOST_RIVALS = 4  # of one leader under one load


class Limit(NamedTuple):
    """One engine's cells with the same code and the same remedy, but for its figures."""

    cell: CellResult  # the one that is shown
    bottleneck: Bottleneck
    others: int


class Gap(NamedTuple):
    """The loads under which one engine is ahead of another from the same cause."""

    leader: CellResult  # under the load with the widest margin
    other: CellResult
    found: Separation
    others: int


def limits(cells: Sequence[CellResult]) -> list[Limit]:
    """A light load is left out where the engine was also given a heavier one."""
    by_workload = group_by(cells, lambda cell: (cell.label, cell.model, cell.data, cell.hardware)).values()
    heaviest = {id(max(same, key=throughput)) for same in by_workload}
    found = [
        Limit(cell, cell.bottleneck, 0)
        for cell in cells
        if cell.bottleneck and (cell.bottleneck.code != "underloaded" or id(cell) in heaviest)
    ]

    def kind(limit: Limit) -> tuple[str, ...]:
        advice = "".join(filter(str.isalpha, limit.bottleneck.remedy))
        return limit.cell.label, limit.cell.model, limit.cell.hardware, limit.bottleneck.code, advice

    groups = group_by(found, kind).values()
    return [max(same, key=lambda limit: throughput(limit.cell))._replace(others=len(same) - 1) for same in groups]


def gaps(leaders: Iterable[Leaders]) -> list[Gap]:
    """Between each leader and the rivals that it is plainly ahead of. A cause that recurs is given once."""
    leads = (lead for each in leaders for lead in (each.throughput, each.latency) if lead)
    margins = {(gap.leader.id, gap.other.id): (margin, gap) for lead in leads for margin, gap in _gaps_in(lead)}

    def kind(pair: tuple[float, Gap]) -> tuple[str, ...]:
        leader, other, found, _ = pair[1]
        return leader.model, leader.hardware, leader.label, other.label, found.cause

    groups = group_by(margins.values(), kind).values()
    return [max(same, key=lambda pair: pair[0])[1]._replace(others=len(same) - 1) for same in groups]


def _gaps_in(lead: Lead) -> Iterator[tuple[float, Gap]]:
    for other, margin in lead.rivals[:MOST_RIVALS]:
        if margin.verdict != "too close to call" and (found := separation(lead.leader, other)):
            yield margin.value, Gap(lead.leader, other, found, 0)


def pieces(remedy: str) -> list[tuple[str, bool]]:
    """Its text in order, each piece with whether it is to be typed."""
    split = remedy.split("`")
    return [(piece, index % 2 == 1 and index < len(split) - 1 and piece != "") for index, piece in enumerate(split)]


def describe_why(cells: Sequence[CellResult], leaders: Iterable[Leaders]) -> Iterator[tuple[str, str]]:
    """Pairs of a statement and its remedy, which may be empty."""
    several = len({cell.model for cell in cells}) > 1
    all_gaps, all_limits = gaps(leaders), limits(cells)
    for leader, other, found, others in all_gaps[:MOST_LINES]:
        where = ", ".join([*[leader.model] * several, leader.data, describe_load(leader)]) + _and_more(others)
        yield f"What separates {leader.label} from {other.label} ({where}): {found.cause}. {found.evidence}", ""
    for cell, bottleneck, others in all_limits[:MOST_LINES]:
        where = describe_cell(cell, several) + _and_more(others)
        yield f"Bottleneck {bottleneck.code} ({where}): {bottleneck.evidence}", bottleneck.remedy
    if more := len(all_gaps[MOST_LINES:]) + len(all_limits[MOST_LINES:]):
        yield f"results.html has {more:,} more of these.", ""


def _and_more(cells: int) -> str:
    return f" and {counted(cells, 'more cell')}" if cells else ""
