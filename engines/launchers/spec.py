"""The Launcher seam: how a server comes to exist, and what the harness may assume about it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from engines.headers import secret_in, variables_in
from engines.redact import hidden_in_url, hidden_values, remember
from engines.spec import Availability, Dialect, Engine


@dataclass(frozen=True)
class Exit:
    code: int | None
    out_of_memory: bool = False
    part: str = ""  # which one ended, where there are several: "replica 2", "router"


@dataclass(kw_only=True, eq=False)
class Running:
    """A server that a launcher has started or connected to. It may not be ready yet."""

    engine: Engine
    url: str  # without /v1
    query: str = ""  # every request to it carries this; it may hold a secret
    api_bases: tuple[str, ...] = ("/v1",)  # where under `url` the API may lie, until the server has shown which
    members: tuple["Running", ...] = ()  # the servers behind a router, each with its own metrics and prefix cache
    parts: dict[str, "Running"] = field(default_factory=dict)  # those, the router and its helpers, as far as started
    served_name: str
    dialect: Dialect | None = None  # None where no adapter knows the engine; then the server is asked what it is
    command: str | None = None  # as a user would type it, without secrets
    version: str | None = None
    effective: dict[str, Any] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # what only its launcher knows, such as the image's digest
    recognised: Dialect | None = None  # the answer to that question
    endless: set[str] = field(default_factory=set)  # URLs whose replies were too large, and are not asked again

    def exited(self) -> Exit | None:
        """How it ended, or None while it lives or where that cannot be seen."""
        return None

    def start_next(self) -> bool:
        """Starts the parts that had to wait for those which are now up. False if there are none."""
        return False

    def pids(self) -> set[int]:
        """Its processes on this machine."""
        return set()

    def is_listening(self, timeout_s: float) -> bool:
        """Whether a request may be sent yet. Raises EngineError if the port is not the server's own."""
        return True

    def check_ports(self) -> None:
        """Raises EngineError if it listens beyond loopback where it must not. Asked once it is up."""

    def may_be_starting(self) -> bool:
        """Whether a connection that fails is worth another try."""
        return False


class Launcher(ABC):
    """Brings one engine's server about. Only `availability`, `fetch` and `start` look at the machine."""

    on: ClassVar[str]  # as results record it
    managed: ClassVar[bool]
    """The harness starts and stops the server. So it knows the hardware, and may restart it and empty its cache."""
    ready_timeout_s: ClassVar[float]

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        keys = map(secret_in, (engine.api_key_env or "", *variables_in(engine.headers)))
        remember(
            [*keys, *hidden_in_url(engine.url or ""), *hidden_values(engine.command, engine.settings, engine.model)]
        )

    @property
    def dialect(self) -> Dialect | None:
        return None

    @property
    def known_engine(self) -> bool:
        """An adapter starts it, so its model is a hub name or a folder, and its settings are those in effect."""
        return self.dialect is not None

    @property
    def runs_on_our_cpu(self) -> bool:
        """It is sure to compute on this machine's CPU, in processes that descend from the harness."""
        return False

    @property
    def takes_all_gpus(self) -> bool:
        """Nothing says how many GPUs it will use, so it is given all that the run has."""
        return False

    @abstractmethod
    def check(self) -> None:
        """Raises EngineError for anything wrong with what was asked for, whether or not the engine is installed."""

    @abstractmethod
    def availability(self) -> Availability:
        """Whether it can run on this machine."""

    @abstractmethod
    def preview(self, *, installed: bool = True) -> str:
        """Its command or address. Without `installed`, the pinned release is assumed, as on another machine."""

    def gpus_needed(self) -> int:
        return 0

    def fetch(self, say: Callable[[str], None]) -> None:  # noqa: B027 - most have nothing to fetch
        """Downloads what `start` needs, so that it does not count in the cold start."""

    @abstractmethod
    def start(self, log: Path, *, port: int | None = None) -> AbstractContextManager[Running]:
        """Returns as soon as the server is started. On exit all its processes are gone and its port is free."""
