"""Gives every planned request exactly one outcome, and turns the workers' reports into records."""

import bisect
import math
from array import array
from collections import Counter
from collections.abc import Mapping

import numpy as np

from harness.loadgen.ipc.messages import DELAY_BINS_PER_S, RequestResult, WorkerStats
from harness.loadgen.parent.replies import ReplyChecks
from harness.loadgen.parent.token_estimates import TokenCounter, likely_tokens, most_tokens, opening_tokens
from reports.store.records import UNKNOWN, Check, Client, Outcome, Records
from workloads.request import Session

_PENDING = -1
_MOST_ERRORS = 200  # messages that hold a request's id are all different
_MOST_MODELS = 200
_MOST_KEPT_TEXT = 4 << 20  # bytes that wait to be tokenized once the load is over
# The columns, and what each holds until more is known. All but four are those of Records.
_TIMES = {
    "due": math.nan,
    "sent": math.nan,
    "ended": math.nan,
    "connect_s": 0.0,
    "offset": math.nan,  # when it is due after its phase's start, where that is planned
}
_COUNTS = {
    "outcome": _PENDING,
    **dict.fromkeys(
        ("error", "asked_input", "asked_output", "input_tokens", "output_tokens", "cached_tokens"), UNKNOWN
    ),
    **dict.fromkeys(("model", "reasoning_tokens", "reasoning_bytes"), UNKNOWN),
    **dict.fromkeys(("text_bytes", "text_words", "text_tokens", "first_tokens"), UNKNOWN),
    **dict.fromkeys(("warmup", "planned_cached", "marked", "estimated", "event_count"), 0),
    "opens_with_call": 0,
    **dict.fromkeys(("tool_call", "json_reply", "likely_input"), UNKNOWN),
    "inputs": 0,
    "images": 0,
    "first_event": 0,  # events are stored in the order in which requests end
    "session": UNKNOWN,
    "opens": UNKNOWN,  # the session whose first turn it is
}


class Recorder:
    """Columns of plain numbers, with a row for each request that was built. Times are time.monotonic()."""

    def __init__(self, warmup: int, limits: Mapping[str, float], count_tokens: TokenCounter) -> None:
        self.counts: Counter[str] = Counter()  # sent, succeeded, failed and events, without the warm-up
        self.limits, self.over_limit = dict(limits), dict.fromkeys(limits, 0)
        self.sessions = 0
        self.checks = ReplyChecks()
        self.longest_think_s = 0.0  # the pauses of one measured session
        self.most_turns = 1
        self.quickest_s = math.inf  # a reply of the mean length, at the best pace that any request has had
        self._asked_tokens = 0
        self._closing = math.inf  # the first session after the measured ones
        self._ended_rows = 0
        self._warmup, self._count_tokens = warmup, count_tokens
        self._times = {name: array("d") for name in _TIMES}
        self._counts = {name: array("q") for name in _COUNTS}
        self._events = array("d")
        self._errors: dict[str, int] = {}
        self._models: dict[str, int] = {}
        self._texts: dict[int, bytes] = {}  # of the rows whose events do not bear out their count
        self._kept_bytes = 0
        self._closed_rows = 0

    @property
    def errors(self) -> list[str]:
        return list(self._errors)

    @property
    def models(self) -> list[str]:
        return list(self._models)

    def plan(self, index: int, session: Session, offset: float) -> int:
        """Adds a row for each turn, and returns the first. `offset` is its due time after the start, if it has one."""
        first_row = len(self._counts["outcome"])
        for turn, request in enumerate(session):
            self._add_row(
                math.nan if turn else offset,
                opens=UNKNOWN if turn else index,
                session=index,
                warmup=not self._warmup <= index < self._closing,
                asked_input=UNKNOWN if request.input_tokens is None else request.input_tokens,
                asked_output=request.output_tokens,
                planned_cached=request.shared_tokens,
                marked=request.marked,
                inputs=len(request.documents),
                images=request.images,
                tool_call=Check.NOT_COUNTED if request.offers_tools else UNKNOWN,
                json_reply=Check.NOT_COUNTED if request.asks_for_json else UNKNOWN,
                likely_input=request.likely_tokens or UNKNOWN,
            )
            if request.has_schema:
                self.checks.plan(first_row + turn, request)
            self._asked_tokens += request.output_tokens
        if self._warmup <= index < self._closing:
            self.longest_think_s = max(self.longest_think_s, sum(request.think_s for request in session))
            self.most_turns = max(self.most_turns, len(session))
        self.sessions = index + 1
        return first_row

    def measure_before(self, closing: int) -> None:
        """Sessions from this one on only hold the load, and are left out like the warm-up."""
        if closing < self._closing:
            self._closing, warmup = closing, self._counts["warmup"]
            for row in range(bisect.bisect_left(self._counts["session"], closing), len(warmup)):
                warmup[row] = True

    def measured_have_ended(self) -> bool:
        outcomes, warmup = self._counts["outcome"], self._counts["warmup"]
        while (row := self._ended_rows) < len(outcomes) and (warmup[row] or outcomes[row] != _PENDING):
            self._ended_rows += 1
        return math.isfinite(self._closing) and self._ended_rows == len(outcomes)

    def note_sent(self, row: int, due: float, sent: float) -> None:
        if math.isnan(self._times["sent"][row]) and not self._counts["warmup"][row]:
            self.counts["sent"] += 1
        self._times["due"][row], self._times["sent"][row] = due, sent

    def record(self, result: RequestResult) -> None:
        row, counts = result.row, self._counts
        assert counts["outcome"][row] == _PENDING
        for name in ("due", "sent", "ended", "connect_s"):
            self._times[name][row] = getattr(result, name)
        events = len(result.times) // 8
        counts["first_event"][row], counts["event_count"][row] = len(self._events), events
        self._events.frombytes(result.times)
        outcome = Outcome.FAILED if result.error else Outcome.SUCCEEDED if result.finished else Outcome.UNFINISHED
        counts["outcome"][row] = outcome
        if result.error:
            counts["error"][row] = self._error_index(result.error)
        self._note_tokens(result, outcome, events)
        if outcome == Outcome.SUCCEEDED and events:
            later_tokens = self._asked_tokens / len(counts["outcome"]) - 1
            first, last = self._events[-events], self._events[-1]
            pace = (last - first) / max(counts["output_tokens"][row] - 1, 1)
            self.quickest_s = min(self.quickest_s, first - result.sent + pace * later_tokens)
        if outcome == Outcome.SUCCEEDED:
            self._note_text(result, events)
            if result.kept and not counts["warmup"][row]:
                self.checks.keep(row, kept := result.kept)
                counts["opens_with_call"][row] = bool(kept.calls) and not (kept.text.strip() or result.reasoning_bytes)
        if result.model and (result.model in self._models or len(self._models) < _MOST_MODELS):
            counts["model"][row] = self._models.setdefault(result.model, len(self._models))
        if not counts["warmup"][row] and result.finished:
            self.counts["failed" if result.error else "succeeded"] += 1
            self.counts["events"] += events
            for name, limit in self.limits.items():
                self.over_limit[name] += bool(result.error) or self._latency(name, row) > limit

    def close_phase(self, start: float, now: float, due_by: float, taken: int, error: str | None) -> None:
        """Gives an outcome to each unreported request that was sent, or due before `due_by`. The rest get no record.

        A closed loop has no planned times: there, the sessions before number `taken` count as due.
        """
        times, counts = self._times, self._counts
        for row in range(self._closed_rows, len(counts["outcome"])):
            if counts["outcome"][row] != _PENDING:
                continue
            if math.isnan(times["sent"][row]):
                due = start + times["offset"][row]
                was_due = 0 <= counts["opens"][row] < taken if math.isnan(due) else due < due_by
                if not (was_due or due_by == math.inf):
                    continue
                times["due"][row] = due if due < now else now
            times["ended"][row] = now
            counts["outcome"][row] = Outcome.FAILED if error else Outcome.UNFINISHED
            counts["error"][row] = self._error_index(error) if error else UNKNOWN
        self._closed_rows = len(counts["outcome"])

    def fail_unbuilt(self, sessions: int, now: float, error: str) -> None:
        """Records a failure for each of the first `sessions` sessions that was never built."""
        for index in range(self.sessions, sessions):
            self._add_row(session=index, warmup=index < self._warmup)
        self.close_phase(now, now, math.inf, sessions, error)

    def records(self, origin: float) -> Records:
        for row, text in self._texts.items():
            self._counts["text_tokens"][row] = most_tokens(text, self._count_tokens)
        for row, checked in self.checks.run(self._counts["warmup"]).items():
            for name, verdict in (("tool_call", checked.tool_call), ("json_reply", checked.json_reply)):
                if verdict and verdict.is_valid is not None:
                    self._counts[name][row] = Check.VALID if verdict.is_valid else Check.INVALID
        kept = np.array(self._counts["outcome"], np.int64) != _PENDING
        times = {name: np.array(column, np.float64)[kept] for name, column in self._times.items()}
        counts = {name: np.array(column, np.int64)[kept] for name, column in self._counts.items() if name != "opens"}
        # What a server counts beyond our estimate is its own text around the messages, which every request may share.
        likely, planned = counts["likely_input"], counts["planned_cached"]
        shares_more = (likely != UNKNOWN) & (planned > 0) & (counts["images"] == 0)
        planned += np.where(shares_more, np.maximum(counts["input_tokens"] - likely, 0), 0)
        arrived = np.frombuffer(self._events, np.float64)
        events, end = np.empty(len(arrived)), 0
        for first, count in zip(counts.pop("first_event").tolist(), counts["event_count"].tolist(), strict=True):
            events[end : end + count] = arrived[first : first + count]
            end += count
        events -= origin
        return Records(
            due=times["due"] - origin,
            sent=times["sent"] - origin,
            ended=times["ended"] - origin,
            connect_s=times["connect_s"],
            warmup=counts.pop("warmup").astype(np.bool_),
            estimated=counts.pop("estimated").astype(np.bool_),
            marked=counts.pop("marked").astype(np.bool_),
            opens_with_call=counts.pop("opens_with_call").astype(np.bool_),
            events=events,
            **counts,
        )

    def _add_row(self, offset: float = math.nan, **counts: int) -> None:
        for name, blank_time in _TIMES.items():
            self._times[name].append(offset if name == "offset" else blank_time)
        for name, blank in _COUNTS.items():
            self._counts[name].append(counts.get(name, blank))

    def _note_tokens(self, result: RequestResult, outcome: Outcome, events: int) -> None:
        row, counts = result.row, self._counts
        for name in ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens"):
            if (value := getattr(result, name)) is not None:
                counts[name][row] = value
        if events and outcome != Outcome.FAILED:
            if result.output_tokens is None:
                counts["output_tokens"][row] = likely_tokens(result.text, self._count_tokens)
            if result.input_tokens is None:
                counts["input_tokens"][row] = counts["asked_input"][row]
            counts["estimated"][row] = result.output_tokens is None or result.input_tokens is None

    def _note_text(self, result: RequestResult, events: int) -> None:
        row, counts, text = result.row, self._counts, result.text
        tokens, words = counts["output_tokens"][row], len(text.split())
        counts["text_bytes"][row], counts["text_words"][row] = len(text), words
        counts["reasoning_bytes"][row] = result.reasoning_bytes
        bundled = max(tokens - events, 0)
        counts["first_tokens"][row] = min(opening_tokens(text, result.first_bytes, tokens), 1 + bundled)
        plain = result.output_tokens is None or events <= tokens <= max(events, words)
        if not plain and not counts["warmup"][row] and self._kept_bytes < _MOST_KEPT_TEXT:
            self._texts[row] = text
            self._kept_bytes += len(text)

    def _latency(self, name: str, row: int) -> float:
        """The ttft, tpot or e2e of `row`, which must be the row that was recorded last."""
        first, last = self._events[self._counts["first_event"][row]], self._events[-1]
        if name == "tpot":
            return (last - first) / max(self._counts["output_tokens"][row] - 1, 1)
        return (first if name == "ttft" else last) - self._times["due"][row]

    def _error_index(self, error: str) -> int:
        if error not in self._errors and len(self._errors) >= _MOST_ERRORS:
            error = f"{error.partition(':')[0]}: further messages of this kind"
        return self._errors.setdefault(error, len(self._errors))


def client_summary(reports: list[WorkerStats], workers: int, lost: int) -> Client:
    reads = sum(stats.reads for stats in reports)
    stamped = 2 * sum(stats.stamped_reads for stats in reports) > reads
    delays: Counter[int] = Counter()
    for stats in reports:
        delays.update(stats.read_delays)
    bins = sorted(delays)
    p99 = bins[int(np.searchsorted(np.cumsum([delays[each] for each in bins]), 0.99 * reads))] if stamped else None
    return Client(
        clock="kernel" if stamped else "monotonic",
        workers=workers,
        reads=reads,
        merged_reads=sum(stats.merged_reads for stats in reports),
        clock_steps=max(stats.clock_steps for stats in reports) if stamped else 0,
        read_delay_p99_s=None if p99 is None else (p99 + 1) / DELAY_BINS_PER_S,
        longest_stall_s=max((stats.longest_stall_s for stats in reports), default=0.0),
        busy_share=max((stats.busy_share for stats in reports), default=0.0),
        lost_workers=lost,
    )
