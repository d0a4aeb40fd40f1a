"""Quantization as the engine loads and schedules it."""

from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.blocks import BlockPool
from engines.llmeng.loop import Engine
from engines.llmeng.messages import Generate, Sampling
from engines.llmeng.model.decoder import forward
from engines.llmeng.model.loading import block_size_of, count_blocks, load_runners
from engines.llmeng.scheduler import Scheduler
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.support import check_features

USUAL = Settings(model="m", device="cpu", dummy_weights=True, max_context=512, max_running=3)
KINDS = [{"quantization": "awq"}, {"kv_cache": "int2"}, {"quantization": "awq", "kv_cache": "int4"}]


def run(runner, settings, prompts, tokens_of_room):
    """The tokens of each prompt's reply, and the number of preemptions."""
    size = runner.cache.block_size
    engine = Engine(Scheduler(settings, BlockPool(tokens_of_room // size, size)), runner)
    for index, prompt in enumerate(prompts):
        engine.scheduler.add(Generate(index, prompt, 12, Sampling(logprobs=0)))
    replies = [[] for _ in prompts]
    while not engine.idle:
        for token in engine.step():
            replies[token.request].append(token)
    return replies, engine.scheduler.stats().preemptions


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_batching_chunks_and_preemption_leave_the_output_unchanged(kind, config_of):
    settings, (runner,) = load_runners(replace(USUAL, **kind), config_of(), Path())
    assert settings.prefix_cache == ("kv_cache" not in kind)
    assert (runner.cache.kv.dtype == torch.int32) == ("kv_cache" in kind)
    assert (runner.weights.layers[0].down.dtype == torch.int32) == ("quantization" in kind)
    prompts = [torch.randint(256, (size,)).tolist() for size in (125, 90, 92)]
    alone, _ = run(runner, replace(settings, max_running=1), prompts, 320)
    crowded, preemptions = run(runner, replace(settings, max_batch_tokens=75), prompts, 320)
    assert preemptions
    for ours, expected in zip(crowded, alone, strict=True):
        assert [token.id for token in ours] == [token.id for token in expected]
        assert [t.logprobs.chosen for t in ours] == pytest.approx([t.logprobs.chosen for t in expected], abs=0.02)


def test_four_bits_hold_three_times_the_tokens_at_the_8b_shape_on_80_gb(config_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (78 * 2**30, 79 * 2**30))
    config = config_of(layers=36, hidden=4096, mlp=12288, heads=32, kv_heads=8, head_dim=128, vocab=151_936)
    limits = {"max_context": 40_960, "max_running": 256, "max_batch_tokens": 8192, "memory_fraction": 0.9}

    def tokens(kv_cache):
        settings = Settings(model="m", device="cuda", dtype="bfloat16", kv_cache=kv_cache, **limits)
        return count_blocks(settings, [config], block_size_of(settings)) * block_size_of(settings)

    assert 3 < tokens("int4") / tokens("auto") < 16 / 4.75


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": "awq", "dummy_weights": False}, "not an AWQ checkpoint"),
        ({"quantization": "awq", "tensor_parallel": 2}, "tensor-parallel"),
        ({"quantization": "awq", "megakernel": "on"}, "megakernel"),
        ({"kv_cache": "int4", "megakernel": "on"}, "megakernel"),
        ({"kv_cache": "int4", "speculative": "ngram:3"}, "speculative"),
    ],
)
def test_what_does_not_work_is_refused(changes, message, config_of):
    with pytest.raises(StartError, match=message):
        check_features(replace(USUAL, **changes), config_of())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", [{"quantization": "awq"}, {"kv_cache": "int4"}], ids=["awq", "int4"])
def test_graphs_on_a_gpu_match_the_reference_on_a_cpu(kind, config_of, worst_error):
    config = config_of(hidden=512, mlp=1024, head_dim=128)
    asked = replace(USUAL, max_batch_tokens=300, **kind)
    settings, (runner,) = load_runners(replace(asked, device="cuda"), config, Path())
    _, (reference,) = load_runners(asked, config, Path())
    cache = reference.cache
    if "kv_cache" not in kind:
        reference.ops.block_size = size = runner.cache.block_size
        reference.cache = cache = cache.allocate(config, runner.cache.blocks, size, 3, reference.weights.norm)
    for ours, theirs in zip(*([each.weights, *each.weights.layers] for each in (runner, reference)), strict=True):
        for name, tensor in vars(ours).items():
            if torch.is_tensor(tensor):
                getattr(theirs, name).copy_(tensor)
    launch, errors = runner.launch, []

    def checked(batch):
        cache.last_tokens.copy_(runner.cache.last_tokens)
        wait, exact = launch(batch), forward(reference.ops, reference.weights, cache, reference.upload(batch))
        errors.append(worst_error(runner.ops.all_logits[: len(batch)].cpu(), exact))
        return wait

    runner.launch = checked
    _, preemptions = run(runner, settings, [torch.randint(256, (size,)).tolist() for size in (250, 60, 125)], 448)
    assert runner.graphs
    assert preemptions
    assert max(errors) < (0.15 if "kv_cache" in kind else 0.05)  # Rounding to bfloat16 flips some codes.
