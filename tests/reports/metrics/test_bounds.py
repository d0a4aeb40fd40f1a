import pytest
from msgspec import structs
from pytest import approx

from harness.host.model_size import model_facts, weight_bytes
from reports.store.records import ModelFacts

MODEL = ModelFacts(active_parameters=10**9, kv_values_per_token=10**5, attention_width=10**4, dtype="bfloat16")
PRODUCTS, ATTENTION = 4 * 2e9 * 199, 4 * 4e4 * (99 * 150 + 5000)


@pytest.fixture
def shares(make):
    def measure(settings=None, gpu="NVIDIA L4", requests=4, **facts):
        server = {"hardware": f"1 x {gpu}", "model": structs.replace(MODEL, **facts)}
        rows = [make.row(0, ttft=0.01, gap=0.01, tokens=100)] * requests
        metrics = make.cell(rows, server=server, settings=settings or {}).metrics
        return metrics.bandwidth_share, metrics.compute_share

    return measure


def traffic(weight_bytes, cache_bytes, requests=4):
    return 99 * (weight_bytes + requests * 150 * 1e5 * cache_bytes) / 300e9


@pytest.mark.parametrize(
    ("settings", "facts", "weight", "cache", "operations"),
    [
        ({}, {}, 2, 2, PRODUCTS + ATTENTION),
        ({"kv_cache": "bf16", "quantization": "none"}, {}, 2, 2, PRODUCTS + ATTENTION),
        ({"quantization": "fp8"}, {}, 1, 2, PRODUCTS / 2 + ATTENTION),
        ({"kv_cache": "fp8_e4m3"}, {"quantization": "fp8", "weight_bits": 8}, 1, 1, (PRODUCTS + ATTENTION) / 2),
        ({"quantization": "awq", "kv_cache": "int2"}, {}, 0.5, 0.25, PRODUCTS + ATTENTION),
        ({"kv_cache": "int4"}, {"quantization": "gptq", "weight_bits": 4}, 0.5, 0.5, PRODUCTS + ATTENTION),
    ],
)
def test_each_format_has_its_own_bytes_and_peak(shares, settings, facts, weight, cache, operations):
    assert shares(settings, **facts) == approx((traffic(weight * 1e9, cache), operations / 121e12))


def test_the_head_stays_in_16_bits_and_an_a100_has_no_fp8_arithmetic(shares):
    assert shares({"quantization": "fp8"}, head_parameters=10**8)[0] == approx(traffic(1.1e9, 2))
    assert shares({"quantization": "fp8"}, "NVIDIA A100-SXM4-80GB")[1] == approx((PRODUCTS + ATTENTION) / 312e12)


def test_a_batch_reads_more_experts_than_one_request(shares):
    experts = {"parameters": 2 * 10**9, "active_parameters": 5 * 10**8}
    counted = experts | {"expert_parameters": 16 * 10**8, "experts": 8, "experts_per_token": 1}
    assert shares(requests=2, **counted)[0] == approx(traffic(2 * (3e8 + 16e8 * (1 - (7 / 8) ** 2)), 2, 2))
    assert shares(requests=1, **counted)[0] == shares(requests=1, **experts)[0] == approx(traffic(1e9, 2, 1))
    assert shares(requests=2, **experts)[0] is None  # an older run, which did not count them


def test_what_is_not_known_has_no_share(shares):
    for settings in ({"quantization": "bnb"}, {"speculative": "ngram"}, {"data_parallel": 2}, {"gguf": "m.gguf"}):
        assert shares(settings) == (None, None)
    assert shares(quantization="bitsandbytes") == shares(gpu="NVIDIA L4 MIG") == (None, None)
    assert shares({"kv_cache": "q5_0"})[0] is None


@pytest.mark.parametrize(
    ("packing", "bits"),
    [
        ({"quant_method": "fp8"}, 8),
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 4}}}}, 4),
        ({"config_groups": {"a": {"weights": {"num_bits": 4}}, "b": {"weights": {"num_bits": 8}}}}, None),
        ({"quant_method": "bitsandbytes"}, None),
    ],
)
def test_a_quantized_checkpoint_is_counted_but_not_as_16_bits(packing, bits):
    config = {"model_type": "llama", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"intermediate_size": 16, "vocab_size": 10}
    facts = model_facts(config | {"quantization_config": packing}, None)
    assert (facts.weight_bits, facts.parameters) == (bits, model_facts(config, None).parameters)
    assert weight_bytes(facts, {}) is None
