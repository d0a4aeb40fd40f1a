"""Judges a night against the earlier ones, and says what could not be judged."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from reports.analysis.capacity import is_broken
from reports.analysis.comparability import is_verified
from reports.grouping import group_by
from reports.metrics.intervals import repeat_values, variance
from reports.metrics.resources import device_of
from reports.regression.bisect_command import bisect_advice
from reports.regression.checks import (
    answers_differ,
    check_streams,
    check_valid_replies,
    fewer_valid_since,
    withheld_since,
)
from reports.regression.nightly.baseline import Baseline, Point, baseline_of
from reports.regression.nightly.nights import Night, Past
from reports.regression.nightly.references import check_servers, check_slos, losses
from reports.regression.nightly.windows import Outcome, judge_metrics
from reports.regression.outcome import DEFAULT_METRICS, Check, Comparison, name_cells, vanished_cells
from reports.regression.significance import Change
from reports.results import HIGHER_IS_BETTER, CellResult, Results, paths_for, value_of
from reports.store.identity import cell_key
from reports.store.records import Part

NIGHTS_OF_A_SKIPPED_ENGINE = 10


class _Metric(NamedTuple):
    cell: CellResult
    path: str
    baseline: Baseline
    tonight: Point


def judge_night(earlier: Sequence[Night], results: Results, threshold: float) -> tuple[Night, Comparison]:
    """Compares a night with the earlier ones, given oldest first. Also returns the night, with its regressions."""
    unbroken = [night for night in earlier if not night.broken]
    pasts = group_by(
        ((night, cell) for night in unbroken for cell in night.results.cells if is_verified(cell)),
        lambda pair: pair[1].id,
    )
    alike = [(_alike(pasts.get(cell.id, []), cell), cell) for cell in results.cells]
    unstreamed = losses(alike, lambda before, cell: withheld_since(before, cell, DEFAULT_METRICS))
    less_valid = losses(alike, fewer_valid_since)
    withheld = {(pair[1].id, path) for pair in unstreamed for path in withheld_since(*pair, DEFAULT_METRICS)}
    metrics, unjudged = [], []
    for past, cell in alike:
        reasons = {}
        for path in paths_for(cell.task, DEFAULT_METRICS):
            baseline = baseline_of(_points(past, path), threshold)
            if cell.valid and baseline.points and (tonight := _point(cell, path)):
                metrics.append(_Metric(cell, path, baseline, tonight))
            elif (cell.id, path) not in withheld:
                reasons[path] = _why_not_judged(cell, path, past, pasts.get(cell.id, []))
        unjudged += [(", ".join(paths), why, cell) for why, paths in group_by(reasons, reasons.__getitem__).items()]
    outcomes = judge_metrics([(each.baseline, each.tonight) for each in metrics], threshold)
    of_servers, failed_servers = check_servers(unbroken, results, threshold)
    of_slos, failed_slos = check_slos(alike, results)
    lost = _lost(unbroken, results)
    several = len({cell.model for cell in (*lost, *results.cells)}) > 1
    comparison = Comparison(
        threshold=threshold,
        basis="the variation between nights",
        several_models=several,
        changes=list(map(_change, metrics, outcomes)),
        became_invalid=list(filter(is_broken, results.cells)),
        vanished=lost,
        checks=[
            *_not_judged(unjudged, several),
            *of_servers,
            *check_valid_replies(less_valid, several),
            *check_streams(unstreamed, DEFAULT_METRICS, several),
            *of_slos,
        ],
        warnings=list(_warnings(results, metrics)),
    )
    regressions = {(change.cell.id, change.path) for change in comparison.regressions}
    failed = {cell.id for cell in (*failed_servers, *failed_slos)} | {cell.id for _, cell in (*unstreamed, *less_valid)}
    red = failed | {cell.id for cell in comparison.became_invalid} | {cell_id for cell_id, _ in regressions}
    sound = ((_last_sound(past, cell, comparison), cell) for past, cell in alike if cell.id in red)
    comparison.bisect = bisect_advice(comparison, [(before, cell) for before, cell in sound if before], results)
    return Night(results, regressions, failed_checks=failed), comparison


def _last_sound(past: Past, cell: CellResult, comparison: Comparison) -> CellResult | None:
    """A loss may have begun nights before the gate was sure of it, so a night counts by its own figures."""
    changes = [change for change in comparison.regressions if change.cell.id == cell.id]

    def like_the_baseline(before: CellResult, change: Change) -> bool:
        value = value_of(before, change.path)
        return bool(value and _sign(change.path) * math.log(value / change.base) <= comparison.threshold / 2)

    for _, before in reversed(past):
        differs = changes or not cell.valid or answers_differ([before], [cell])
        if differs and all(like_the_baseline(before, change) for change in changes):
            return before
    return None


def _alike(past: Past, cell: CellResult) -> Past:
    """The nights on the same hardware and data."""
    conditions = _conditions(cell)
    return [(night, before) for night, before in past if _conditions(before) == conditions]


def _not_judged(rows: Sequence[tuple[str, str, CellResult]], with_model: bool) -> Iterator[Check]:
    """From rows of metrics, a reason and a cell. Cells that agree in the first two share a line."""
    for (paths, reason), same in group_by(rows, lambda row: row[:2]).items():
        yield Check("not judged", f"{paths} of {name_cells((row[2] for row in same), with_model)}, because {reason}.")


def _conditions(cell: CellResult) -> Hashable:
    return cell.hardware, cell_key(cell, Part.CONTENT)


def _points(past: Past, path: str) -> Iterator[Point]:
    accepted = False
    for night, cell in past:
        accepted |= cell.id in night.accepted  # it passes to the next night if this one lacks the figure
        if point := _point(cell, path):
            yield Point(point.cost, point.repeat_variance, (cell.id, path) in night.regressions, accepted)
            accepted = False


def _point(cell: CellResult, path: str) -> Point | None:
    if not (value := value_of(cell, path)):
        return None
    logs = [math.log(each) for each in repeat_values(cell, path) if each]
    return Point(_sign(path) * math.log(value), variance(logs) / len(logs) if len(logs) > 1 else None)


def _sign(path: str) -> int:
    return -1 if path in HIGHER_IS_BETTER else 1


def _change(metric: _Metric, outcome: Outcome) -> Change:
    sign, interval = _sign(metric.path), None
    if (reach := outcome.reach) is not None:
        interval = math.expm1(sign * outcome.loss - reach), math.expm1(min(sign * outcome.loss + reach, 50))
    return Change(
        cell=metric.cell,
        path=metric.path,
        base=math.exp(sign * outcome.base),
        new=math.exp(sign * (outcome.base + outcome.loss)),
        interval=interval,
        verdict=outcome.verdict,
        nights=outcome.nights,
    )


def _why_not_judged(cell: CellResult, path: str, past: Past, anywhere: Past) -> str:
    if not cell.valid:
        return "it is invalid tonight"
    if (value := value_of(cell, path)) is None:
        return "tonight's figure is null or withheld"
    if not value:
        return "tonight's figure is 0"
    if past:
        return "no earlier night has the figure"
    if any(before.hardware == cell.hardware for _, before in anywhere):
        return "its data has changed"
    if anywhere:
        return f"it last ran on {anywhere[-1][1].hardware}, and has no baseline on {cell.hardware} yet"
    return "no earlier night searched at this load" if cell.search else "it has no baseline yet"


def _warnings(results: Results, metrics: Sequence[_Metric]) -> Iterator[str]:
    if len(metrics) < (total := sum(len(paths_for(cell.task, DEFAULT_METRICS)) for cell in results.cells)):
        yield f"{len(metrics)} of {total} metrics were judged."
    if short := sum(max(len(each.baseline.points), len(each.baseline.replaced)) < 3 for each in metrics):
        yield f"{short} of {total} metrics have a baseline of under three nights, so only a large change stands out."
    if Night(results, set()).broken:
        yield "This night is broken, so it will never be a baseline."


def _lost(unbroken: Sequence[Night], results: Results) -> list[CellResult]:
    """Cells that are missing tonight: those of the last night, and those of recent nights whose engine is skipped."""
    devices = {device_of(cell.hardware) for cell in results.cells}
    nights = [n for n in unbroken if not devices or devices & {device_of(cell.hardware) for cell in n.results.cells}]
    skipped = {each.engine for each in results.run.skipped}
    expected: dict[str, CellResult] = {}
    for night in nights[-NIGHTS_OF_A_SKIPPED_ENGINE:]:
        expected = {key: cell for key, cell in expected.items() if cell.engine in skipped and key not in night.accepted}
        expected |= {cell.id: cell for cell in night.results.cells}
    present = {cell.id for cell in results.cells}
    return vanished_cells([cell for cell in expected.values() if cell.id not in present], results.cells)
