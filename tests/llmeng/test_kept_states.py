"""The prefix cache of a model with delta nets."""

import random
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.config import DeltaNet
from engines.llmeng.hybrid.delta import Recurrent
from engines.llmeng.loading import memory
from engines.llmeng.loading.defaults import resolve
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.loop import make_engine
from engines.llmeng.messages import Generate, Sampling
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.settings import Settings

TEXT = random.Random(0).choices(range(300), k=400)


@pytest.fixture(scope="module")
def served(make_config):
    asked = Settings(model="", device="cpu", dummy_weights=True, max_context=256, max_running=4)
    settings, (runner,) = load_runners(asked, make_config(layers=1, delta=DeltaNet(1, 8, 1, 2, 8, 8, 4)), Path())
    assert (settings.prefix_cache, settings.kept_states) == (True, 16)
    runner.weights.layers[0].deltas[0].rates[0] = -0.005  # It fades slowly, so that a wrong state shows.
    return settings, runner


@pytest.fixture
def ask(served):
    """Sends requests to one engine, one after the other, and gives each one's cached tokens and reply."""
    engine = make_engine(served[0], BlockPool(64, 16), served[1])

    def ask(prompt, count=1, **options):
        engine.scheduler.add(Generate(0, prompt, count, **options))
        tokens = []
        while not engine.idle:
            tokens += engine.step()
        return tokens[0].cached_tokens, [token.id for token in tokens]

    ask.reset = engine.scheduler.reset_prefix_cache
    return ask


def test_the_next_turn_resumes_after_the_reply_or_before_the_prompts_last_tokens(ask):
    _, reply = ask(TEXT[:66], 40)
    assert ask(TEXT[:66] + reply + TEXT[200:210])[0] == 96
    assert ask(TEXT[:62] + TEXT[200:230])[0] == 48
    assert ask(TEXT[:66], cache_salt="other")[0] == 0
    assert ask.reset()
    assert ask(TEXT[:66])[0] == 0


def test_a_system_prompt_is_kept_once_two_prompts_have_parted_after_it(ask):
    assert [ask(TEXT[:40] + TEXT[at : at + 50])[0] for at in (100, 200, 300)] == [0, 0, 32]


@pytest.mark.parametrize(
    ("changes", "overlaps"),
    [
        ({}, False),
        ({"kept_states": 1}, True),
        ({"kept_states": 3, "max_batch_tokens": 16}, True),
        ({"chunked_prefill": False}, True),
    ],
    ids=str,
)
def test_the_output_is_that_without_it_under_preemption_too(served, generate, changes, overlaps, monkeypatch):
    settings, runner = served
    draw = random.Random(1)
    prompts = [
        TEXT[: draw.choice([17, 33, 48, 64])] + draw.choices(TEXT, k=draw.choice([0, 1, 15, 30])) for _ in range(10)
    ]
    requests = [Generate(n, prompt, 20, Sampling(logprobs=0)) for n, prompt in enumerate(prompts)]
    expected, _ = generate(runner, replace(settings, prefix_cache=False), requests, 64, 16)
    for tensor in (runner.cache.recurrent.recent, runner.cache.recurrent.states):
        tensor.fill_(torch.nan)
    monkeypatch.setattr(runner, "overlaps", overlaps)
    outputs, stats = generate(runner, replace(settings, **changes), requests, 10, 16, arrive_every=2)
    for ours, theirs in zip(outputs, expected, strict=True):
        assert [token.id for token in ours] == [token.id for token in theirs]
        assert [t.logprobs.chosen for t in ours] == pytest.approx([t.logprobs.chosen for t in theirs], abs=1e-4)
    assert stats.preemptions
    assert stats.prefix_hits


def test_states_take_a_quarter_of_the_cache_and_never_the_last_context(make_config, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (80_560 * 2**20, 81_080 * 2**20))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    sizes = {"layers": 8, "hidden": 4096, "mlp": 12288, "heads": 16, "kv_heads": 4, "head_dim": 256, "vocab": 248_320}
    config = make_config(**sizes, max_positions=2**22, delta=DeltaNet(3, 64, 16, 32, 128, 128, 4))
    without = resolve(Settings(model="", max_context=262_144), config)
    settings, room = memory.with_kept_states(without, config), memory.count_blocks(without, [config])
    assert memory.count_blocks(settings, [config]) == pytest.approx(room * 3 / 4, rel=0.01)
    assert settings.kept_states * Recurrent.size(config, 1, torch.bfloat16) == pytest.approx(room * 2**21 / 4, rel=0.01)
    assert not memory.with_kept_states(replace(without, max_context=64 * room), config).prefix_cache
