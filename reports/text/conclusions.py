"""Verdicts, leads and capacities as sentences, the same in the terminal, in Markdown and on the page."""

from collections.abc import Iterable, Iterator

from reports.analysis.comparability import unranked_reasons
from reports.analysis.ranking.leads import Lead, Leaders
from reports.findings import kind_of
from reports.grouping import group_by
from reports.results import Capacity, CellResult, Results
from reports.store.cell_names import describe_cell, describe_load
from reports.store.records import Finding
from reports.text.formatting import counted, number, spelled_interval

_MOST_NAMED = 3


def describe_verdict(cell: CellResult) -> str:
    if cell.imported_from:
        return "imported, unverified"
    return "valid" if cell.valid else "invalid: " + ", ".join(problem.code for problem in cell.problems)


def describe_lead(lead: Lead) -> str:
    first, second = (
        f"{c.label} on {counted(c.gpus or 0, 'GPU')}" if lead.ratio.per_gpu else c.label
        for c in (lead.leader, lead.rival)
    )
    ratio = lead.ratio
    margin = f"{ratio.value:.2f}x" + (" per GPU" if ratio.per_gpu else "")
    if ratio.verdict == "too close to call":
        text = f"too close to call: {first} to {second} {margin}"
    else:
        text = f"{first} {'leads' if ratio.verdict == 'clear' else 'ahead of'} {second} by {margin}"
    if ratio.low is not None and not ratio.doubt:
        text += (
            f" (95% interval {spelled_interval(ratio.low, ratio.high)}{'; single start' if ratio.single_start else ''})"
        )
    if ratio.verdict in ("one repeat", "too few requests"):
        text += f"; {ratio.verdict}"
    return ". ".join(filter(None, [f"{text} [{describe_load(lead.ranked[0])}]", ratio.doubt]))


def unranked_by_reason(cells: Iterable[CellResult]) -> dict[str, list[str]]:
    """Each reason that forbids ranking, with the labels that it applies to."""
    same = group_by(unranked_reasons(cells), lambda pair: pair[1])
    return {reason: [label for label, _ in pairs] for reason, pairs in same.items()}


def describe_unranked(cells: Iterable[CellResult]) -> list[str]:
    return [f"Not ranked: {', '.join(labels)}. {reason}" for reason, labels in unranked_by_reason(cells).items()]


def describe_files(results: Results) -> list[str]:
    """The files that were left out, and the trials that are gone."""
    return [
        *(f"Left out: {name} is {reason}." for name, reason in results.left_out.items()),
        *(f"Missing: {name}. The run made it, and it is gone." for name in results.missing),
    ]


def describe_acceptance(cells: Iterable[CellResult]) -> list[str]:
    return [
        f"Acceptance rate of {describe_cell(cell)}: {cell.metrics.acceptance_rate:.1%} of the drafted tokens"
        for cell in cells
        if cell.metrics.acceptance_rate is not None
    ]


def describe_leaders(leaders: Leaders) -> list[str]:
    leads = (("Latency (median E2E)", leaders.latency), ("Throughput", leaders.throughput))
    return [f"{name}: {describe_lead(lead)}" for name, lead in leads if lead]


def recurring_warnings(cells: Iterable[CellResult]) -> Iterator[tuple[str, Finding]]:
    """Each warning with the cell that has it. One that recurs from cell to cell is given once."""
    warned = [(cell, warning) for cell in cells for warning in cell.warnings if kind_of(warning).ranked != "never"]
    for pairs in group_by(warned, lambda pair: pair[1].code).values():
        (cell, warning), *others = pairs
        if others and (len(pairs) > _MOST_NAMED or kind_of(warning).grouped):
            yield f"{describe_cell(cell)} and {len(others)} more", warning
        else:
            yield from ((describe_cell(cell), warning) for cell, warning in pairs)


def describe_capacity(capacity: Capacity) -> str:
    low, high, unit = capacity.low, capacity.high, f"{capacity.unit}/s"
    if low is None:
        text = "unknown" if high is None else f"under {high:g} {unit}"
        text += ", the lowest rate that was tried" if high is not None and not capacity.note else ""
    else:
        text = f"at least {low:g} {unit}" if high is None else f"between {low:g} and {high:g} {unit}"
    text += f" ({capacity.arrivals})" if capacity.arrivals else ""
    return f"{'. '.join([text, *_sizing(capacity)])}. {capacity.note}".strip()


def _sizing(capacity: Capacity) -> Iterator[str]:
    unit, users, cost = f"{capacity.unit}/s", capacity.concurrent_users, capacity.cost_per_million_output_tokens
    served = [
        f"{capacity.requests_per_s:,.1f} requests/s" if capacity.unit == "sessions" and capacity.requests_per_s else "",
        counted(round(users), "concurrent user") if users and users >= 0.5 else "",
    ]
    if any(served):
        yield f"At {capacity.low:g} {unit} it served {' to '.join(filter(None, served))}"
    if capacity.low and (gpus := capacity.gpus or 0) > 1:
        yield f"That is {capacity.low / gpus:.3g} {unit} for each of its {gpus} GPUs"
    if cost:
        yield f"A million output tokens cost {number(cost)} at {capacity.low:g} {unit}"
    if capacity.servers:
        at_most = "at most " if capacity.high is None and capacity.servers > 1 else ""
        price = f", at {capacity.cost_per_hour:,.2f} an hour" if capacity.cost_per_hour else ""
        yield f"A peak of {capacity.peak:,.10g} {unit} needs {at_most}{counted(capacity.servers, 'server')}{price}"
        if "poisson" not in capacity.arrivals:
            yield "That is for evenly spaced arrivals: add --burstiness 1 for random ones, which may need more"
    elif capacity.peak:
        yield "No rate is known to meet the SLO, so the servers for the peak cannot be counted"
