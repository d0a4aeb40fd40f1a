"""When the sessions of an open loop are due."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace

from workloads.errors import WorkloadError
from workloads.request import Load, Selection, Session
from workloads.workload import Workload

LONGEST_WARMUP_GAP_S = 1.0


def arrival_times(load: Load, workload: Workload, selection: Selection) -> Iterator[float] | None:
    """Seconds from 0 for session 0, 1 and so on, warm-up first. None for a closed loop."""
    if load.rate_type == "replay":
        speed = _positive("replay speed", 1.0 if load.replay_speed is None else load.replay_speed)
        return _replay(workload, speed, load.warmup)
    if load.rate_type == "constant":
        rate = _positive("rate", load.rate)
        return (index / rate for index in itertools.count())
    if load.rate_type == "poisson":
        shape = _positive("burstiness", 1.0 if load.burstiness is None else load.burstiness)
        scale = 1 / (_positive("rate", load.rate) * shape)
        generator = random.Random(f"arrivals/{selection.seed}/{selection.stream}")
        return itertools.accumulate((generator.gammavariate(shape, scale) for _ in itertools.count()), initial=0.0)
    if load.rate_type == "throughput" and load.concurrency is None:
        return itertools.repeat(0.0)
    return None


def at_replay_speed(source: Callable[[int], Session], load: Load) -> Callable[[int], Session]:
    """A faster replay shortens the pauses within sessions too."""
    if (speed := load.replay_speed or 1.0) == 1.0:
        return source
    return lambda index: tuple(replace(request, think_s=request.think_s / speed) for request in source(index))


def _replay(workload: Workload, speed: float, warmup: int) -> Iterator[float]:
    """The warm-up comes at the trace's mean rate, and the whole trace follows it."""
    if (seconds := workload.arrival_s) is None:
        raise WorkloadError(
            f"{workload.name} has no times to replay. Give one trace as --data, or choose another --rate-type."
        )
    gap = min(float(seconds[-1]) / max(len(seconds) - 1, 1) / speed, LONGEST_WARMUP_GAP_S)
    return itertools.chain(
        (index * gap for index in range(warmup)), (warmup * gap + float(second) / speed for second in seconds)
    )


def _positive(name: str, value: float | None) -> float:
    if value is None or not 0 < value < math.inf:
        raise WorkloadError(f"The {name} must be a number above 0, not {value}.")
    return value
