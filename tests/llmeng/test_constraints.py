"""Penalties, biases and grammars: against their definitions, and however the sequences are scheduled."""

import json
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engines.llmeng.batch import Chunk
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Rules, Sampling
from engines.llmeng.model.constraints import constrain
from engines.llmeng.scheduling.guide import Grammars, Guide
from engines.llmeng.settings import Settings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
END = 256
DIGITS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 9, "maxItems": 9}


def test_logits_change_as_in_transformers_and_by_openais_formula():
    from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

    torch.manual_seed(0)
    prompt, output, logits = [1, 2, 2, 3], [3, 4, 4, 4, 5], torch.randn(2, 40)
    guide = Guide(Rules(0.3, 0.2, 1.4, 0.02, {4: 3.0, 9: -1.0}), prompt, None)
    for token in output:
        guide.add(token)
    batch = [Chunk([0], 9, [0], 0, Sampling()), Chunk([0], 9, [1], 1, Sampling(0.7), constraint=guide.constraint())]
    plain, changed = constrain(logits.to(DEVICE), batch).cpu()

    ids, counts = torch.tensor([prompt + output]), torch.bincount(torch.tensor(output), minlength=40)
    expected = logits[1:].index_add(1, torch.tensor([4, 9]), torch.tensor([[3.0, -1.0]]))
    expected = RepetitionPenaltyLogitsProcessor(1.4)(ids, expected) - 0.2 * counts - 0.3 * (counts > 0)
    expected = MinPLogitsWarper(0.02)(ids, expected / 0.7)[0] * 0.7
    assert torch.equal(plain, logits[0])
    assert 5 < expected.isfinite().sum() < 35
    assert torch.allclose(changed, expected, atol=1e-6)
    assert constrain(logits, batch[:1]) is None


@pytest.mark.parametrize("mode", ["ahead", "preempted", "speculating"])
def test_rules_give_the_same_output_however_they_are_scheduled(mode, make_config, generate, byte_tokenizer, tmp_path):
    from llguidance import LLMatcher

    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = replace(make_config(), eos_ids=(END,))
    grammar = LLMatcher.grammar_from_json_schema(DIGITS, {"whitespace_flexible": False})
    rules = [None, Rules(grammar=grammar), Rules(frequency_penalty=2), Rules(logit_bias={7: 100}), None]
    requests = [
        Generate(n, [n, 8, 9] * 9, 24, Sampling(seed=n), stop_ids=(END,) * (n == 1), rules=each)
        for n, each in enumerate(rules)
    ]
    asked = Settings(model="", device="cpu", dummy_weights=True, max_context=64, prefix_cache=False)
    settings, (runner,) = load_runners(asked, config, Path())

    def run(settings, blocks, every=0):
        outputs, stats = generate(runner, settings, requests, blocks, 16, every, grammars=Grammars(tmp_path, config))
        return [[token.id for token in tokens] for tokens in outputs], stats

    alone, _ = run(replace(settings, max_running=1), 4)
    plain, digits, varied, biased, _ = alone
    assert (len(json.loads(byte_tokenizer.decode(digits))), digits[-1]) == (9, END)
    assert len(set(varied)) > len(set(plain))
    assert biased == [7] * 24

    runner.overlaps = True  # as on a GPU, where the next step is planned before the last one's tokens are known
    if mode == "speculating":
        settings = replace(settings, speculative="ngram:3")
    together, stats = run(settings, 8 if mode == "preempted" else 30, every=2)
    assert together == alone
    assert (stats.preemptions > 0, stats.draft_tokens > 0) == (mode == "preempted", mode == "speculating")
