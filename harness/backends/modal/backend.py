"""`--on modal`."""

from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import structs

from engines.spec import Availability, Engine
from harness.backends.modal import plan
from harness.backends.modal.client import require_client
from harness.backends.modal.jobs import run_jobs
from harness.backends.modal.placement import GPU_TYPES, placement_of
from harness.backends.modal.serve import serve
from harness.backends.spec import DEFAULT_PARALLEL, Backend, image_availability
from harness.job.spec import Job, Listener
from harness.suite.spec import Suite
from reports.store.records import ModelFacts


class ModalBackend(Backend):
    is_this_machine = False

    def __init__(self, suite: Suite, dry_run: bool) -> None:
        super().__init__(suite, dry_run)
        self.placement = placement_of(suite)
        self.gpus = list(range(self.placement.n_gpu * self.placement.nnodes))

    def resolved_suite(self) -> Suite:
        at = self.placement
        return structs.replace(self.suite, gpu_type=at.gpu_type, n_gpu=at.n_gpu, nnodes=at.nnodes, rdma=int(at.rdma))

    def availability(self, engine: Engine, assume_installed: bool) -> Availability:
        return image_availability(engine)

    def check_fit(self, engine: Engine, model: ModelFacts) -> None:
        plan.check_fit(engine, model, self.placement)

    def memory_bytes(self, engine: Engine) -> int | None:
        return len(engine.gpu_ids) * GPU_TYPES[self.placement.gpu_type] * 2**30

    def check(self, jobs: Sequence[Job]) -> None:
        plan.check_jobs(jobs, self.placement)
        if not self.dry_run:
            require_client()

    def preview(self, jobs: Sequence[Job]) -> str:
        return plan.preview(jobs, self.placement)

    def run(self, jobs: Sequence[Job], folder: Path, emit: Listener) -> None:
        run_jobs(jobs, folder, self.placement, parallel=self.suite.parallel or DEFAULT_PARALLEL, emit=emit)

    def serve(self, engine: Engine, port: int, say: Callable[[str], None]) -> None:
        serve(engine, self.placement, port, say)
