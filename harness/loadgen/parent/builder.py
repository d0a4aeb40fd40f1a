"""Builds request bodies and queues them a little ahead of the workers, so that building never delays a send."""

import math
import time
from collections import deque
from collections.abc import Callable

import msgspec

from harness.loadgen.ipc.session_queue import QueueWriter
from harness.loadgen.parent.bodies import encode_session
from harness.loadgen.parent.phases import Schedule
from harness.loadgen.parent.recorder import Recorder
from harness.loadgen.spec import Target
from workloads.request import Session

_AHEAD_S = 2.0
_AHEAD_AT_START_S = 0.25
_SLICE_S = 0.02
_CHEAP_S = 0.03  # a closed loop always queues as many sessions as can be built in this time
_MOST_CHEAP = 1024


class RequestBuilder:
    def __init__(
        self,
        target: Target,
        source: Callable[[int], Session],
        schedule: Schedule,
        queue: QueueWriter,
        recorder: Recorder,
        reserve: int,
    ) -> None:
        self._target, self._source, self._schedule = target, source, schedule
        self._queue, self._recorder, self._reserve = queue, recorder, reserve
        self._overflow: tuple[int, bytes] | None = None  # built, but the queue was full
        self._unadmitted: tuple[int, float | None, Session] | None = None  # it waits for room in the budget
        self._last_due: float | None = None
        self._built, self._building_s = 0, 0.0
        self._taken_at: deque[float] = deque()

    def taken(self, indices: list[int]) -> None:
        for index in indices:
            self._queue.release(index)
        self._taken_at.extend([time.monotonic()] * len(indices))

    def first_untaken(self) -> int:
        """The index of the first session that no worker took. Empties the queue, so call it after they have exited."""
        return self._recorder.sessions - self._queue.withdraw() - bool(self._overflow)

    def fill(self, elapsed_s: float | None) -> bool:
        """Tops up the queue for at most _SLICE_S, and returns whether it needs more. Before the start, pass None."""
        began = time.monotonic()
        while self._taken_at and (elapsed_s is None or self._taken_at[0] < began - _AHEAD_S):
            self._taken_at.popleft()
        while not self._queue.ended and self._needs_more(elapsed_s):
            built = self._overflow or self._build(elapsed_s)
            if self._unadmitted:
                break
            if built is None:
                self._queue.end()
            elif not self._queue.put(*built):
                self._overflow = built
                break
            self._overflow = None
            if time.monotonic() - began > _SLICE_S:
                return True
        return False

    def _needs_more(self, elapsed_s: float | None) -> bool:
        held = len(self._queue)
        if self._overflow or self._unadmitted or held < self._reserve or not self._built:
            return True
        if self._last_due is None:
            cheap = held < _MOST_CHEAP and held * self._building_s / self._built < _CHEAP_S
            return cheap or held < self._reserve + len(self._taken_at)
        if elapsed_s is not None:
            return self._last_due < elapsed_s + _AHEAD_S
        # Where building could not keep up with the rate, as much as fits is built before the start.
        return self._last_due < max(_AHEAD_AT_START_S, 1.5 * self._building_s)

    def _has_enough(self, elapsed_s: float | None) -> bool:
        """Whether the workers can go on for now without another session."""
        if self._last_due is None:
            return len(self._queue) >= self._reserve
        return self._last_due > (elapsed_s or 0) + _AHEAD_AT_START_S

    def _build(self, elapsed_s: float | None) -> tuple[int, bytes] | None:
        began = time.thread_time()
        if not (upcoming := self._unadmitted):
            if (entry := next(self._schedule, None)) is None:
                return None
            upcoming = (*entry, self._source(entry[0]))
        index, self._last_due, session = upcoming
        budget, self._unadmitted = self._target.budget, None
        if budget and not budget.admit(session, can_wait=self._has_enough(elapsed_s)):
            self._unadmitted = None if budget.refused else upcoming
            return None
        first_row = self._recorder.plan(index, session, math.nan if self._last_due is None else self._last_due)
        encoded = msgspec.msgpack.encode(encode_session(self._target, session, index, first_row, self._last_due))
        self._built += 1
        self._building_s += time.thread_time() - began
        return index, encoded
