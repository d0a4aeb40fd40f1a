"""Samples the server's own metrics, its processes and the GPUs while a load runs."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from harness.host.machine import gpu_handles
from reports.store.records import Series

Reader = Callable[[], dict[str, float]]


class Period(NamedTuple):
    shortest_s: float
    longest_s: float

    def after(self, read_s: float) -> float:
        """The pause that keeps a reading of that length to 2% of the time."""
        return min(max(50 * read_s, self.shortest_s), self.longest_s)


SERVER_PERIOD = Period(0.25, 1.0)  # a scrape holds up the server's front end, for longer the larger its page
LONE_REQUEST_PERIOD = Period(1.0, 1.0)  # nothing can queue, and the gaps between tokens are at their shortest
CPU_PERIOD = Period(0.4, 0.4)  # the kernel counts in hundredths of a second
GPU_PERIOD = Period(0.2, 0.2)


class Monitor:
    """Samples each reader on entry, at its period, and on exit. One that has nothing on entry is left alone."""

    def __init__(self, readers: Sequence[tuple[Reader, Period]]) -> None:
        self.latest: dict[str, float] = {}
        self._readers = readers
        self._samples: list[tuple[float, dict[str, float]]] = []
        self._done = threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> "Monitor":
        for read, period in self._readers:
            if self._sample(read):
                self._threads.append(threading.Thread(target=self._follow, args=(read, period), daemon=True))
                self._threads[-1].start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._done.set()
        if kind is None:
            for thread in self._threads:
                thread.join()

    def _follow(self, read: Reader, period: Period) -> None:
        pause, fastest = period.shortest_s, period.longest_s  # the slower readings waited for a busy server
        while not self._done.wait(pause):
            began = time.monotonic()
            self._sample(read)
            fastest = min(fastest, time.monotonic() - began)
            pause = period.after(fastest)
        self._sample(read)

    def _sample(self, read: Reader) -> bool:
        values = read()
        self._samples.append((time.monotonic(), values))
        self.latest = self.latest | values
        return bool(values)

    def series(self, origin: float) -> dict[str, Series]:
        return as_series(self._samples, origin)


def as_series(samples: Sequence[tuple[float, dict[str, float]]], origin: float) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for at, values in samples:
        for name, value in values.items():
            series = found.setdefault(name, Series([], []))
            series.times.append(round(at - origin, 4))
            series.values.append(value)
    return found


def cpu_seconds_of_others() -> float:
    """A counter of the time spent on our cores by processes other than this one and its descendants."""
    import psutil

    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    seconds = sum(core.user + core.nice + core.system for index, core in enumerate(cores) if index in allowed)
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            own = process.cpu_times()
            seconds -= own.user + own.system + own.children_user + own.children_system
    return float(seconds)


def read_gpus(gpu_ids: Sequence[int]) -> dict[str, float]:
    """Totals over the GPUs, and their mean utilisation. What a GPU cannot report is left out."""
    handles = handles_of(gpu_ids)
    if not handles:
        return {}
    import pynvml

    questions: dict[str, Callable[[Any], float]] = {
        "gpu_joules": lambda gpu: pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
        "gpu_utilisation": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100 / len(handles),
        "gpu_memory_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
        "gpu_watts": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    }
    values = {}
    for name, question in questions.items():
        try:
            values[name] = float(sum(map(question, handles)))
        except pynvml.NVMLError:
            continue
    return values


def gpu_processes(gpu_ids: Sequence[int]) -> set[int]:
    """In a container these are the host's process ids, which match none of ours."""
    handles = handles_of(gpu_ids)
    if not handles:
        return set()
    import pynvml

    try:
        return {process.pid for gpu in handles for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)}
    except pynvml.NVMLError:
        return set()


def handles_of(gpu_ids: Sequence[int]) -> list[Any]:
    return [handle for index, handle in enumerate(gpu_handles()) if index in gpu_ids] if gpu_ids else []
