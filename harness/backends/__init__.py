"""Where jobs run. Each value of --on has a Backend."""

from harness.backends.local import DockerBackend, LocalBackend
from harness.backends.modal.backend import ModalBackend
from harness.backends.slurm.backend import SlurmBackend
from harness.backends.spec import Backend
from harness.suite.spec import Suite

BACKENDS: dict[str, type[Backend]] = {
    "local": LocalBackend,
    "docker": DockerBackend,
    "modal": ModalBackend,
    "slurm": SlurmBackend,
}


def backend_for(suite: Suite, *, dry_run: bool = False) -> Backend:
    return BACKENDS[suite.on](suite, dry_run)
