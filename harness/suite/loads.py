"""Expands a suite's loads, and fills in what it leaves open."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

from msgspec import structs

from harness.errors import InputError
from harness.suite.apis import task_in
from harness.suite.spec import MAX_OPEN_REQUESTS, MAX_REQUESTS, LoadOptions, LoadSpec, RateType, Suite
from workloads.parse import parse_data
from workloads.request import Load
from workloads.workload import Workload

DEFAULT_DATA = "in_out_128_1024"
DEFAULT_BATCHES = "input=128:batch=16"
DEFAULT_DURATION_S = 30.0
BASIC_RATE_TYPES: tuple[RateType, ...] = ("synchronous", "throughput", "constant")
RATE_TYPES_OF: dict[str, tuple[RateType, ...]] = {
    "rate": ("constant", "poisson"),
    "concurrency": ("concurrency", "throughput"),
    "burstiness": ("poisson", "sweep", "capacity"),
    "replay_speed": ("replay",),
}
"""The rate types that each key applies to. Given without a rate type, a key implies the first."""


class Step(LoadOptions, frozen=True, kw_only=True):
    """One point of a suite's grid of loads: a load, or a search over loads, that every engine goes through."""

    rate_type: RateType
    data: tuple[str, ...] = ()  # the names of its workloads
    rate: float | None = None
    concurrency: int | None = None
    fast_engine: bool = False  # on a GPU or behind a URL, which changes the defaults
    warmup_in_id: tuple[tuple[str, str], ...] = ()  # a workload and a kind of cell that only `warmup` tells apart

    @property
    def is_search(self) -> bool:
        return self.rate_type in ("sweep", "capacity") or (self.rate_type in RATE_TYPES_OF["rate"] and not self.rate)


def load_specs(suite: Suite, strict: bool = True) -> list[LoadSpec]:
    """The suite's loads, each with one rate type and only the keys that apply to it."""
    specs = []
    for own in suite.loads or [LoadSpec(**{name: getattr(suite, name) for name in LoadSpec.__struct_fields__})]:
        fields = {name: inherited(own, suite, name) for name in LoadSpec.__struct_fields__}
        if own.requests or own.duration:
            fields |= {"requests": own.requests, "duration": own.duration}
        fields["data"] = fields["data"] or [parse_data(DEFAULT_BATCHES if task_in(suite) else DEFAULT_DATA)]
        named = fields["rate_type"] or [types[0] for key, types in RATE_TYPES_OF.items() if fields[key]][-1:]
        kinds = [kind for name in named for kind in (BASIC_RATE_TYPES if name == "all" else [name])] or ["synchronous"]
        for key, types in RATE_TYPES_OF.items():
            if strict and getattr(own, key) and not set(types) & set(kinds):
                raise InputError(f"A {key} does not apply to {' or '.join(kinds)} load. Use the rate type {types[0]}.")
        for kind in dict.fromkeys(kinds):
            applies = {key: value for key, value in fields.items() if kind in RATE_TYPES_OF.get(key, (kind,))}
            if kind == "throughput" and "concurrency" in kinds:
                del applies["concurrency"]
            specs.append(structs.replace(LoadSpec(**applies), rate_type=[kind]))
    for key, types in RATE_TYPES_OF.items():
        if strict and getattr(suite, key) and not any(spec.rate_type[0] in types for spec in specs):
            raise InputError(f"The suite's {key} applies to none of its loads. Add a {types[0]} load, or drop the key.")
    return specs


def inherited(load: LoadSpec, suite: Suite, name: str) -> Any:
    return getattr(suite, name) if getattr(load, name) in (None, []) else getattr(load, name)


def expand_steps(suite: Suite, fast_engine: bool) -> list[Step]:
    steps = []
    for spec in load_specs(suite):
        kind = spec.rate_type[0]
        if kind == "concurrency" and not spec.concurrency:
            raise InputError("The rate type concurrency needs the number of open requests. Add --concurrency N.")
        if kind == "capacity" and not suite.slo:
            raise InputError("A capacity search needs an SLO. Add one, such as --slo 'ttft.p99<500ms,tpot.p95<30ms'.")
        at_once = max(spec.requests, spec.warmup or 0) if spec.requests else 0
        if kind == "throughput" and not spec.concurrency and at_once > MAX_OPEN_REQUESTS:
            raise InputError(f"At most {MAX_OPEN_REQUESTS:,} requests can be open at once. Add --concurrency N.")
        if max(spec.rate, default=0) * (0 if spec.requests else spec.duration or DEFAULT_DURATION_S) > MAX_REQUESTS:
            raise InputError(f"A cell can hold at most {MAX_REQUESTS:,} requests. Lower the rate or the duration.")
        shared: dict[str, Any] = structs.asdict(spec) | {"rate_type": kind, "fast_engine": fast_engine}
        shared["data"] = tuple(definition.name for definition in spec.data)
        for rate, concurrency in itertools.product(spec.rate or (None,), spec.concurrency or (None,)):
            steps.append(structs.replace(Step(**shared), rate=rate, concurrency=concurrency))
    return tell_warmups_apart(list(dict.fromkeys(steps)))


def tell_warmups_apart(steps: list[Step]) -> list[Step]:
    """Of the cells that differ only in warm-up, one keeps its id: that with the default, or else the first."""
    owners: dict[Hashable, int | None] = {}
    marked = {}
    for step in sorted(steps, key=lambda step: step.warmup is not None):
        cells = cell_kinds(step)
        shared = tuple(
            (data, kind)
            for data in step.data
            for kind, (identity, warmup) in cells.items()
            if owners.setdefault((data, kind, identity), warmup) != warmup
        )
        marked[step] = structs.replace(step, warmup_in_id=shared)
    return [marked[step] for step in steps]


def cell_kinds(step: Step) -> dict[str, tuple[Hashable, int | None]]:
    """The step's cells by their search or else their rate type: what identifies them but warm-up, and their warm-up."""
    unpaced: dict[str, list[RateType]] = {"sweep": ["synchronous", "throughput"], "capacity": ["throughput"]}
    kinds: dict[str, tuple[Hashable, int | None]] = {}
    for kind in unpaced.get(step.rate_type, [] if step.is_search else [step.rate_type]):
        load = to_load(structs.replace(step, rate_type=kind))
        kinds[kind] = structs.replace(load, warmup=0), load.warmup
    burstiness = step.burstiness or (1.0 if step.rate_type == "poisson" else None)
    if step.rate_type == "capacity":  # which lengthens its probes, so those of any size may meet
        kinds["capacity"] = (burstiness, step.requests is None), step.warmup
    elif step.is_search:
        kinds["sweep"] = (burstiness, step.requests, step.duration or DEFAULT_DURATION_S), step.warmup
    return kinds


def to_load(step: Step, workload: Workload | None = None) -> Load:
    """The load of a step that is no search."""
    requests, duration, concurrency = step.requests, step.duration, step.concurrency
    if step.rate_type == "replay" and workload and (trace_requests := workload.trace_requests) and not duration:
        requests = min(requests or trace_requests, trace_requests)
    if requests is None:
        duration = duration or DEFAULT_DURATION_S
    if step.rate_type == "synchronous":
        concurrency = 1
    elif step.rate_type == "throughput" and duration and not concurrency:
        concurrency = 256 if step.fast_engine else 8
    fields = {name: value for name, value in structs.asdict(step).items() if name in Load.__struct_fields__}
    fields |= {
        "concurrency": concurrency,
        "requests": requests,
        "duration_s": duration,
        "burstiness": (step.burstiness or 1.0) if step.rate_type == "poisson" else None,
        "replay_speed": (step.replay_speed or 1.0) if step.rate_type == "replay" else None,
    }
    load = Load(**fields)
    warmup = default_warmup(load, step.fast_engine) if step.warmup is None else step.warmup
    if workload and workload.unit == "sessions":
        warmup += sessions_to_fill(load, warmup, workload)
    return structs.replace(load, warmup=warmup)


def sessions_to_fill(load: Load, warmup: int, workload: Workload) -> int:
    """The further warm-up after which earlier sessions are sending their last turns, as in the steady state."""
    if load.rate:
        return min(math.ceil(load.rate * workload.think_s), MAX_REQUESTS)
    return max((load.concurrency or 1) - warmup, 0) if load.duration_s else 0


def default_warmup(load: Load, fast_engine: bool) -> int:
    """Enough to meet the measured batch sizes once, and to have the engine in steady state as a window opens."""
    if load.rate:
        seconds = load.duration_s / 4 if load.duration_s else (load.requests or 0) / load.rate / 10
        return math.ceil(load.rate * min(seconds, 10))
    if load.rate_type == "replay":
        return 1
    batch = load.concurrency or (256 if fast_engine else 2)
    return min(batch, load.requests or batch)


def least_seconds(load: Load) -> float | None:
    """How long the load takes however fast the engine is; None if that depends on the engine alone."""
    if load.rate:
        return (load.warmup + (load.requests or 0)) / load.rate + (load.duration_s or 0)
    return load.duration_s
