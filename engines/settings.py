"""The settings that mean the same for every engine: their types, and the defaults that level the field."""

import difflib
import json
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engines.request_fields import FIELDS, request_fields
from engines.spec import Engine, EngineError, Setting

COMMON = {
    "dtype": Setting(str, ("auto", "bfloat16", "float16", "float32")),
    "tensor_parallel": Setting(int, neutral=1),
    "data_parallel": Setting(int, neutral=1),
    "pipeline_parallel": Setting(int, neutral=1),
    "expert_parallel": Setting(int, neutral=1),
    "max_context": Setting(int),
    "max_running": Setting(int),
    "max_batch_tokens": Setting(int),
    "memory_fraction": Setting(float),
    "prefix_cache": Setting(bool),
    "chunked_prefill": Setting(bool),
    "kv_cache": Setting(str, neutral="auto"),
    "quantization": Setting(str, neutral="none"),
    "eager": Setting(bool, neutral=False),
    "speculative": Setting(str, neutral="none"),
    "forced_acceptance": Setting(float),
    "dummy_weights": Setting(bool, neutral=False),
    "trust_remote_code": Setting(bool, neutral=False),
}
# These say which servers stand behind one address.
LAYOUT = {
    "replicas": Setting(int),
    "prefill": Setting(int, neutral=0),
    "decode": Setting(int, neutral=0),
    "router": Setting(str, ("round_robin", "least_loaded", "cache_aware")),
    "router_program": Setting(str, ("vllm-router", "sglang-router")),
    "router_venv": Setting(str),
    "colocate": Setting(bool),
}
# These say what the requests to a server carry, so any server takes them.
OF_REQUESTS = {"api": Setting(str), "headers": Setting(dict), "body": Setting(dict)}
# These are for the launcher or the load generator, and no adapter sees to them.
PASSED = {"venv": Setting(str), "image": Setting(str), "env": Setting(dict), "args": Setting(list), **OF_REQUESTS}
PASSED |= LAYOUT
# A server behind a URL takes only these. served_name is what requests call the model, if results call it otherwise.
OF_A_URL = {"served_name": Setting(str), "flush_cache": Setting(bool), **OF_REQUESTS}
# Any server takes this. The plan moves it to Engine.api_key_env.
KEY = {"api_key_env": Setting(str)}

GPU_FACTORS = ("tensor_parallel", "data_parallel", "pipeline_parallel")  # one server has their product of GPUs
LAYOUT_AXES = (*GPU_FACTORS, "expert_parallel", "replicas", "prefill", "decode", "router", "router_program", "colocate")
BOOTSTRAP_PORT_OFFSET = 1  # from a prefill or decode member's port to the one on which the KV cache is handed over
MAX_RUNNING = 256
OPEN_ENDED_RUNNING = 1024  # for a load with no bound of its own: what vLLM, LMDeploy and xLLM take on an H100
SPECULATIVE_METHODS = ("ngram", "draft", "eagle", "eagle3", "mtp", "ssd")

_TRUTH = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)
_EXPECTED = {
    bool: "true or false",
    int: "a whole number of at least 1",
    float: "a number above 0 and at most 1",
    str: "some text",
    list: "a list of words, or one text with shell quoting",
    dict: "a mapping of variables, or one text such as 'A=1 B=2'",
}


@dataclass(frozen=True)
class Speculation:
    method: str
    tokens: int
    model: str | None  # as the user wrote it

    @property
    def folder(self) -> str | None:
        """The model's absolute path, if it is a folder on this machine. A container has another working folder."""
        path = Path(os.path.expanduser(self.model or ""))  # noqa: PTH111 - Path raises for an unknown ~user
        return str(path.absolute()) if self.model and (path.is_absolute() or path.is_dir()) else None

    @property
    def source(self) -> str | None:
        """What an engine is told to load."""
        return self.folder or self.model


def lookup(key: str, known: Mapping[str, Setting]) -> Setting:
    if key in known:
        return known[key]
    close = difflib.get_close_matches(str(key), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The settings are: {', '.join(known)}."
    raise EngineError(f"There is no setting {key!r}. {hint} An engine's own flags go in the setting args.")


def convert(key: str, value: Any, setting: Setting) -> Any:
    """A value from a suite or from the command line, as the setting's type."""
    if key in FIELDS:
        return request_fields(key, value)
    try:
        converted = _convert(value, setting)
    except ValueError:
        expected = f"one of {', '.join(setting.choices)}" if setting.choices else _EXPECTED[setting.kind]
        shown = "" if setting.kind in (list, dict) else f", not {value!r}"  # those two may hold secrets
        raise EngineError(f"The setting {key} must be {expected}{shown}.") from None
    if key == "speculative" and converted != "none":
        speculation(converted)
    return converted


def _convert(value: Any, setting: Setting) -> Any:
    kind = setting.kind
    if kind in (list, dict) and isinstance(value, str) and value.startswith(("[", "{")):
        value = json.loads(value)
    if kind is dict and isinstance(value, str) and not re.search(r"\s[A-Za-z_]\w*=", value):
        value = [value] if value else []  # one variable, whose value is taken as it is
    if kind is list:
        return [_word(item) for item in _items(value)]
    if kind is dict:
        pairs = value.items() if isinstance(value, dict) else (_word(item).split("=", 1) for item in _items(value))
        variables = {_word(name): _word(text) for name, text in pairs}
        if all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in variables):
            return variables
        raise ValueError
    text = _word(value)
    if isinstance(value, bool) and "on" in setting.choices:  # YAML reads a bare on or off as a truth value
        return "on" if value else "off"
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if kind is int and (int(text) >= 1 or int(text) == setting.neutral):
        return int(text)
    if kind is float and 0 < float(text) <= 1:
        return float(text)
    if kind is str and isinstance(value, str) and text and (not setting.choices or text in setting.choices):
        return text
    raise ValueError


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else shlex.split(_word(value))


def _word(value: Any) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise ValueError
    return str(value).lower() if isinstance(value, bool) else str(value)


def speculation(text: str) -> Speculation:
    """Reads METHOD[:TOKENS[:MODEL]]."""
    match = re.fullmatch(rf"({'|'.join(SPECULATIVE_METHODS)})(?::([1-9]\d*)(?::(.+))?)?", text)
    if not match or (match[1] in ("draft", "eagle", "eagle3", "ssd") and not match[3]):
        raise EngineError(
            f"The setting speculative must be none, ngram[:TOKENS], mtp[:TOKENS], or draft, eagle, eagle3 or ssd "
            f"followed by :TOKENS:MODEL, not {text!r}."
        )
    return Speculation(match[1], int(match[2] or 3), match[3])


def asks_for_flush(engine: Engine) -> bool:
    """Whether the user lets us empty the prefix cache of a server that we did not start."""
    return bool(convert("flush_cache", engine.settings.get("flush_cache", False), OF_A_URL["flush_cache"]))


def draft_model(engine: Engine) -> str | None:
    asked = engine.settings.get("speculative", "none")
    return None if asked == "none" else speculation(asked).model


def draft_folder(engine: Engine) -> str | None:
    asked = engine.settings.get("speculative", "none")
    return None if asked == "none" else speculation(asked).folder


def levelled(engine: Engine, *, own_running: int = 0, own_batch_tokens: int | None = None) -> dict[str, Any]:
    """The user's settings over the defaults that all engines share. Those that ask for nothing are left out.

    `own_running` and `own_batch_tokens` are the engine's own defaults. A heavy load gets no smaller a batch than the
    first. The second is raised where it is less than a token for each request of the batch.
    """
    sequences = max(engine.peak, min(engine.peak * engine.batch, OPEN_ENDED_RUNNING))
    running = max(MAX_RUNNING, sequences, own_running if engine.peak >= OPEN_ENDED_RUNNING else 0)
    if own_batch_tokens:
        running = min(running, engine.settings.get("max_batch_tokens", running))
    defaults: dict[str, Any] = {
        "dtype": "float32" if engine.device == "cpu" else "auto",
        "max_running": running,
    }
    if (experts := engine.settings.get("expert_parallel", 1)) > 1 and "tensor_parallel" not in engine.settings:
        defaults["tensor_parallel"] = max(1, experts // engine.settings.get("data_parallel", 1))
    if not engine.pools:  # an encoder can do neither, so there the engine decides
        defaults |= {"prefix_cache": True, "chunked_prefill": True}
    asked = {
        key: value
        for key, value in engine.settings.items()
        if key not in PASSED and not (key in COMMON and value == COMMON[key].neutral)
    }
    values = defaults | asked
    if own_batch_tokens and values["max_running"] > own_batch_tokens:
        values.setdefault("max_batch_tokens", max(8192, 2 * values["max_running"]))
    return values


def open_ended_running(engine: Engine) -> int:
    """The batch for a load with no bound of its own. It stays small where each place costs much memory, used or not."""
    keeps_windows = engine.name == "llmeng" and engine.settings.get("kv_cache", "auto") != "auto"
    return MAX_RUNNING if engine.device == "cpu" or engine.model_is_recurrent or keeps_windows else OPEN_ENDED_RUNNING


def wanted_cache_tokens(engine: Engine, request_tokens: int) -> int:
    """For an engine that must be told the size of its KV cache: what the load can fill, as far as there is room."""
    return min(engine.peak * request_tokens, engine.cache_room or 0)


def cpu_cache_tokens(engine: Engine) -> int:
    """The size of the KV cache on a CPU, where engines would otherwise claim anything up to all the memory."""
    longest = engine.context or 0
    wanted = wanted_cache_tokens(engine, longest + 128)  # a request takes whole blocks, of up to 128 tokens
    tokens = max(16384, 8 * longest, engine.settings.get("max_context", 0) + 1, wanted)
    return int(-(-tokens // 1024) * 1024)
