"""Verdicts, leads and capacities as sentences, the same in the terminal, in Markdown and on the page."""

from collections.abc import Iterable

from reports import findings
from reports.analysis.ranking.leads import Lead, Leaders
from reports.findings import has_finding
from reports.grouping import listed
from reports.metrics.precision import quantization_settings
from reports.results import Capacity, CellResult, Results
from reports.store.cell_names import describe_cell, describe_load


def describe_verdict(cell: CellResult) -> str:
    if cell.imported_from:
        return "imported, unverified"
    return "valid" if cell.valid else "invalid: " + ", ".join(problem.code for problem in cell.problems)


def describe_lead(lead: Lead) -> str:
    first, second = (f"{c.label} on {c.gpus} GPUs" if lead.ratio.per_gpu else c.label for c in lead.ranked[:2])
    ratio = lead.ratio
    margin = f"{ratio.value:.2f}x" + (" per GPU" if ratio.per_gpu else "")
    if ratio.doubt:
        text = f"too close to call: {first} to {second} {margin}"
    elif ratio.low is None or ratio.high is None:
        text = f"{first} ahead of {second} by {margin}; one repeat, so it may be noise"
    else:
        interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}" + (
            "; single start" if ratio.single_start else ""
        )
        opening = (
            f"{first} leads {second} by" if ratio.verdict == "clear" else f"too close to call: {first} to {second}"
        )
        text = f"{opening} {margin} ({interval})"
    return ". ".join([f"{text} [{describe_load(lead.ranked[0])}]", *lead_caveats(lead)])


def lead_caveats(lead: Lead) -> list[str]:
    """The warnings that a reader of this lead must see, each with the engines that it applies to."""
    caveats = [lead.ratio.doubt] if lead.ratio.doubt else []
    caveats += [
        f"{kind.lead_note}: {listed(labels)}"
        for kind in findings.KINDS.values()
        if kind.lead_note
        if (labels := [cell.label for cell in lead.ranked if has_finding(cell, kind)])
    ]
    quantized = {cell.label: quantization_settings(cell.settings) for cell in lead.ranked}
    if len(set(map(tuple, quantized.values()))) > 1:
        # A label holds only the settings that varied within one engine.
        names = (" ".join([name, *(s for s in own if s not in name)]) for name, own in quantized.items() if own)
        caveats.append(f"Quantized, which may cost accuracy: {', '.join(names)}")
    return caveats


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


def describe_leaders(standing: Leaders) -> list[str]:
    leads = (("Latency (median E2E)", standing.latency), ("Throughput", standing.throughput))
    return [*(f"{name}: {describe_lead(lead)}" for name, lead in leads if lead), *standing.notes]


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
