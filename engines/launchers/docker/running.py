"""Watches and stops a container, and copies its output to the engine's log."""

import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from engines import redact
from engines.launchers import loopback
from engines.launchers.docker.container import Plan, docker_command
from engines.launchers.managed import ManagedLauncher, ManagedServer
from engines.launchers.spec import Exit
from engines.spec import EngineError

STOP_TIMEOUT_S = 10


class RunningContainer(ManagedServer):
    def __init__(self, launcher: ManagedLauncher, container: Any, plan: Plan, version: str | None, log: Path) -> None:
        super().__init__(launcher, plan.member, docker_command(plan), version)
        self.details |= _details(container, plan)
        self._container, self._plan, self._log = container, plan, log
        self._exit: Exit | None = None
        output = _whole_output(container)
        hidden = redact.secrets(plan.env)
        self._copier = threading.Thread(target=_copy_log, args=(output, log, hidden), daemon=True)
        self._copier.start()

    def exited(self) -> Exit | None:
        if self._exit is None:
            state = self._state()
            if not state.get("Running"):
                self._copier.join(STOP_TIMEOUT_S)
                self._exit = Exit(state.get("ExitCode"), state.get("OOMKilled", False))
        return self._exit

    def pids(self) -> set[int]:
        init = self._init_pid()
        with suppress(psutil.Error):
            return {child.pid for child in psutil.Process(init).children(recursive=True)} if init else set()
        return set()

    def is_listening(self, timeout_s: float) -> bool:
        """Docker holds a published port for us. But a server on the container's own loopback would never answer."""
        with suppress(OSError):
            sockets = Path(f"/proc/{self._init_pid()}/net/tcp").read_text()
            if self._plan.published and f" 0100007F:{self._port:04X} 00000000:0000 0A " in sockets:
                raise EngineError(
                    "The server listens on its container's own loopback, which nothing outside can reach. "
                    "Have it listen on 0.0.0.0: Docker publishes the port on this machine's loopback only."
                )
        return super().is_listening(timeout_s)

    def check_ports(self) -> None:
        if self._plan.confined:
            loopback.check(self.engine.label, self.pids())

    def stop(self) -> None:
        with suppress(OSError):
            self._container.stop(timeout=STOP_TIMEOUT_S)
        self.exited()

    def _state(self) -> dict[str, Any]:
        """Empty if someone has removed the container, or the daemon has gone. The SDK's errors are OSErrors."""
        with suppress(OSError):
            return dict(self._container.client.api.inspect_container(self._container.id)["State"])
        return {}

    def _init_pid(self) -> int | None:
        """None where the daemon's process ids are not ours, as with Docker Desktop."""
        pid = self._state().get("Pid")
        with suppress(OSError):
            return pid if self._container.id in Path(f"/proc/{pid}/cgroup").read_text() else None
        return None


def _details(container: Any, plan: Plan) -> dict[str, Any]:
    image = container.image
    return {
        "image": plan.image,
        "image_digest": next(iter(image.attrs.get("RepoDigests") or []), image.id),  # a local build has only its id
        "network": "published port" if plan.published else "host",
        "ulimits": {limit["Name"]: limit["Hard"] for limit in container.attrs["HostConfig"]["Ulimits"]},
    }


def _whole_output(container: Any) -> Iterator[bytes]:
    """The daemon may end a followed log before it has sent the last lines, which say why an engine died."""
    received = 0
    for chunk in container.logs(stream=True, follow=True):
        received += len(chunk)
        yield chunk
    yield container.logs()[received:]


def _copy_log(output: Iterable[bytes], log: Path, hidden: list[str]) -> None:
    """Line by line, so that a secret is never cut in two before it is masked."""
    secret = re.compile(os.fsencode(redact.pattern_of(hidden).pattern))
    pending = b""
    with suppress(Exception):  # the stream breaks, in ways that vary, when the daemon goes; `exited` reports that
        for chunk in output:
            lines, newline, pending = (pending + chunk).rpartition(b"\n")
            append_to_log(log, secret.sub(redact.MASK.encode(), lines + newline))
    append_to_log(log, secret.sub(redact.MASK.encode(), pending))


def append_to_log(log: Path, text: bytes) -> None:
    with suppress(OSError), log.open("ab") as file:  # a full disk must not end the measurement
        file.write(text)
