"""Turn settings into runners: choose the device, load the weights, and give the remaining memory to the cache."""

import sys
from pathlib import Path

import torch
from msgspec.structs import replace

from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.weights import build_hybrid
from engines.llmeng.loading.defaults import as_served, resolve
from engines.llmeng.loading.formats import cache_format, reference_ops, weight_format
from engines.llmeng.loading.memory import count_blocks, with_kept_states
from engines.llmeng.model.checkpoint import random_source
from engines.llmeng.model.runner import Runner
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.parallel.choice import choose_all_reduce
from engines.llmeng.parallel.peer_memory import PeerMemory
from engines.llmeng.parallel.shards import Shard, least, over_ranks
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.support import read_draft


def load_runners(asked: Settings, config: ModelConfig, folder: Path, rank: int = 0) -> tuple[Settings, list[Runner]]:
    """The settings in effect, and warm runners with the same blocks: the model's, then its draft's if it has one."""
    config = as_served(asked, config)
    settings = with_kept_states(resolve(asked, config), config)
    drafts = [_find_draft(asked.draft_model, asked, config, rank)] if asked.draft_model else []
    shard = Shard(config, rank, settings.tensor_parallel)
    models, peers = [shard.config, *(draft.config for draft, _ in drafts)], None
    if shard.ranks > 1:
        settings, peers = choose_all_reduce(settings, models)
    blocks = count_blocks(settings, [shard.config] if _draft_has_own_gpu(settings) else models)
    if settings.draft_is_separate:
        drafts = []
        _share_threads(settings)
    if shard.ranks > 1:
        blocks = least(blocks, settings.device)
    tokens = blocks * cache_format(settings, shard.config).block_size
    if tokens < settings.max_context:
        if asked.max_context:
            raise StartError(
                f"the cache has room for {tokens} tokens, fewer than --max-context {asked.max_context}; "
                "lower that, or raise --memory-fraction"
            )
        settings = replace(settings, max_context=tokens)
    try:
        in_effect, runner = _load_runner(settings, shard, folder, blocks, peers)
        drafting = [_load_runner(settings, *draft, blocks, peers)[1] for draft in drafts]
        for each in drafting:
            each.draft_for(runner)
        if peers:
            peers.start_serving()
        return in_effect, [runner, *drafting]
    except torch.OutOfMemoryError as error:
        raise StartError("the GPU ran out of memory; lower --memory-fraction or --max-batch-tokens") from error


def load_separate_draft(settings: Settings, target: ModelConfig, blocks: int, spare_blocks: int) -> Runner:
    """In the draft's own process: with up to the model's `blocks`, and `spare_blocks` more."""
    assert settings.draft_model
    shard, folder = _find_draft(settings.draft_model, settings, target, 0)
    own_gpu, index = _draft_has_own_gpu(settings), settings.local_ranks
    settings = replace(settings, tensor_parallel=1, nnodes=1)
    _share_threads(settings)
    if own_gpu:
        torch.cuda.set_device(index)
        roomy = replace(settings, max_running=settings.max_running + spare_blocks)
        blocks = min(blocks, count_blocks(roomy, [shard.config]) - spare_blocks)
        if blocks * cache_format(settings, shard.config).block_size < settings.max_context:
            raise StartError(f"its GPU cannot cache {settings.max_context} tokens; lower --max-context")
    elif settings.device == "cuda":
        print("llmeng: there is no GPU to spare, so the draft takes turns with the model", file=sys.stderr)
    try:
        return _load_runner(settings, shard, folder, blocks + spare_blocks, None)[1]
    except torch.OutOfMemoryError as error:
        raise StartError("the GPU ran out of memory; lower --memory-fraction or --max-batch-tokens") from error


def _draft_has_own_gpu(settings: Settings) -> bool:
    return settings.draft_is_separate and settings.device == "cuda" and torch.cuda.device_count() > settings.local_ranks


def _share_threads(settings: Settings) -> None:
    """The model and a separate draft compute at the same time."""
    if settings.device == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // 2))


def _find_draft(name: str, settings: Settings, target: ModelConfig, rank: int) -> tuple[Shard, Path]:
    config, folder = read_draft(name, settings, target, with_weights=not settings.dummy_weights)
    return Shard(config, 0, 1) if settings.draft_is_separate else Shard(config, rank, settings.tensor_parallel), folder


def _load_runner(
    settings: Settings, shard: Shard, folder: Path, blocks: int, peers: PeerMemory | None
) -> tuple[Settings, Runner]:
    windows = tuple(window if window < settings.max_context else 0 for window in shard.config.windows)
    config = replace(shard.config, windows=windows)  # One that no sequence can outgrow would only cost speed.
    source = random_source(settings.device) if settings.dummy_weights else shard.source(folder)
    reader = Reader(source, weight_format(settings, config))
    if config.delta:
        weights = build_hybrid(config, reader, settings.max_context)
    else:
        weights = build_weights(config, reader, settings.max_context, shard.head_rows)
    if settings.device == "cuda":
        from engines.llmeng.loading.gpu import load_cuda_runner

        return load_cuda_runner(settings, config, weights, blocks, peers)
    layout = cache_format(settings, config)
    ops = over_ranks(reference_ops(reader.format, layout), shard.ranks, peers)
    return settings, Runner(ops, weights, layout.allocate(blocks, "cpu"))
