"""The Study seam: a stored series of ordinary runs, each chosen from those before, with one resume.

A study's own code is a loop: read the finished steps, choose, and `take` the next. It keeps no state of its own, so
resuming is running that loop again. A step's failure is only its result.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs
from rich.console import Console

from engines.redact import redact
from engines.spec import Engine, Refusal
from harness.errors import InputError, StoppedError
from harness.interrupts import interruptible
from harness.job.spec import Job, Listener
from harness.plan.candidates import UnavailableError
from harness.plan.planner import Plan, make_plan
from harness.plan.resume import changes_since, continued_plan, differences, refusal_to_resume
from harness.run import runner
from harness.suite.spec import Entry, Suite
from reports.errors import ReportError
from reports.metrics.resources import device_of
from reports.store import run_folder, study_folder
from reports.store.study_folder import Choice, Step, StudyRecord
from reports.store.trial_file import read_header


@dataclass(frozen=True)
class Study:
    folder: Path
    record: StudyRecord
    console: Console
    listeners: list[Listener]

    def finished(self) -> list[Path]:
        """The folders of the steps that have a result."""
        return [folder for folder in study_folder.step_folders(self.folder) if _is_finished(folder)]

    def interrupted(self, kind: type[Choice]) -> Choice | None:
        """The choice of a step that was cut short, which must be the next to be taken."""
        return next((study_folder.read_step(folder, kind).choice for folder in self._unfinished()), None)

    def take(self, choice: Any, suite: Suite, adjust: Callable[[Job], Job] = lambda job: job) -> Path:
        """Runs `suite` as the next step, stored under `choice`, which must hold no secret. Returns its folder."""
        folder = self._next_folder()
        is_new = not (folder / "step.json").exists()
        try:
            plan = self._plan(suite, folder)
        except (UnavailableError, Refusal) as error:
            if not is_new:
                raise
            return self.refuse(choice, str(error))
        if is_new:
            study_folder.write_step(folder, Step(choice=choice))
        self._run(replace(plan, jobs=[*map(adjust, plan.jobs)]), folder)
        return folder

    def refuse(self, choice: Any, reason: str) -> Path:
        """Stores a step that cannot be run. Returns its folder."""
        folder = self._next_folder()
        if folder.exists():
            shutil.rmtree(folder)  # it was cut short, and will now never have a result
        study_folder.write_step(folder, Step(choice=choice, refused=redact(reason)))
        return folder

    def conclude(self, suite: Suite) -> None:
        """Runs `suite` in the study's own folder, where other commands find it as they do any run."""
        if run_folder.is_complete(self.folder):
            return
        plan, first = self._plan(suite, self.folder), self.record.run
        run = structs.replace(plan.run, id=first.id, tag=first.tag, baseline=first.baseline, skipped=first.skipped)
        self._run(replace(plan, run=run, jobs=[structs.replace(job, run=run) for job in plan.jobs]), self.folder)

    def _next_folder(self) -> Path:
        last = max((int(folder.name) for folder in study_folder.step_folders(self.folder)), default=0)
        return next(self._unfinished(), None) or study_folder.step_folder(self.folder, last + 1)

    def _unfinished(self) -> Iterator[Path]:
        return (folder for folder in study_folder.step_folders(self.folder) if not _is_finished(folder))

    def _plan(self, suite: Suite, folder: Path) -> Plan:
        command = self.record.run.command
        return continued_plan(suite, command, folder) if (folder / "run.json").exists() else make_plan(suite, command)

    def _run(self, plan: Plan, folder: Path) -> None:
        if not (folder / "run.json").exists():
            run_folder.write_run(folder, plan.run)
        if not plan.backend.is_this_machine:
            device = self._device()
            plan = replace(plan, jobs=[structs.replace(job, expected_device=device) for job in plan.jobs])
        runner.run_jobs(plan, folder, self.console, self.listeners, announce=folder == self.folder)
        if cut_short := [failure for failure in run_folder.read_failures(folder) if failure.cut_short]:
            run_folder.begin_attempt(folder)  # it is no result, so a resume takes it again
            raise StoppedError(f"{cut_short[0].message} Finished starts are kept.")

    def _device(self) -> str | None:
        """That of the first trial. A start on another kind would be compared with it as if only the engine differed."""
        paths = (path for folder in study_folder.step_folders(self.folder) for path in run_folder.trial_paths(folder))
        return next((device_of(read_header(path).server.hardware) for path in paths), None)


def entry_of(engine: Engine, label: str, suite: Suite) -> Entry:
    """The engine as a step's suite lists it."""
    own_key = {"api_key_env": engine.api_key_env} if engine.api_key_env not in (None, suite.api_key_env) else {}
    return Entry(
        engine=None if engine.command else engine.name,
        command=engine.command,
        label=label,
        models=[engine.model] if engine.model else [],
        settings=engine.settings | own_key,
    )


def _is_finished(folder: Path) -> bool:
    return run_folder.is_complete(folder) or study_folder.read_step(folder, object).refused is not None


def seed_to_resume(kind: str, out: Path) -> int:
    return _latest(kind, out)[1].run.seed


@contextlib.contextmanager
def open_study(
    kind: str, plan: Plan, terms: dict[str, Any], out: Path, console: Console, *, resume: bool, track: str | None = None
) -> Iterator[Study]:
    """A new study, or with `resume` the latest of its kind in `out`, if its plan and its terms are still the same."""
    record = StudyRecord(kind=kind, run=plan.run, terms=msgspec.json.decode(msgspec.json.encode(terms)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(interruptible())
        listeners = [stack.enter_context(runner.tracking(track, out, plan))] if track else []
        if resume:
            folder, stored = _latest(kind, out)
            if changes := changes_since(stored.run, plan) or [*differences("", stored.terms, record.terms)]:
                raise refusal_to_resume(stored.run, changes)
            record = stored
        else:
            folder = study_folder.create_study(out, record)
        stack.enter_context(runner.exclusive(folder, "study.json"))
        try:
            yield Study(folder, record, console, listeners)
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):  # the terminal may be gone
                console.print("Interrupted. Finished starts are kept: add --resume to the same command for the rest.")
            runner.publish_partial(out, folder)
            raise
        except (ReportError, OSError) as error:
            runner.publish_partial(out, folder)
            raise StoppedError(f"{error} Finished starts are kept: add --resume to go on.") from error


def _latest(kind: str, out: Path) -> tuple[Path, StudyRecord]:
    if (found := study_folder.latest_study(out, kind)) is None:
        raise InputError(f"{out} holds no `harness {kind}` to resume. Give its folder with --out, or drop --resume.")
    return found
