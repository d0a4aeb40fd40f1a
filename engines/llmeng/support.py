"""Which features work together."""

import math
from pathlib import Path

from msgspec.structs import replace

from engines.llmeng.awq.config import GROUPS
from engines.llmeng.config import ModelConfig, find_model, read_config
from engines.llmeng.settings import PACKED_CACHES, Settings, StartError

SPECULATION = "--speculative"
SHARED_GPU = "--share-gpu"
NODES = "--nnodes"
NCCL, PEER = "--all-reduce nccl", "--all-reduce peer"
PARALLEL = "--tensor-parallel"
HYBRID = "Qwen3.5"
AWQ = "AWQ"
PACKED_CACHE = "a 4- or 2-bit cache (--kv-cache)"
MEGAKERNEL = "--megakernel on"
WINDOWS = "a sliding window"
EXPERTS = "a mixture of experts"

PACKED_HEAD_SIZES = (32, 64, 128)
CLASHES = [
    (SHARED_GPU, NCCL),  # NCCL refuses ranks on one GPU.
    (SHARED_GPU, NODES),
    (SPECULATION, HYBRID),  # A wrong guess cannot be taken out of a recurrent state.
    (PARALLEL, HYBRID),
    *((AWQ, other) for other in (EXPERTS, HYBRID)),
    *((PACKED_CACHE, other) for other in (MEGAKERNEL, SPECULATION, HYBRID, WINDOWS)),
]


def check_features(settings: Settings, config: ModelConfig) -> None:
    stored = config.quantization.method
    used = {
        SPECULATION: settings.draft_tokens,
        SHARED_GPU: settings.share_gpu,
        NODES: settings.nnodes > 1,
        NCCL: settings.all_reduce == "nccl",
        PEER: settings.all_reduce == "peer",
        PARALLEL: settings.tensor_parallel > 1,
        AWQ: "awq" in (stored, settings.quantization),
        PACKED_CACHE: settings.kv_cache in PACKED_CACHES,
        MEGAKERNEL: settings.megakernel == "on",
        EXPERTS: config.experts,
        HYBRID: config.delta,
        WINDOWS: any(0 < window < (settings.max_context or config.max_positions) for window in config.windows),
    }
    for one, other in CLASHES:
        if used[one] and used[other]:
            raise StartError(f"{one} is not supported together with {other}; go without one of them")
    for option in (SHARED_GPU, NCCL, PEER):
        if used[option] and not used[PARALLEL]:
            raise StartError(f"{option} needs several ranks; add {PARALLEL} 2, or leave it out")
    if settings.kept_states and not (config.delta and settings.prefix_cache):
        raise StartError(f"--kept-states is for the prefix cache of {HYBRID}; leave it out")
    if stored != "none" and settings.quantization not in ("auto", stored):
        raise StartError(
            f"{settings.model} is already quantized, with {stored}; "
            f"leave out --quantization {settings.quantization}, or use a 16-bit checkpoint"
        )
    if used[AWQ] and not (stored == "awq" or settings.dummy_weights):
        raise StartError(f"{settings.model} is not an AWQ checkpoint; write one with python -P -m engines.llmeng.awq")
    if used[PACKED_CACHE] and config.head_dim not in PACKED_HEAD_SIZES:
        raise StartError(f"{PACKED_CACHE} needs a head size in {PACKED_HEAD_SIZES}; go without it")
    _check_split(config, settings.tensor_parallel, awq=bool(used[AWQ]))


def check_limits(settings: Settings, config: ModelConfig) -> None:
    if settings.device == "cpu" and (settings.attention == "triton" or settings.megakernel == "on"):
        raise StartError("--attention triton and --megakernel on need a CUDA device; leave them at auto")
    if settings.device == "cpu" and (settings.share_gpu or settings.all_reduce != "auto"):
        raise StartError("--share-gpu and --all-reduce need a CUDA device; leave them out")
    if settings.dtype == "float16" and config.overflows_float16:
        raise StartError("this model's activations overflow float16; use --dtype bfloat16")
    if settings.max_context > config.max_positions:
        raise StartError(
            f"--max-context {settings.max_context} is above the model's limit of {config.max_positions}; lower it"
        )


def without_prefix_cache(settings: Settings) -> str | None:
    """What turns the prefix cache off, if anything does: state that blocks do not hold, which a hit would lack."""
    return PACKED_CACHE if settings.kv_cache in PACKED_CACHES else None


def read_draft(name: str, settings: Settings, target: ModelConfig, *, with_weights: bool) -> tuple[ModelConfig, Path]:
    try:
        folder = find_model(name, with_weights=with_weights)
        config = read_config(folder)
        check_features(replace(settings, quantization="auto"), config)
    except StartError as error:
        raise StartError(f"the draft model: {error}") from error
    if config.vocab != target.vocab:
        raise StartError(
            f"the draft model has a vocabulary of {config.vocab} and the model one of {target.vocab}; "
            "use a draft with the model's tokenizer"
        )
    return config, folder


def _check_split(config: ModelConfig, ranks: int, *, awq: bool) -> None:
    group = min(GROUPS) if awq and ranks > 1 else 1

    def splits(count: int) -> bool:
        if count > 1 and math.gcd(config.mlp, config.heads * config.head_dim) % (count * group):
            return False
        whole_keys = config.kv_heads % count == 0 or count % config.kv_heads == 0
        return whole_keys and config.heads % count == 0

    if not splits(ranks):
        raise StartError(
            f"--tensor-parallel {ranks} cannot split {config.heads} heads, {config.kv_heads} key-value heads and "
            f"an MLP of {config.mlp}{f' into whole groups of {group}' if awq else ''}; "
            f"use {' or '.join(str(n) for n in range(1, config.heads + 1) if splits(n))}"
        )
