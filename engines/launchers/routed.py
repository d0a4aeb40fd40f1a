"""Starts several servers, each through its own launcher, and a router in front of them as a local process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import requests
from msgspec import structs

from engines.deployment import LOOPBACK, Member, local_site
from engines.deployment.choice import api_bases, routers_for
from engines.deployment.layout import Deployment, deployment_of, layout_of
from engines.deployment.routers import Router, Routing
from engines.launchers.managed import ManagedLauncher
from engines.launchers.process.launcher import ProcessLauncher
from engines.launchers.resources import PORT_BLOCK, reserved_port
from engines.launchers.spec import Exit, Running
from engines.spec import Adapter, Availability, Engine, EngineError, Refusal

_PLANNED_PORT = 8000
_TAIL_BYTES = 3000


@dataclass(frozen=True)
class _Part:
    """A member, the router or its registry."""

    name: str
    launcher: ManagedLauncher
    port: int
    is_member: bool = False


class RoutedLauncher(ManagedLauncher):
    on = "routed"

    def __init__(self, engine: Engine, kind: type[ManagedLauncher]) -> None:
        """`kind` starts the members."""
        super().__init__(engine)
        self._kind = kind

    @cached_property
    def deployment(self) -> Deployment:
        return deployment_of(self.engine, self.adapter)

    @property
    def _routers(self) -> list[Router]:
        return routers_for(self.engine, self.adapter, self.deployment)

    @property
    def _first(self) -> ManagedLauncher:
        return self._kind(self.deployment.members[0])

    @property
    def runs_on_our_cpu(self) -> bool:
        return self._first.runs_on_our_cpu

    def check(self) -> None:
        engine, venv = self.engine, layout_of(self.engine).get("router_venv")
        if venv and not Path(venv).expanduser().is_dir():
            raise EngineError(f"The router_venv of {engine.label}, {venv}, is not a folder.")
        if self.deployment.is_split and engine.on == "docker":
            reason = "cannot pass its KV cache from one container to another"
            raise Refusal(engine.label, reason, "Run prefill and decode with --on local, or use replicas.")
        self._first.check()
        self.planned()

    def find(self) -> Availability:
        try:
            members, router = self.deployment.members, self._router()
        except Refusal:
            return Availability()  # `check` reports it
        found = self._kind(members[0]).find()
        if found.reason:
            return found
        for adapter in filter(None, (router.adapter, router.registry)):
            if (missing := self._helper(adapter).find()).reason:
                return replace(missing, reason=f"it needs {adapter.name}, and {missing.reason}")
        return found

    def planned(self) -> list[Member]:
        parts = self._planned_parts(self._routers[0])
        return [part.launcher.planned_at(part.port) for part in parts]

    def gpus_needed(self) -> int:
        return self._first.gpus_needed() * (1 if self.deployment.shares_gpus else len(self.deployment.members))

    def preview(self, *, installed: bool = True, port: int = _PLANNED_PORT) -> str:
        router = self._router() if installed else self._routers[0]
        parts = self._planned_parts(router)
        return " &\n  ".join(_on_gpus(p, p.launcher.preview(installed=installed, port=p.port)) for p in parts)

    def fetch(self, say: Callable[[str], None]) -> None:
        self._first.fetch(say)

    @contextmanager
    def start(self, log: Path, *, port: int | None = None) -> Iterator["RoutedServer"]:
        router = self._router()
        with ExitStack() as stack:
            count = len(self.deployment.members) + bool(router.registry)
            held = [stack.enter_context(ExitStack()) for _ in range(1 + count)]  # each until its part starts
            ports = [each.enter_context(reserved_port(None if n else port)) for n, each in enumerate(held)]
            stages = self._stages(router, ports, self.with_model_folder())
            running = RoutedServer(self, stages, dict(zip(ports, held, strict=True)), stack, log)
            running.effective |= self._described(router)
            running.api_bases = api_bases(router.adapter.name, self.engine, self.deployment)
            running.start_next()
            try:
                yield running
            finally:
                running.note_failures()

    def _router(self) -> Router:
        """The best one that is installed, or else the best."""
        installed = (each for each in self._routers if not self._helper(each.adapter).find().reason)
        return next(installed, self._routers[0])

    def _described(self, router: Router) -> dict[str, object]:
        roles = [member.role for member in self.deployment.members]
        counts = {{"replica": "replicas"}.get(role, role): roles.count(role) for role in roles}
        version = self._helper(router.adapter).find().version
        described = {"router": self.deployment.policy, "router_program": router.adapter.name, "router_version": version}
        return counts | described | ({"colocate": True} if self.deployment.shares_gpus else {})

    def _helper(self, adapter: Adapter) -> ProcessLauncher:
        venv = layout_of(self.engine).get("router_venv")
        engine = Engine(
            name=adapter.name,
            label=self.engine.label,
            model="",
            settings={"venv": venv} if venv else {},
            foreign_key_envs=self.engine.foreign_key_envs,
        )
        return ProcessLauncher(engine, adapter)

    def _planned_parts(self, router: Router) -> list[_Part]:
        count = 1 + len(self.deployment.members) + bool(router.registry)
        ports = [_PLANNED_PORT + PORT_BLOCK * index for index in range(count)]
        return [part for stage in self._stages(router, ports, self.engine) for part in stage]

    def _stages(self, router: Router, ports: Sequence[int], engine: Engine) -> list[list[_Part]]:
        """Each stage starts when all before it are up. The router is the last part, and has the first port."""
        deployment = self.deployment
        own = tuple(ports[1 : 1 + len(deployment.members)])
        registry = f"{LOOPBACK}:{ports[-1]}" if router.registry else ""
        members = []
        for index, (member, port) in enumerate(zip(deployment.members, own, strict=True)):
            number = sum(other.role == member.role for other in deployment.members[: index + 1])
            launcher = self._kind(structs.replace(member, registry=registry))
            members.append(_Part(f"{member.role} {number}", launcher, port, is_member=True))
        routing = Routing(deployment, own, local_site(engine, self.adapter).model, registry)
        front = _Part("router", self._helper(router.adapter_for(routing)), ports[0])
        if router.registry:
            return [[_Part("registry", self._helper(router.registry), ports[-1])], [*members, front]]
        # Engines size their caches by the memory that is free, so those on one GPU must not load at once.
        return [*([[each] for each in members] if deployment.shares_gpus else [members]), [front]]


class RoutedServer(Running):
    """Its address is the router's. Metrics, caches and facts are its members'."""

    def __init__(
        self,
        launcher: RoutedLauncher,
        stages: list[list[_Part]],
        ports: dict[int, ExitStack],
        stack: ExitStack,
        log: Path,
    ) -> None:
        url = f"http://{LOOPBACK}:{stages[-1][-1].port}"
        super().__init__(engine=launcher.engine, url=url, served_name="", dialect=launcher.dialect)
        self.deployment = launcher.deployment
        self._stages, self._ports, self._stack, self._log = stages, ports, stack, log
        self._started: list[tuple[_Part, Running]] = []

    def start_next(self) -> bool:
        if not self._stages:
            return False
        for part in self._stages.pop(0):
            self._ports[part.port].close()
            running = self._stack.enter_context(part.launcher.start(self._log_of(part), port=part.port))
            self._started.append((part, running))
        self.parts = {part.name: running for part, running in self._started}
        self.members = tuple(running for part, running in self._started if part.is_member)
        self.command = " & ".join(_on_gpus(part, running.command or "") for part, running in self._started)
        for first in self.members[:1]:
            self.served_name, self.version, self.details = first.served_name, first.version, first.details
            self.effective = first.effective | self.effective
        return True

    def exited(self) -> Exit | None:
        ends = (replace(end, part=part.name) for part, running in self._started if (end := running.exited()))
        return next(ends, None)

    def pids(self) -> set[int]:
        return set().union(*(running.pids() for _, running in self._started))

    def is_listening(self, timeout_s: float) -> bool:
        """A router answers as soon as it knows one member. It must know them all."""
        with suppress(requests.RequestException), requests.Session() as session:
            session.trust_env = False
            reply = session.get(f"{self.url}/workers", timeout=timeout_s, allow_redirects=False)
            return reply.status_code != 200 or len(reply.json()["workers"]) >= len(self.members)
        return False

    def check_ports(self) -> None:
        for _, running in self._started:
            running.check_ports()

    def may_be_starting(self) -> bool:
        return True

    def note_failures(self) -> None:
        """The deployment's log is the router's. It ends with the last words of a part that has died or hangs."""
        others = [(part, running) for part, running in self._started if part.name != "router"]
        failed = [part for part, running in others if running.exited()]
        for part in (failed or [part for part, _ in others if self._stages])[:1]:
            with suppress(OSError), self._log_of(part).open("rb") as own, self._log.open("ab") as log:
                own.seek(max(0, own.seek(0, 2) - _TAIL_BYTES))
                log.write(f"The end of {self._log_of(part).name}:\n".encode() + own.read())

    def _log_of(self, part: _Part) -> Path:
        return self._log if part.name == "router" else self._log.with_suffix(f".{part.name.replace(' ', '-')}.log")


def _on_gpus(part: _Part, command: str) -> str:
    """A container's command names its GPUs already."""
    engine = part.launcher.engine
    if not engine.gpu_ids or engine.on == "docker":
        return command
    return f"CUDA_VISIBLE_DEVICES={','.join(map(str, engine.gpu_ids))} {command}"
