"""Shows a run as it goes: a live bar on a terminal, and plain lines in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.job.spec import Event, Job, Listener
from harness.plan.planner import Plan
from harness.suite.loads import Step, least_seconds, to_load
from reports.store import run_folder
from reports.text.formatting import counted
from reports.text.terminal import cell_line
from workloads.workload import Workload

PLAIN_PERIOD_S = 20.0
TYPICAL_SEARCH_CELLS = 6
TAIL_LINES = 8


def print_opening(console: Console, plan: Plan, folder: Path) -> None:
    print_skipped(console, plan)
    console.print(Text(f"Run {plan.run.id}, seed {plan.run.seed}: {outline(plan)}"))
    if stored := len(run_folder.trial_paths(folder)):
        console.print(Text(f"Resuming after the {counted(stored, 'trial')} that it has stored."))


@contextlib.contextmanager
def live_display(console: Console, plan: Plan, folder: Path) -> Iterator[Listener]:
    display = Display(console, expected_trials(plan.jobs) - len(run_folder.trial_paths(folder)), folder)
    with contextlib.ExitStack() as stack:
        if console.is_terminal:
            from rich.live import Live

            stack.enter_context(Live(console=console, get_renderable=display.bar, refresh_per_second=2, transient=True))
        yield display.listen


def print_skipped(console: Console, plan: Plan) -> None:
    for each in plan.run.skipped:
        console.print(Text(f"Skipping {each.engine}: {each.reason.rstrip('.')}. {each.remedy}", style="dim"))


def expected_trials(jobs: list[Job]) -> int:
    return sum(
        len(job.repeats) * len(step.data) * (TYPICAL_SEARCH_CELLS if step.is_search else 1)
        for job in jobs
        for step in job.steps
    )


def outline(plan: Plan) -> str:
    """How much there is to do, and how long it takes where the plan alone can say."""
    searches = any(step.is_search for step in plan.jobs[0].steps)
    repeats = plan.jobs[0].total_repeats
    cells = expected_trials(plan.jobs) // repeats
    seconds = sum(
        least_step_seconds(step, workload) * len(job.repeats)
        for job in plan.jobs
        for workload in plan.models[job.engine.model].workloads
        for step in job.steps
        if workload.name in step.data
    )
    text = f"{'about ' if searches else ''}{counted(cells, 'cell')} x {counted(repeats, 'repeat')}"
    return f"{text}, at least {duration_text(seconds)} of load." if seconds else f"{text}."


def least_step_seconds(step: Step, workload: Workload) -> float:
    if step.rate_type != "replay":
        return least_seconds(to_load(step, workload)) or 0
    whole = 0 if step.requests else (workload.trace_seconds or 0) / (step.replay_speed or 1)
    return min(whole, step.duration or whole)


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Display:
    def __init__(self, console: Console, total: int, folder: Path) -> None:
        self.console, self.total, self.folder = console, total, folder
        self.done = 0
        self.fraction = 0.0
        self.status = "planning"
        self.began = self.last_line = time.monotonic()
        self.lock = threading.Lock()

    def listen(self, job: Job, event: Event) -> None:
        with self.lock:
            repeat = f" (repeat {job.repeats[0] + 1})" if job.total_repeats > len(job.repeats) else ""
            self.status = f"{job.engine.label}{repeat}: {event.text}"
            self.fraction = event.fraction or 0.0
            if event.result:
                self.done += 1
                self.line(Text.assemble((f"[{self.position()}] ", "dim"), cell_line(event.result)))
            elif event.kind == "failure":
                self.line(Text(self.status, style="red"))
                self.show_log(event.log)
            elif event.kind == "notice" or (event.kind == "status" and not self.console.is_terminal):
                self.line(Text(self.status))
            elif not self.console.is_terminal and time.monotonic() - self.last_line > PLAIN_PERIOD_S:
                self.line(Text(f"  {self.status}{self.remaining()}"))

    def show_log(self, log: str | None) -> None:
        failure = next((each for each in run_folder.read_failures(self.folder) if log and each.log == log), None)
        if failure and failure.log_tail.strip():
            for line in [*failure.log_tail.strip().splitlines()[-TAIL_LINES:], f"(from {self.folder / str(log)})"]:
                self.line(Text(Text.from_ansi(f"  | {line}").plain, style="dim"))

    def line(self, text: Text) -> None:
        self.console.print(text, soft_wrap=True)
        self.last_line = time.monotonic()

    def position(self) -> str:
        return f"{self.done}/{max(self.total, self.done)}"

    def remaining(self) -> str:
        progress = self.done + self.fraction
        if progress < 0.5 or progress >= self.total:
            return ""
        return f", about {duration_text((time.monotonic() - self.began) / progress * (self.total - progress))} left"

    def bar(self) -> Text:
        filled = round(20 * min((self.done + self.fraction) / max(self.total, 1), 1))
        clock = f" {self.position()}, {duration_text(time.monotonic() - self.began)}{self.remaining()}  "
        parts = [("━" * filled, "cyan"), ("━" * (20 - filled), "dim"), (clock, "")]
        return Text.assemble(*parts, self.status, no_wrap=True, overflow="ellipsis")
