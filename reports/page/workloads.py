"""Under the standings: who leads on each workload, or a lone engine's best figures."""

from collections.abc import Sequence
from dataclasses import dataclass

from reports.analysis.comparability import is_rankable, workload_key
from reports.analysis.ranking import leads
from reports.analysis.ranking.leads import LATENCY, Lead, Leaders
from reports.grouping import group_by
from reports.metrics.resources import device_of
from reports.results import CellResult, throughput_path, value_of
from reports.store.records import Finding

MOST_BARS = 8


@dataclass(frozen=True)
class Bar:
    cell: CellResult
    value: float
    width: float  # this and the whisker's ends are percentages of the track
    whisker: tuple[float, float] | None


@dataclass(frozen=True)
class Headline:
    """The answer on latency or on throughput. Its bars are the engines in the lead, or a lone engine's loads."""

    path: str
    best: CellResult
    lead: Lead | None
    bars: list[Bar]
    absent: list[CellResult]  # a cell of each engine that ran this workload and is missing from the lead
    loads: int = 1  # how many a lone engine's best was chosen from

    @property
    def absent_for_their_size(self) -> bool:
        return self.path == LATENCY and all(cell.gpus != self.best.gpus for cell in self.absent)


@dataclass(frozen=True)
class Workload:
    model: str
    hardware: str
    data: str
    cells: list[CellResult]
    throughput: Headline | None
    latency: Headline | None
    leaders: Leaders | None  # None where one engine has all the ranked cells


def workloads(cells: Sequence[CellResult]) -> list[Workload]:
    found = []
    for group in group_by(cells, workload_key).values():
        if ranked := list(filter(is_rankable, group)):
            leaders = next(iter(leads.leaders(group)), None)
            lone = _lone_engine(ranked, throughput_path(ranked[0])), _lone_engine(ranked, LATENCY)
            where = group[0].model, device_of(group[0].hardware), group[0].data
            found.append(Workload(*where, ranked, *(_leads(leaders, group) if leaders else lone), leaders))
    return found


def warnings(cells: Sequence[CellResult]) -> list[tuple[Finding, list[CellResult]]]:
    """Each kind of warning once, as its first cell has it, since most recur from cell to cell."""
    pairs = [(warning, cell) for cell in cells for warning in cell.warnings]
    return [(same[0][0], [cell for _, cell in same]) for same in group_by(pairs, lambda pair: pair[0].code).values()]


def _leads(leaders: Leaders, group: Sequence[CellResult]) -> tuple[Headline | None, Headline | None]:
    def headline(lead: Lead | None) -> Headline | None:
        if lead is None:
            return None
        bars = _bars(lead.ranked[:MOST_BARS], lead.path, lead.ratio.per_gpu)
        engines = {(cell.label, cell.gpus) for cell in lead.ranked}
        absent = {(cell.label, cell.gpus): cell for cell in group if (cell.label, cell.gpus) not in engines}
        return Headline(lead.path, lead.leader, lead, bars, list(absent.values()))

    return headline(leaders.throughput), headline(leaders.latency)


def _lone_engine(cells: Sequence[CellResult], path: str) -> Headline | None:
    measured = [cell for cell in cells if value_of(cell, path) is not None]
    if not measured:
        return None
    best = (min if path == LATENCY else max)(measured, key=lambda cell: value_of(cell, path) or 0)
    return Headline(
        path, best, None, _bars(measured, path, False) if 1 < len(measured) <= MOST_BARS else [], [], len(measured)
    )


def _bars(cells: Sequence[CellResult], path: str, per_gpu: bool) -> list[Bar]:
    values = [value_of(cell, path, per_gpu) or 0 for cell in cells]
    intervals = [interval_of(cell, path, per_gpu) for cell in cells]
    # One wild interval must not flatten every bar: it runs off the track instead.
    full = min(max(*values, *(interval[1] for interval in intervals if interval)), 1.5 * max(values)) or 1
    return [
        Bar(cell, value, 100 * value / full, ends and (100 * ends[0] / full, min(100, 100 * ends[1] / full)))
        for cell, value, ends in zip(cells, values, intervals, strict=True)
    ]


def interval_of(cell: CellResult, path: str, per_gpu: bool = False) -> tuple[float, float] | None:
    interval, divisor = cell.intervals.get(path), cell.gpus if per_gpu else 1
    return (interval.low / divisor, interval.high / divisor) if interval and divisor else None
