"""Which engine leads, by how much, and how sure that is. Between unequal GPU counts, throughput is per GPU."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from reports import findings
from reports.analysis.comparability import (
    comparable,
    comparison_groups,
    is_rankable,
    shows_throughput,
    split_by_work,
    substitutes,
    workload_key,
)
from reports.analysis.ranking.confounders import doubt
from reports.analysis.ranking.rivals import CONFIDENCE, match
from reports.checks.sample_size import requests_needed
from reports.findings import has_finding
from reports.grouping import group_by, listed
from reports.metrics.intervals import single_start
from reports.metrics.ratios import cell_log_ratio
from reports.metrics.resources import device_of
from reports.results import HIGHER_IS_BETTER, CellResult, Certainty, throughput_path, value_of

LATENCY = "e2e_ms.p50"
THROUGHPUTS = ("output_tokens_per_s", "inputs_per_s")  # a cell has one of the two


@dataclass(frozen=True, kw_only=True)
class Ratio:
    """How many times better one cell is than another: above 1 is better, for latency as for throughput."""

    value: float
    low: float | None  # a 95% interval across repeats; None with one repeat
    high: float | None
    verdict: Certainty
    per_gpu: bool  # the GPU counts differ, so throughput was divided by them
    single_start: bool  # a side's repeats shared one server, so the interval is too narrow
    doubt: str | None = None  # what else could account for the margin, which is then too close to call


@dataclass(frozen=True, kw_only=True)
class Lead:
    """Engines ranked on one metric under one load."""

    path: str  # the metric
    ranked: list[CellResult]  # two or more under the same load, best first
    leader: CellResult  # the cell that stands for the first engine
    rivals: list[tuple[CellResult, Ratio]]  # each other engine at its best, with the leader's margin over it
    ratio: Ratio  # over the first of those; it says if the lead is real

    @property
    def rival(self) -> CellResult:
        return self.rivals[0][0]


@dataclass(frozen=True, kw_only=True)
class Leaders:
    """The latency and throughput leads for one model and workload on one kind of hardware."""

    model: str
    data: str
    hardware: str  # the kind of device, without a count
    latency: Lead | None  # median E2E, under the lightest load that two unsaturated cells share
    throughput: Lead | None  # output tokens/s or inputs/s, under a throughput load, or else the load that drew the most
    notes: list[str]  # sentences: why a lead is missing, or what to bear in mind


def leaders(cells: Iterable[CellResult]) -> list[Leaders]:
    """One for each model, workload and kind of hardware that has rankable cells under two labels."""
    found = []
    for rankable in group_by(filter(is_rankable, cells), workload_key).values():
        if len({(cell.label, cell.gpus) for cell in rankable}) < 2:
            continue
        same_load = comparison_groups(rankable)
        same_work = [part for group in same_load for part in split_by_work(group)]
        paths = LATENCY, throughput_path(rankable[0])
        latency, throughput = (deciding_lead(contests(same_work, path), path) for path in paths)
        notes = []
        if len(same_work) > len(same_load):
            notes.append("Cells that did unequal work are not ranked against each other.")
        if len(set(map(substitutes, rankable))) > 1:
            notes.append("Simulated cells, dummy weights and forced acceptance are ranked only against their like.")
        elif all(len(group) < 2 for group in same_load):
            notes.append("No two engines have a valid cell under the same load.")
        if any(len({cell.gpus for cell in group}) > 1 for group in same_work):
            notes.append(
                "GPU counts differ: throughput is ranked per GPU, and latency only between equal counts. "
                "A load too light to fill the larger count tells against it."
            )
        if not latency and (behind := [cell for cell in rankable if has_finding(cell, findings.SATURATED)]):
            notes.append(
                f"Latency is not ranked: {listed([*dict.fromkeys(cell.label for cell in behind)])} fell behind the "
                "rate, so the latency is mostly queueing and grows with the run's length. Lower the rate."
            )
        if short := dict.fromkeys(cell.label for cell in rankable if has_finding(cell, findings.SHORT_WINDOW)):
            notes.append(f"Throughput is not ranked where a window held no steady state: {', '.join(short)}.")
        elif not throughput and any(len(group) > 1 for group in same_work):
            notes.append(
                "Throughput is not ranked: one request at a time shows only latency, and a rate below saturation "
                "only what was offered. Add --rate-type throughput."
            )
        if rankable[0].hardware == "unknown":
            notes.append("The hardware behind a URL is unknown: this ranks the servers, not their engines.")
        found.append(
            Leaders(
                model=rankable[0].model,
                data=rankable[0].data,
                hardware=device_of(rankable[0].hardware),
                latency=latency,
                throughput=throughput,
                notes=notes,
            )
        )
    return found


def contests(same_work: Sequence[Sequence[CellResult]], path: str) -> list[list[CellResult]]:
    """From groups of cells that did the same work, those that can be ranked on LATENCY or on a throughput."""
    if path == LATENCY:
        kept_up = ([cell for cell in group if not has_finding(cell, findings.SATURATED)] for group in same_work)
        groups: list[Sequence[CellResult]] = [
            part for group in kept_up for part in group_by(group, lambda cell: cell.gpus).values()
        ]
    else:
        groups = [group for group in same_work if group[0].concurrency != 1 and all(map(shows_throughput, group))]
    return [[cell for cell in group if value_of(cell, path)] for group in groups]


def deciding_lead(groups: Iterable[Sequence[CellResult]], path: str) -> Lead | None:
    """Of one workload's contests, the lead at the load that stands for the workload."""
    found = [lead for group in groups if (lead := _lead(group, path))]
    if path == LATENCY:
        return min(found, key=_latency_preference, default=None)
    return max(found, key=_throughput_preference, default=None)


def certainty(low: float | None, high: float | None, requests: int, path: str) -> Certainty:
    """Whether a ratio is a real difference. Its interval must exclude 1 as it is printed, to two places."""
    if low is None or high is None:
        return "one repeat"
    if round(low, 2) <= 1 <= round(high, 2):
        return "too close to call"
    rank = re.search(r"\.p(\d+)$", path)
    return "clear" if requests >= requests_needed(int(rank[1]) if rank else 50) else "too few requests"


def ratio(cell: CellResult, baseline: CellResult, path: str, confidence: float = CONFIDENCE) -> Ratio | None:
    """How many times better `cell` is at a metric path. None where the two cannot be compared on it."""
    found = _measured_ratio(cell, baseline, path, confidence)
    if found is None or not (_has_steady(cell, path) and _has_steady(baseline, path)):
        return None
    winner, loser = (cell, baseline) if found.value >= 1 else (baseline, cell)
    reason = doubt(winner, loser, path, max(found.value, 1 / found.value))
    return replace(found, verdict="too close to call", doubt=reason) if reason else found


def _has_steady(cell: CellResult, path: str) -> bool:
    """False for a latency that grows with the run's length, and for a tail beyond which no request lies."""
    tail = re.search(r"\.p(9\d)$", path)
    if tail and not path.startswith("itl") and cell.metrics.e2e_ms.n * (100 - int(tail[1])) < 100:
        return False
    return not (path.startswith(("ttft", "e2e")) and has_finding(cell, findings.SATURATED))


def _measured_ratio(cell: CellResult, baseline: CellResult, path: str, confidence: float) -> Ratio | None:
    per_gpu = cell.gpus != baseline.gpus
    if not comparable(cell, baseline) or (per_gpu and not (path.endswith("_per_s") and cell.gpus and baseline.gpus)):
        return None
    if path.endswith(("tokens_per_s", "requests_per_s", "inputs_per_s")) and not (
        shows_throughput(cell) and shows_throughput(baseline)
    ):
        return None
    above, below = (cell, baseline) if path in HIGHER_IS_BETTER else (baseline, cell)
    top, bottom = value_of(above, path, per_gpu), value_of(below, path, per_gpu)
    if not top or not bottom:
        return None
    shared = any(len(each.repeats) > 1 and single_start(each) for each in (cell, baseline))
    estimate = cell_log_ratio(above, below, path)
    if estimate is None or min(len(cell.repeats), len(baseline.repeats)) < 2:
        return Ratio(
            value=top / bottom, low=None, high=None, verdict="one repeat", per_gpu=per_gpu, single_start=shared
        )
    scale = (below.gpus or 1) / (above.gpus or 1)
    bounds = [top / bottom, *(scale * math.exp(min(bound, 50)) for bound in estimate.bounds(confidence))]
    return Ratio(
        value=top / bottom,
        low=min(bounds),
        high=max(bounds),
        verdict=certainty(min(bounds), max(bounds), min(cell.metrics.e2e_ms.n, baseline.metrics.e2e_ms.n), path),
        per_gpu=per_gpu,
        single_start=shared,
    )


def pareto_front(cells: Iterable[CellResult], latency: str, throughput: str, per_gpu: bool = False) -> list[CellResult]:
    """The rankable cells that no other beats on both metric paths, quickest first. Pass one model and workload."""
    points = [
        (wait, rate, cell)
        for cell in filter(is_rankable, cells)
        if (wait := value_of(cell, latency)) is not None and (rate := value_of(cell, throughput, per_gpu)) is not None
    ]
    front, best = [], -math.inf
    for _, rate, cell in sorted(points, key=lambda point: (point[0], -point[1])):
        if rate > best:
            front.append(cell)
            best = rate
    return front


def _lead(group: Sequence[CellResult], path: str) -> Lead | None:
    per_gpu = len({cell.gpus for cell in group}) > 1
    # Two searches may meet at one load; an engine does not compete with itself.
    engines = {(cell.label, cell.gpus): cell for cell in group if value_of(cell, path, per_gpu)}.values()
    ranked = sorted(engines, key=lambda cell: value_of(cell, path, per_gpu) or 0, reverse=path in HIGHER_IS_BETTER)
    if len(ranked) < 2:
        return None

    def verdict(one: int, other: int, confidence: float) -> Certainty | None:
        found = ratio(ranked[one], ranked[other], path, confidence)
        return found.verdict if found else None

    held = match([cell.label for cell in ranked], verdict)
    leader = ranked[held.leader]
    margins = {other: ratio(leader, ranked[other], path, held.confidence) for other in held.others}
    if (margin := margins[held.others[0]]) is None:
        return None
    for further in margins.values():  # one that was held back may have been the fastest
        if not margin.doubt and further and further.doubt:
            margin = replace(margin, verdict="too close to call", doubt=further.doubt)
    rivals = [(ranked[best], over) for best, *_ in held.rivals if (over := margins[best])]
    return Lead(path=path, ranked=ranked, leader=leader, rivals=rivals, ratio=replace(margin, per_gpu=per_gpu))


def _latency_preference(lead: Lead) -> tuple[float, ...]:
    """The lowest is shown: real engines first, then synchronous and light loads."""
    best = lead.ranked[0]
    return len(substitutes(best)), best.concurrency != 1, best.metrics.requests_per_s or 0, -len(lead.ranked)


def _throughput_preference(lead: Lead) -> tuple[float, ...]:
    """The highest is shown: real engines first, then a throughput load, then the most output."""
    best = lead.ranked[0]
    return -len(substitutes(best)), best.rate_type == "throughput", value_of(best, lead.path) or 0, len(lead.ranked)
