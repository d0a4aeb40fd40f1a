"""Runs a load: starts the workers, keeps their queue filled, sets the start time, collects reports, and stops."""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import closing

from harness.loadgen.ipc.messages import CONNECT_AHEAD_S, Report, WorkerConfig, WorkerStats
from harness.loadgen.ipc.session_queue import CLOSING, SEND_END, START, STOP, QueueWriter
from harness.loadgen.limits import check_limits
from harness.loadgen.parent.builder import RequestBuilder
from harness.loadgen.parent.outage import OutageWatch
from harness.loadgen.parent.phases import Phase
from harness.loadgen.parent.pool import WorkerPool
from harness.loadgen.parent.recorder import Recorder, client_summary
from harness.loadgen.parent.window import Window
from harness.loadgen.spec import LoadResult, Progress, Target
from workloads.request import Load, Session

_WATCH_S = 0.25
_HUNG_S = 30.0


class Supervisor:
    def __init__(
        self,
        target: Target,
        source: Callable[[int], Session],
        load: Load,
        slots: int | None,
        workers: int,
        recorder: Recorder,
        watch: Callable[[Progress], bool] | None,
    ) -> None:
        self._target, self._source, self._load, self._slots = target, source, load, slots
        self._workers, self._recorder, self._watch = workers, recorder, watch
        self._stopped = False
        self._error: str | None = None  # why the load could not go on
        self._outage = OutageWatch()
        self._all_failed: str | None = None
        self._origin: float | None = None
        self._window: tuple[float, float] | None = None
        self._held = False
        self._stats: list[WorkerStats] = []
        self._lost = 0
        self._next_watch = time.monotonic() + _WATCH_S

    def run(self, phases: Iterable[Phase]) -> LoadResult:
        for phase in phases:
            self._run_phase(phase)
            if self._stopped or self._error or self._all_failed:
                break
        if self._error and self._load.requests is not None:
            self._recorder.fail_unbuilt(self._load.warmup + self._load.requests, time.monotonic(), self._error)
        origin = self._origin or time.monotonic()
        return LoadResult(
            records=self._recorder.records(origin),
            errors=self._recorder.errors,
            models=self._recorder.models,
            invalid_replies=dict(self._recorder.checks.faults),
            unchecked_replies=dict(self._recorder.checks.unchecked),
            client=client_summary(self._stats, self._workers, self._lost),
            origin=origin,
            window=self._window and (self._window[0] - origin, self._window[1] - origin),
            held_load=self._held,
            stopped=self._stopped,
            all_failed=self._all_failed,
        )

    def _run_phase(self, phase: Phase) -> None:
        check_limits(math.ceil(phase.initial_sessions / self._workers))
        with closing(QueueWriter()) as queue, closing(WorkerPool()) as pool:
            for number in range(self._workers):
                pool.start(self._config(number, phase, queue))
            reserve = 2 * (self._slots or 0) + 4 * self._workers
            builder = RequestBuilder(self._target, self._source, phase.schedule, queue, self._recorder, reserve)
            times = queue.times
            window = Window(phase, self._load.duration_s, self._target.drain_s, times, self._recorder)
            while not all(worker.exited for worker in pool.workers):
                started, stopping = math.isfinite(times[START]), math.isfinite(times[STOP])
                sending = not stopping and time.monotonic() < times[SEND_END]
                busy = sending and builder.fill(time.monotonic() - times[START] if started else None)
                if not (started or busy or stopping) and all(worker.ready for worker in pool.workers):
                    self._start(phase, queue, window)
                for report in pool.receive(0.0 if busy else 0.05, _HUNG_S):
                    builder.taken(report.taken)
                    self._note(report)
                if not self._error and any(worker.lost for worker in pool.workers):
                    self._error = "worker_lost: a process of the load generator died, which ended the load"
                if not stopping and (
                    window.advance(time.monotonic()) or self._error or self._caller_stops(pool) or self._is_outage()
                ):
                    times[STOP] = time.monotonic()
            self._lost += sum(worker.lost for worker in pool.workers)
            self._finish(phase, queue, window, builder.first_untaken())

    def _config(self, number: int, phase: Phase, queue: QueueWriter) -> WorkerConfig:
        def share(total: int) -> int:
            return len(range(number, total, self._workers))

        target = self._target
        return WorkerConfig(
            url=target.api_url,
            api_key_env=target.api_key_env,
            headers=target.headers,
            timeout_s=target.timeout_s,
            limits=self._recorder.limits,
            slots=self._slots and share(self._slots),
            all_slots=self._slots,
            has_sessions=phase.has_sessions,
            initial_sessions=share(phase.initial_sessions),
            warmup=self._load.warmup,
            duration_s=self._load.duration_s,
            parent=os.getpid(),
            queue=queue.descriptors,
        )

    def _start(self, phase: Phase, queue: QueueWriter, window: Window) -> None:
        timers_s = phase.initial_sessions / self._workers * 20e-6  # for the workers to set their timers
        start = time.monotonic() + CONNECT_AHEAD_S + timers_s
        window.open(start)
        queue.times[START] = start
        self._origin = self._origin or start

    def _note(self, report: Report) -> None:
        self._outage.note(report)
        for row, due, sent in report.sent:
            self._recorder.note_sent(row, due, sent)
        for result in report.results:
            self._recorder.record(result)
            if self._target.budget:
                self._target.budget.recount(result.row, result.input_tokens)
            if result.status in (401, 403):
                self._error = self._error or result.error
        if report.stats:
            self._stats.append(report.stats)

    def _is_outage(self) -> bool:
        self._all_failed = self._outage.error(time.monotonic())
        return self._all_failed is not None

    def _caller_stops(self, pool: WorkerPool) -> bool:
        now = time.monotonic()
        if self._watch and now >= self._next_watch:
            self._next_watch = now + _WATCH_S
            counts, latest = self._recorder.counts, [worker.latest for worker in pool.workers]
            progress = Progress(
                elapsed_s=max(now - (self._origin or now), 0.0),
                sent=counts["sent"],
                succeeded=counts["succeeded"],
                failed=counts["failed"],
                events=counts["events"] + sum(report.open_events for report in latest),
                over_limit={
                    name: count + sum(report.open_over_limit.get(name, 0) for report in latest)
                    for name, count in self._recorder.over_limit.items()
                },
            )
            self._stopped = bool(self._watch(progress))
        return self._stopped

    def _finish(self, phase: Phase, queue: QueueWriter, window: Window, taken: int) -> None:
        now, times = time.monotonic(), queue.times
        if math.isinf(times[STOP]):
            window.advance(now)
        whole_plan = self._error and self._load.duration_s is None and phase.window_opens is None
        due_by = math.inf if whole_plan else min(times[STOP], times[SEND_END], now)
        self._recorder.close_phase(times[START], now, due_by, int(min(taken, times[CLOSING])), self._error)
        over_budget = self._target.budget and self._target.budget.refused
        self._window = window.bounds(
            now, cut_short=bool(self._stopped or self._error or self._all_failed or over_budget)
        )
        self._held = window.held
