"""The part of a trial in which the engine was in its steady state, which is what throughput is taken over."""

import numpy as np

from reports.metrics import formulas, sessions
from reports.store.records import Flags, Records, Trial

Span = tuple[float, float]

_ENOUGH_ROUNDS = 20  # then it hardly matters where in a round the window ends
_SERVICES_IN_A_WINDOW = 5
_LEAST_STEADY_SHARE = 0.25  # of an open loop's window
_INSTANT_S = 1e-6


def steady_span(trial: Trial, records: Records) -> Span | None:
    """None if the records hold no steady state, or no work at all."""
    span = formulas.span(trial, records)
    if span is None or trial.stopped_early or not formulas.counted(records).any():
        return span
    if not trial.cell.is_open_loop:
        return _whole_rounds(trial, records, span) if trial.window else span
    if trial.cell.rate_type == "replay" and (not trial.window or span[1] >= np.nanmax(records.ended) - _INSTANT_S):
        return span  # all of the trace's sessions, whole
    if trial.cell.unit == "sessions":
        return _with_every_turn(trial, records, span)
    return _after_ramp(trial, records, span) if trial.window else span


def whole_sessions(trial: Trial, records: Records) -> Flags:
    """For each session, whether it shows the workload's turns: the end of a load that is not held cuts some short."""
    firsts = sessions.first_turns(records)
    measured = ~records.warmup[firsts]
    if trial.cell.unit == "requests" or trial.held_load or not trial.window or not measured.any():
        return measured
    early: Flags = records.due[firsts] + sessions.lives(records).max() <= trial.window[1]
    return early if early.any() else measured


def _whole_rounds(trial: Trial, records: Records, window: Span) -> Span | None:
    """A closed loop's slots may prefill together and then decode together, so part of a round can hold any rate.

    A round ends when as many sessions have started as there are slots. The engine is fully loaded until the first slot
    is left empty.
    """
    slots, (start, end) = trial.cell.concurrency, window
    first = int(np.argmin(records.warmup))
    if not slots or not abs(records.sent[first] - start) < 0.001:
        return window
    firsts = sessions.first_turns(records)
    due = records.due[first:][firsts[first:]]
    due = due[due <= end + _INSTANT_S]
    if trial.cell.unit == "requests" and (late := records.ended[records.ended >= end - _INSTANT_S]).size:
        due = np.append(due, late.min())
    marks = due[::slots]
    if len(marks) > _ENOUGH_ROUNDS:
        return window
    if len(marks) < 2:  # behind a long queue, the engine may still have served many batches
        many = trial.cell.unit == "requests" and _SERVICES_IN_A_WINDOW * _service_s(records) <= end - start
        return window if many else None
    start, end = float(marks[0]), float(marks[-1])
    if firsts[:first].sum() < slots:  # it opened on an idle engine, so it closes after the replies that end together
        end = float(records.ended[records.ended <= end + 0.02 * (end - start)].max(initial=end))
    return start + _INSTANT_S, end + _INSTANT_S


def _after_ramp(trial: Trial, records: Records, window: Span) -> Span | None:
    """An open loop fills the engine over one request's time, and gives less than its rate until then."""
    start, end = window
    began = float(np.nanmin(records.sent))
    latest = end - _LEAST_STEADY_SHARE * (end - start)
    if not trial.held_load and began + _quickest_s(records) > latest:
        return None
    ramp = began + _service_s(records) - start
    return (min(start + ramp, latest), end) if ramp > 0.05 * (end - start) else window


def _with_every_turn(trial: Trial, records: Records, span: Span) -> Span | None:
    """An open loop of sessions is at its full rate only once the first of them have had their last turns."""
    start, end = span
    began, lives = float(np.nanmin(records.sent)), sessions.lives(records)
    if trial.held_load:
        return max(start, min(began + float(lives[whole_sessions(trial, records)].mean()), (start + end) / 2)), end
    think_s = sessions.longest_think_s(records)
    if not trial.window:  # whole sessions, between an idle start and an idle end
        if not think_s or think_s < _INSTANT_S:
            return span
        began, end = start, float(records.due[sessions.first_turns(records)].max())
    life = float(np.quantile(lives[: max(len(lives) // 4, 1)], 0.9))
    # A session is known to have ended only once a further turn would have come.
    if think_s is None or began + life > (start + end) / 2 or began + life + think_s > end:
        return None
    return max(start, began + life), end


def _service_s(records: Records) -> float:
    """How long a typical request takes, without its wait in a queue."""
    rows = formulas.succeeded(records)
    return float(formulas.ttft(records)[rows].min()) + formulas.median((records.last_event - records.first_event)[rows])


def _quickest_s(records: Records) -> float:
    """How long a reply of the mean length takes at the best pace that any request had."""
    rows = formulas.succeeded(records)
    later_tokens = records.output_tokens[rows].mean() - 1
    return float((formulas.ttft(records) + np.nan_to_num(formulas.tpot(records)) * later_tokens)[rows].min())
