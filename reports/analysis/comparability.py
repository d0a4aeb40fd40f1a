"""Which cells may be ranked against each other.

They must be valid and measured by this harness, have no finding that forbids it, agree in workload, load and kind of
hardware, be alike in being real, simulated or on dummy weights, and have done the same work.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice

from reports import findings
from reports.findings import has_finding, kind_of, kinds_in
from reports.grouping import group_by, listed
from reports.metrics.resources import device_of
from reports.results import CellResult
from reports.store.identity import cell_key
from reports.store.records import Part

WORK_TOLERANCE = 0.02
ESTIMATED_WORK_TOLERANCE = 0.1
# Replies to tools or a schema end by themselves, and each engine words the tools its own way in the prompt.
FREE_LENGTH_TOLERANCE = 0.1  # a lead must then exceed the difference
MOST_NAMED = 8
_FREE_LENGTH_REMEDY = (
    "Replies to tools or a schema end by themselves. Send more requests, and give all one chat template."
)


def is_verified(cell: CellResult) -> bool:
    """Valid, and measured by this harness. That is enough to compare a cell with itself on another day."""
    return cell.valid and cell.imported_from is None


def is_rankable(cell: CellResult) -> bool:
    return is_verified(cell) and all(kind_of(warning).ranked != "never" for warning in cell.warnings)


def unranked_reason(cell: CellResult) -> str | None:
    """The findings that keep this cell out of every ranking, each as its code and message."""
    never = (w for w in cell.warnings if kind_of(w).ranked == "never" or w.code == findings.UNVERIFIED.code)
    return " ".join(f"{finding.code}: {finding.message}" for finding in (*cell.problems, *never)) or None


def unranked_reasons(cells: Iterable[CellResult]) -> list[tuple[str, str]]:
    """The labels whose verified cells have a finding that forbids ranking, each with that finding's message."""
    reasons = (
        (c.label, w.message) for c in filter(is_verified, cells) for w in c.warnings if kind_of(w).ranked == "never"
    )
    return list(dict.fromkeys(reasons))


def shows_throughput(cell: CellResult) -> bool:
    """False for an open loop below saturation, whose throughput is only the rate that was offered."""
    return not cell.is_open_loop or has_finding(cell, findings.SATURATED)


def substitutes(cell: CellResult) -> tuple[str, ...]:
    """The codes of the findings that rank a cell only against its like, such as a simulator or dummy weights.

    Forced acceptance is alike only at the same rate, of as many guesses.
    """
    rates = {each.code: each.share for each in cell.warnings if each.code == findings.FORCED_ACCEPTANCE.code}
    _, guesses, *_ = *str(cell.settings.get("speculative")).split(":"), "3"
    codes = (kind.code for kind in kinds_in(cell) if kind.ranked == "separately")
    return tuple(f"{code} {rates[code]} of {guesses}" if code in rates else code for code in codes)


def comparable(one: CellResult, other: CellResult) -> bool:
    return (
        is_rankable(one)
        and is_rankable(other)
        and comparison_key(one) == comparison_key(other)
        and equal_work(one, other)
    )


def comparison_groups(cells: Iterable[CellResult]) -> list[list[CellResult]]:
    """The rankable cells, grouped by `comparison_key`. `split_by_work` divides a group further."""
    return list(group_by(filter(is_rankable, cells), comparison_key).values())


def split_by_work(group: Sequence[CellResult]) -> list[list[CellResult]]:
    if _same_lengths(group):
        return [list(group)]
    parts: list[list[CellResult]] = []
    for cell in group:
        if home := next((part for part in parts if all(equal_work(cell, other) for other in part)), None):
            home.append(cell)
        else:
            parts.append([cell])
    return parts


def _same_lengths(group: Sequence[CellResult]) -> bool:
    """Whether all did plainly equal work, as is usual. That saves comparing every pair."""
    totals = {(cell.requests.succeeded, cell.tokens.input, cell.tokens.output) for cell in group}
    firsts = {(cell.run_id, *cell.tokens.first_inputs, *cell.tokens.first_outputs) for cell in group}
    if len(firsts) == 1 and any(group[0].tokens.first_inputs) and any(group[0].tokens.first_outputs):
        return len(totals) == len({succeeded for succeeded, _, _ in totals})
    return len(totals) == 1


def equal_work(one: CellResult, other: CellResult) -> bool:
    """Whether the mean input and output lengths agree. Inputs may always differ by one token, for a BOS."""
    tolerance = ESTIMATED_WORK_TOLERANCE if one.tokens.estimated or other.tokens.estimated else WORK_TOLERANCE
    if one.tokens.free_length and other.tokens.free_length:
        tolerance = max(tolerance, FREE_LENGTH_TOLERANCE)
    for side, slack in (("input", 1), ("output", 0)):
        ours, theirs = compared_lengths(one, other, side)
        if ours and theirs and abs(ours - theirs) > max(slack, tolerance * max(ours, theirs)):
            return False
    return True


def compared_lengths(one: CellResult, other: CellResult, side: str) -> list[float | None]:
    """The two mean lengths by which equal work is judged."""
    if _same_requests(one, other) and one.requests.succeeded != other.requests.succeeded:
        # A faster engine gets further through the same requests, so only those that both served are compared.
        firsts = (getattr(cell.tokens, f"first_{side}s") for cell in (one, other))
        if pairs := [pair for pair in zip(*firsts, strict=False) if all(pair)]:
            return [sum(column) / len(pairs) for column in zip(*pairs, strict=True)]
    return [mean_length(one, side), mean_length(other, side)]


def _same_requests(one: CellResult, other: CellResult) -> bool:
    ours, theirs = ([repeat.selection for repeat in cell.repeats[:1]] for cell in (one, other))
    return one.run_id == other.run_id or (any(ours) and ours == theirs)


def mean_length(cell: CellResult, side: str) -> float | None:
    """Tokens for each successful request; `side` is "input" or "output"."""
    total: int | None = getattr(cell.tokens, side)
    return total / cell.requests.succeeded if total is not None and cell.requests.succeeded else None


def workload_key(cell: CellResult) -> Hashable:
    """Equal for cells of one model and workload on one kind of hardware."""
    return cell_key(cell, Part.WORKLOAD | Part.CONTENT), device_of(cell.hardware)


def comparison_key(cell: CellResult) -> Hashable:
    return workload_key(cell), cell_key(cell, Part.LOAD | Part.CONDITIONS), substitutes(cell)


def flag_unequal_work(cells: Iterable[CellResult]) -> None:
    """Warns on each cell that would be ranked against another, had they done the same work."""
    for group in comparison_groups(cells):
        parts = split_by_work(group)
        for part, cell in ((each, cell) for each in parts for cell in each):
            others = (other for rest in parts if rest is not part for other in rest)
            unlike = list(islice((other for other in others if not equal_work(cell, other)), MOST_NAMED + 1))
            if unlike and not has_finding(cell, findings.UNEQUAL_WORK):
                remedy = None if cell.ignore_eos else "Drop --no-ignore-eos to force equal lengths."
                if any(has_finding(each, findings.IGNORE_EOS_REJECTED) for each in (cell, unlike[0])):
                    remedy = "Ask for replies so short that all reach the limit, or give --no-ignore-eos."
                remedy = _FREE_LENGTH_REMEDY if cell.tokens.free_length else remedy
                message = (
                    f"Not ranked against {listed([other.label for other in unlike], MOST_NAMED)}: its requests "
                    f"averaged {_mean_lengths(cell)}, against {_mean_lengths(unlike[0])}."
                )
                cell.warnings = [*cell.warnings, findings.UNEQUAL_WORK.finding(message, remedy)]


def _mean_lengths(cell: CellResult) -> str:
    prompt, reply = (mean_length(cell, side) or 0 for side in ("input", "output"))
    return f"{prompt:.0f} tokens in and {reply:.0f} out"
