"""The models that carry real weights through a GPU's kernels must compute what their source does."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig

from benchmarks.llmeng_widen import as_mixture, widen


@pytest.mark.parametrize("mixture", [False, True])
def test_a_widened_model_has_the_same_logits(mixture, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 32}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, initializer_range=0.2, rms_norm_eps=0.01, **sizes)
    source = AutoModelForCausalLM.from_config(config)
    raw, tensors = widen(config.to_dict(), source.state_dict())
    if mixture:
        raw, tensors = as_mixture(raw, tensors)
    AutoConfig.for_model(**raw).save_pretrained(tmp_path)
    torch.save({name: each.contiguous() for name, each in tensors.items()}, tmp_path / "pytorch_model.bin")
    tokens = torch.randint(50, (1, 40))
    with torch.no_grad():
        expected, wide = source(tokens).logits, AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits
    torch.testing.assert_close(wide, expected, atol=1e-3, rtol=1e-3)
