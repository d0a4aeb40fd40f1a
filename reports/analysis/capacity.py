"""The highest rate within the SLO, from a capacity search's probes."""

import math
from collections.abc import Iterable

from msgspec import structs

from reports import findings
from reports.analysis.comparability import unranked_reason
from reports.errors import ReportError
from reports.findings import has_finding, kind_of, kinds_in
from reports.grouping import group_by
from reports.results import Capacity, CellResult
from reports.store.cell_names import load_details
from reports.store.identity import cell_key
from reports.store.records import Part, Run

MOST_PEAK = 1_000_000
_UNRELIABLE = "Not to be relied on."


def sustains(cell: CellResult) -> bool:
    """Whether the cell met the SLO without a growing backlog, which would break any SLO in a longer run."""
    return cell.valid and bool(cell.slo_met) and all(kind.capacity != "fails the probe" for kind in kinds_in(cell))


def bounds_capacity(probe: CellResult) -> bool:
    """Whether the probe says anything about the capacity: it is valid, or invalid only from overload."""
    return all(kind_of(problem).capacity == "overload" for problem in probe.problems)


def shows_no_latency(probe: CellResult) -> bool:
    """Whether the SLO could not be judged: every request failed, or a figure that it names is withheld."""
    if not probe.requests.succeeded:
        return probe.requests.failed > 0
    unseen = has_finding(probe, findings.BUFFERED_STREAM) or has_finding(probe, findings.HIDDEN_TOKENS)
    return unseen and probe.metrics.slo_attainment is None


def searches(cells: Iterable[CellResult]) -> list[list[CellResult]]:
    """The probes of each capacity search."""
    probes = (cell for cell in cells if cell.search == "capacity" and cell.rate)
    return list(group_by(probes, lambda c: (c.run_id, c.label, cell_key(c, Part.WORKLOAD | Part.ARRIVALS))).values())


def capacities(cells: Iterable[CellResult], slo: str, run: Run | None = None) -> list[Capacity]:
    """With `run`, they have its price."""
    return [
        structs.replace(_bracket(probes, slo), price_per_hour=run.hourly_price(probes[0].gpus) if run else None)
        for probes in searches(cells)
    ]


def sized(found: Iterable[Capacity], peak: float | None) -> list[Capacity]:
    """With the servers that carry `peak`, each at no more than the highest rate that met the SLO, and their cost."""

    def with_servers(each: Capacity) -> Capacity:
        servers = max(math.ceil(round(peak / each.low, 9)), 1) if peak and each.low else None
        cost = round(servers * each.price_per_hour, 9) if servers and each.price_per_hour else None
        return structs.replace(each, peak=peak, servers=servers, cost_per_hour=cost)

    return [with_servers(each) for each in found]


def resized(found: list[Capacity], peak: float) -> list[Capacity]:
    """For a peak that is given after the run."""
    if not 0 < peak <= MOST_PEAK:
        raise ReportError(f"--peak must be above 0 and at most {MOST_PEAK:,}, in requests or sessions a second.")
    if not found:
        raise ReportError(
            "--peak needs a capacity, and these results have no capacity search. Run --rate-type capacity."
        )
    return sized(found, peak)


def _bracket(probes: list[CellResult], slo: str) -> Capacity:
    first, unit = probes[0], f"{probes[0].unit}/s"
    # A load that never reached its steady state was lighter than its rate: to meet the SLO there proves nothing.
    light = [probe for probe in probes if sustains(probe) and has_finding(probe, findings.SHORT_WINDOW)]
    usable = {probe.rate or 0: probe for probe in probes if bounds_capacity(probe) and probe not in light}
    # Unless a lighter load showed its latencies, their absence is no sign of overload.
    if unjudged := bool(usable) and shows_no_latency(usable[min(usable)]):
        usable = {rate: probe for rate, probe in usable.items() if not shows_no_latency(probe)}
    high = min((rate for rate, probe in usable.items() if not sustains(probe)), default=None)
    met = [rate for rate, probe in usable.items() if sustains(probe)]
    low = max((rate for rate in met if high is None or rate < high), default=None)
    notes = [
        f"The probe at {probe.rate:g} {unit} sets no bound: it is invalid "
        f"({', '.join(p.code for p in probe.problems)})."
        for probe in probes
        if not bounds_capacity(probe)
    ]
    if light:
        notes.append("Probes that met the SLO before their load was steady set no bound. Run the search again.")
    if unjudged:
        notes.append(
            "The SLO could not be judged: requests failed, or a figure that it names is null. See the findings."
        )
    if high is not None and has_finding(usable[high], findings.BATCH_LIMITED):
        notes.append(
            f"At {high:g} {unit} the harness's default for max_running was the limit. Set it, and search again."
        )
        high = None
    if high is not None and usable[high].slo_met:
        notes.append(f"At {high:g} {unit} the SLO still held, but the backlog was growing.")
    if high is not None and max(met, default=0) > high:
        notes.append(f"The probe at {max(met):g} {unit} met the SLO too, so the edge is noisy. Raise --duration.")
    return Capacity(
        label=first.label,
        model=first.model,
        data=first.data,
        hardware=first.hardware,
        gpus=first.gpus,
        slo=slo,
        low=low,
        high=high,
        arrivals=", ".join([*(["poisson"] if first.burstiness else []), *load_details(first)]),
        unit=first.unit,
        requests_per_s=None if low is None else usable[low].metrics.requests_per_s,
        concurrent_users=None if low is None else usable[low].metrics.concurrent_users,
        cost_per_million_output_tokens=None if low is None else usable[low].metrics.cost_per_million_output_tokens,
        probes=len(probes),
        note=" ".join(notes),
    )


def is_overloaded_probe(cell: CellResult) -> bool:
    """A capacity probe that is invalid only because its rate was too high, which the search does on purpose."""
    return cell.search == "capacity" and not cell.valid and bounds_capacity(cell)


def is_broken(cell: CellResult) -> bool:
    """Invalid, and not merely a capacity probe that found the limit."""
    return not cell.valid and not is_overloaded_probe(cell)


def with_unranked_reasons(found: list[Capacity], cells: Iterable[CellResult]) -> list[Capacity]:
    """What forbids ranking an engine's probes also stands beside the capacity that they give."""
    reasons = {(c.label, c.model, c.data): unranked_reason(c) for c in cells if c.search == "capacity" and c.valid}
    for capacity in found:
        if (key := (capacity.label, capacity.model, capacity.data)) in reasons:
            own = capacity.note.partition(_UNRELIABLE)[0].strip()  # a merge judges the answers anew
            capacity.note = f"{own} {_UNRELIABLE} {reasons[key]}".strip() if reasons[key] else own
    return found
