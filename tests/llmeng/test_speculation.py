"""Guessing changes the number of steps, and nothing else."""

import itertools
import json
from array import array
from collections import Counter
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from scipy.stats import chisquare

from engines.llmeng.api.text import load_tokenizer
from engines.llmeng.config import find_model, read_config
from engines.llmeng.loading.formats import reference_ops
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Sampling, Unframer, frame
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.checkpoint import random_source
from engines.llmeng.model.inputs import as_rows
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.runner import Runner
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.settings import Settings, StartError, parse_flags
from engines.llmeng.speculation.ngram import continuation
from engines.llmeng.speculation.payoff import Payoff
from engines.llmeng.speculation.speculator import Speculator
from engines.llmeng.speculation.ssd.messages import Ask
from engines.llmeng.speculation.ssd.outcomes import SPARE_BLOCKS, Outcomes

BLOCK, VOCAB = 4, 5
DRAFT, SSD = "draft:3:model", "ssd:3:model"


@pytest.fixture
def run(make_config, generate, one_thread):
    """Requests through a tiny model. Its draft is the same model, with noise added to the head."""
    config = make_config(vocab=VOCAB, layers=1)

    def runner(settings, blocks, noise=0.0):
        plain, layout = (
            WeightFormat(torch.float32, "cpu"),
            CacheFormat(config, BLOCK, settings.max_running, torch.float32),
        )
        weights = build_weights(config, Reader(random_source("cpu"), plain), 64)
        weights.head += noise * torch.randn(weights.head.shape, generator=torch.Generator().manual_seed(1))
        cache = layout.allocate(blocks, "cpu")
        cache.kv.fill_(torch.nan)
        made = Runner(reference_ops(plain, layout), weights, cache)
        launch = made.launch

        def within_limits(batch):
            assert len(as_rows(batch)) <= settings.max_rows
            assert sum(len(chunk.tokens) for chunk in as_rows(batch)) <= settings.max_batch_tokens
            return launch(batch)

        made.launch, made.overlaps = within_limits, True
        return made

    def run(requests, speculative, blocks=200, noise=0.1, **changes):
        usual = {"max_running": 8, "max_batch_tokens": 256, "max_context": 64}
        settings = Settings(model="", speculative=speculative, **usual | changes)
        model, draft = runner(settings, blocks), None
        if settings.draft_is_separate:
            draft = partial(in_turn, Outcomes(runner(settings, blocks + SPARE_BLOCKS, noise), settings))
        elif settings.draft_model:
            draft = runner(settings, blocks, noise)
            draft.draft_for(model)
        return generate(model, settings, requests, blocks, BLOCK, arrive_every=1, draft=draft)

    return run


def in_turn(outcomes, ask):
    """As the draft's process does, but in this one."""
    (ask,) = Unframer(Ask).feed(frame(ask))
    outcomes.prepare(ask, answer := outcomes.answer(ask))
    return answer


def ids(outputs):
    return [[token.id for token in tokens] for tokens in outputs]


@pytest.mark.parametrize("speculative", ["ngram:5", DRAFT, SSD])
@pytest.mark.parametrize("changes", [{}, {"blocks": 14}, {"max_batch_tokens": 8}], ids=str)
def test_output_is_unchanged(run, make_requests, speculative, changes):
    requests = make_requests([(9, 20), (1, 30), (17, 2), (6, 25), (12, 21), (5, 30), (14, 9)], VOCAB)
    requests[3].sampling = Sampling(0.9, top_k=3, seed=7, logprobs=1)
    requests[4].prompt[:8] = requests[0].prompt[:8]
    requests[5] = replace(requests[5], stop_ids=(0, 1, 2), min_tokens=11, sampling=Sampling(1.0, seed=3))
    requests[6] = replace(requests[6], sampling=Sampling(logprobs=0), score_prompt=True)
    expected, _ = run(requests, "none")
    outputs, stats = run(requests, speculative, **changes)
    assert ids(outputs) == ids(expected)
    assert [tokens[-1].finish_reason for tokens in outputs] == [*["length"] * 5, "stop", "length"]
    assert [t.logprobs.chosen for t in outputs[3]] == pytest.approx([t.logprobs.chosen for t in expected[3]], abs=1e-4)
    assert len(outputs[6][0].prompt_logprobs) == 13
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert (stats.preemptions > 0, stats.cache_usage) == ("blocks" in changes, 0)


@pytest.mark.parametrize("speculative", [DRAFT, SSD])
@pytest.mark.parametrize("changes", [{}, {"blocks": 14}, {"max_batch_tokens": 8}], ids=str)
def test_a_model_accepts_all_of_its_own_guesses(run, make_requests, speculative, changes):
    """So the draft's cache has no gaps, and it draws as the model does."""
    requests = make_requests([(9, 30), (1, 30), (17, 20), (12, 21)], VOCAB)
    requests[1].sampling = Sampling(1.0, seed=1)
    requests[3].prompt[:8] = requests[0].prompt[:8]
    _, stats = run(requests, speculative, noise=0, **changes)
    assert stats.accepted_tokens == stats.draft_tokens > 30
    assert (stats.prepared_rounds > stats.draft_rounds / 2) == (speculative == SSD)


@pytest.mark.parametrize("temperature", [0, 1])
def test_prepared_guesses_are_those_that_the_draft_would_have_made(run, temperature):
    requests = [Generate(0, [1, 2, 3], 55, Sampling(temperature, seed=5))]
    (_, usual), (_, separate) = run(requests, DRAFT, noise=0.2), run(requests, SSD, noise=0.2)
    assert 10 < separate.accepted_tokens < separate.draft_tokens - 10
    assert separate.accepted_tokens - usual.accepted_tokens in (0, 1)  # Planned ahead, the last step guesses less.
    assert separate.draft_rounds / 2 < separate.prepared_rounds < separate.draft_rounds


def test_a_draft_catches_up_after_steps_without_guesses(run, make_requests, monkeypatch):
    turns = itertools.cycle([True] * 2 + [False] * 3 + [True] + [False] * 6)
    requests = make_requests([(9, 50), (1, 40), (17, 45), (12, 31)], VOCAB)
    requests[3].prompt[:8] = requests[0].prompt[:8]
    expected, _ = run(requests, "none")
    monkeypatch.setattr(Speculator, "_pays", lambda *_: next(turns))
    outputs, stats = run(requests, DRAFT, noise=0, max_batch_tokens=20)
    assert ids(outputs) == ids(expected)
    assert 100 > stats.accepted_tokens == stats.draft_tokens > 30


@pytest.mark.parametrize("rate", [0, 0.6, 1])
def test_forced_acceptance_keeps_that_share_of_the_guesses(run, make_requests, rate):
    outputs, stats = run(make_requests([(9, 50), (3, 40)], VOCAB), DRAFT, noise=9, forced_acceptance=rate)
    assert [len(tokens) for tokens in outputs] == [50, 40]
    assert stats.draft_tokens > 50
    assert stats.accepted_tokens == pytest.approx(rate * stats.draft_tokens, abs=1.01)


def test_guessing_stops_while_it_is_a_loss_and_only_for_such_batches():
    payoff = Payoff()

    def share_guessing(sequences, accepted, cost):
        ways = []
        for _ in range(3000):
            ways.append(guessing := payoff.favours_guessing(sequences))
            payoff.record(sequences, guessing, guessing * accepted * sequences, cost if guessing else 1.0)
        return sum(ways) / len(ways)

    assert share_guessing(1, accepted=1, cost=1.5) > 0.98
    assert share_guessing(64, accepted=1, cost=2.5) < 0.04
    assert share_guessing(1, accepted=0, cost=1.5) < 0.04
    assert share_guessing(1, accepted=1, cost=1.5) > 0.6


@pytest.mark.parametrize("speculative", ["ngram:2", DRAFT])
def test_sampling_keeps_the_distribution(run, speculative):
    """The second and third tokens, the first that a guess can touch, against their exact joint distribution."""
    prompt, count = [a for b in range(VOCAB) for c in range(b, VOCAB) for a in (b, c)][:23], 500
    paths = [(a, b, c) for a in range(VOCAB) for b in range(VOCAB) for c in range(VOCAB)]
    scoring = [
        Generate(n, [*prompt, *path], 1, Sampling(logprobs=0), score_prompt=True) for n, path in enumerate(paths)
    ]
    exact = Counter()
    for path, (token,) in zip(paths, run(scoring, "none")[0], strict=True):
        exact[path[1:]] += count * torch.tensor(sum(each.chosen for each in token.prompt_logprobs[-3:])).exp().item()

    outputs, stats = run([Generate(n, prompt, 4, Sampling(1.0, seed=n)) for n in range(count)], speculative)
    seen = Counter(tuple(tokens[1:3]) for tokens in ids(outputs))
    assert 50 < stats.accepted_tokens < stats.draft_tokens - 50
    assert chisquare([seen[pair] for pair in exact], list(exact.values()), sum_check=False).pvalue > 1e-3


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 9, 2, 3, 8, 1, 2, 3], [4, 5, 9]),  # the longest match
        ([1, 2, 7, 1, 2, 8, 9, 1, 2], [8, 9, 1]),  # the latest
        ([5, 6, 5, 6], [5, 6, 5]),
        ([256, 512, 0, 9, 1, 2], []),  # the same bytes, across the tokens' edges
    ],
)
def test_ngram_guesses(tokens, expected):
    assert continuation(array("i", tokens), 3) == expected


@pytest.mark.slow
def test_smollm2_drafts_for_its_larger_sibling(smollm2, generate):
    try:
        folder = find_model("HuggingFaceTB/SmolLM2-360M-Instruct", with_weights=True)
    except StartError as error:
        pytest.skip(str(error))
    asked = Settings(model="", device="cpu", max_context=64, memory_fraction=0.9, speculative=f"draft:3:{smollm2}")
    settings, (runner, draft) = load_runners(asked, read_config(folder), folder)
    requests = [Generate(0, load_tokenizer(folder).encode("The days of the week are Monday,").ids, 12)]
    expected, _ = generate(runner, replace(settings, speculative="none"), requests, 4, 16)
    outputs, stats = generate(runner, settings, requests, 4, 16, draft=draft)
    assert ids(outputs) == ids(expected)
    assert stats.accepted_tokens > stats.draft_tokens / 2


@pytest.mark.parametrize("text", ["ngram:0", "ngram:17", "ngram:2:model", "draft:3", "ssd:3", "eagle:3:model"])
def test_other_methods_are_refused(text):
    with pytest.raises(StartError, match="draft:TOKENS:MODEL"):
        parse_flags(["--model", "m", "--speculative", text])


def test_a_draft_with_another_vocabulary_is_refused(make_config, tmp_path):
    sizes = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = {"model_type": "llama", "num_attention_heads": 1, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | sizes))
    with pytest.raises(StartError, match="vocabulary of 9"):
        load_runners(Settings(model="", device="cpu", speculative=f"draft:3:{tmp_path}"), make_config(), tmp_path)
