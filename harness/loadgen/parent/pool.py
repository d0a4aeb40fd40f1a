"""Starts worker processes, reads their reports, and makes sure that none is left."""

import fcntl
import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from harness.loadgen.ipc.messages import Report, WorkerConfig, take_frames

_decode = msgspec.msgpack.Decoder(Report).decode
_PIPE_BYTES = 1 << 20


def own_process(module: str) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run a module with the same code as ours."""
    return [sys.executable, "-P", "-m", module], os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


@dataclass
class WorkerProcess:
    process: "subprocess.Popen[bytes]"
    last_report: float
    latest: Report = field(default_factory=Report)
    ready: bool = False
    exited: bool = False
    inbox: bytearray = field(default_factory=bytearray)

    @property
    def lost(self) -> bool:
        return self.exited and self.latest.stats is None


class WorkerPool:
    """Workers are new interpreters, since the parent has threads and cannot fork safely.

    Ctrl-C is the parent's to handle. A worker exits by itself once its parent has.
    """

    def __init__(self) -> None:
        self.workers: list[WorkerProcess] = []
        self._selector = selectors.DefaultSelector()

    def start(self, config: WorkerConfig) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # the worker inherits this
        try:
            argv, env = own_process("harness.loadgen.worker")
            process = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=config.queue,
                bufsize=0,
                env=env,
            )
            self.workers.append(worker := WorkerProcess(process, time.monotonic()))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(msgspec.msgpack.encode(config))
        with suppress(AttributeError, OSError):
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._selector.register(process.stdout, selectors.EVENT_READ, worker)

    def receive(self, seconds: float, hung_s: float) -> list[Report]:
        """Waits up to `seconds` for reports. Kills any worker that has sent none for `hung_s`."""
        reports = []
        polled = time.monotonic()
        for key, _ in self._selector.select(seconds):
            worker: WorkerProcess = key.data
            worker.last_report = time.monotonic()
            if not (data := os.read(key.fd, _PIPE_BYTES)):
                worker.exited = True
                self._selector.unregister(key.fileobj)
            worker.inbox += data
            for frame in take_frames(worker.inbox):
                worker.latest = _decode(frame)
                worker.ready |= worker.latest.ready
                reports.append(worker.latest)
        for worker in self.workers:
            if not worker.exited and polled - worker.last_report > hung_s:
                worker.process.kill()
        return reports

    def close(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        for worker in self.workers:
            worker.process.wait()
            assert worker.process.stdout
            worker.process.stdout.close()
        self._selector.close()
