"""Starts an engine on this node as any process is started, and its other nodes through srun."""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from engines import catalog
from engines.launchers import loopback
from engines.launchers.docker.container import version_in
from engines.launchers.nodes import Node, as_node, interface_of
from engines.launchers.process.launcher import ProcessLauncher
from engines.launchers.process.running import STOP_TIMEOUT_S, RunningProcess
from engines.launchers.resources import reserved_port
from engines.launchers.slurm import allocation, images
from engines.launchers.spec import Exit
from engines.redact import redact
from engines.spec import Adapter, Availability, Engine, EngineError, Installation

MARK = "HARNESS_START"
SIGNALLED = 128 + signal.SIGTERM  # the exit status of a node that Slurm has told to end
SIGNAL_WAIT_S = 2.0
_ENDED = re.compile(r"\*\*\* STEP \S+ ON \S+ CANCELLED AT")  # under Pyxis, the exit status is the engine's own


class Orders(msgspec.Struct, frozen=True):
    """What the other nodes read on their standard input, as it may hold secrets."""

    engine: Engine
    first: Node


class RunningInAllocation(RunningProcess):
    others: subprocess.Popen[bytes] | None = None  # the srun of its other nodes
    mark: str | None = None
    _has_waited = False
    _marked: Sequence[psutil.Process] = ()

    def exited(self) -> Exit | None:
        """An engine that Slurm ends has not died: the job is interrupted instead, before it can store such a trial."""
        ended = super().exited()
        if ended is None and self.others and self.others.poll() is not None:
            ended = Exit(self.others.returncode)
        if ended and not self._has_waited:
            self._has_waited = True
            time.sleep(SIGNAL_WAIT_S)  # Slurm signals a job's steps before its script, and in a grace time only those
            signalled = self.others and self.others.poll() == SIGNALLED
            if signalled or (self.mark and _ENDED.search(self.log_tail(200))) or allocation.is_ending():
                os.kill(os.getpid(), signal.SIGTERM)
        return ended

    def stop(self) -> None:
        self._has_waited = True
        super().stop()

    def pids(self) -> set[int]:
        """Under Pyxis its processes descend from Slurm's daemon, and are known by a variable."""
        found = super().pids()
        if found and self.mark:
            self._marked = self._marked or _marked(self.mark, {self._guard.pid, *found})
            for process in self._marked:
                with suppress(psutil.Error):  # it has just ended
                    found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
        return found


class SlurmLauncher(ProcessLauncher):
    on = "slurm"
    running_kind = RunningInAllocation

    def __init__(self, engine: Engine, adapter: Adapter | None = None, node: Node | None = None) -> None:
        self.image: str | None = engine.settings.get("image")
        self.plain_adapter, self.node = adapter or catalog.adapter_for(engine), node
        super().__init__(engine, images.from_image(self.plain_adapter, self.image) if self.image else adapter)

    @property
    def runs_on_our_cpu(self) -> bool:
        return super().runs_on_our_cpu and self.engine.nodes == 1 and not self.image

    def find(self) -> Availability:
        if not self.image:
            return super().find()
        if images.is_file(self.image) and not Path(self.image).expanduser().exists():
            return Availability(reason=f"its image {self.image} does not exist", remedy="Check the path.")
        if self.adapter.listens_everywhere and loopback.applies_to(self.adapter):
            return Availability(reason=loopback.EVERYWHERE, remedy=loopback.REMEDY)
        inside = Installation(bin="", python="python3", version=version_in(self.image, self.adapter), packages={})
        return (self.plain_adapter.obstacle and self.plain_adapter.obstacle(self.engine, inside)) or Availability()

    def preview(self, *, installed: bool = True, port: int = 8000) -> str:
        return super().preview(port=port)  # the nodes see the environments that this machine does

    def fetch(self, say: Callable[[str], None]) -> None:
        if not self.image:
            return
        with suppress(OSError):  # then the runtime says that it cannot mount it
            Path(images.hub_cache()).mkdir(parents=True, exist_ok=True)
        say(f"preparing {self.image}")
        command = [*images.container(self.image), "true"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            runtime = "Apptainer" if images.uses_apptainer(self.image) else "Pyxis"
            cause = redact(done.stderr.strip()[-1000:])
            raise EngineError(f"{runtime} cannot start {self.image} on {allocation.this_node()}: {cause}")

    def confined(self, env: dict[str, str], scratch: str) -> dict[str, str]:
        """Ranks on other nodes must reach it, so they get the interface that leads to those, and no other."""
        kept = super().confined(env, scratch)
        if not self.node:
            return kept
        nccl = env.get("NCCL_SOCKET_IFNAME") or f"={interface_of(self.node.address)}"
        interfaces = {"GLOO_SOCKET_IFNAME": env["GLOO_SOCKET_IFNAME"], "NCCL_SOCKET_IFNAME": nccl}
        return kept | interfaces | {loopback.NODE_VARIABLE: self.node.address}

    @contextmanager
    def start(self, log: Path, *, port: int | None = None) -> Iterator[RunningProcess]:
        if self.engine.nodes == 1 or self.node or not self.known_engine:
            with self._start_here(log, port) as running:
                yield running
            return
        names = allocation.other_nodes()
        address = allocation.own_address(allocation.address_of(names[0]))
        with ExitStack() as stack:
            meeting = stack.enter_context(reserved_port(None))
            first = Node(rank=0, count=self.engine.nodes, address=address, first=address, port=meeting)
            running = stack.enter_context(launcher_of_node(self.engine, first)._start_here(log, port))
            running.others = stack.enter_context(_other_nodes(names, Orders(self.engine, first), log))
            stack.callback(running.stop)
            running.details["nodes"] = first.count
            yield running

    @contextmanager
    def _start_here(self, log: Path, port: int | None) -> Iterator[RunningInAllocation]:
        through_pyxis = bool(self.image and not images.uses_apptainer(self.image))
        os.environ[MARK] = mark = secrets.token_hex(8)  # its processes inherit it
        with super().start(log, port=port) as running:
            del os.environ[MARK]
            assert isinstance(running, RunningInAllocation)
            running.mark = mark if through_pyxis else None
            running.on_loopback &= not self.node
            if self.image:
                running.details["image"] = self.image
            yield running


def launcher_of_node(engine: Engine, node: Node) -> SlurmLauncher:
    return SlurmLauncher(as_node(engine, node), node=node)


@contextmanager
def _other_nodes(names: list[str], orders: Orders, log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """They end when their standard input closes, and all together if one does."""
    options = (*allocation.on_nodes(names), "--input=all", "--kill-on-bad-exit=1")
    command = (*allocation.step(*options), sys.executable, "-P", "-m", "engines.launchers.slurm")
    with log.open("ab") as file:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, bufsize=0)
    assert process.stdin
    try:
        with suppress(BrokenPipeError):
            process.stdin.write(msgspec.json.encode(orders) + b"\n")
        yield process
    finally:
        process.stdin.close()
        try:
            process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.terminate()
            process.wait()


def _marked(mark: str, known: set[int]) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid not in known and process.environ().get(MARK) == mark:
                found.append(process)
    return found
