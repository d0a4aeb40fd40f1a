"""Runs a job: every workload under every load, against one engine, storing each trial as it ends."""

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from engines.redact import redact_settings
from engines.server.flush import flush_cache
from engines.settings import asks_for_flush
from engines.spec import EngineError
from harness.errors import InputError
from harness.host import hub
from harness.job.budget import least_tokens
from harness.job.failures import JOB_ERRORS, EngineDied, new_log, store_failure
from harness.job.served_model import check_adapters
from harness.job.server import ReadyServer, start_server
from harness.job.spec import Emit, Event, Job, selection_of, workload_of
from harness.job.trial import how_it_ended, run_trial
from harness.search import measure_step
from harness.search.spec import Search
from harness.suite.loads import Step, to_load
from reports import findings
from reports.analysis.cells import judge
from reports.analysis.objective import load_key
from reports.results import CellResult
from reports.store import run_folder
from reports.store.records import Cell, Finding
from reports.store.trial_file import read_header, read_trial
from workloads.definition import Definition
from workloads.request import Load
from workloads.workload import Workload, selection_digest


def run_job(job: Job, folder: Path, emit: Emit) -> bool:
    """False if the job could not go on; the reason is stored."""
    if not job.engine.model and unfinished_repeat(job, folder) is None:  # or it would be started, just to be asked
        return True
    with contextlib.closing(JobRunner(job, folder, emit)) as runner:
        try:
            runner.run()
        except JOB_ERRORS as error:
            runner.close()
            runner.record_failure(error)
            return False
    return True


def unfinished_repeat(job: Job, folder: Path) -> int | None:
    """Goes through the job on its stored trials alone, to find the first repeat that lacks one."""

    class EngineNeededError(Exception):
        pass

    class StoredOnly(JobRunner):
        def ready(self) -> NoReturn:
            raise EngineNeededError

    # A command's model is what its server named in the stored trials.
    stored = (read_header(path).cell for path in run_folder.trial_paths(folder))
    runner = StoredOnly(job, folder, lambda event: None, job.repeats[0])
    try:
        runner.model = job.engine.model or next((cell.model for cell in stored if cell.label == job.engine.label), "")
        runner.run()
    except (EngineNeededError, *JOB_ERRORS):  # the job itself will say why, or find a way with its server's help
        return runner.repeat
    return None


@dataclass
class JobRunner:
    """Starts the engine only when a trial is missing from the store, and again whenever it has to."""

    job: Job
    folder: Path
    emit: Emit
    repeat: int = 0
    log: Path | None = None
    server: ReadyServer | None = None
    model: str = ""
    tokenizer: str | None = None
    measured: int = 0
    asked: int = 0  # trials so far, measured or found in the store
    has_lost: bool = False  # to the figures in Job.to_beat, so its other loads are not worth measuring
    pending_warnings: list[Finding] = field(default_factory=list)  # for the next trial
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def run(self) -> None:
        for repeat in self.job.repeats:
            for data, slot, step in self.job.tasks():
                measure_step(step, functools.partial(self.measure, repeat, data, slot))
                if self.has_lost:
                    return

    def measure(self, repeat: int, data: Definition, slot: int, step: Step, search: Search) -> CellResult:
        job, self.repeat = self.job, repeat
        model = job.engine.model or self.model or self.ready().model
        workload = workload_of(
            data, hub.find_tokenizer(self.tokenizer or job.tokenizer, model), job.context, job.data_api
        )
        load = to_load(step, workload)
        cell = cell_of(job, model, workload, step, load, search)
        self.asked += 1
        if (path := run_folder.trial_path(self.folder, cell, repeat)).exists():
            return self.noted(judge(*read_trial(path), job.run))

        server = self.ready()
        if server.context and workload.longest > server.context:
            raise InputError(
                f"{workload.name} needs {workload.longest:,} tokens, but the context holds {server.context:,}. "
                "Start it with a longer one, or choose shorter data."
            )
        selection = selection_of(job, workload, load, slot, repeat, first=self.asked == 1)
        check_adapters(workload.models, server.listed)
        if budget := server.target.budget:
            budget.require(least_tokens(workload, load), f"the next cell of {workload.name}")
        if asks_for_flush(job.engine) and not flush_cache(server.running):
            raise EngineError("The server did not confirm that it emptied its prefix cache. Leave flush_cache out.")
        trial, records = run_trial(server, cell, repeat, workload, load, selection, self.emit)
        trial.planned_warmup = to_load(step).warmup
        trial.selection = selection_digest(workload, selection, load.warmup)
        trial.warnings += self.pending_warnings
        self.pending_warnings, self.measured = [], self.measured + 1
        path = run_folder.write_trial(self.folder, trial, records)
        result = judge(trial, records, job.run)
        self.emit(Event(kind="trial", result=result, file=self.relative(path), log=self.relative(self.log)))

        if budget and any(problem.code == findings.OVER_BUDGET.code for problem in trial.problems):
            raise budget.refusal("the last cell was cut short")
        if any(problem.code == findings.ENGINE_DIED.code for problem in trial.problems):
            self.recover(server)
        elif job.restarts_each_cell:
            self.close()
        return self.noted(result)

    def noted(self, result: CellResult) -> CellResult:
        self.has_lost |= load_key(result) in self.job.to_beat and (not result.valid or result.slo_met is False)
        return result

    def ready(self) -> ReadyServer:
        if self.server is not None and self.server.running.exited() is not None:
            self.recover(self.server)
        if self.server is None:
            self.log = new_log(self.folder, self.job.engine.label, self.repeat)
            answers = self.job.collect_answers and not self.measured
            self.server = self.stack.enter_context(
                start_server(self.job, self.log, self.say, answers=answers, folder=self.folder)
            )
            self.model, self.tokenizer = self.server.model, self.server.tokenizer
        return self.server

    def recover(self, server: ReadyServer) -> None:
        message, ended = f"{how_it_ended(server)}.", server.running.exited()
        self.close()
        self.record_failure(EngineDied(message, ended.code if ended else None))
        if self.job.launcher.managed:
            self.pending_warnings.append(findings.RESTARTED.finding(f"{message} It was started afresh for this cell."))

    def record_failure(self, error: Exception) -> None:
        engine = self.job.engine
        self.emit(store_failure(self.folder, engine.label, engine.model or self.model, self.repeat, error, self.log))

    def say(self, text: str) -> None:
        self.emit(Event(kind="status", text=text, log=self.relative(self.log)))

    def relative(self, path: Path | None) -> str | None:
        return path.relative_to(self.folder).as_posix() if path else None

    def close(self) -> None:
        self.server = None
        self.stack.close()


def cell_of(job: Job, model: str, workload: Workload, step: Step, load: Load, search: Search) -> Cell:
    """Each field of the load that a Cell has too is recorded under its own name."""
    fields = {name: value for name, value in structs.asdict(load).items() if name in Cell.__struct_fields__}
    fields["warmup"] = step.warmup if (workload.name, search or step.rate_type) in step.warmup_in_id else None
    return Cell(
        engine=job.engine.name,
        label=job.engine.label,
        model=model,
        gpus=job.gpus,
        settings=redact_settings(job.engine.settings),
        data=workload.name,
        data_digest=workload.digest,
        planned_requests=load.requests,
        ignore_eos=job.suite.ignore_eos,
        task=workload.task,
        sampling=job.suite.sampling,
        search=search,
        unit=workload.unit,
        **fields,
    )
