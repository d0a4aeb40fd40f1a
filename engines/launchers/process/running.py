"""Watches and stops the processes that a guard has started."""

import json
import os
import re
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from engines.deployment import LOOPBACK, Member, shell_command
from engines.launchers import loopback
from engines.launchers.managed import ManagedLauncher, ManagedServer
from engines.launchers.spec import Exit
from engines.spec import EngineError

STOP_TIMEOUT_S = 60.0
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemoryError|\bMemoryError|cannot allocate memory", re.IGNORECASE)
# A command such as `docker run -p` has its port opened by a process outside its own tree.
_PORT_FORWARDERS = ("docker", "rootless", "conmon", "pasta", "slirp4netns")


class RunningProcess(ManagedServer):
    def __init__(
        self, launcher: ManagedLauncher, member: Member, version: str, guard: subprocess.Popen[bytes], log: Path
    ) -> None:
        super().__init__(launcher, member, shell_command(member), version or None)
        self._guard, self._log = guard, log
        self._oom_kills = _oom_kills()
        self._has_port, self.on_loopback = False, loopback.applies_to(launcher.adapter)
        self._seen: set[psutil.Process] = set()
        self._exit: Exit | None = None
        self._lock = threading.Lock()

    def exited(self) -> Exit | None:
        with self._lock:
            if self._exit is None and self._guard.poll() is not None:
                code = read_report(self._guard).get("code")
                killed = code is not None and _oom_kills() > self._oom_kills
                self._exit = Exit(code, killed or bool(_OUT_OF_MEMORY.search(self.log_tail(50))))
            return self._exit

    def pids(self) -> set[int]:
        if self._guard.poll() is not None:
            return set()
        try:
            processes = psutil.Process(self._guard.pid).children(recursive=True)
        except psutil.Error:
            return set()
        self._seen = self._seen.union(processes)
        return {process.pid for process in processes}

    def is_listening(self, timeout_s: float) -> bool:
        listening = super().is_listening(timeout_s)
        if listening and (pid := self._foreign_listener()):
            raise EngineError(f"Process {pid}, which is not {self.engine.label}, took port {self._port}. Try again.")
        return listening

    def check_ports(self) -> None:
        if self.on_loopback:
            loopback.check(self.engine.label, self.pids())

    def _foreign_listener(self) -> int | None:
        """The process that listens on the engine's port without being the engine's."""
        if self._has_port:  # looking is slow, and would be counted in the engine's start-up
            return None
        with suppress(psutil.Error, OSError):
            listeners = {
                socket.pid
                for socket in psutil.net_connections("tcp")
                if socket.pid
                and socket.status == psutil.CONN_LISTEN
                and socket.laddr
                and socket.laddr.port == self._port
                if socket.laddr.ip in (LOOPBACK, "0.0.0.0", "::")
            }
            for pid in listeners - self.pids():
                if not psutil.Process(pid).name().startswith(_PORT_FORWARDERS):
                    return pid
            self._has_port = bool(listeners)
        return None

    def log_tail(self, lines: int) -> str:
        with suppress(OSError), self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 16384))
            return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
        return ""

    def stop(self) -> None:
        self.pids()
        self._guard.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._guard.wait(STOP_TIMEOUT_S)
        if self._guard.poll() != 0:
            self._end_strays()
        self.exited()

    def _end_strays(self) -> None:
        """The guard itself was killed. What is left is known by its session, or from having been seen."""
        strays = set(self._seen)
        for process in psutil.process_iter():
            with suppress(OSError):
                if os.getsid(process.pid) == self._guard.pid:
                    strays.add(process)
        for process in list(strays):
            with suppress(psutil.Error):
                strays.update(process.children(recursive=True))
        for process in strays:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(list(strays), timeout=5)


def _oom_kills() -> int:
    """How many processes the kernel has killed for want of memory."""
    with suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def read_report(guard: subprocess.Popen[bytes]) -> dict[str, Any]:
    assert guard.stdout
    return dict(json.loads(guard.stdout.readline() or "{}"))
