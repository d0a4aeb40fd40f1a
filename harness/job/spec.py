"""A job, which is the cells of one server, and what it reports as it runs. Both travel as JSON."""

import functools
import time
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct

from engines.launchers import launcher_for
from engines.launchers.spec import Launcher
from engines.spec import Engine
from harness.host.hub import data_file
from harness.job.pace import Pace
from harness.loadgen.protocols import forms_of, task_of
from harness.suite.loads import Step
from harness.suite.spec import Suite
from harness.terminal import say
from reports.results import CellResult
from reports.store.records import Run, Source
from workloads.catalog import open_workload
from workloads.definition import Definition, with_local_files
from workloads.request import Load, Selection
from workloads.workload import Workload

READING_PERIOD_S = 3.0
ROWS_OF_A_TIMED_REPEAT = 1009  # how far apart such repeats start in a file; a prime, so they seldom start alike
FAILURE_STORED = 3
"""The exit status of a job's process that could not go on, and has stored the reason."""


class Job(Struct, frozen=True, kw_only=True):
    engine: Engine
    gpus: int | None  # how many it uses; None if the harness cannot know
    tokenizer: str | None  # a hub name, a folder or a file; None: that of the model which the server reports
    context: int | None  # the shortest of any engine on this model, so that all skip the same rows
    data_api: str | None = None  # the API for which the data is read, likewise the same for all
    data: list[Definition]
    steps: list[Step]
    repeats: list[int]  # one, unless the server is never restarted
    total_repeats: int
    run: Run
    suite: Suite = msgspec.field(default_factory=Suite)  # without its engines and loads, which the fields above replace
    collect_answers: bool = False
    empty_cache: Literal["never", "first trial", "every trial"] = "never"  # when every engine is known to have one
    sharers: int | None = None  # earlier engines of the run at this one's host and port; None in a run without URLs
    to_beat: dict[str, Pace] = {}  # by `load_key`: the loads under which it ends as soon as it has plainly lost
    source: Source | None = None
    attempt: int = 1
    expected_version: str | None = None  # of the engine in the trials that a resumed run already has
    expected_device: str | None = None  # of a study's earlier starts, where a cluster chooses the hardware

    @property
    def launcher(self) -> Launcher:
        return launcher_for(self.engine)

    @property
    def on(self) -> str:
        """As results record it: local, docker, modal, slurm or url."""
        return self.suite.on if self.launcher.managed else self.launcher.on

    @property
    def restarts_each_cell(self) -> bool:
        return self.suite.restart == "cell" and self.launcher.managed

    def tasks(self) -> list[tuple[Definition, int, Step]]:
        """Each workload with each of its steps, and that step's place in the job."""
        named = {data.name: data for data in self.data}
        return [(data, *each) for name, data in named.items() for each in enumerate(self.steps) if name in each[1].data]


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    kind: Literal["status", "notice", "progress", "trial", "failure"]  # a notice stays on the screen
    text: str = ""
    fraction: float | None = None  # of the trial in progress
    values: dict[str, float] = {}  # throughput and memory, for a tracker
    result: CellResult | None = None
    file: str | None = None  # a file that has just been stored, relative to the run's folder
    log: str | None = None  # the engine's log, likewise


Emit = Callable[[Event], None]
Listener = Callable[[Job, Event], None]


def selection_of(job: Job, workload: Workload, load: Load, slot: int, repeat: int, first: bool = False) -> Selection:
    """The same for every engine, and new to a prefix cache in every trial.

    `slot` is the step's place in the job, and `first` says that no trial of the job comes before this one.
    """
    step = job.steps[slot]
    searched = step.rate_type if step.is_search else ""
    # A server behind a URL may remember an earlier run with this seed, or what an interrupted attempt sent.
    occasion = "" if job.sharers is None else f"{job.run.id} {job.attempt} {job.sharers}"
    cache_is_empty = job.empty_cache == "every trial" or (first and job.empty_cache == "first trial")
    return Selection(
        seed=job.run.seed,
        stream=f"{workload.digest} {msgspec.json.encode(load).decode()} {searched} {repeat}",
        first_row=repeat * (load.warmup + (load.requests or ROWS_OF_A_TIMED_REPEAT)) if workload.rows else 0,
        nonce=f" {workload.name} {slot} {occasion}",  # two cells may come to the same data and the same load
        first_marked_pass=1 if cache_is_empty else 0,
    )


@functools.cache
def workload_of(data: Definition, tokenizer: str | None, context: int | None, api: str | None) -> Workload:
    """Planning opens every workload to check it, and the jobs of this process then share the result."""
    last_said = time.monotonic()

    def progress(rows: int) -> None:
        nonlocal last_said
        if time.monotonic() - last_said > READING_PERIOD_S:
            say(f"Reading {data.name}: {rows:,} rows so far", stderr=True)
            last_said = time.monotonic()

    chat = forms_of(api) == ("chat",)
    return open_workload(
        with_local_files(data, data_file), tokenizer, context, chat=chat, task=task_of(api), progress=progress
    )
