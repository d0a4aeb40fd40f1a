"""Penalties, biases and grammars: against their definitions, and however the sequences are scheduled."""

import json
import threading
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.batch import Constraints
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.loop import make_engine
from engines.llmeng.messages import Generate, Rules, Sampling
from engines.llmeng.model.constraints import Constrainer
from engines.llmeng.scheduling.blocks import BlockPool
from engines.llmeng.scheduling.grammars import COMPILING_THREADS, Grammars
from engines.llmeng.scheduling.guide import Guide
from engines.llmeng.settings import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
END = 256
DIGITS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 9, "maxItems": 9}


@pytest.fixture
def constrainer():
    if DEVICE == "cpu":
        return Constrainer()
    from engines.llmeng.cuda.constraints import CudaConstrainer

    return CudaConstrainer()


@pytest.fixture
def config(make_config, one_thread):
    return replace(make_config(), eos_ids=(END,))


@pytest.fixture
def grammars(config, byte_tokenizer, tmp_path):
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    return Grammars(tmp_path, config)


def digits_rule():
    from llguidance import LLMatcher

    return Rules(grammar=LLMatcher.grammar_from_json_schema(DIGITS, {"whitespace_flexible": False}))


def load(config, **changes):
    asked = Settings(model="", device="cpu", dummy_weights=True, max_context=64, prefix_cache=False, **changes)
    settings, (runner,) = load_runners(asked, config, Path())
    runner.overlaps = True  # as on a GPU, where the next step is planned before the last one's tokens are known
    return settings, runner


@pytest.mark.parametrize("guessed", [0, 3])
def test_logits_change_as_in_transformers_and_by_openais_formula(constrainer, guessed):
    from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

    torch.manual_seed(0)
    prompt, output, logits = [1, 2, 2, 3], [3, 4, 4, 4, 5], torch.randn(2, 40)
    guide = Guide(Generate(0, prompt, 9, Sampling(0.7), rules=Rules(0.3, 0.2, 1.4, 0.02, {4: 3.0, 9: -1.0})))
    for token in output[: 5 - guessed]:
        guide.add(token)
    guide.constraints(0, [7, 3, 7])  # Wrong guesses leave no trace.
    constrained = logits.to(DEVICE, copy=True)
    constrainer.apply(constrained, Constraints(guide.constraints(1 - guessed, output[5 - guessed :])[-1:]))
    plain, changed = constrained.cpu()

    ids, counts = torch.tensor([prompt + output]), torch.bincount(torch.tensor(output), minlength=40)
    expected = logits[1:].index_add(1, torch.tensor([4, 9]), torch.tensor([[3.0, -1.0]]))
    expected = RepetitionPenaltyLogitsProcessor(1.4)(ids, expected) - 0.2 * counts - 0.3 * (counts > 0)
    expected = MinPLogitsWarper(0.02)(ids, expected / 0.7)[0] * 0.7
    assert torch.equal(plain, logits[0])
    assert 5 < expected.isfinite().sum() < 35
    assert torch.allclose(changed, expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["ahead", "preempted", "ngram:3", "draft:3:itself"])
def test_rules_give_the_same_output_however_they_are_scheduled(mode, config, grammars, generate, byte_tokenizer):
    rules = [None, digits_rule(), Rules(0, 2, 1.2), Rules(logit_bias={7: 100}), None]
    requests = [
        Generate(n, [n, 8, 9] * 9, 24, Sampling(seed=n), stop_ids=(END,) * (n == 1), rules=each)
        for n, each in enumerate(rules)
    ]
    (settings, runner), draft = load(config), None

    def run(settings, blocks, every=0, requests=requests):
        outputs, stats = generate(runner, settings, requests, blocks, 16, every, draft, grammars)
        return [[token.id for token in tokens] for tokens in outputs], stats

    runner.overlaps = False
    alone, _ = run(replace(settings, max_running=1), 4)
    plain, digits, varied, biased, _ = alone
    assert (len(json.loads(byte_tokenizer.decode(digits))), digits[-1]) == (9, END)
    assert len(set(varied)) > len(set(plain))
    assert biased == [7] * 24

    runner.overlaps, guessing = True, ":" in mode
    if guessing:
        settings = replace(settings, speculative=mode)
    if settings.draft_model:
        _, draft = load(config)
        draft.draft_for(runner)
    together, stats = run(settings, 8 if mode == "preempted" else 30, every=2)
    assert together == alone
    assert (stats.preemptions > 0, stats.draft_tokens > 0) == (mode == "preempted", guessing)
    if mode == "ngram:3":
        assert run(settings, 30, requests=requests[1:2])[1].accepted_tokens > 0


def test_the_next_forward_pass_starts_before_a_grammar_has_the_last_token(config, grammars):
    (settings, runner), events = load(config), []
    launch, masks = runner.launch, grammars.masks

    def noted(batch):
        wait = launch(batch)
        events.append("forward")
        return lambda: events.append("token") or wait()

    runner.launch, grammars.masks = noted, lambda matchers: events.append("mask") or masks(matchers)
    engine = make_engine(settings, BlockPool(4, 16), runner, grammars=grammars)
    engine.scheduler.add(Generate(0, [1], 3, rules=digits_rule()))
    while not engine.idle:
        engine.step()
    assert events == ["forward", "mask", *["forward", "token", "mask"] * 2, "token"]


def test_others_go_on_while_a_grammar_compiles(config, grammars):
    (settings, runner), compiled, rules = load(config), [Future(), Future()], digits_rule()
    matcher, futures = grammars.compile(rules.grammar).result(), iter(compiled)
    grammars.compile = lambda _: next(futures)
    engine = make_engine(settings, BlockPool(4, 16), runner, grammars=grammars)
    for request, own in enumerate([rules, rules, None]):
        engine.scheduler.add(Generate(request, [1], 2, rules=own))
    assert [token.request for _ in range(5) for token in engine.step()] == [2, 2]
    engine.scheduler.abort(0)
    assert compiled[0].cancelled()
    compiled[1].set_result(matcher)
    assert [token.request for _ in range(5) for token in engine.step()] == [1, 1]
    assert engine.idle


def test_a_grammar_does_not_wait_for_all_the_choices_of_a_slow_one(grammars, monkeypatch):
    may_end = threading.Semaphore(0)
    monkeypatch.setattr(grammars, "_compile", lambda grammar: grammar == "quick" or may_end.acquire(timeout=20))
    slow = [grammars.compile("slow") for _ in range(COMPILING_THREADS + 9)]
    quick = grammars.compile("quick")
    assert slow.pop().cancel()
    may_end.release(2)
    try:
        assert quick.result(timeout=10)
    finally:
        may_end.release(len(slow))
    assert all(each.result(timeout=10) for each in slow)


def test_no_two_sequences_share_a_lexer(config, grammars, monkeypatch):
    """Copies of a matcher would, and would then compute their masks one after another."""
    settings, runner = load(config)
    made, masked, make, masks = [], set(), grammars._compile, grammars.masks
    monkeypatch.setattr(grammars, "_compile", lambda grammar: made.append(matcher := make(grammar)) or matcher)
    monkeypatch.setattr(grammars, "masks", lambda asked: masked.update(each for each, _ in asked) or masks(asked))
    engine = make_engine(settings, BlockPool(4, 16), runner, grammars=grammars)
    for request in range(3):
        engine.scheduler.add(Generate(request, [1], 2, rules=digits_rule()))
    while not engine.idle:
        engine.step()
    assert len(masked) == 3 and masked == set(made)
