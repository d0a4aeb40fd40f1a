"""Runs jobs on this machine: in turn, or side by side on GPUs of their own."""

import contextlib
import functools
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from engines.deployment.layout import copies_of_weights
from engines.launchers import launcher_for
from engines.server.health import wait_healthy
from engines.settings import draft_model, levelled
from engines.spec import Availability, Engine, EngineError
from harness.backends.parallel import run_on_disjoint_gpus
from harness.backends.spec import Backend, image_availability
from harness.errors import InputError, StoppedError
from harness.host import hub
from harness.host.machine import check_gpus, this_machine, visible_gpus
from harness.host.model_size import weight_bytes
from harness.job.execute import run_job
from harness.job.failures import tail
from harness.job.spec import Event, Job, Listener
from harness.job.weights import fetch_model
from harness.loadgen.limits import check_limits
from harness.suite.loads import to_load
from harness.suite.spec import Suite
from reports.store.records import ModelFacts

log = logging.getLogger(__name__)


class LocalBackend(Backend):
    is_this_machine = True
    shares_our_files = True

    def __init__(self, suite: Suite, dry_run: bool) -> None:
        """A dry run takes --gpus on trust, so that a GPU run can be planned anywhere."""
        super().__init__(suite, dry_run)
        self.gpus = visible_gpus() if suite.gpus is None else list(dict.fromkeys(suite.gpus))
        if not dry_run and (missing := [index for index in self.gpus if index not in visible_gpus()]):
            here = ", ".join(map(str, visible_gpus())) or "none"
            raise InputError(f"There is no GPU {missing[0]} here (visible: {here}). Change --gpus, or leave it out.")

    def availability(self, engine: Engine, assume_installed: bool) -> Availability:
        return Availability() if assume_installed else launcher_for(engine).availability()

    def gpus_of_a_command(self) -> tuple[int, bool]:
        return len(self.gpus), len(self.gpus) <= 1 or self.suite.gpus is not None

    def check_fit(self, engine: Engine, model: ModelFacts) -> None:
        if not self.dry_run:
            check_gpus(engine.gpu_ids)
        needed = weight_bytes(model, levelled(engine) | engine.settings)
        if not needed or (self.dry_run and not engine.gpu_ids):  # a plan made without a GPU may be meant for one
            return
        in_all = needed * copies_of_weights(engine)
        if engine.device == "cpu" and 0 < (memory := this_machine().memory_bytes) < in_all:
            raise InputError(
                f"The weights of {engine.model} take {in_all / 2**30:.0f} GiB on a CPU, and this machine has "
                f"{memory / 2**30:.0f} GiB of memory. Choose a smaller model, or a machine with a GPU."
            )
        with contextlib.suppress(IndexError):  # a dry run may name GPUs that are not here
            memory = sum(this_machine().gpus[index].memory_bytes for index in engine.gpu_ids)
            memory //= copies_of_weights(engine)
            if 0 < memory < needed:
                raise InputError(
                    f"The weights of {engine.model} take {needed / 2**30:.0f} GiB, and {engine.label} has "
                    f"{memory / 2**30:.0f} GiB of GPU memory. Add --set tensor_parallel=N, or choose a smaller model."
                )

    def memory_bytes(self, engine: Engine) -> int | None:
        machine = this_machine()
        if engine.device == "cpu":
            return machine.memory_bytes
        return sum(gpu.memory_bytes for index, gpu in enumerate(machine.gpus) if index in engine.gpu_ids) or None

    def check(self, jobs: Sequence[Job]) -> None:
        if (self.suite.parallel or 1) > 1 and len(self.gpus) < 2:
            log.warning("Jobs run side by side only on GPUs of their own, so here they take turns.")
        if self.dry_run:
            return
        if (self.suite.parallel or 1) > 1 and any(job.engine.gpu_ids for job in jobs):  # a job may get any of them
            check_gpus(self.gpus)
        for draft in {draft_model(job.engine) or "" for job in jobs} - {""}:
            hub.model_file(draft, "config.json")
        loads = [to_load(step) for step in jobs[0].steps if not step.is_search]
        check_limits(max((load.at_once for load in loads if not load.rate), default=1))

    def run(self, jobs: Sequence[Job], folder: Path, emit: Listener) -> None:
        if (limit := self.suite.parallel or 1) > 1 and len(self.gpus) > 1:
            run_on_disjoint_gpus(jobs, folder, self.gpus, limit, emit)
        else:
            run_in_turn(jobs, folder, emit)

    def serve(self, engine: Engine, port: int, say: Callable[[str], None]) -> None:
        launcher = launcher_for(engine)
        fetch_model(engine, say)
        launcher.fetch(say)
        file = Path(tempfile.mkdtemp(prefix="harness-serve-")) / "engine.log"
        with launcher.start(file, port=port) as running:
            say(f"Starting: {running.command}\nIts log: {file}")
            try:
                wait_healthy(running, launcher.ready_timeout_s)
            except EngineError as error:
                raise StoppedError(f"{error} The end of its log:\n{tail(file)}") from None
            say(f"{engine.label} serves {running.served_name} at {running.url}/v1. Ctrl-C stops it.")
            while (ended := running.exited()) is None:
                time.sleep(0.5)
        raise StoppedError(f"{engine.label} exited with status {ended.code}. The end of its log:\n{tail(file)}")


class DockerBackend(LocalBackend):
    """The jobs run on this machine, and their engines in containers."""

    launcher = "docker"
    shares_our_files = False

    def availability(self, engine: Engine, assume_installed: bool) -> Availability:
        return image_availability(engine) if self.dry_run else launcher_for(engine).availability()


def run_in_turn(jobs: Sequence[Job], folder: Path, emit: Listener) -> None:
    broken: set[tuple[str, str]] = set()
    for job in jobs:
        who = job.engine.label, job.engine.model
        if who in broken:
            emit(job, Event(kind="status", text="left out, since its last job failed"))
        elif not run_job(job, folder, functools.partial(emit, job)):
            broken.add(who)
