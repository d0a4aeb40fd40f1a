"""A worker process: takes sessions from the queue, sends each when it is due, and reports what happened.

It imports neither numpy nor a tokenizer, so that it starts in a few hundredths of a second.
"""

import functools
import gc
import heapq
import itertools
import math
import os
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from harness.loadgen.ipc.messages import CONNECT_AHEAD_S, PreparedSession, Report, RequestResult, WorkerConfig, framed
from harness.loadgen.ipc.session_queue import CLOSING, SEND_END, START, STOP, WINDOW_END, WINDOW_START, QueueReader
from harness.loadgen.protocols.base import KeptReply
from harness.loadgen.transport.client import Exchange, HttpClient
from harness.loadgen.transport.connection import Endpoint

_TICK_S = 0.05
_SWEEP_S = 0.1
_RETRY_S = 0.002
_REFUSED_PAUSE_S = 0.05  # keeps a closed loop from spinning against a server that is gone
_CONNECT_WAIT_S = 3.0
_TIMERS_IN_A_ROW = 16  # then the sockets get a turn
_MOST_SPARES = 512


class Request(Exchange):
    __slots__ = ("row", "session", "turn")
    row: int
    session: PreparedSession
    turn: int


class Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._endpoint = Endpoint(config.url, config.api_key_env, config.headers)
        self._printable = functools.lru_cache(self._endpoint.printable)
        self._queue = QueueReader(config.queue)
        self._times = self._queue.times
        self._client = client = HttpClient(self._endpoint, config.timeout_s)
        client.on_sent, client.on_near_end, client.on_done = self._sent, self._near_end, self._done
        client.on_alarm = self._run_timers
        self._timers: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._order = itertools.count()
        self._waiting: set[Request] = set()  # scheduled, not yet due
        self._free_slots: deque[float] = deque()  # when each came free
        self._report = Report()
        self._outbox = bytearray()
        self._next_sweep = 0.0
        self._stopped = False
        self._held_until = 0.0  # by a Retry-After, which the next load must heed too

    def run(self) -> None:
        initial_sessions = self._prepare()
        start, cpu = self._times[START], time.process_time()
        self._client.reset_stalls()
        if not self._stopped:
            self._begin(initial_sessions, start)
        while not self._stopped and (self._client.in_flight or self._has_more()):
            self._step(_TICK_S)
        self._record_unfinished()
        stats = self._report.stats = self._client.close()
        stats.busy_share = min((time.process_time() - cpu) / max(monotonic() - start, _TICK_S), 1.0)
        self._report.open_events, self._report.open_over_limit = 0, {}
        os.set_blocking(sys.stdout.fileno(), True)
        self._send_report()

    def _step(self, longest_wait_s: float) -> None:
        self._client.poll(max(min(self._client.alarm - monotonic(), longest_wait_s), 0.0))
        if monotonic() >= self._client.alarm:
            self._run_timers()

    def _prepare(self) -> list[PreparedSession]:
        """Opens connections for the initial sessions, and waits for the parent to set the start time."""
        self._tick(None)
        sessions: list[PreparedSession] = []
        while len(sessions) < self._config.initial_sessions and not (self._queue.ended or self._stopped):
            if session := self._take():
                sessions.append(session)
            else:
                self._send_report()
                self._step(_RETRY_S)
        for _ in sessions:
            self._client.open_spare()
            self._step(0.0)
        deadline = monotonic() + min(_CONNECT_WAIT_S, self._config.timeout_s)
        while not self._stopped and monotonic() < deadline and not all(each.ready for each in self._client.spares):
            self._step(_TICK_S)
        self._report.ready = True
        self._send_report()
        while not self._stopped and math.isinf(self._times[START]):
            self._step(_RETRY_S)
        return sessions

    def _begin(self, initial_sessions: list[PreparedSession], start: float) -> None:
        for session in initial_sessions:
            self._schedule(session, 0, start + (session.due or 0.0), connect=False)
            self._schedule_after(session, session.other_first_turns, start + (session.due or 0.0))
        if self._config.slots is None:
            self._at(start - CONNECT_AHEAD_S, self._take_ahead, None)
        else:
            for _ in range(self._config.slots - len(initial_sessions)):
                self._at(start, self._free_slot, start)
        initial_sessions.clear()

    def _has_more(self) -> bool:
        if self._waiting or monotonic() < self._held_until:
            return True
        return not self._queue.ended and monotonic() < self._times[SEND_END]

    def _at(self, when: float, action: Callable[[Any], None], argument: Any) -> None:
        heapq.heappush(self._timers, (when, next(self._order), action, argument))
        self._client.alarm = self._timers[0][0]

    def _run_timers(self) -> None:
        timers = self._timers  # never empty: the tick always sets its next one
        for _ in range(_TIMERS_IN_A_ROW):
            if timers[0][0] > monotonic() or self._stopped:
                break
            _, _, action, argument = heapq.heappop(timers)
            action(argument)
        self._client.alarm = timers[0][0]

    def _take(self) -> PreparedSession | None:
        if session := self._queue.take():
            self._report.taken.append(session.index)
        return session

    def _connect_ahead_s(self) -> float:
        return CONNECT_AHEAD_S + min(2 * self._client.connect_s, 1.0)

    def _take_ahead(self, _: None) -> None:
        """Schedules an open loop's next session. Taking only one at a time spreads the sessions over the workers."""
        if session := self._take():
            due = self._times[START] + (session.due or 0.0)
            if due < self._times[SEND_END]:
                self._schedule(session, 0, due, connect=True)
                self._schedule_after(session, session.other_first_turns, due)
                self._at(due - self._connect_ahead_s(), self._take_ahead, None)
        elif not self._queue.ended:
            self._retry_soon(self._take_ahead)

    def _free_slot(self, since: float) -> None:
        self._free_slots.append(since)
        if len(self._free_slots) == 1:
            self._refill(None)

    def _refill(self, _: None) -> None:
        while self._free_slots and monotonic() < self._times[SEND_END] and not self._queue.ended:
            if session := self._take():
                due = self._free_slots.popleft()
                self._close_window(session, due)
                if due < self._times[SEND_END]:
                    self._send(self._request(session, 0, due))
                    self._schedule_after(session, session.other_first_turns, due)
            elif not self._queue.ended:
                return self._retry_soon(self._refill)
        return None

    def _retry_soon(self, retry: Callable[[None], None]) -> None:
        if self._report.taken:
            self._send_report()  # wakes the parent, which builds more
        self._at(monotonic() + _RETRY_S, retry, None)

    def _request(self, session: PreparedSession, turn: int, due: float) -> Request:
        planned = session.turns[turn]
        if planned.pieces:
            planned.body = session.body(planned)
        request = Request(self._endpoint, planned, due)
        if planned.keeps_reply:
            request.reader.kept = KeptReply()
        request.session, request.turn, request.row = session, turn, session.first_row + turn
        planned.body = b""
        return request

    def _schedule(self, session: PreparedSession, turn: int, due: float, connect: bool) -> None:
        request = self._request(session, turn, due)
        self._waiting.add(request)
        if connect:
            self._at(due - self._connect_ahead_s(), self._connect_ahead, request)
        self._at(due, self._send_if_planned, request)

    def _schedule_after(self, session: PreparedSession, turns: Iterable[int], since: float) -> None:
        """Schedules turns whose pauses begin at `since`."""
        for turn in turns:
            think_s = session.turns[turn].think_s
            if since + think_s < self._times[SEND_END]:
                self._schedule(
                    session, turn, since + think_s, connect=think_s >= CONNECT_AHEAD_S or since > monotonic()
                )

    def _connect_ahead(self, request: Request) -> None:
        if not request.reader.done and len(self._client.spares) < _MOST_SPARES:
            self._client.open_spare()

    def _send_if_planned(self, request: Request) -> None:
        if request in self._waiting:
            self._waiting.remove(request)
            if request.due < self._times[SEND_END]:
                self._send(request)

    def _send(self, request: Request) -> None:
        self._open_window(request, monotonic())  # even if it never leaves
        self._client.send(request)

    def _open_window(self, request: Request, at: float) -> None:
        config = self._config
        if config.slots and config.duration_s and request.session.index == config.warmup and request.turn == 0:
            self._times[WINDOW_START], self._times[WINDOW_END] = at, at + config.duration_s

    def _close_window(self, session: PreparedSession, due: float) -> None:
        """A closed loop's window goes on to a whole round, in which as many sessions start as there are slots."""
        config, times = self._config, self._times
        started = session.index - config.warmup
        if due >= times[WINDOW_END] and math.isinf(times[CLOSING]) and started % (config.all_slots or 1) == 0:
            if not config.has_sessions:
                times[SEND_END] = due
            times[WINDOW_END], times[CLOSING] = due, session.index

    def _sent(self, request: Any) -> None:
        self._open_window(request, request.sent)
        self._report.sent.append((request.row, request.due, request.sent))

    def _near_end(self, request: Any) -> None:
        """If a request will follow this reply at once, connects for it just before the reply's predicted end."""
        session, times = request.session, request.reader.times
        if session.ended_turns + 1 < len(session.turns):
            followers = (session.turns[turn] for turn in session.turns[request.turn].followers)
            follows = sum(turn.awaited == 1 and turn.think_s < CONNECT_AHEAD_S for turn in followers)
        else:
            follows = self._config.slots is not None and not self._queue.ended
        left = session.turns[request.turn].asked_tokens - len(times)
        if follows and left > 0:
            end = times[-1] + left * (times[-1] - times[0]) / (len(times) - 1)
            for _ in range(follows):
                self._at(end - self._connect_ahead_s(), self._connect_ahead, request)

    def _done(self, request: Any) -> None:
        self._record(request, request.ended, finished=True)
        session = request.session
        session.ended_turns += 1
        wait_s = 0.0
        if request.reader.retry_after_s and self._config.slots is not None:
            wait_s = min(request.reader.retry_after_s, self._config.timeout_s)
            self._held_until = max(self._held_until, request.ended + wait_s)
        if request.reader.status in (401, 403):
            self._stopped = True
        elif session.ended_turns < len(session.turns):
            followers = session.turns[request.turn].followers
            for turn in followers:
                session.turns[turn].awaited -= 1
            self._schedule_after(
                session, (each for each in followers if not session.turns[each].awaited), request.ended + wait_s
            )
        elif self._config.slots is not None:
            free = request.ended + (_REFUSED_PAUSE_S if math.isnan(request.sent) else wait_s)
            self._at(free, self._free_slot, free)

    def _record(self, request: Any, ended: float, finished: bool) -> None:
        reader = request.reader
        self._report.results.append(
            RequestResult(
                row=request.row,
                due=request.due,
                sent=request.sent,
                ended=ended,
                connect_s=ended - request.began if math.isnan(request.sent) else request.connect_s,
                finished=finished,
                status=reader.status,
                retry_after_s=reader.retry_after_s,
                error=reader.error,
                input_tokens=reader.input_tokens,
                output_tokens=reader.output_tokens,
                cached_tokens=reader.cached_tokens,
                reasoning_tokens=reader.reasoning_tokens,
                model=reader.model and self._printable(reader.model),
                times=reader.times.tobytes(),
                text=b"" if reader.error else bytes(reader.text),
                first_bytes=reader.first_bytes,
                reasoning_bytes=reader.reasoning_bytes,
                kept=reader.kept,
            )
        )

    def _record_unfinished(self) -> None:
        now = monotonic()
        for request in self._client.in_flight:
            self._record(request, now, finished=False)

    def _tick(self, _: None) -> None:
        now = monotonic()
        self._at(now + _TICK_S, self._tick, None)
        if os.getppid() != self._config.parent:
            raise SystemExit(1)
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_S + len(self._client.in_flight) * 1e-4
            self._client.expire()
            self._count_open(now)
        if now >= (send_end := self._times[SEND_END]):
            self._waiting = {request for request in self._waiting if request.due < send_end}
        if now >= self._times[STOP]:
            self._stopped = True
        self._send_report()

    def _count_open(self, now: float) -> None:
        in_flight: Any = self._client.in_flight
        measured = [each for each in in_flight if self._config.warmup <= each.session.index < self._times[CLOSING]]
        self._report.open_events = sum(len(each.reader.times) for each in measured)
        over = self._report.open_over_limit = {}
        for name, place in (("ttft", 0), ("e2e", -1)):
            if (limit := self._config.limits.get(name)) is not None:
                over[name] = sum(
                    (each.reader.times[place] if each.reader.times else now) - each.due > limit for each in measured
                )

    def _send_report(self) -> None:
        report = self._report
        if report.results and not report.stats and self._config.limits:
            self._count_open(monotonic())  # or a request would count as over a limit twice
        self._outbox += framed(msgspec.msgpack.encode(report))
        self._report = Report(open_events=report.open_events, open_over_limit=report.open_over_limit)
        with suppress(BlockingIOError):
            while self._outbox:
                del self._outbox[: os.write(sys.stdout.fileno(), self._outbox)]


def main() -> None:
    gc.disable()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.set_blocking(sys.stdout.fileno(), False)
    try:
        config = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=WorkerConfig)
    except msgspec.DecodeError:  # the parent died before it had written them
        raise SystemExit(1) from None
    with suppress(BrokenPipeError):  # the parent is gone
        Worker(config).run()


if __name__ == "__main__":
    main()
