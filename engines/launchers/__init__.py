"""How a server comes to exist: as local processes, in Docker, in a Slurm allocation, or behind a URL."""

from engines.deployment.layout import has_router
from engines.launchers.docker.launcher import DockerLauncher
from engines.launchers.managed import ManagedLauncher
from engines.launchers.process.launcher import ProcessLauncher
from engines.launchers.routed import RoutedLauncher
from engines.launchers.slurm.launcher import SlurmLauncher
from engines.launchers.spec import Launcher
from engines.launchers.url import UrlLauncher
from engines.spec import Engine

LAUNCHERS: dict[str, type[Launcher]] = {
    each.on: each for each in (ProcessLauncher, DockerLauncher, SlurmLauncher, UrlLauncher)
}


def launcher_for(engine: Engine) -> Launcher:
    kind = LAUNCHERS[UrlLauncher.on if engine.url else engine.on]
    return RoutedLauncher(engine, kind) if issubclass(kind, ManagedLauncher) and has_router(engine) else kind(engine)
