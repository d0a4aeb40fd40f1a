"""Splits a trial's time into queueing, prefill and decode, from the client's timestamps alone.

While a prompt waits for its first token, the time counts as prefill if no reply is streaming, or as far as the gap
between tokens exceeds the usual one. The rest of that wait is queueing: the engine was decoding other requests.
"""

from dataclasses import dataclass

import numpy as np

from reports.metrics import formulas
from reports.results import TimeSplit
from reports.store.records import Flags, Floats, Ints, Records

MOMENTS = 2048
_LEAST_MOMENTS = 20
_LAST_GAPS = 5
_SMALL_CHUNK = 512  # tokens of a prompt in one step
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SPREAD = np.sort(np.arange(1, MOMENTS + 1) * _GOLDEN_RATIO % 1)  # uneven, so as not to keep step with a constant rate


@dataclass(frozen=True, kw_only=True)
class Phases:
    open_share: float  # of the time, a request was open
    mean_open: float  # requests
    prefill_share: float  # of the time
    stalled_share: float  # of the time that replies spent streaming
    usual_gap_s: float | None  # between tokens, with no prompt in the way
    split: TimeSplit | None  # None where requests were open too seldom


def find_phases(records: Records, span: tuple[float, float]) -> Phases:
    times = span[0] + _SPREAD * (span[1] - span[0])
    sent = np.isfinite(records.sent)
    sends = np.sort(records.sent[sent])
    answers = np.sort(np.fmin(records.first_event, records.ended)[sent])
    rows = np.flatnonzero(records.event_count > 1)
    pending = np.searchsorted(sends, times) - np.searchsorted(answers, times)
    began, ended = (np.searchsorted(np.sort(at[rows]), times) for at in (records.first_event, records.last_event))
    decoding = began - ended

    prefill, usual_gap_s = np.where(pending > 0, 1.0, 0.0), None
    if (streaming := decoding > 0).any():
        before, after = _gaps_around(records, rows, times[streaming])
        gaps, answered = after - before, np.searchsorted(answers, before, side="right")
        # Behind a long queue a prompt always waits, but is computed only in the steps that lead up to a first token.
        steps = 1.5 + formulas.prompt_tokens(records).max() // _SMALL_CHUNK
        disturbed = np.searchsorted(sends, after) > answered
        disturbed &= np.append(answers, np.inf)[answered] <= after + steps * gaps
        usual_gap_s = _usual_gap(gaps, disturbed, decoding[streaming], _after_last_prompt(records, rows))
        prefill[streaming] = np.where(disturbed, np.maximum(1 - usual_gap_s / gaps, 0), 0)

    is_open = pending + decoding
    # The two totals are exact, and the moments tell only how much of each was prefill.
    waited_s = float(answers.clip(*span).sum() - sends.clip(*span).sum())
    streamed_s = float((records.last_event[rows].clip(*span) - records.first_event[rows].clip(*span)).sum())
    queued = float(((1 - prefill) * pending).sum() / max(pending.sum(), 1))
    stalled = float((prefill * decoding).sum() / max(decoding.sum(), 1))
    parts = (queued * waited_s, (1 - queued) * waited_s + stalled * streamed_s, (1 - stalled) * streamed_s)
    return Phases(
        open_share=float((is_open > 0).mean()),
        mean_open=float(is_open.mean()),
        prefill_share=float(prefill.mean()),
        stalled_share=stalled,
        usual_gap_s=usual_gap_s,
        split=TimeSplit(*(part / sum(parts) for part in parts)) if (is_open > 0).sum() >= _LEAST_MOMENTS else None,
    )


def _usual_gap(gaps: Floats, disturbed: Flags, batches: Ints, last: tuple[float, int]) -> float:
    """The gaps with no prompt in the way tell it, unless they are few, or come from much smaller batches."""
    clean, least_batch = ~disturbed, 0.6 * batches.mean()
    if clean.sum() >= _LEAST_MOMENTS and batches[clean].mean() >= least_batch:
        return float(np.median(gaps[clean]))
    short, (last_gap, last_batch) = float(np.quantile(gaps[batches >= np.median(batches)], 0.25)), last
    return min(short, last_gap) if last_batch >= least_batch else short


def _after_last_prompt(records: Records, rows: Ints) -> tuple[float, int]:
    """The gap and the batch as the last reply begins. Where every other step holds a prompt, only these are clean."""
    row = rows[np.argmax(records.first_event[rows])]
    events = records.events[records.event_start[row] :][: min(records.event_count[row], _LAST_GAPS + 1)]
    gaps = np.diff(events)
    gaps = gaps[gaps > formulas.LONGEST_FLUSH_GAP_S]
    return float(np.median(gaps)) if len(gaps) else np.inf, int((records.last_event[rows] > events[0]).sum())


def _gaps_around(records: Records, rows: Ints, times: Floats) -> tuple[Floats, Floats]:
    """For each time, the events before and after it of the oldest streaming reply, which is not preempted."""
    rows = rows[np.argsort(records.first_event[rows], kind="stable")]
    chosen = rows[np.searchsorted(np.maximum.accumulate(records.last_event[rows]), times)]
    low = records.event_start[chosen]
    high = low + records.event_count[chosen] - 1
    while (high - low > 1).any():
        middle = (low + high) // 2
        earlier = records.events[middle] < times
        low, high = np.where(earlier, middle, low), np.where(earlier, high, middle)
    return records.events[low], records.events[high]
