"""Turn settings into runners: choose the device, load the weights, and give the remaining memory to the cache."""

from pathlib import Path

import torch
from msgspec.structs import replace

from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.weights import build_hybrid
from engines.llmeng.loading.defaults import as_served, resolve
from engines.llmeng.loading.formats import cache_format, reference_ops, weight_format
from engines.llmeng.loading.memory import count_blocks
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
    settings = resolve(asked, config)
    drafts = [_find_draft(asked.draft_model, asked, config, rank)] if asked.draft_model else []
    shard = Shard(config, rank, settings.tensor_parallel)
    models, peers = [shard.config, *(draft.config for draft, _ in drafts)], None
    if shard.ranks > 1:
        settings, peers = choose_all_reduce(settings, models)
    blocks = count_blocks(settings, models)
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


def _find_draft(name: str, settings: Settings, target: ModelConfig, rank: int) -> tuple[Shard, Path]:
    config, folder = read_draft(name, settings, target, with_weights=not settings.dummy_weights)
    return Shard(config, rank, settings.tensor_parallel), folder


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
