"""Which latencies a trial cannot show, because its tokens were not seen arriving. docs/metrics.md has the rules."""

from dataclasses import dataclass

import numpy as np

from reports.metrics import formulas
from reports.store.records import UNKNOWN, Client, Flags, Ints, Records

MOST_SPOILED_SHARE = 0.2  # of the replies; beyond it, the rest no longer stand for the cell
LARGEST_BUNDLE = 16  # tokens that an engine sends together of its own accord, by speculation or a stream interval
MANY_EVENTS = 8
SHORT_REPLY = 4  # tokens: one character, or one step of speculation
FASTEST_TPOT_S = 0.00025

FIELDS = {"ttft": ("ttft_ms", "ttft_from_due_ms"), "tpot": ("tpot_ms",), "itl": ("itl_ms",)}


@dataclass(frozen=True, kw_only=True)
class Unseen:
    """Flags for each row. Only counted rows have any."""

    buffered: Flags
    held_markup: Flags  # tool calls and JSON of which an unknown number of tokens came before the first event
    hidden: Flags
    spoiled: dict[str, Flags]  # by the keys of FIELDS
    withheld: tuple[str, ...]  # those that are null for the whole trial

    @property
    def withheld_fields(self) -> set[str]:
        return {name for metric in self.withheld for name in FIELDS[metric]}


def find_unseen(records: Records, client: Client) -> Unseen:
    counted, tpot, ttft = formulas.counted(records), formulas.tpot(records), formulas.ttft(records)
    unstreamed = formulas.hidden_tokens(records)
    hidden, tokens = counted & (unstreamed > 0), records.output_tokens - unstreamed
    first_events, first_tokens = formulas.first_flush(records)
    later_flushes = _later_flushes(records)
    seconds = records.last_event - records.first_event
    too_fast = (seconds < FASTEST_TPOT_S * (tokens - 1)) & (seconds < ttft / 10)
    at_once = counted & (tokens > 1) & ((later_flushes == 0) | too_fast)
    streamed = counted & ~at_once & np.isfinite(tpot)
    pace = formulas.median(tpot[streamed])
    # Events also run together when the client reads late, which the checks of the client judge.
    late_s = 2 * (client.longest_stall_s if client.read_delay_p99_s is None else client.read_delay_p99_s)
    if streamed.any():
        by_client = ((tokens - 1) * pace <= late_s) & (records.event_count > 1)
        at_once &= (tokens > SHORT_REPLY) & ~by_client

    flushes = np.maximum(later_flushes, 1)
    usual = (tokens - first_tokens) / flushes
    large_first = (first_tokens > np.minimum(2 * usual + 2, LARGEST_BUNDLE)) | (first_events >= MANY_EVENTS)
    held_first = streamed & large_first & ((first_tokens - 1) * tpot > np.maximum(ttft / 4, late_s))
    # One gap cannot tell the engine's pace from that of a proxy which empties its buffer.
    one_gap = streamed & (later_flushes == 1) & (first_tokens > LARGEST_BUNDLE)
    events_per_flush = (records.event_count - first_events) / flushes
    held_later = streamed & (events_per_flush > LARGEST_BUNDLE + 1) & (seconds / flushes > late_s)

    buffered = at_once | held_first | held_later | one_gap
    held_call = records.opens_with_call & (tokens > records.event_count + SHORT_REPLY)
    is_counted_json = (records.json_reply != UNKNOWN) & (records.text_tokens != UNKNOWN)
    held_fence = is_counted_json & (tokens > 1.1 * np.maximum(records.event_count, records.text_tokens) + SHORT_REPLY)
    held_markup = counted & (held_call | held_fence)
    spoiled = {
        "ttft": hidden | held_first | (at_once & (tokens > SHORT_REPLY)),
        "tpot": at_once | one_gap | held_markup | (hidden & np.isnan(tpot)),
        "itl": buffered,
    }
    # Hidden reasoning can lengthen a TTFT without bound, so a few such replies would make up the whole tail.
    withheld = tuple(
        metric
        for metric, rows in spoiled.items()
        if rows.sum() > MOST_SPOILED_SHARE * counted.sum() or (metric == "ttft" and hidden.sum() > counted.sum() / 100)
    )
    return Unseen(buffered=buffered, held_markup=held_markup, hidden=hidden, spoiled=spoiled, withheld=withheld)


def _later_flushes(records: Records) -> Ints:
    flushes = np.zeros(len(records.due), dtype=np.int64)
    if len(records.events):
        starts = formulas.first_events(records)
        limits = np.repeat(formulas.flush_gap(records).astype(np.float32), records.event_count)
        begins_flush = np.concatenate(([False], np.diff(records.events) > limits[1:]))
        begins_flush[starts] = False
        flushes[records.event_count > 0] = np.add.reduceat(begins_flush, starts, dtype=np.int32)
    return flushes
