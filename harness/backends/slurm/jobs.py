"""Submits jobs, or picks up those that an earlier process submitted, and follows them to their end."""

import contextlib
import functools
import logging
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from engines.redact import redact
from harness.backends.slurm import commands, states
from harness.backends.slurm.commands import ENDED, Listed, SlurmError
from harness.backends.slurm.request import Request
from harness.backends.slurm.submission import (
    Submission,
    earlier_submissions,
    environment_of,
    is_visible,
    new_submission,
)
from harness.errors import InputError, StoppedError
from harness.job.execute import unfinished_repeat
from harness.job.failures import JOB_ERRORS, CutShort, store_failure
from harness.job.spec import Event, Job, Listener
from harness.job.weights import fetch_model

READ_PERIOD_S = 0.25
LONGEST_QUEUE_PERIOD_S = 30.0  # squeue loads the controller, so it is asked ever more rarely while nothing changes
FILE_DELAY_S = 90.0  # how long a shared file system may take to show what a node wrote
EXIT_S = 10.0  # how long a job that has done its work may take to leave the queue
MOST_SUBMISSIONS = 4

log = logging.getLogger(__name__)


@dataclass
class Submitted:
    job: Job
    submission: Submission
    listed: Listed
    tries: int = 1
    done_at: float | None = None  # by its own word
    ended_at: float | None = None  # by Slurm's
    log: str | None = None

    def is_over(self, now: float) -> bool:
        """One that is done still counts against a limit on the user's queue, until Slurm has ended it."""
        if self.done_at:
            return bool(self.ended_at) or now - self.done_at > EXIT_S
        patience = {"COMPLETED": FILE_DELAY_S, "FAILED": 5, "": 5}.get(self.listed.state, 0)
        return self.ended_at is not None and now - self.ended_at >= patience


@dataclass
class Signals:
    """Ends the following as Ctrl-C does, but never the cancelling."""

    hung_up: bool = False
    held_off: bool = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        self.hung_up |= number == signal.SIGHUP
        if not self.held_off:
            raise KeyboardInterrupt


@dataclass
class Follower:
    folder: Path
    request: Request
    parallel: int
    emit: Listener
    waiting: list[tuple[Job, int]] = field(default_factory=list)  # each with the number of its earlier submissions
    active: list[Submitted] = field(default_factory=list)
    accepted: bool = False  # Slurm has taken at least one job
    changed_at: float = 0.0
    asked_at: float = 0.0

    def run(self, jobs: Sequence[Job]) -> None:
        """Only Ctrl-C and SIGTERM cancel the jobs. Whatever else ends this process leaves them for --resume."""
        with _handling_signals() as signals:
            try:
                self.pick_up(jobs)
                self.fetch_models()
                while self.waiting or self.active:
                    self.submit_some()
                    before = len(self.active)
                    while self.active and len(self.active) == before:
                        time.sleep(READ_PERIOD_S)
                        self.follow()
            except KeyboardInterrupt:
                signals.held_off = True
                if not signals.hung_up:
                    self.cancel(jobs, signals)
                raise

    def pick_up(self, jobs: Sequence[Job]) -> None:
        earlier = [earlier_submissions(self.folder, job) for job in jobs]
        try:
            queue = commands.queue() if any(earlier) else {}
        except SlurmError as error:
            raise StoppedError(f"Cannot tell which jobs still run: {error} Try --resume again later.") from None
        for job, submissions in zip(jobs, earlier, strict=True):
            alive = None
            for submission in submissions:
                listed = queue.get(submission.folder.name)
                submission.new_events()  # the trials that they tell of are counted as stored
                if listed and listed.state not in (*ENDED, "COMPLETING") and not submission.is_done():
                    alive = Submitted(job, submission, listed)
                else:
                    _discard(submission, listed)
            if alive:
                self.active.append(alive)
                self.accepted = True
                self.say(job, f"Picked up. {states.describe(alive.listed)}")
            elif unfinished_repeat(job, self.folder) is not None:
                self.waiting.append((job, 0))

    def fetch_models(self) -> None:
        """Here, since nodes often cannot reach the hub, and would hold their GPUs meanwhile."""
        for job in {(job.engine.name, job.engine.model): job for job, _ in self.waiting}.values():
            with contextlib.suppress(*JOB_ERRORS):  # it fails again in its job, which records why
                fetch_model(job.engine, functools.partial(self.say, job))

    def submit_some(self) -> None:
        most_cpus = commands.most_cpus() if self.waiting else None
        while self.waiting and len(self.active) < self.parallel:
            job, tries = self.waiting[0]
            submission = new_submission(self.folder, job)
            sbatch = self.request.sbatch(job.engine.label, submission.folder)
            script = self.request.script(job.engine, most_cpus)
            try:
                number, said = commands.submit(sbatch, script, environment_of(job))
            except SlurmError as error:
                with contextlib.suppress(SlurmError):  # after a timeout, it may have been taken all the same
                    _discard(submission, commands.queue().get(submission.folder.name))
                submission.remove()
                refusal = f"sbatch refused the job:\n{redact(str(error))}"
                if not self.accepted:
                    raise InputError(f"{refusal}\nChange --slurm, --n-gpu or --nnodes.") from None
                if self.active:  # many clusters limit how many jobs a user may queue
                    self.say(job, f"{refusal}\nIt is submitted again when another job has ended.")
                    return
                self.fail(self.waiting.pop(0)[0], refusal)
                continue
            self.waiting.pop(0)
            self.active.append(Submitted(job, submission, Listed(number, "SUBMITTED", "", ""), tries + 1))
            self.accepted, self.changed_at = True, time.monotonic()
            self.say(job, f"Submitted as Slurm job {number}. {said}".strip())

    def follow(self) -> None:
        now = time.monotonic()
        if now - self.asked_at > min(max((now - self.changed_at) / 4, 1), LONGEST_QUEUE_PERIOD_S):
            self.ask_slurm()
        for each in self.active.copy():
            if not each.done_at and each.submission.is_done():
                each.done_at = self.changed_at = now
            self.pass_on_events(each)
            if each.is_over(time.monotonic()):
                self.active.remove(each)
                if not each.done_at:
                    self.ended_early(each)
                _discard(each.submission, None if each.done_at else each.listed)

    def ask_slurm(self) -> None:
        try:
            queue = commands.queue()
        except SlurmError as error:
            log.warning("The jobs go on, but Slurm does not say how they are: %s", error)
            return
        finally:
            self.asked_at = time.monotonic()
        for each in self.active:
            before = each.listed
            each.listed = queue.get(each.submission.folder.name, Listed(before.id, "", "", ""))
            ended = not each.listed.state or each.listed.state in ENDED
            each.ended_at = (each.ended_at or self.asked_at) if ended else None
            if _news(before) != _news(each.listed):
                self.changed_at = self.asked_at
                passing = each.listed.state == "COMPLETING" or _news(each.listed)[:2] == ("PENDING", "None")
                if not (ended or passing):
                    self.say(each.job, states.describe(each.listed))

    def pass_on_events(self, each: Submitted) -> None:
        for event in each.submission.new_events():
            deadline = time.monotonic() + FILE_DELAY_S
            while event.file and not is_visible(self.folder / event.file) and time.monotonic() < deadline:
                time.sleep(READ_PERIOD_S)
            each.log = event.log or each.log
            self.emit(each.job, event)

    def ended_early(self, each: Submitted) -> None:
        if unfinished_repeat(each.job, self.folder) is None:
            return
        if each.listed.state == "FAILED" and each.submission.was_signalled():  # it left within its grace time
            each.listed = each.listed._replace(state="PREEMPTED")
        if each.listed.state in states.TRIED_AGAIN and each.tries < MOST_SUBMISSIONS:
            self.say(each.job, f"Slurm job {each.listed.id} ended as {each.listed.state}, and is submitted again.")
            self.waiting.insert(0, (each.job, each.tries))
        else:
            self.fail(each.job, states.describe_end(each.listed), each.log, each.submission.output())

    def fail(self, job: Job, message: str, engine_log: str | None = None, output: str = "") -> None:
        repeat, file = (
            unfinished_repeat(job, self.folder) or job.repeats[0],
            self.folder / engine_log if engine_log else None,
        )
        message += f" Its output ends: {output.strip()[-500:]}" if output.strip() else ""
        self.emit(job, store_failure(self.folder, job.engine.label, job.engine.model, repeat, CutShort(message), file))

    def cancel(self, jobs: Sequence[Job], signals: Signals) -> None:
        """By the folders of this run, so that a job whose id has not reached us goes too, and nobody else's does."""
        submissions = [each for job in jobs for each in earlier_submissions(self.folder, job)]
        ids = [each.listed.id for each in self.active]
        try:
            queue = commands.queue()
            if signals.hung_up:  # systemd ends a login with SIGTERM, and SIGHUP straight after
                return
            listed = (queue.get(each.folder.name) for each in submissions)
            commands.cancel(ids := [each.id for each in listed if each and each.state not in ENDED])
        except SlurmError as error:
            log.warning("The jobs could not be cancelled: %s Run `scancel %s`, or --resume.", error, " ".join(ids))
            return
        for each in submissions:
            each.remove()
        if ids:
            log.warning("Cancelled in Slurm: %s.", ", ".join(ids))

    def say(self, job: Job, text: str) -> None:
        self.emit(job, Event(kind="notice", text=text))


def _news(listed: Listed) -> tuple[str, str, bool]:
    """Slurm's estimate of a start moves all the time, so only its first one counts."""
    return listed.state, listed.reason, listed.start[:1].isdigit()


def _discard(submission: Submission, listed: Listed | None) -> None:
    """Slurm may be about to requeue a job that it is ending."""
    with contextlib.suppress(SlurmError):
        commands.cancel([listed.id] if listed and listed.state else [])
    submission.remove()


@contextlib.contextmanager
def _handling_signals() -> Iterator[Signals]:
    signals = Signals()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.default_int_handler:
                    stack.callback(signal.signal, number, signal.signal(number, signals.handle))
        yield signals
