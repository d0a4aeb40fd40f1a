"""What to try for each code: flags to paste where the engine has the setting, and words where it has not."""

import math
import re
import shlex

import numpy as np

from reports.bottlenecks import rules
from reports.bottlenecks.signs import Signs
from reports.metrics.bounds import PEAKS, Widths, widths
from reports.metrics.resources import device_of

_SCHEDULING = {"max_running", "max_batch_tokens"}
_ON_GPUS = {*_SCHEDULING, "tensor_parallel"}
_FULL = {*_ON_GPUS, "memory_fraction", "kv_cache", "quantization", "prefix_cache", "chunked_prefill", "eager"}
SETTINGS = {
    "llmeng": _FULL,
    "vllm": _FULL | {"stream_interval", "api_server_count"},
    "sglang": _FULL | {"stream_interval"},
    "llamacpp": _SCHEDULING | {"prefix_cache"},
    "lmdeploy": _ON_GPUS,
    "trtllm": _ON_GPUS,
    "minisgl": _ON_GPUS,
    "xllm": _ON_GPUS,
    "vllm-threaded": _SCHEDULING,
}
"""The settings that a remedy may name for each engine. A test holds them to what the adapters honour."""

_DEFAULT_FRACTION = {"vllm": 0.92}
_MOST_FRACTION = {"llmeng": 0.97, "vllm": 0.96, "sglang": 0.92}  # SGLang's does not include the activations
_MOST_CPU_FRACTION = 0.7
_MOST_RUNNING = {"llamacpp": 256}
_CACHE_FLAG = re.compile(r"(--(?:num-gpu-blocks-override|max-total-tokens|kv-cache-memory-bytes)[= ])(\d+)(?!\S)")
_ACCURACY = "Check the accuracy with `harness eval`."
_MORE_SERVERS = "spread the load over more servers."


def uneven_replicas(signs: Signs) -> str:
    if signs.settings.get("router") == "least_loaded" or signs.trial.cell.engine == "url":
        return "Check that the members have the same hardware and settings, and that the router sees their load."
    return f"Route by load: {_flags(signs, router='least_loaded')}."


def kv_cache_full(signs: Signs) -> str:
    gauges, size = signs.gauges, _widths(signs)
    held_up = rules.waited_for_cache(signs)
    fits = float(np.median(gauges.running[held_up]) if held_up.any() else gauges.running.max())
    growth = max(min(_demand(signs, fits), signs.batch_cap or math.inf) / max(fits, 1), 1.1)
    if signs.cache_tokens:  # the requests that filled it had not yet grown to their whole length
        own = signs.prompt_tokens - signs.cached_tokens + signs.output_tokens
        by_tokens = growth * fits * own / signs.cache_tokens
        # In a split, prompts fill the cache while they await their transfer, and do not count as running.
        is_split = any(member.role == "prefill" for member in signs.trial.members)
        growth = max(1.1 if is_split else growth, by_tokens)
    need = f"The load needs about {growth:.1f} times the cache"
    words = signs.trial.cell.settings.get("args", "")
    args = " ".join(map(str, words)) if isinstance(words, list) else str(words)
    if flag := _CACHE_FLAG.search(args):
        raised = f"{flag[1]}{math.ceil(int(flag[2]) * growth * 1.1)}"
        # Its other words are not repeated, since they may be secrets.
        return (
            f"{need}, which its args limit: {_flags(signs, args=raised) if flag[0] == args else f'give it {raised}'}."
        )
    if fraction := _fraction_for(signs, growth):
        return f"{need}. Give it more memory: {_flags(signs, memory_fraction=fraction)}."
    if _has_fp8(signs, "kv_cache") and size and size.cache == 2:
        weights = {"quantization": "fp8"} if growth > 2 and size.weight == 2 else {}
        return f"{need}. Halve each token's size: {_flags(signs, kv_cache='fp8', **weights)}. {_ACCURACY}"
    return f"{need}. {_more_gpus(signs) or f'Give it more memory, or {_MORE_SERVERS}'}"


def _fraction_for(signs: Signs, growth: float) -> float | None:
    """The memory_fraction that makes the cache so many times larger. None if that is not known, or not safe."""
    cell, server, size = signs.trial.cell, signs.trial.server, _widths(signs)
    now = signs.settings.get("memory_fraction") or signs.settings.get("mem_fraction_static")
    now = now or (_DEFAULT_FRACTION.get(cell.engine) if cell.gpus else None)
    if not (_takes(signs, "memory_fraction") and isinstance(now, float) and signs.cache_tokens):
        return None
    if cell.gpus:
        each = (gpu.memory_bytes for gpu in server.machine.gpus if gpu.name == device_of(server.hardware))
        memory, most = cell.gpus * next(each, 0), _MOST_FRACTION[cell.engine]
    else:  # on a CPU, only llmeng sizes its cache by this setting
        memory, most = server.machine.memory_bytes * (cell.engine == "llmeng"), _MOST_CPU_FRACTION
    if not (memory and size and size.cache and server.model.kv_values_per_token):
        return None
    more = 1.1 * (growth - 1) * signs.cache_tokens * server.model.kv_values_per_token * size.cache / memory
    digits = 2 if now >= 0.2 else 3
    fraction: float = math.ceil((now + more) * 10**digits) / 10**digits
    return fraction if fraction <= most else None


def batch_cap(signs: Signs) -> str:
    cell, cap = signs.trial.cell, float(signs.batch_cap or signs.gauges.running.max())
    copies = cap / (signs.settings.get("max_running") or cap)
    wanted = min(math.ceil(_demand(signs, cap) / copies), _MOST_RUNNING.get(cell.engine, 4096))
    if wanted <= cap / copies or signs.settings.get("max_running_bound"):
        return f"This engine has no room for a larger batch here, so {_MORE_SERVERS}"
    if not _takes(signs, "max_running"):
        return f"Raise the server's cap on running requests to {wanted:,}, or {_MORE_SERVERS}"
    # A step needs a token for each request.
    tokens = {"max_batch_tokens": 2 * wanted} if cell.settings.get("max_batch_tokens", wanted) < wanted else {}
    flags = _flags(signs, max_running=wanted, **tokens)
    return f"Let more requests run at once: {flags}. They then wait less, and each streams more slowly."


def _demand(signs: Signs, served: float) -> float:
    """How many requests want to run at once. An open loop's backlog overstates it."""
    return min(signs.most_open, 4 * served) if signs.trial.cell.is_open_loop else signs.most_open


def host(signs: Signs) -> str:
    cell, names = signs.trial.cell, [load.name.lower() for load in rules.full_cores(signs)]
    if cell.settings.get("eager") is True and _takes(signs, "eager"):
        return f"Replay CUDA graphs in place of launching each kernel: {_flags(signs, eager=False)}."
    front_end = any(not re.search(r"engine|worker|schedul", name) for name in names) and signs.most_open > 1
    if front_end and _takes(signs, "api_server_count") and signs.trial.server.machine.cores >= 8:
        servers = 2 * int(signs.settings.get("api_server_count", 2))
        return f"Share the front end's work among more processes: {_flags(signs, api_server_count=servers)}."
    if front_end and _takes(signs, "stream_interval") and "stream_interval" not in cell.settings:
        return f"Send fewer events, each with several tokens: {_flags(signs, stream_interval=16)}."
    return "Use a CPU with faster cores, or let `harness tune` search this engine's settings."


def compute(signs: Signs) -> str:
    return _cache_prefixes(signs) or _faster_arithmetic(signs) or f"Use a faster GPU, or {_MORE_SERVERS}"


def memory_bandwidth(signs: Signs) -> str:
    model, size = signs.trial.server.model, _widths(signs)
    if size and size.cache:
        tokens = signs.phases.mean_open * (signs.prompt_tokens + signs.output_tokens / 2)
        cache = tokens * (model.kv_values_per_token or 0) * size.cache
        if cache > (model.active_parameters or 0) * size.weight:
            if size.cache == 2 and _has_fp8(signs, "kv_cache"):
                return f"Most of it is the KV cache, so halve that: {_flags(signs, kv_cache='fp8')}. {_ACCURACY}"
        elif size.weight == 2 and _has_fp8(signs, "quantization"):
            return f"Most of it is the weights, so halve them: {_flags(signs, quantization='fp8')}. {_ACCURACY}"
    return _share_steps(signs) or "Use a GPU with faster memory, or a quantized checkpoint."


def prefill(signs: Signs) -> str:
    phases, prompt = signs.phases, signs.prompt_tokens - signs.cached_tokens
    if reuse := _cache_prefixes(signs):
        return reuse
    chunk = signs.settings.get("max_batch_tokens") or signs.settings.get("chunked_prefill_size") or 2048
    usual = 8192 if signs.trial.cell.gpus else 1024
    if _takes(signs, "max_batch_tokens") and 0 < chunk <= min(usual / 8, prompt / 2):
        return f"A prompt takes {prompt / chunk:,.0f} steps. Make them larger: {_flags(signs, max_batch_tokens=usual)}."
    if signs.settings.get("chunked_prefill") is False and phases.stalled_share >= rules.STALLED:
        return f"Let replies stream during a prefill: {_flags(signs, chunked_prefill=True)}."
    if faster := _faster_arithmetic(signs):
        return faster
    stalls = phases.stalled_share >= rules.STALLED and signs.trial.cell.rate_type != "throughput"
    smaller = max(2 ** int(math.log2(max(min(prompt, chunk) / 4, 1))), usual // 16, 2 * signs.most_open)
    if _takes(signs, "max_batch_tokens") and stalls and 2 * smaller <= min(prompt, chunk):
        flags = _flags(signs, max_batch_tokens=smaller)
        return f"For shorter stalls, though no more throughput, prefill in smaller steps: {flags}."
    return f"Shorten the prompts or share their prefixes, use faster hardware, or {_MORE_SERVERS}"


def underloaded(signs: Signs) -> str:
    cell = signs.trial.cell
    if cell.rate_type == "replay":
        return f"To find its limit, send more: `--replay-speed {4 * (cell.replay_speed or 1):g}`."
    if cell.rate:
        factor = min(max(1 / max(signs.phases.open_share, 0.01), 2), 10)
        flags = f"`--rate-type {cell.rate_type} --rate {float(f'{cell.rate * factor:.2g}'):g}`"
        return f"To find its limit, send more: {flags}, or search with `--rate-type sweep`."
    users = 8 * (cell.concurrency or signs.most_open)
    return f"To find its limit, send more: `--rate-type concurrency --concurrency {users}`."


def _cache_prefixes(signs: Signs) -> str | None:
    if (
        signs.planned_cached
        and signs.trial.cell.settings.get("prefix_cache") is False
        and _takes(signs, "prefix_cache")
    ):
        return f"The prompts share prefixes, so compute each only once: {_flags(signs, prefix_cache=True)}."
    return None


def _faster_arithmetic(signs: Signs) -> str | None:
    size = _widths(signs)
    if size and size.weight == 2 and _has_fp8(signs, "quantization"):
        return f"This GPU multiplies twice as fast in FP8: {_flags(signs, quantization='fp8')}. {_ACCURACY}"
    return _share_steps(signs)


def _share_steps(signs: Signs) -> str | None:
    """A small model's steps are too short to gain from a second GPU."""
    return _more_gpus(signs) if (signs.trial.server.model.active_parameters or 0) >= 7e9 else None


def _more_gpus(signs: Signs) -> str | None:
    gpus = signs.settings.get("tensor_parallel", 1)
    if not (signs.trial.cell.gpus and _takes(signs, "tensor_parallel")) or gpus >= 8:
        return None
    return f"With more GPUs, split the model: {_flags(signs, tensor_parallel=2 * gpus)}."


def _widths(signs: Signs) -> Widths | None:
    return widths(signs.trial.server.model, signs.settings)


def _has_fp8(signs: Signs, key: str) -> bool:
    peak = PEAKS.get(device_of(signs.trial.server.hardware))
    return bool(peak and peak.fp8 and _takes(signs, key) and signs.trial.server.model.active_parameters)


def _takes(signs: Signs, key: str) -> bool:
    return key in SETTINGS.get(signs.trial.cell.engine, ())


def _flags(signs: Signs, **settings: object) -> str:
    """In backticks, by which a display finds them."""
    owner = re.split(r" \w+=", signs.trial.cell.label)[0]  # a label ends with the values of its axes
    spelled = {key: str(value).lower() if isinstance(value, bool) else value for key, value in settings.items()}
    return "`" + " ".join(f"--set {shlex.quote(f'{owner}.{key}={value}')}" for key, value in spelled.items()) + "`"
