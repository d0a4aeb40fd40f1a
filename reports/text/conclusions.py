"""Verdicts, leads and capacities as sentences, the same in the terminal, in Markdown and on the page."""

from collections.abc import Iterable, Iterator

from reports.analysis.ranking.leads import Lead, Leaders
from reports.findings import kind_of
from reports.grouping import group_by
from reports.results import Capacity, CellResult, Results
from reports.store.cell_names import describe_cell, describe_load
from reports.store.records import Finding

_MOST_NAMED = 3


def describe_verdict(cell: CellResult) -> str:
    if cell.imported_from:
        return "imported, unverified"
    return "valid" if cell.valid else "invalid: " + ", ".join(problem.code for problem in cell.problems)


def describe_lead(lead: Lead) -> str:
    first, second = (f"{c.label} on {c.gpus} GPUs" if lead.ratio.per_gpu else c.label for c in lead.ranked[:2])
    ratio = lead.ratio
    margin = f"{ratio.value:.2f}x" + (" per GPU" if ratio.per_gpu else "")
    if ratio.verdict == "too close to call":
        text = f"too close to call: {first} to {second} {margin}"
    else:
        text = f"{first} {'leads' if ratio.verdict == 'clear' else 'ahead of'} {second} by {margin}"
    if ratio.low is not None and not ratio.doubt:
        text += f" (95% interval {ratio.low:.2f} to {ratio.high:.2f}{'; single start' if ratio.single_start else ''})"
    if ratio.verdict in ("one repeat", "too few requests"):
        text += f"; {ratio.verdict}"
    return ". ".join(filter(None, [f"{text} [{describe_load(lead.ranked[0])}]", ratio.doubt]))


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
    if capacity.unit == "sessions" and capacity.requests_per_s and capacity.concurrent_users:
        text += (
            f". At {low:g} {unit} it served {capacity.requests_per_s:,.1f} requests/s to "
            f"{capacity.concurrent_users:,.0f} concurrent users"
        )
    return f"{text}. {capacity.note}".strip()
