"""Whether the engine fell behind an open loop, and whether the window was long enough for a steady state."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from reports import findings
from reports.metrics import formulas, sessions
from reports.metrics.steady_state import steady_span
from reports.store.records import Finding, Outcome, Records, Trial

# Parts of the run, how many of the last must rise, and the least rise: as a share of time, in seconds, as a ratio.
_RISES = (
    (3, 3, 0.03, 0.1, 1.5),
    (6, 6, 0.005, 0.02, 1.2),  # just over the capacity
    (12, 4, 0.1, 0.5, 3.0),  # the engine's slots filled late in the run
)


def check_saturation(trial: Trial, records: Records) -> Iterator[Finding]:
    if trial.cell.is_open_loop and (sign := _growing_wait(trial, records) or _slowing_down(records)):
        yield findings.SATURATED.finding(f"The backlog grew: {sign}. Latencies here depend on how long the cell ran.")
    if formulas.span(trial, records) and steady_span(trial, records) is None:
        yield findings.SHORT_WINDOW.finding(
            f"The load was too short for its {trial.cell.unit} to reach a steady state, so it has no throughput."
        )


def _growing_wait(trial: Trial, records: Records) -> str | None:
    """Detects an engine that queues: the wait for a first token rises as the run goes on.

    The rise per second of the run is how far the load exceeds the capacity. The steadier it is, the less is needed.
    """
    loaded = ~records.warmup
    if trial.held_load and trial.window:
        loaded |= (records.sent >= trial.window[0]) & (records.event_count > 0)
    rows = np.flatnonzero(loaded & np.isfinite(records.sent) & (records.outcome != Outcome.FAILED))
    rows = rows[np.argsort(records.sent[rows], kind="stable")]
    if not (formulas.in_flight(records, records.sent[rows[len(rows) // 2 :]]) > 1).any():
        return None  # each of the later requests had the engine to itself, so it slowed for another reason
    waits = np.fmin(records.first_event, records.ended) - records.sent + np.nan_to_num(records.connect_s)
    chance_s = 0.0
    if trial.cell.rate_type == "poisson" and trial.cell.rate:
        # Random arrivals build a backlog of about sqrt(n) by chance.
        arrivals = sessions.first_turns(records)[rows].sum()  # which is what the rate counts
        chance_s = 0.7 * (arrivals / (trial.cell.burstiness or 1)) ** 0.5 / trial.cell.rate
    for parts, compared, least_share, least_s, least_ratio in _RISES:
        if len(rows) < 2 * parts:
            continue
        pieces = [rows[len(rows) * n // parts : len(rows) * (n + 1) // parts] for n in range(parts - compared, parts)]
        medians = [formulas.median(waits[piece]) for piece in pieces]
        early, late = medians[0], medians[-1]
        elapsed = records.sent[pieces[-1]].mean() - records.sent[pieces[0]].mean()
        steady = min(after - before for before, after in pairwise(medians)) > (late - early) / (5 * compared)
        if steady and late > least_ratio * early and late - early > max(least_share * elapsed, least_s, chance_s):
            return f"the wait for a first token rose from {in_ms(early)} to {in_ms(late)}"
    if len(rows) > 2:  # far over the capacity, first tokens come in clumps after the sending has ended
        unloaded, late = waits[np.nanargmin(records.sent)], formulas.median(waits[rows[-len(rows) // 3 :]])
        if late > max(3 * unloaded, (records.sent[rows[-1]] - records.sent[rows[0]]) / 3, chance_s, 1.0):
            return f"the wait for a first token rose from {in_ms(unloaded)} to {in_ms(late)}"
    return None


def _slowing_down(records: Records) -> str | None:
    """Detects an engine that admits every request: they pile up in it, and its tokens come ever more slowly."""
    sends = np.sort(records.sent[np.isfinite(records.sent)])
    if len(sends) < 6:
        return None
    start, end = sends[0], sends[-1]
    middle = (start + end) / 2
    before, after = formulas.in_flight(records, np.array([middle, end]))
    if after - before < max(0.1 * (sends > middle).sum(), 2):
        return None
    rows = np.ones(len(records.due), dtype=np.bool_)
    gaps, times = formulas.itl(records, rows), np.delete(records.events, formulas.first_events(records))
    sixth = (end - start) / 6
    early, halfway, late = (
        gaps[(times > edge - sixth) & (times <= edge)] for edge in (start + sixth, middle + sixth / 2, end)
    )
    if min(map(len, (early, halfway, late))) and late.mean() > max(1.5 * early.mean(), 1.2 * halfway.mean()):
        return f"open requests rose from {before} to {after} in the second half, and tokens came ever more slowly"
    return None


def in_ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"
