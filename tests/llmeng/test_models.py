"""The engine's float32 output on a CPU against transformers'."""

import contextlib
import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from engines.llmeng.api.text import load_tokenizer
from engines.llmeng.config import Experts, read_config
from engines.llmeng.families import FAMILIES
from engines.llmeng.kivi import layout
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Sampling
from engines.llmeng.model.weights import rotary_table
from engines.llmeng.settings import UNQUANTIZED_TOKENS, Settings, StartError
from engines.llmeng.support import check_features

TINY = {
    "vocab_size": 300,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
    "max_position_embeddings": 256,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
DELTA = {
    "num_hidden_layers": 6,
    "full_attention_interval": 3,
    "head_dim": 32,
    "initializer_range": 0.1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
GEMMA = {
    "head_dim": 16,
    "query_pre_attn_scalar": 40,
    "sliding_window": 9,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "initializer_range": 0.1,
}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
VARIANTS = {
    "gemma3": ("gemma3_text", GEMMA),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 40}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "moe-raw-shares": ("qwen3_moe", EXPERTS),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 16}),
    "yarn": ("qwen3", {"head_dim": 32, "max_position_embeddings": 128, "rope_parameters": YARN}),
    "llama3": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e3, "factor": 2.0}}),
}
PLUMBING = {  # of every config in transformers
    "_name_or_path", "architectures", "model_type", "transformers_version", "id2label", "label2id", "problem_type",
    "return_dict", "output_attentions", "output_hidden_states", "is_encoder_decoder", "use_cache", "dtype",
    "chunk_size_feed_forward", "initializer_range", "bos_token_id", "eos_token_id", "pad_token_id",
}  # fmt: skip
PASSAGE = "The river rose in the night, and by morning the lower fields were under water. The farmers met at the mill"
MODES = {
    "alone": {"max_running": 1, "prefix_cache": False},
    "batched": {"prefix_cache": False},
    "chunked": {"max_batch_tokens": 13, "prefix_cache": False},
    "preempted": {"prefix_cache": False},
    "cached": {},
}


def save_tiny(name, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    kind, changes = VARIANTS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **TINY | changes)).eval()
    return scramble_and_save(model, folder)


def scramble_and_save(model, folder):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # A delta net that fades slowly, so that a wrong state shows.
            parameter.data.uniform_(*(-5, -1) if name.endswith("A_log") else (0.5, 1.5))
    model.save_pretrained(folder, max_shard_size="100KB")
    return model


def load(folder, **changes):
    settings = Settings(model="", device="cpu", max_context=128, **changes)
    return load_runners(settings, read_config(folder), folder)[1][0]


@pytest.fixture(scope="module", params=["smollm2", *VARIANTS])
def case(request, tmp_path_factory):
    """Our runner, transformers' model, three prompts that start alike, and its greedy replies to them."""
    from transformers import AutoModelForCausalLM

    if request.param == "smollm2":
        folder = request.getfixturevalue("smollm2")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        passage = load_tokenizer(folder).encode(PASSAGE * 2).ids
    else:
        folder = tmp_path_factory.mktemp("model")
        model = save_tiny(request.param, folder)
        passage = torch.randint(300, (40,)).tolist()
    prompts = [passage[:size] for size in (30, 14, 29)]
    greedy = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": -1, "pad_token_id": 0}
    replies = [  # Without a mask, it would take a token 0 for padding.
        model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, ids.shape[1] :].tolist()
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    ]
    return load(folder), model, prompts, replies


@pytest.mark.parametrize("mode", MODES)
def test_greedy_output_equals_transformers(case, mode, generate):
    runner, _, prompts, replies = case
    if recurrent := runner.cache.recurrent:
        recurrent.states[:, :3] = recurrent.recent[:, :3] = torch.nan
    runner.cache.kv[:, :, :, : 20 * runner.cache.block_size] = torch.nan
    settings = Settings(model="", **{"max_running": 3, "max_batch_tokens": 128} | MODES[mode])
    requests = [Generate(index, prompt, 8) for index, prompt in enumerate(prompts)]
    settings = replace(settings, kept_states=4 if recurrent else 0)
    outputs, stats = generate(runner, settings, requests, 5 if mode == "preempted" else 20, 16, int(mode == "cached"))
    assert [[token.id for token in tokens] for tokens in outputs] == replies
    assert (stats.preemptions > 0, stats.prefix_hits > 0) == (mode == "preempted", mode == "cached")


def test_logprobs_of_prompt_and_output_equal_transformers(case, generate):
    runner, model, (prompt, other, _), (reply, *_) = case
    settings = Settings(model="", max_running=2, max_batch_tokens=20)
    requests = [Generate(0, other, 3), Generate(1, prompt, 3, Sampling(logprobs=2), score_prompt=True)]
    (_, tokens), _ = generate(runner, settings, requests, 20, runner.cache.block_size)
    ours, ids = tokens[0].prompt_logprobs + [token.logprobs for token in tokens], prompt + reply[:3]
    with torch.no_grad():
        expected = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(dim=1)
    assert [each.chosen for each in ours] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    assert [[token for token, _ in each.top] for each in ours] == expected.topk(2).indices.tolist()


def others(value):
    """Values of a config's key that differ from this one. ... stands for leaving it out."""
    yield ...
    if isinstance(value, dict):
        for key, inner in value.items():
            rest = {each: value[each] for each in value if each != key}
            yield from (rest if other is ... else rest | {key: other} for other in others(inner))
    elif isinstance(value, list):
        yield value[1:] + value[:1] or [1]
    elif isinstance(value, str):
        yield "relu"
    else:
        yield not value if isinstance(value, bool) else 2 * (value or 1)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ("moe-raw-shares", "qwen3", "linear")])
def test_a_key_that_the_engine_ignores_changes_nothing_in_transformers(name, tmp_path):
    """Each key that transformers knows for the family is changed, and left out."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def read(stated):
        (tmp_path / "config.json").write_text(json.dumps(stated))
        return read_config(tmp_path)

    def logits(weights):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), dtype=torch.float32).eval()
        model.load_state_dict(weights)
        with torch.no_grad():
            return model(torch.arange(2, 32)[None]).logits

    weights = save_tiny(name, tmp_path).state_dict()
    saved = AutoConfig.from_pretrained(tmp_path).to_dict()
    stated, kind = {key: saved[key] for key in saved if key not in PLUMBING}, {"model_type": saved["model_type"]}
    usual, expected, ignored = read(stated | kind), logits(weights), []
    for changed in list(others(stated))[1:]:
        with contextlib.suppress(StartError):
            if changed != stated and read(changed | kind) == usual:
                ignored.append(key := next(key for key in stated if stated[key] != changed.get(key, ...)))
                assert torch.equal(logits(weights), expected), key
    assert "attention_dropout" in ignored


def test_qwen3_5_moes_published_config_is_read(tmp_path):
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
        "attn_output_gate": True, "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32",
        "num_hidden_layers": 40, "hidden_size": 2048, "num_attention_heads": 16, "vocab_size": 248_320,
        "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "rope_parameters": rope,
        "linear_conv_kernel_dim": 4, "max_position_embeddings": 262_144,
    } | {key: value for key, value in DELTA.items() if key.startswith("linear")}  # fmt: skip
    (path := tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    config = read_config(tmp_path)
    assert (config.layers, config.delta.rotary_dim, config.experts) == (10, 64, Experts(256, 8, True, 512))
    for key, value in {"attn_output_gate": False, "output_gate_type": "sigmoid", "norm_topk_prob": False}.items():
        path.write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text | {key: value}}))
        with pytest.raises(StartError, match=rf"{key}|gated attention"):
            read_config(tmp_path)


def test_every_family_is_compared_with_transformers():
    assert {kind for kind, _ in VARIANTS.values()} == set(FAMILIES)


def test_the_engine_reports_the_window_that_its_quantized_cache_has():
    assert UNQUANTIZED_TOKENS == layout.WINDOW


def test_older_spelling_of_rotary_scaling(tmp_path):
    older = {**TINY, "model_type": "llama", "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}
    (tmp_path / "config.json").write_text(json.dumps(older))
    config = read_config(tmp_path)
    assert (config.rope_type, config.rope_theta, config.rope_scaling) == ("llama3", 5e5, LLAMA3)


@pytest.mark.parametrize(
    "options", [{"beta_fast": 2, "truncate": False}, {"attention_factor": 1.5}, {"mscale": 2, "mscale_all_dim": 1}]
)
def test_yarns_options_and_its_longer_context(tmp_path, options):
    from transformers import AutoConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = YARN | {"original_max_position_embeddings": 200} | options
    (theirs := AutoConfig.for_model("qwen3", **TINY, rope_parameters=rope)).save_pretrained(tmp_path)
    frequencies, length = ROPE_INIT_FUNCTIONS["yarn"](theirs)
    config = read_config(tmp_path)
    assert torch.allclose(rotary_table(config, 2)[1, 64:], frequencies.sin() * length, rtol=1e-5, atol=0)
    assert config.max_positions == 1600


@pytest.mark.parametrize(
    ("stated", "windows"),
    [
        ({"model_type": "mistral"}, (4096,) * 3),
        ({"model_type": "mistral", "sliding_window": None}, ()),
        ({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1}, ()),
        ({"model_type": "qwen3_moe", **EXPERTS, "use_sliding_window": True, "max_window_layers": 2}, (4096,) * 3),
    ],
)
def test_each_family_reads_its_window_as_transformers_does(tmp_path, stated, windows):
    (tmp_path / "config.json").write_text(json.dumps(TINY | stated))
    assert read_config(tmp_path).windows == windows


def save_beside_vision(kind, text, vision, folder, **outer):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = AutoConfig.for_model(kind, text_config=TINY | text, vision_config=vision, **outer)
    torch.manual_seed(0)
    return scramble_and_save(AutoModelForImageTextToText.from_config(config).eval(), folder)


def assert_a_long_prompt_continues_alike(model, folder, generate):
    settings, (runner,) = load_runners(Settings(model="", device="cpu"), read_config(folder), folder)
    prompt = torch.randint(300, (150,)).tolist()
    (tokens,), _ = generate(runner, settings, [Generate(0, prompt, 4, Sampling(logprobs=0))], 16, 16)
    with torch.no_grad():
        best = model(torch.tensor([prompt + [token.id for token in tokens]])).logits[0, 149:-1].log_softmax(1).max(1)
    assert [token.id for token in tokens] == best.indices.tolist()
    assert [token.logprobs.chosen for token in tokens] == pytest.approx(best.values.tolist(), abs=1e-3)


def test_gemma3_as_published(tmp_path, generate):
    """Beside a vision model, with a config in the older spelling that leaves out what has its default."""
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    text = TINY | GEMMA | {"num_hidden_layers": 7}
    del text["sliding_window_pattern"], text["query_pre_attn_scalar"]
    model = save_beside_vision("gemma3", text, vision, tmp_path)
    assert "language_model.model.layers.0.mlp" in (tmp_path / "model.safetensors.index.json").read_text()
    published = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text | {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(published))
    assert read_config(tmp_path).eos_ids == (1, 106)
    assert_a_long_prompt_continues_alike(model, tmp_path, generate)
    with pytest.raises(StartError, match="overflow float16"):
        load(tmp_path, dtype="float16")


def test_qwen3_5_moe_as_published(tmp_path, generate):
    """Beside a vision model, with all experts of a layer in two tensors, and beyond the context that YaRN stretched."""
    text = VARIANTS["qwen3.5-moe"][1] | {"rope_parameters": YARN | {"mrope_section": [2, 1, 1]}}
    model = save_beside_vision("qwen3_5_moe", text, QWEN_VISION, tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert model.state_dict()["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (6, 48, 48)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert_a_long_prompt_continues_alike(model, tmp_path, generate)


def test_qwen3_5_as_published(tmp_path, generate, byte_tokenizer):
    """Beside a vision model, with tied embeddings, and with a prompt longer than one span of the delta net."""
    model = save_beside_vision("qwen3_5", DELTA, QWEN_VISION, tmp_path, tie_word_embeddings=True)
    assert "model.language_model.layers.0.linear_attn.A_log" in (tmp_path / "model.safetensors.index.json").read_text()
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    assert read_config(tmp_path).eos_ids == (256,)
    assert_a_long_prompt_continues_alike(model, tmp_path, generate)

    for changes in ({"speculative": "ngram:3"}, {"tensor_parallel": 2}):
        with pytest.raises(StartError, match=r"not supported together with Qwen3\.5"):
            check_features(Settings(model="", **changes), read_config(tmp_path))
    model.config.text_config.layer_types.reverse()
    model.config.save_pretrained(tmp_path)
    with pytest.raises(StartError, match="layer_types must repeat"):
        read_config(tmp_path)


def test_experts_as_published(tmp_path):
    """The published checkpoints have a tensor for each expert, and an older name for their number."""
    save_tiny("moe", tmp_path)
    assert "model.layers.0.mlp.experts.5.up_proj.weight" in (tmp_path / "model.safetensors.index.json").read_text()
    saved, path = read_config(tmp_path), tmp_path / "config.json"
    path.write_text(path.read_text().replace("num_local_experts", "num_experts"))
    assert read_config(tmp_path) == saved
    for changes in ({"mlp_only_layers": [0]}, {"decoder_sparse_step": 2}, {"num_experts_per_tok": 7}):
        path.write_text(json.dumps({"model_type": "qwen3_moe", **TINY, **EXPERTS, **changes}))
        with pytest.raises(StartError, match=r"mlp_only_layers|every layer must have experts"):
            read_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 4}, "lacks model.layers.3"),
        ({"intermediate_size": 81}, r"gate_proj.weight is \[80, 48\]"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"layer_types": ["sliding_attention"] * 3}, "sets layer_types"),
        ({"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "for each kind of layer"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling beside"),
        ({"final_logit_softcapping": 30, "is_causal": False}, "sets final_logit_softcapping and is_causal"),
        ({"dual_chunk_attention_config": {"chunk_size": 262144}}, "sets dual_chunk_attention_config"),
        ({"rope_parameters": YARN, "original_max_position_embeddings": 32}, "two values of original_max"),
        ({"num_attention_heads": None}, "lacks 'num_attention_heads'"),
        ({"vocab_size": "many"}, "not a valid config"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(tmp_path, changes, message):
    save_tiny("qwen3", tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(StartError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_context": 5000}, "above the model's limit"),
        ({"megakernel": "on"}, "need a CUDA device"),
        ({"chunked_prefill": False, "max_batch_tokens": 64}, "at least --max-context"),
        ({"memory_fraction": 1e-9}, "raise --memory-fraction"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(make_config, tmp_path, changes, message):
    with pytest.raises(StartError, match=message):
        load_runners(Settings(model="", device="cpu", dummy_weights=True, **changes), make_config(), tmp_path)
