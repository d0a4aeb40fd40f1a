"""A cell's bottleneck: the first rule that holds, if it is the same in most repeats."""

from collections.abc import Callable, Sequence

from msgspec import structs

from reports import findings
from reports.bottlenecks import remedies, rules
from reports.bottlenecks.signs import Signs, read_signs
from reports.findings import kind_of
from reports.grouping import group_by
from reports.results import Bottleneck, BottleneckCode, CellResult, TimeSplit
from reports.store.records import Records, Trial

Rule = tuple[Callable[[Signs], str | None], Callable[[Signs], str]]

# A queue's cause comes first, because the hardware is busy behind any queue.
RULES: dict[BottleneckCode, Rule] = {
    "uneven_replicas": (rules.uneven_replicas, remedies.uneven_replicas),
    "kv_cache_full": (rules.kv_cache_full, remedies.kv_cache_full),
    "batch_cap": (rules.batch_cap, remedies.batch_cap),
    "host": (rules.host, remedies.host),
    "compute": (rules.compute, remedies.compute),
    "memory_bandwidth": (rules.memory_bandwidth, remedies.memory_bandwidth),
    "prefill": (rules.prefill, remedies.prefill),
    "underloaded": (rules.underloaded, remedies.underloaded),
}
_OBSCURING = {kind.code for kind in (findings.BUFFERED_STREAM, findings.HIDDEN_TOKENS, findings.GPU_SHARED)}


def diagnose(cell: CellResult, trials: Sequence[tuple[Trial, Records]]) -> tuple[Bottleneck | None, TimeSplit | None]:
    """`trials` are those of the cell's repeats. An invalid cell has neither, unless it is invalid from overload."""
    codes = frozenset(finding.code for finding in (*cell.problems, *cell.warnings))
    if codes & _OBSCURING or any(kind_of(problem).capacity != "overload" for problem in cell.problems):
        return None, None
    signs = [read_signs(*trial, repeat.metrics, codes) for trial, repeat in zip(trials, cell.repeats, strict=True)]
    splits = [structs.astuple(each.phases.split) for each in signs if each and each.phases.split]
    split = (
        TimeSplit(*(sum(part) / len(splits) for part in zip(*splits, strict=True)))
        if splits and not cell.task
        else None
    )
    found = [
        (repeat.repeat, own) for repeat, each in zip(cell.repeats, signs, strict=True) if each and (own := _first(each))
    ]
    for same in group_by(found, lambda pair: pair[1].code).values():
        repeat, bottleneck = same[0]
        # A server that refuses requests is not underloaded, however little it does for the rest.
        if 2 * len(same) > len(trials) and (cell.valid or bottleneck.code != "underloaded"):
            where = f"Repeat {repeat + 1}: " if len(trials) > 1 else ""
            return structs.replace(bottleneck, evidence=where + bottleneck.evidence), split
    return None, split


def _first(signs: Signs) -> Bottleneck | None:
    for code, (rule, remedy) in RULES.items():
        if evidence := rule(signs):
            return Bottleneck(code=code, evidence=evidence, remedy=remedy(signs))
    return None
