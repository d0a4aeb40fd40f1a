"""How the device's memory is shared between the weights, a step's activations and the cache."""

import psutil
import torch
from msgspec.structs import replace

from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.delta import Recurrent
from engines.llmeng.hybrid.weights import extra_projections
from engines.llmeng.loading.formats import cache_format, weight_format
from engines.llmeng.model.inputs import LARGEST_GRAPH
from engines.llmeng.model.runner import SCORED_AT_ONCE
from engines.llmeng.model.weights import projections
from engines.llmeng.settings import Settings, StartError

GIB = 2**30
GPU_OVERHEAD = 3 * GIB // 2
"""Kept free whatever the fraction: for kernels' code, graphs, libraries' workspaces and the allocator's gaps."""
STATES_SHARE, STATES_A_SEAT = 1 / 4, 4  # the most that the prefix cache's recurrent states get


def with_kept_states(settings: Settings, config: ModelConfig) -> Settings:
    """Unless their number is given, they get a share of the cache's memory, but none that one full context needs."""
    if not (config.delta and settings.prefix_cache) or settings.kept_states:
        return settings
    cache = cache_format(settings, config)
    room = _blocks_that_fit(settings, [config])
    spare = min(room * STATES_SHARE, room - -(-settings.max_context // cache.block_size)) * cache.block_bytes
    count = min(int(spare) // Recurrent.size(config, 1, cache.dtype), STATES_A_SEAT * settings.max_running)
    return replace(settings, kept_states=max(count, 0), prefix_cache=count > 0)


def count_blocks(settings: Settings, models: list[ModelConfig]) -> int:
    """As many as fit beside the weights and a step's activations, and no more than the running sequences can fill."""
    a_sequence = -(-settings.max_context // cache_format(settings, models[0]).block_size)
    return min(_blocks_that_fit(settings, models), settings.max_running * a_sequence)


def _blocks_that_fit(settings: Settings, models: list[ModelConfig]) -> int:
    if settings.device == "cuda":
        free, total = torch.cuda.mem_get_info()
        if settings.share_gpu:
            free, total = free // settings.local_ranks, total // settings.local_ranks
        allowed = min(free - GPU_OVERHEAD, settings.memory_fraction * total)
    else:
        memory = psutil.virtual_memory()
        free, total = memory.available // settings.local_ranks, memory.total // settings.local_ranks
        allowed = min(free, settings.memory_fraction * total)
    caches = [cache_format(settings, config) for config in models]
    fixed = sum(weight_bytes(settings, each.config) + each.fixed_bytes for each in caches)
    if settings.device == "cuda":
        fixed += sum(working_bytes(settings, config) for config in models)
    blocks = int(allowed - fixed) // sum(each.block_bytes for each in caches)
    if blocks < 1:
        raise StartError(
            f"the model needs {fixed / GIB:.2f} GiB before caching and may use {allowed / GIB:.2f} "
            f"({free / GIB:.1f} are free of {total / GIB:.1f}); "
            "raise --memory-fraction, lower --max-running, or use a smaller model"
        )
    return blocks


def weight_bytes(settings: Settings, config: ModelConfig) -> int:
    """With tensor parallelism, `config` is that of one rank, which has its share of the head."""
    stored = weight_format(settings, config)
    matrices = [*projections(config).values(), *extra_projections(config)]
    layer = sum(each.experts * stored.matrix_bytes(each.rows, each.columns) for each in matrices)
    rows = config.vocab + (0 if config.tied else config.vocab // settings.tensor_parallel)
    layers = config.layers * (1 + (config.delta.run if config.delta else 0))
    rows += layers * (2 + 2 * config.post_norms + (config.experts.count if config.experts else 0))  # norms and routers
    rotary = 4 * settings.max_context * config.head_dim * len({0, *config.local_thetas})
    return config.layers * layer + rows * config.hidden * stored.dtype.itemsize + rotary


def working_bytes(settings: Settings, config: ModelConfig) -> int:
    """What steps take on a GPU. Graphs have a pool of their own, beside that of the largest step."""
    width, rows = weight_format(settings, config).dtype.itemsize, settings.max_rows
    logits = 2 * rows * config.vocab * width  # and a copy, in which tokens are banned
    logprobs = min(rows + settings.max_batch_tokens, SCORED_AT_ONCE) * config.vocab * (width + 8)
    histograms = rows * 4 * 2**16
    graphs = 0 if settings.eager else _step_bytes(settings, config, min(settings.max_batch_tokens, LARGEST_GRAPH))
    return logits + histograms + graphs + max(logprobs, _step_bytes(settings, config, settings.max_batch_tokens))


def _step_bytes(settings: Settings, config: ModelConfig, tokens: int) -> int:
    """The activations of a layer. The allocator seldom fits the MLP's into the room that attention's have left."""
    stored = weight_format(settings, config)
    if config.experts:
        mlp = config.experts.active * (2 * config.mlp + config.hidden) + 3 * config.experts.shared_mlp
    else:  # Hopper applies SiLU to gate and up before it stores them.
        fusable = stored.dtype.itemsize == 2 and config.activation == "silu"
        mlp = config.mlp * (1 if fusable and torch.cuda.get_device_capability()[0] == 9 else 3)
    attention = 2 * (config.heads + config.kv_heads) * config.head_dim
    numbers = (
        (2 + config.post_norms) * config.hidden + attention + mlp + (3 * config.delta.channels if config.delta else 0)
    )
    scratch = max(stored.scratch_bytes(tokens, each.rows, each.columns) for each in projections(config).values())
    return tokens * numbers * stored.dtype.itemsize + scratch
