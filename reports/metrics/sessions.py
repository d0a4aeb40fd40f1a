"""The sessions in a trial's records. A session's turns are neighbouring rows."""

import numpy as np

from reports.store.records import UNKNOWN, Flags, Floats, Ints, Records


def first_turns(records: Records) -> Flags:
    """The rows that begin a session. A row whose session is not known stands alone."""
    begins: Flags = (records.session == UNKNOWN) | (np.diff(records.session, prepend=UNKNOWN) != 0)
    return begins


def turn_counts(records: Records) -> Ints:
    """The requests of each session."""
    return np.diff(np.flatnonzero(first_turns(records)), append=len(records.due))


def lives(records: Records) -> Floats:
    """Each session's time from its first turn being due to the end of its last, think time included."""
    firsts = np.flatnonzero(first_turns(records))
    ends: Floats = np.maximum.reduceat(records.ended, firsts) if len(firsts) else records.ended  # turns may overlap
    return ends - records.due[firsts]


def most_open(records: Records) -> int:
    """The most sessions that were under way at once. One that ends as another begins does not overlap it."""
    if not len(firsts := np.flatnonzero(first_turns(records))):
        return 0
    began = np.fmin.reduceat(records.sent, firsts)
    ended = np.maximum.reduceat(np.where(np.isnan(records.sent), -np.inf, records.ended), firsts)
    began, ended = np.sort(began[np.isfinite(began)]), np.sort(ended[np.isfinite(began)])
    return int((np.arange(1, len(began) + 1) - np.searchsorted(ended, began, side="right")).max(initial=0))


def longest_think_s(records: Records) -> float | None:
    """The longest that a session went without an open request. None if no session had a second turn."""
    if not len(later := np.flatnonzero(~first_turns(records))):
        return None
    # Shifting each session past the one before lets one sort and one running maximum serve them all.
    shift = np.cumsum(first_turns(records)) * (np.nanmax(records.ended) - np.nanmin(records.due) + 1)
    order = np.argsort(records.due + shift, kind="stable")
    latest = order[_running_argmax((records.ended + shift)[order])]
    return max(float((records.due[order[later]] - records.ended[latest[later - 1]]).max()), 0.0)


def _running_argmax(values: Floats) -> Ints:
    return np.maximum.accumulate(np.where(values == np.fmax.accumulate(values), np.arange(len(values)), 0))
