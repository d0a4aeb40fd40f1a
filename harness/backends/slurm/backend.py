"""`--on slurm`."""

import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import structs

from engines.launchers import launcher_for
from engines.spec import Availability, Engine
from harness.backends.slurm.commands import require_commands
from harness.backends.slurm.jobs import Follower
from harness.backends.slurm.request import request_of
from harness.backends.spec import DEFAULT_PARALLEL, Backend
from harness.errors import InputError
from harness.job.spec import Job, Listener
from harness.suite.spec import Suite
from reports.store.records import ModelFacts
from reports.text.formatting import counted

_SPANS = "# Every node runs the engine's command, with flags added for its rank and for the first node's address."

log = logging.getLogger(__name__)


class SlurmBackend(Backend):
    is_this_machine = False
    shares_our_files = True
    launcher = "slurm"

    def __init__(self, suite: Suite, dry_run: bool) -> None:
        super().__init__(suite, dry_run)
        self.request = request_of(suite)
        self.gpus = list(range(self.request.n_gpu * self.request.nnodes))  # each job finds its own on its node
        if not dry_run:
            require_commands()

    def resolved_suite(self) -> Suite:
        return structs.replace(self.suite, n_gpu=self.request.n_gpu, nnodes=self.request.nnodes, gpus=None)

    def availability(self, engine: Engine, assume_installed: bool) -> Availability:
        return Availability() if assume_installed else launcher_for(engine).availability()

    def gpus_of_a_command(self) -> tuple[int, bool]:
        return len(self.gpus), True

    def check_fit(self, engine: Engine, model: ModelFacts) -> None:
        """The size of its GPUs is not known until a job runs."""
        self.request.nodes_for(engine)

    def check(self, jobs: Sequence[Job]) -> None:
        if self.request.nnodes > 1 and all(self.request.nodes_for(job.engine) == 1 for job in jobs):
            ranks = len(self.gpus) or self.request.nnodes
            log.warning(
                "Every engine fits on one node, and gets only one. To span all, --set tensor_parallel=%d.", ranks
            )

    def preview(self, jobs: Sequence[Job]) -> str:
        at_once = self.suite.parallel or DEFAULT_PARALLEL
        lines = [f"On Slurm: {counted(len(jobs), 'job')} of {self.request}, at most {at_once} in the queue at once:"]
        for engine in {job.engine.label: job.engine for job in map(self.placed, jobs)}.values():
            sbatch = shlex.join(self.request.sbatch(engine.label, Path("SUBMISSION")))
            spans = engine.nodes > 1 and launcher_for(engine).known_engine
            lines += ["", _SPANS] if spans else [""]
            lines += [f"{sbatch} <<'END'", f"{self.request.script(engine)}END"]
        return "\n".join(lines)

    def run(self, jobs: Sequence[Job], folder: Path, emit: Listener) -> None:
        if not (path := str(folder.absolute())).isprintable() or "\\" in path:
            raise InputError(f"Slurm cannot use {path!r}. Choose an --out without backslashes or control characters.")
        Follower(folder, self.request, self.suite.parallel or DEFAULT_PARALLEL, emit).run([*map(self.placed, jobs)])

    def placed(self, job: Job) -> Job:
        return structs.replace(job, engine=structs.replace(job.engine, nodes=self.request.nodes_for(job.engine)))

    def serve(self, engine: Engine, port: int, say: Callable[[str], None]) -> None:
        raise InputError(
            "A server on a node's loopback cannot be reached from here. Leave --on slurm out, and run the command in "
            "an allocation, as in `srun --gpus=1 --pty harness serve`."
        )
