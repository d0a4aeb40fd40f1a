"""The Backend seam: where jobs run, and how their files come home."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from engines.catalog import adapter_for
from engines.spec import Availability, Engine
from harness.job.spec import Job, Listener
from harness.suite.spec import Suite
from reports.store.records import ModelFacts

DEFAULT_PARALLEL = 4  # jobs at once, where each gets hardware of its own


class Backend(ABC):
    """Made for one suite. It raises at once if the suite's hardware cannot be had. A dry run contacts nothing."""

    is_this_machine: ClassVar[bool]
    shares_our_files: ClassVar[bool] = False  # its engines can read this machine's folders, under the same paths
    launcher: ClassVar[Literal["local", "docker", "slurm"]] = "local"  # how engines are started there
    gpus: list[int]  # those that engines may use, as they are numbered there

    def __init__(self, suite: Suite, dry_run: bool) -> None:
        self.suite, self.dry_run = suite, dry_run

    def resolved_suite(self) -> Suite:
        """The suite, with the defaults of this backend's own keys filled in."""
        return self.suite

    @abstractmethod
    def availability(self, engine: Engine, assume_installed: bool) -> Availability:
        """Whether the engine can run there."""

    def gpus_of_a_command(self) -> tuple[int, bool]:
        """How many GPUs a command gets that does not say, and whether it can be taken to use them."""
        return min(len(self.gpus), 1), True

    @abstractmethod
    def check_fit(self, engine: Engine, model: ModelFacts) -> None:
        """Raises if the model's weights are sure not to fit."""

    def memory_bytes(self, engine: Engine) -> int | None:
        """The memory of the engine's GPUs there, or of the machine if it runs on the CPU; None if that is not known."""
        return None

    @abstractmethod
    def check(self, jobs: Sequence[Job]) -> None:
        """Raises for jobs that cannot run there."""

    def preview(self, jobs: Sequence[Job]) -> str | None:
        """What a dry run should say about the place."""
        return None

    @abstractmethod
    def run(self, jobs: Sequence[Job], folder: Path, emit: Listener) -> None:
        """Leaves each job's trials, failures and logs in `folder`. A job that fails leaves the others alone."""

    @abstractmethod
    def serve(self, engine: Engine, port: int, say: Callable[[str], None]) -> None:
        """Keeps one engine up until it is interrupted."""


def image_availability(engine: Engine) -> Availability:
    """All that can be said of an engine's image without a daemon or a service."""
    if engine.settings.get("image") or adapter_for(engine).image:
        return Availability()
    return Availability(reason="it has no published image", remedy=f"Add --set {engine.name}.image=IMAGE.")
