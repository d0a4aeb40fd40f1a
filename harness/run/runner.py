"""Runs a suite from start to report."""

import contextlib
import fcntl
import functools
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs
from rich.console import Console

from harness.errors import InputError, StoppedError
from harness.interrupts import interruptible
from harness.job.spec import Event, Job, Listener
from harness.plan.planner import Plan, make_plan
from harness.plan.remask_stored import masked
from harness.plan.resume import resumed_plan
from harness.run.progress import live_display, print_opening
from harness.suite.spec import Suite
from reports.errors import ReportError
from reports.publish import publish
from reports.results import Results
from reports.store import run_folder


def run(suite: Suite, command: str, out: Path, console: Console, *, resume: bool, track: str | None = None) -> Results:
    with contextlib.ExitStack() as stack:
        stack.enter_context(interruptible())
        plan, folder = plan_of(suite, command, out, resume=resume)
        listeners = [stack.enter_context(tracking(track, out, plan))] if track else []
        folder = folder or run_folder.create_run(out, plan.run)
        stack.enter_context(exclusive(folder))
        try:
            run_jobs(plan, folder, console, listeners)
            return publish(out, folder, masked)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):  # the terminal may be gone
                console.print("Interrupted. Finished cells are kept: add --resume to the same command for the rest.")
            publish_partial(out, folder)
            raise
        except (ReportError, OSError) as error:
            publish_partial(out, folder)
            raise StoppedError(f"{error} Finished cells are kept: add --resume to go on.") from error


def run_jobs(plan: Plan, folder: Path, console: Console, listeners: list[Listener], announce: bool = True) -> None:
    """Measures what the run in `folder` lacks, and marks it complete."""
    attempt = run_folder.begin_attempt(folder)
    if announce:
        print_opening(console, plan, folder)
    with live_display(console, plan, folder) as display:
        jobs = [structs.replace(job, attempt=attempt) for job in plan.jobs]
        plan.backend.run(jobs, folder, functools.partial(notify, [display, *listeners]))
    run_folder.finish_attempt(folder)


def plan_of(suite: Suite, command: str, out: Path, *, resume: bool, dry_run: bool = False) -> tuple[Plan, Path | None]:
    """The plan, and the run's folder if it has one already."""
    if resume:
        return resumed_plan(suite, command, out, dry_run=dry_run)
    return make_plan(suite, command, dry_run=dry_run), None


def notify(listeners: list[Listener], job: Job, event: Event) -> None:
    for listener in listeners:
        listener(job, event)


def publish_partial(out: Path, folder: Path) -> None:
    if run_folder.trial_paths(folder):
        with contextlib.suppress(ReportError, OSError):  # on a full disk, `harness report` does this later
            publish(out, folder, masked)


@contextlib.contextmanager
def exclusive(folder: Path, name: str = "run.json") -> Iterator[None]:
    with (folder / name).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Run {folder.name} is still going in another process. Wait for it, or stop it.") from None
        except OSError:
            pass  # a file system without locks: the store still never overwrites a file
        yield


@contextlib.contextmanager
def tracking(name: str, out: Path, plan: Plan) -> Iterator[Listener]:
    from reports.export.tracking import open_tracker

    with open_tracker(name, out, plan.run) as tracker:

        def listen(job: Job, event: Event) -> None:
            values = dict(event.values)
            if event.result and event.result.valid and event.result.metrics.output_tokens_per_s is not None:
                values["output_tokens_per_s"] = event.result.metrics.output_tokens_per_s
            if values:
                tracker.log({f"{job.engine.label}/{key}": value for key, value in values.items()})

        yield listen
