"""The parts from which adapters spell their commands."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NoReturn

from engines.settings import Speculation, speculation
from engines.spec import Availability, Engine, Installation, Refusal, Setting, Site

# For each setting, the flag that takes its value, or else the words for each value that the engine can honour.
Table = Mapping[str, str | Mapping[Any, tuple[str, ...]]]


def translate(values: Mapping[str, Any], table: Table) -> tuple[list[str], dict[str, Any]]:
    """The flags for these settings, and the settings that they honour. The catalog refuses a user's other ones."""
    words: list[str] = []
    honoured = {}
    for key, spelling in table.items():
        if key in values and (isinstance(spelling, str) or values[key] in spelling):
            words += (spelling, str(values[key])) if isinstance(spelling, str) else spelling[values[key]]
            honoured[key] = values[key]
    return words, honoured


def own_flags(settings: Mapping[str, Setting]) -> Table:
    """For settings that are named after the engine's flags. A truth value is a switch that is off by default."""
    flags = {key: f"--{key.replace('_', '-')}" for key in settings}
    return {key: {True: (flag,), False: ()} if settings[key].kind is bool else flag for key, flag in flags.items()}


def choice(flag: str, *values: str) -> dict[str, tuple[str, ...]]:
    return {value: (flag, value) for value in values}


def at_least(version: str, release: str) -> bool:
    """A version that cannot be read, such as an image's `latest`, counts as new. So does a candidate for `release`."""
    from packaging.version import InvalidVersion, Version

    try:
        return Version(Version(version).base_version) >= Version(release)
    except InvalidVersion:
        return True


def served_name(engine: Engine) -> str:
    """A hub name as it is. Of a path only the last part, in characters that are safe in flags and metric labels."""
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", engine.model, re.ASCII):
        return engine.model
    return re.sub(r"[^\w.-]+", "-", PurePath(engine.model).name, flags=re.ASCII).strip("-.") or "model"


def loopback_only(site: Site, address_variable: str) -> dict[str, str]:
    """Has an engine's processes find each other on loopback, if its API is there."""
    return {address_variable: site.host} if site.host == "127.0.0.1" else {}


def usual_speculation(engine: Engine) -> Speculation:
    """For an engine that has most methods, but not llmeng's own."""
    asked = speculation(engine.settings["speculative"])
    if asked.method == "ssd":
        refuse(engine, "speculative=ssd", f"Only llmeng has it; here, use draft:{asked.tokens}:{asked.model}.")
    return asked


def forced_guesses(engine: Engine, effective: dict[str, Any]) -> float | None:
    """How many of a step's guesses the engine must accept on average, if that is forced. Notes it in `effective`."""
    if (rate := engine.settings.get("forced_acceptance")) is None:
        return None
    method = engine.settings.get("speculative", "none")
    if method == "none" or (asked := speculation(method)).method == "ngram":
        remedy = "Set speculative to a method that guesses in every step, such as draft:TOKENS:MODEL; ngram does not."
        refuse(engine, f"forced_acceptance={rate}", remedy)
    effective["forced_acceptance"] = rate
    return round(float(rate) * asked.tokens, 6)


def speculating(values: Mapping[str, Any], algorithm: str) -> dict[str, str]:
    """For Launch.effective: the setting, and what this engine runs under that name."""
    return {"speculative": values["speculative"], "speculation": algorithm}


def cpu_threads(engine: Engine) -> str:
    """The user's OMP_NUM_THREADS, or else what PyTorch takes unasked: a thread for each physical core."""
    import psutil

    asked = engine.settings.get("env", {}).get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return asked or str(min(allowed, psutil.cpu_count(logical=False) or allowed))


def refuse(engine: Engine, what: str, remedy: str) -> NoReturn:
    raise Refusal(engine.label, f"cannot honour {what}", remedy)


def check_experts(engine: Engine, values: Mapping[str, Any], gpus: int, *, on_all: bool = False) -> None:
    """Expert parallelism adds no GPU. It spreads the experts over `gpus`, or with copies over a part of them."""
    ways = values.get("expert_parallel", 1)
    if ways > 1 and engine.model_is_dense:
        refuse(engine, f"expert_parallel={ways}", f"{engine.model} has no experts.")
    if ways > 1 and (ways != gpus if on_all else gpus % ways):
        rule = "equal" if on_all else "divide"
        refuse(engine, f"expert_parallel={ways}", f"It must {rule} the GPUs of one pipeline stage, which are {gpus}.")


def is_half_of_a_split(engine: Engine) -> bool:
    return engine.role in ("prefill", "decode")


def outlasting_a_router(engine: Engine, variable: str) -> dict[str, str]:
    """By default it closes a connection after 5 idle seconds, and loses a request that the router sends just then."""
    return {} if engine.role == "server" else {variable: "3600"}


def nixl_on_loopback(site: Site) -> dict[str, str]:
    """UCX, which carries NIXL's transfers, would listen on every interface. Between GPUs it still uses CUDA IPC."""
    return {"UCX_NET_DEVICES": "lo"} if site.host == "127.0.0.1" else {}


def lacks_nixl(engine: Engine, found: Installation) -> Availability | None:
    if not is_half_of_a_split(engine) or any(name.startswith("nixl") for name in found.packages):
        return None
    reason = "its environment lacks nixl, which takes the KV cache from prefill to decode"
    return Availability(version=found.version, reason=reason, remedy=f"Run `{found.python} -m pip install nixl`.")
