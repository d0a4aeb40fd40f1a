"""`harness compare`: says what changed from one run to another, or from one label to another."""

from collections.abc import Iterator, Sequence
from functools import partial

from reports import findings
from reports.analysis.capacity import is_broken
from reports.errors import ReportError
from reports.findings import kinds_in
from reports.grouping import group_by
from reports.metrics.intervals import repeat_values
from reports.metrics.ratios import repeat_pairs
from reports.regression import conditions
from reports.regression.bisect_command import bisect_advice
from reports.regression.checks import (
    answers_differ,
    check_answers,
    check_capacity,
    check_slo,
    check_streams,
    check_valid_replies,
    withheld_since,
)
from reports.regression.matching import Pair, Sides, with_label
from reports.regression.outcome import DEFAULT_METRICS, Check, Comparison, check_gate, name_cells, vanished_cells
from reports.regression.significance import Sample, decide
from reports.results import CellResult, Results, paths_for, value_of

_WITHHOLDING = (findings.BUFFERED_STREAM, findings.HIDDEN_TOKENS, findings.SHORT_WINDOW, findings.MERGED_READS)


def compare(
    base: Results,
    new: Results,
    *,
    threshold: float = 0.05,
    metrics: Sequence[str] = DEFAULT_METRICS,
    labels: tuple[str, str] | None = None,
) -> Comparison:
    """With `labels`, only the first label of `base` and the second of `new`, which may then be one run."""
    check_gate(threshold, metrics)
    sides = Sides(with_label(base, labels[0]), with_label(new, labels[1]), labels) if labels else Sides(base, new)
    if labels and labels[0] == labels[1] and base.run.id == new.run.id:
        raise ReportError(f"--base and --new are both {labels[0]!r}, so nothing could fail. Give two labels.")
    if not sides.base.cells:
        name = f"The base {labels[0]!r} of the run" if labels else "The base run"
        raise ReportError(f"{name} {base.run.id} has no cells, so nothing could fail. Give another base.")
    metrics = list(dict.fromkeys(metrics))
    pairs, gone, added = sides.cells()
    samples = [
        Sample(after, path, _values(before, path), _values(after, path), pairs=repeat_pairs(after, before, path))
        for before, after in pairs
        if before.valid and after.valid
        for path in paths_for(after.task, metrics)
    ]
    failed_before = {(each.label, each.model) for each in map(sides.as_new, sides.base.failures)}
    failed_jobs = [each for each in sides.new.failures if (each.label, each.model) not in failed_before]
    failed_again = [each for each in sides.new.failures if each not in failed_jobs]
    paired = "paired " if samples and all(len(each.pairs) > 1 for each in samples if each.base and each.new) else ""
    comparison = Comparison(
        threshold=threshold,
        basis=f"the variation between {paired}repeats",
        several_models=sides.several_models,
        failed_jobs=failed_jobs,
        changes=decide(samples, threshold),
        became_invalid=[after for before, after in pairs if not is_broken(before) and is_broken(after)],
        vanished=vanished_cells(gone, sides.new.cells),
        checks=[
            *check_answers(sides),
            *check_valid_replies(pairs, sides.several_models),
            *check_streams(pairs, metrics, sides.several_models),
            *check_slo(sides, pairs),
            *check_capacity(sides, threshold),
            *_not_judged(sides, pairs, added, metrics),
            *(
                Check("not judged", f"{each.label}, which failed on both sides: {each.message}")
                for each in failed_again
            ),
        ],
        warnings=list(conditions.warnings(sides, pairs)),
        compared=list(conditions.facts(sides)),
        commands=conditions.commands(sides),
    )
    lost = {cell.id for cell in (*(change.cell for change in comparison.regressions), *comparison.became_invalid)}
    failed = [pair for pair in pairs if pair[1].id in lost]
    failed += [(before[0], after[0]) for before, after in sides.servers() if answers_differ(before, after)]
    comparison.bisect = bisect_advice(comparison, failed, new)
    return comparison


def _values(cell: CellResult, path: str) -> list[float]:
    pooled = value_of(cell, path)
    return repeat_values(cell, path) or ([] if pooled is None else [pooled])


def _not_judged(
    sides: Sides, pairs: Sequence[Pair], added: Sequence[CellResult], metrics: Sequence[str]
) -> Iterator[Check]:
    """The cells and figures that get no verdict, or one from only some repeats. Those with one reason share a line."""
    if not sides.labels and any(before.run_id and before.run_id == after.run_id for before, after in pairs):
        advice = "Name an earlier one, or compare two labels with --base and --new."
        yield Check("not judged", f"any change, because BASE and NEW hold the same run. {advice}")
    # A capacity is judged by its bracket, whichever rates its search tried.
    reasons = [(cell, "the speed", "the base has no such cell") for cell in added if not cell.search]
    reasons += [(cell, "the speed", "the base tried other rates") for cell in added if cell.search == "sweep"]
    for before, after in pairs:
        if is_broken(before):
            reasons.append((after, "the speed", "the base is invalid there"))
        elif before.valid and after.valid:
            failed = withheld_since(before, after, metrics)
            gated = paths_for(after.task, metrics)
            missing = group_by((path for path in gated if path not in failed), partial(_why_missing, before, after))
            reasons += [(after, " and ".join(paths), reason) for reason, paths in missing.items() if reason]
    for (what, reason), rows in group_by(reasons, lambda row: row[1:]).items():
        names = name_cells((cell for cell, _, _ in rows), sides.several_models)
        yield Check("not judged", f"{what} of {names}, because {reason}.")


def _why_missing(before: CellResult, after: CellResult, path: str) -> str | None:
    lacking = {
        name: cell
        for name, cell in (("the base", before), ("the new side", after))
        if len(_values(cell, path)) < max(1, len(cell.repeats))
    }
    if not lacking:
        return None
    codes = dict.fromkeys(kind.code for cell in lacking.values() for kind in kinds_in(cell) if kind in _WITHHOLDING)
    some = "some repeats of " if all(_values(cell, path) for cell in lacking.values()) else ""
    return f"there is no figure from {some}{' or '.join(lacking)}" + (f" ({', '.join(codes)})" if codes else "")
