"""Quantization as the engine loads and schedules it."""

from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.config import Quantization
from engines.llmeng.loading.defaults import as_served, resolve
from engines.llmeng.loading.formats import cache_format
from engines.llmeng.loading.memory import count_blocks
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.loop import Engine
from engines.llmeng.messages import Generate, Sampling
from engines.llmeng.model.attention import Attention
from engines.llmeng.model.decoder import forward
from engines.llmeng.model.matrices import Matrix
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.scheduler import Scheduler
from engines.llmeng.settings import Settings, StartError
from engines.llmeng.support import check_features

USUAL = Settings(model="m", device="cpu", dummy_weights=True, max_context=512, max_running=3)
KINDS = [
    {"quantization": "awq"},
    {"kv_cache": "int2"},
    {"quantization": "awq", "kv_cache": "int4"},
    {"quantization": "fp8", "kv_cache": "fp8"},
]
STORED = {None: torch.float32, "fp8": torch.float8_e4m3fn, "awq": torch.int32, "int4": torch.int32, "int2": torch.int32}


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
    assert settings.prefix_cache == (kind.get("kv_cache") not in ("int4", "int2"))
    assert runner.cache.kv.dtype == STORED[kind.get("kv_cache")]
    assert runner.weights.layers[0].down.values.dtype == STORED[kind.get("quantization")]
    prompts = [torch.randint(256, (size,)).tolist() for size in (125, 90, 92)]
    alone, _ = run(runner, replace(settings, max_running=1), prompts, 320)
    crowded, preemptions = run(runner, replace(settings, max_batch_tokens=75), prompts, 320)
    assert preemptions
    for ours, expected in zip(crowded, alone, strict=True):
        assert [token.id for token in ours] == [token.id for token in expected]
        assert [t.logprobs.chosen for t in ours] == pytest.approx([t.logprobs.chosen for t in expected], abs=0.02)


@pytest.fixture
def tokens_on_an_h100(config_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80_560 * 2**20, 81_080 * 2**20))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))

    def count(sizes, **changes):
        asked = Settings(model="m", **changes)
        config = as_served(asked, config_of(**sizes, kv_heads=8, head_dim=128, vocab=151_936, max_positions=40_960))
        settings = resolve(asked, config)
        return count_blocks(settings, [config]) * cache_format(settings, config).block_size

    return count


def test_smaller_formats_leave_room_for_more_tokens(tokens_on_an_h100):
    qwen3_8b = {"layers": 36, "hidden": 4096, "mlp": 12288, "heads": 32}
    usual = tokens_on_an_h100(qwen3_8b)
    assert 3 < tokens_on_an_h100(qwen3_8b, kv_cache="int4") / usual < 16 / 4.75
    assert tokens_on_an_h100(qwen3_8b, kv_cache="fp8") / usual == pytest.approx(2, abs=0.001)
    saved = 36 * (2 * 40 * 128 + 3 * 12288) * 4096 / (36 * 2 * 8 * 128 * 2)
    assert tokens_on_an_h100(qwen3_8b, quantization="fp8") - usual == pytest.approx(saved, rel=0.03)


def test_the_whole_context_of_qwen3_32b_fits_beside_its_weights(tokens_on_an_h100):
    assert tokens_on_an_h100({"layers": 64, "hidden": 5120, "mlp": 25600, "heads": 64}) >= 40_960


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": "awq", "dummy_weights": False}, "not an AWQ checkpoint"),
        ({"quantization": "awq", "tensor_parallel": 2}, "whole groups"),
        ({"kv_cache": "int4", "megakernel": "on"}, "megakernel"),
        ({"kv_cache": "int4", "speculative": "ngram:3"}, "speculative"),
    ],
)
def test_what_does_not_work_is_refused(changes, message, config_of):
    with pytest.raises(StartError, match=message):
        check_features(replace(USUAL, **changes), config_of())


def test_a_quantized_checkpoint_is_not_quantized_again(config_of):
    with pytest.raises(StartError, match="already quantized, with awq; leave out --quantization fp8"):
        check_features(replace(USUAL, quantization="fp8"), config_of(quantization=Quantization("awq", 32)))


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
        layout = cache_format(replace(settings, dtype="float32"), config)
        reference.ops.attention = Attention(layout)
        reference.cache = cache = layout.allocate(runner.cache.blocks, "cpu")
    for ours, theirs in zip(*([each.weights, *each.weights.layers] for each in (runner, reference)), strict=True):
        for name, tensor in vars(ours).items():
            if isinstance(tensor, torch.Tensor | Matrix):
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
