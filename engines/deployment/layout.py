"""From an engine's settings to the servers behind its address, each with its role and its GPUs."""

import os
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from engines.adapters.flags import cpu_threads
from engines.settings import LAYOUT, PASSED, convert
from engines.spec import Adapter, Engine, Refusal, Role

MOST_MEMBERS = 64
SHARED_MEMORY_FRACTION = 0.8  # of a GPU, for all the members on it together
_OF_FREE_MEMORY = ("sglang", "lmdeploy", "trtllm")  # their memory_fraction is of what earlier members have left


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Servers behind a router."""

    members: tuple[Engine, ...]
    policy: str
    shares_gpus: bool

    @property
    def is_split(self) -> bool:
        return self.members[0].role == "prefill"


def layout_of(engine: Engine) -> dict[str, Any]:
    """Its settings that are about the deployment, each as its type."""
    return {key: convert(key, engine.settings[key], kind) for key, kind in LAYOUT.items() if key in engine.settings}


def has_router(engine: Engine) -> bool:
    """One server gets a router too, if a policy is named. That shows what the router costs."""
    asked = layout_of(engine)
    return bool("router" in asked or asked.get("replicas", 1) > 1 or asked.get("prefill") or asked.get("decode"))


def roles_of(engine: Engine) -> list[Role]:
    """Where only one of prefill and decode is set, the other is 1."""
    asked = layout_of(engine)
    replicas, prefill, decode = asked.get("replicas", 1), asked.get("prefill", 1), asked.get("decode", 1)
    counts: dict[Role, int] = {"replica": replicas}
    if asked.get("prefill") or asked.get("decode"):
        if replicas > 1:
            raise Refusal(
                engine.label, "cannot have replicas as well as prefill and decode", "Raise those two instead."
            )
        if not (prefill and decode):
            raise Refusal(engine.label, "cannot split with only one of prefill and decode", "Give each at least 1.")
        counts = {"prefill": prefill, "decode": decode}
    if (total := sum(counts.values())) > MOST_MEMBERS:
        raise Refusal(engine.label, f"would be {total:,} servers, and the limit is {MOST_MEMBERS}", "Ask for fewer.")
    return [role for role, count in counts.items() for _ in range(count)]


def copies_of_weights(engine: Engine) -> int:
    """How many times its GPUs together, or the machine's memory, hold the model."""
    # Expert parallelism spreads most of the weights over the data-parallel copies too.
    in_each = 1 if engine.settings.get("expert_parallel", 1) > 1 else engine.settings.get("data_parallel", 1)
    return len(roles_of(engine)) * int(in_each)


def deployment_of(engine: Engine, adapter: Adapter) -> Deployment:
    asked, roles = layout_of(engine), roles_of(engine)
    if "prefill" in roles and not adapter.disaggregates:
        raise Refusal(engine.label, "cannot split prefill from decode", "Use replicas, or vllm, sglang or xllm.")
    shares = asked.get("colocate", False) and engine.device == "cuda"
    own = {key: value for key, value in engine.settings.items() if key not in LAYOUT}
    if engine.device == "cpu" and not adapter.generic and "OMP_NUM_THREADS" not in os.environ:
        # Each would start a thread for every core, and their threads would spin waiting for each other.
        env = convert("env", own.get("env", {}), PASSED["env"])
        cores = int(cpu_threads(structs.replace(engine, settings={})))
        own["env"] = {"OMP_NUM_THREADS": str(max(1, cores // len(roles)))} | env
    each = len(engine.gpu_ids) // len(roles)
    members = tuple(
        structs.replace(
            engine,
            role=role,
            settings=(_memory_share(engine, index, len(roles)) if shares else {}) | own,
            gpu_ids=engine.gpu_ids if shares else engine.gpu_ids[index * each : (index + 1) * each],
        )
        for index, role in enumerate(roles)
    )
    return Deployment(members=members, policy=asked.get("router", "round_robin"), shares_gpus=shares)


def _memory_share(engine: Engine, index: int, members: int) -> dict[str, float]:
    """The setting that gives this member of a shared GPU as much of its memory as the others."""
    if engine.command or engine.name == "llamacpp":  # the one cannot be told, and the other takes only what it needs
        return {}
    share = SHARED_MEMORY_FRACTION / members
    return {"memory_fraction": round(share / (1 - index * share) if engine.name in _OF_FREE_MEMORY else share, 3)}
