"""Follows the CPU time of an engine's processes, and of the busiest thread in each."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from reports.store.records import ProcessSamples, Series

MOST_PROCESSES = 16
_IDLE_CORES = 0.05


class CpuUse:
    """`read` is a reader for the monitor. It gives the total, and keeps each process's part for `processes`."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._followed = []
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._followed.append(_Followed(psutil.Process(pid)))

    def read(self) -> dict[str, float]:
        for process in self._followed:
            with contextlib.suppress(psutil.Error):  # one that has ended keeps its last count
                process.sample()
        counts = [process.seconds[-1] for process in self._followed if process.seconds]
        return {"cpu_seconds": round(sum(counts), 2)} if counts else {}

    def processes(self, origin: float) -> list[ProcessSamples]:
        """Those that did any work, the busiest first."""
        working = (process for process in self._followed if process.threads)
        busiest = sorted(working, key=lambda process: -process.seconds[-1])[:MOST_PROCESSES]
        return [process.stored(origin) for process in busiest]


class _Followed:
    def __init__(self, process: psutil.Process) -> None:
        self._process, self._name = process, _process_name(process)
        self._at_start, self._by_thread = self._total(), self._thread_totals()
        self._times: list[float] = []
        self._thread_seconds: list[float] = []
        self.seconds: list[float] = []
        self.threads: Counter[str] = Counter()  # how often each was the busiest

    def sample(self) -> None:
        now, seconds, busiest = time.monotonic(), self._total() - self._at_start, 0.0
        # An engine has hundreds of threads, so those of an idle process are not read.
        if self._times and (rise := seconds - self.seconds[-1]) > _IDLE_CORES * (now - self._times[-1]):
            before, self._by_thread = self._by_thread, self._thread_totals()
            rises = {thread: total - before.get(thread, 0) for thread, total in self._by_thread.items()}
            if rises:
                thread = max(rises, key=rises.__getitem__)
                busiest = min(rises[thread], rise)
                self.threads[_thread_name(self._process.pid, thread)] += 1
        self._thread_seconds.append(busiest + (self._thread_seconds[-1] if self._times else 0))
        self._times.append(now)
        self.seconds.append(seconds)

    def stored(self, origin: float) -> ProcessSamples:
        times = [round(at - origin, 4) for at in self._times]
        return ProcessSamples(
            name=self._name,
            cpu_seconds=Series(times, [round(value, 2) for value in self.seconds]),
            thread=self.threads.most_common(1)[0][0],
            thread_seconds=Series(times, [round(value, 2) for value in self._thread_seconds]),
        )

    def _total(self) -> float:
        own = self._process.cpu_times()
        return float(own.user + own.system)

    def _thread_totals(self) -> dict[int, float]:
        with contextlib.suppress(psutil.AccessDenied):  # macOS
            return {thread.id: thread.user_time + thread.system_time for thread in self._process.threads()}
        return {}


def _process_name(process: psutil.Process) -> str:
    """Its title, or the module that a Python interpreter runs. The rest of a command line may hold secrets."""
    with contextlib.suppress(psutil.AccessDenied):
        if module := re.match(r"\S*python[\d.t]*(?: -[A-Za-ln-z]+)* -m ([\w.]+)", " ".join(process.cmdline())):
            return module[1]
    return str(process.name())


def _thread_name(pid: int, thread: int) -> str:
    if thread == pid:
        return "main"
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/task/{thread}/comm").read_text(errors="replace").strip()
    return "unnamed"
