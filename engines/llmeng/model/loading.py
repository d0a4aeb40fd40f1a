"""Turn settings into a runner: choose the device, load the weights, and give the remaining memory to the cache."""

from pathlib import Path

import psutil
import torch
from msgspec.structs import replace

from engines.llmeng.awq.ops import AwqOps
from engines.llmeng.awq.weights import saved_bytes
from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.delta import recurrent_bytes
from engines.llmeng.hybrid.weights import build_hybrid, extra_parameters
from engines.llmeng.kivi.layout import BLOCK
from engines.llmeng.kivi.ops import KiviOps
from engines.llmeng.model.decoder import Cache
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.quantized import cache_layout, packed_weights, settle_quantization
from engines.llmeng.model.runner import Runner
from engines.llmeng.model.weights import build_weights, count_parameters, random_source
from engines.llmeng.parallel.shards import Ops, Shard, ShardedOps, least
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.support import check_limits, read_draft

BLOCK_SIZE = {"cpu": 16, "cuda": 64}
MAX_RUNNING = {"cpu": 64, "cuda": 256}
MAX_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
MEMORY_FRACTION = {"cpu": 0.25, "cuda": 0.9}
GIB = 2**30


def load_runners(asked: Settings, config: ModelConfig, folder: Path, rank: int = 0) -> tuple[Settings, list[Runner]]:
    """The settings in effect, and warm runners with the same blocks: the model's, then its draft's if it has one."""
    settings, config = settle_quantization(resolve(asked, config), config)
    drafts = [find_draft(asked.draft_model, asked, config)] if asked.draft_model else []
    block_size = block_size_of(settings)
    shard = Shard(config, rank, settings.tensor_parallel)
    blocks = count_blocks(settings, [shard.config, *(draft.config for draft, _ in drafts)], block_size)
    if shard.ranks > 1:
        blocks = least(blocks, settings.device)
    if blocks * block_size < settings.max_context:
        if asked.max_context:
            raise StartError(
                f"the cache has room for {blocks * block_size} tokens, fewer than --max-context {asked.max_context}; "
                "lower that, or raise --memory-fraction"
            )
        settings = replace(settings, max_context=blocks * block_size)
    in_effect, runner = load_runner(settings, shard, folder, blocks)
    return in_effect, [runner, *(load_runner(settings, *draft, blocks)[1] for draft in drafts)]


def find_draft(name: str, settings: Settings, target: ModelConfig) -> tuple[Shard, Path]:
    config, folder = read_draft(name, settings, target, with_weights=not settings.dummy_weights)
    return Shard(config, 0, 1), folder


def load_runner(settings: Settings, shard: Shard, folder: Path, blocks: int) -> tuple[Settings, Runner]:
    config, block_size = shard.config, block_size_of(settings)
    layout = cache_layout(settings, config)
    source = random_source(settings.device) if settings.dummy_weights else shard.source(folder)
    try:
        dtype = getattr(torch, settings.dtype)
        if config.awq_group:
            weights = packed_weights(settings, config, folder)
        elif config.delta:
            weights = build_hybrid(config, source, settings.max_context, dtype, settings.device)
        else:
            weights = build_weights(config, source, settings.max_context, dtype, settings.device, shard.head_rows)
        if layout:
            cache = layout.allocate(blocks, settings.device)
        else:
            cache = Cache.allocate(config, blocks, block_size, settings.max_running, weights.norm)
        if settings.device == "cpu":
            kind = AwqOps.over(KiviOps.over(TorchOps, layout), config.awq_group)
            return settings, Runner(ops_for(kind, settings)(config, block_size), weights, cache)

        from engines.llmeng.cuda.runner import load_cuda_runner

        return load_cuda_runner(settings, config, weights, cache)
    except torch.OutOfMemoryError as error:
        raise StartError("the GPU ran out of memory; lower --memory-fraction or --max-batch-tokens") from error


def ops_for(base: type[Ops], settings: Settings) -> type[Ops]:
    return ShardedOps.over(base) if settings.tensor_parallel > 1 else base


def choose_device(asked: Settings) -> str:
    has_gpu = asked.device != "cpu" and torch.cuda.is_available()
    if asked.device == "cuda" and not has_gpu:
        raise StartError(f"--device cuda: torch {torch.__version__} sees no CUDA device; use --device cpu")
    return "cuda" if has_gpu else "cpu"


def resolve(asked: Settings, config: ModelConfig) -> Settings:
    """Fill in the defaults that depend on the device and the model."""
    device = choose_device(asked)
    has_gpu = device == "cuda"
    check_limits(replace(asked, device=device), config)

    max_context = asked.max_context or config.max_positions
    whole_prompt = 0 if asked.chunked_prefill else max_context
    max_batch_tokens = asked.max_batch_tokens or max(MAX_BATCH_TOKENS[device], whole_prompt)
    if max_batch_tokens < whole_prompt:
        raise StartError(f"--no-chunked-prefill needs --max-batch-tokens of at least --max-context ({max_context})")

    dtype = asked.dtype
    if dtype == "auto" and has_gpu:
        has_bfloat16 = torch.cuda.get_device_capability() >= (8, 0)
        dtype = "bfloat16" if has_bfloat16 and config.stored_dtype != "float16" else "float16"
    settings = replace(
        asked,
        device=device,
        dtype="float32" if dtype == "auto" else dtype,
        max_context=max_context,
        max_running=min(asked.max_running or MAX_RUNNING[device], max_batch_tokens),
        max_batch_tokens=max_batch_tokens,
        prefix_cache=asked.prefix_cache and not config.delta,  # Blocks do not hold the recurrent state.
        memory_fraction=asked.memory_fraction or MEMORY_FRACTION[device],
    )
    return settings if has_gpu else replace(settings, eager=True, attention="sdpa", megakernel="off")


def count_blocks(settings: Settings, models: list[ModelConfig], block_size: int) -> int:
    """As many as fit beside the weights and a step's activations, and no more than the running sequences can fill."""
    if settings.device == "cuda":
        free, total = torch.cuda.mem_get_info()
    else:
        memory = psutil.virtual_memory()
        free, total = memory.available // settings.local_ranks, memory.total // settings.local_ranks
    allowed = min(free, settings.memory_fraction * total)
    fixed = sum(fixed_bytes(settings, config) for config in models)
    blocks = int(allowed - fixed) // sum(block_bytes(settings, config, block_size) for config in models) - 1
    if blocks < 1:
        raise StartError(
            f"the model needs {fixed / GIB:.2f} GiB before caching and may use {allowed / GIB:.2f} "
            f"({free / GIB:.1f} are free of {total / GIB:.1f}); "
            "raise --memory-fraction, lower --max-running, or use a smaller model"
        )
    return min(blocks, settings.max_running * -(-settings.max_context // block_size))


def fixed_bytes(settings: Settings, config: ModelConfig) -> int:
    width: int = getattr(torch, settings.dtype).itemsize
    fixed = count_parameters(config, settings.tensor_parallel) * width
    if config.awq_group:
        fixed -= saved_bytes(config, config.awq_group, width)
    if layout := cache_layout(settings, config):
        fixed += layout.window_bytes
    if config.delta:
        fixed += extra_parameters(config) * width + recurrent_bytes(config, settings.max_running, width)
    if settings.device == "cuda":
        mlp = config.experts.active * (config.mlp + config.hidden) if config.experts else 3 * config.mlp
        per_token = mlp + 4 * config.hidden + 4 * config.heads * config.head_dim
        if config.delta:
            per_token += 2 * config.delta.channels
        # Twice, because graphs keep a pool of their own.
        fixed += 2 * width * (settings.max_batch_tokens * per_token + 2 * settings.max_rows * config.vocab)
    return fixed


def block_size_of(settings: Settings) -> int:
    return BLOCK_SIZE[settings.device] if settings.kv_cache == "auto" else BLOCK


def block_bytes(settings: Settings, config: ModelConfig, block_size: int) -> int:
    if layout := cache_layout(settings, config):
        return layout.block_bytes
    width: int = getattr(torch, settings.dtype).itemsize
    return 2 * config.layers * config.kv_heads * config.head_dim * block_size * width
