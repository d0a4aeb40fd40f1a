"""Expands a suite's entries into engines: one for each model and each point of the grid of settings."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from engines import catalog
from engines.launchers.url import host_and_port
from engines.redact import MASK, redact_settings
from engines.request_fields import FIELDS, laid_over, points
from engines.settings import OF_REQUESTS
from engines.spec import Engine
from harness.backends.spec import Backend
from harness.errors import InputError
from harness.plan.api_keys import assign_keys
from harness.plan.endpoints import with_api
from harness.suite.spec import MAX_CELLS, Entry, Suite
from harness.suite.validate import nearest

CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPU_MODEL = "Qwen/Qwen3-0.6B"
ALL_MODELS = ("Qwen/Qwen3-32B", "Qwen/Qwen3-30B-A3B")


def expand_engines(backend: Backend) -> list[tuple[Engine, bool]]:
    """Each engine, and whether it may be skipped because it only came with "all"."""
    engines: list[tuple[Engine, bool]] = []
    for entry, optional in entries_of(backend.suite):
        engines += [(engine, optional) for engine in engines_of(entry, backend)]
        if len(engines) > MAX_CELLS:
            raise InputError(f"The engines and their settings make over {MAX_CELLS:,} cells. Split the run.")
    keyed = assign_keys([engine for engine, _ in engines], backend.suite.api_key_env)
    return [(with_api(engine, backend.suite), optional) for engine, (_, optional) in zip(keyed, engines, strict=True)]


def entries_of(suite: Suite) -> Iterator[tuple[Entry, bool]]:
    entries = suite.engines or [Entry(engine="all")]
    own = {entry.engine for entry in entries if not entry.label}
    for entry in entries:
        if entry.engine == "all":
            yield from ((structs.replace(entry, engine=name), True) for name in catalog.adapters() if name not in own)
        elif entry.engine and entry.engine not in (known := catalog.adapters()):
            hint = nearest(entry.engine, known)
            raise InputError(f"There is no engine {entry.engine!r}.{hint} The engines are: {', '.join(known)}.")
        else:
            yield entry, bool(entry.engine) and not entry.label and any(other.engine == "all" for other in entries)


def engines_of(entry: Entry, backend: Backend) -> list[Engine]:
    suite, name = backend.suite, entry.name
    if entry.url and suite.on != "local":
        raise InputError(f"--url cannot be combined with --on {suite.on}. Measure it in a run of its own.")
    inherits = not entry.url or all(other.url for other in suite.engines)
    shared = {key: value for key, value in suite.settings.items() if inherits or key in OF_REQUESTS}
    settings = laid_over(shared, entry.settings)
    key_env = settings.pop("api_key_env", None)  # it says how to reach a server, and is no part of a cell
    axes = {key: axis_of(key, value) for key, value in settings.items()}
    default = (GPU_MODEL if backend.gpus else CPU_MODEL) if entry.engine else ""
    models = [each for m in entry.models or suite.models or [default] for each in (ALL_MODELS if m == "all" else [m])]
    if len(models) * math.prod(map(len, axes.values())) > MAX_CELLS:
        raise InputError(f"The settings of {name} make a grid of over {MAX_CELLS:,} cells. List fewer values.")
    names = [named_values(key, values) for key, values in axes.items()]
    base = entry.label or host_and_port(entry.url) or name
    return [
        Engine(
            name=name,
            label=" ".join([base, *(words for words, _ in point if words)]),
            model=os.path.expanduser(model),  # noqa: PTH111 - a Path would rewrite "./name" as a hub name
            settings={key: value for key, (_, value) in zip(axes, point, strict=True)},
            on=backend.launcher,
            device="cuda" if backend.gpus else "cpu",
            url=entry.url,
            command=entry.command,
            api_key_env=key_env,
        )
        for model in models
        for point in itertools.product(*names)
    ]


def axis_of(key: str, value: Any) -> list[Any]:
    """A list is an axis, except that `args` is a list by nature: its axis is a list of lists."""
    if key in FIELDS and value != []:
        return points(key, value)
    if not isinstance(value, list) or (key == "args" and not any(isinstance(item, list) for item in value)):
        return [value]
    if not value:
        raise InputError(f"The setting {key} lists no value. Give one, or leave it out.")
    return value


def typed(key: str, value: Any) -> Any:
    return catalog.parse_setting(key, value) if isinstance(value, str) else value


def named_values(key: str, axis: list[Any]) -> list[tuple[str, Any]]:
    """Each value with its part of a label."""
    if len(axis) == 1:
        return [("", typed(key, axis[0]))]
    values = {repr(value): value for value in (typed(key, each) for each in axis)}.values()
    names = [f"{key}={spelled(redact_settings({key: value})[key])}" for value in values]
    return list(zip(numbered(names), values, strict=True))


def numbered(names: list[str]) -> list[str]:
    """Tells apart the names that masking has made equal."""
    totals, seen, distinct = Counter(names), Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(f"{name} #{seen[name]}" if totals[name] > 1 and MASK in name else name)
    return distinct


def spelled(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
