"""How the families of models differ, and the keys of config.json that none of them may set."""

from collections.abc import Callable
from typing import Any, NamedTuple

Raw = dict[str, Any]  # a config.json


def _no_layer(raw: Raw, layer: int) -> bool:
    return False


def _every_layer(raw: Raw, layer: int) -> bool:
    return True


def _later_layers(raw: Raw, layer: int) -> bool:
    kinds = raw.get("layer_types")
    return bool(kinds[layer] == "sliding_attention" if kinds else layer >= raw["max_window_layers"])


def _most_layers(raw: Raw, layer: int) -> bool:
    kinds = raw.get("layer_types")
    return bool(kinds[layer] == "sliding_attention" if kinds else (layer + 1) % raw["sliding_window_pattern"])


class Family(NamedTuple):
    """A family is Llama, but for what it sets here."""

    defaults: Raw  # as transformers has them
    honours: tuple[str, ...] = ()  # keys of UNSUPPORTED that this family may set
    slides: Callable[[Raw, int], bool] = _no_layer  # whether a layer heeds `sliding_window`
    activation: tuple[str, str] = ("hidden_act", "silu")  # its key, and the only value served
    qk_norm: bool = False
    qkv_bias: bool = False
    norm_offset: float = 0  # added to a norm's stored weights
    post_norms: bool = False  # on what attention and the MLP give, before it joins the residual
    scales_embedding: bool = False  # by the root of its width
    overflows_float16: bool = False
    experts: bool = False
    delta_net: bool = False


GELU = "gelu_pytorch_tanh"
QWEN_WINDOWS = {"use_sliding_window": False, "sliding_window": 4096}
QWEN2 = QWEN_WINDOWS | {"max_window_layers": 28, "num_key_value_heads": 32}
GEMMA3 = {  # The checkpoints with a vision model state only what differs from these.
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131_072, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    "sliding_window": 4096, "sliding_window_pattern": 6, "tie_word_embeddings": True, "eos_token_id": 1,
}  # fmt: skip
QWEN3_5 = Family({"num_key_value_heads": 4, "head_dim": 256}, qk_norm=True, norm_offset=1, delta_net=True)

FAMILIES = {  # by model_type
    "llama": Family({}),
    "mistral": Family({"sliding_window": 4096, "num_key_value_heads": 8}, slides=_every_layer),
    "qwen2": Family(QWEN2, slides=_later_layers, qkv_bias=True),
    "qwen3": Family(QWEN2 | {"head_dim": 128}, slides=_later_layers, qk_norm=True),
    "qwen3_moe": Family(QWEN_WINDOWS | {"num_key_value_heads": 4}, slides=_every_layer, qk_norm=True, experts=True),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5._replace(
        defaults=QWEN3_5.defaults | {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512},
        honours=("shared_expert_intermediate_size",),
        experts=True,
    ),
    "gemma3_text": Family(
        GEMMA3,
        honours=("query_pre_attn_scalar", "rope_local_base_freq"),
        slides=_most_layers,
        activation=("hidden_activation", GELU),
        qk_norm=True,
        norm_offset=1,
        post_norms=True,
        scales_embedding=True,
        overflows_float16=True,
    ),
}
WITH_VISION = ("qwen3_5", "qwen3_5_moe", "gemma3")
"""Their config.json nests that of a text model, whose type ends in _text."""
OUTER_KEYS = ("eos_token_id", "quantization_config", "dtype", "torch_dtype")

UNSUPPORTED = (
    "attention_bias", "mlp_bias", "mlp_only_layers", "shared_expert_intermediate_size",
    "attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "query_pre_attn_scalar", "attention_multiplier",
    "rope_interleaved", "rope_local_base_freq", "scale_depth", "use_bidirectional_attention",
    "dual_chunk_attention_config", "attention_chunk_size",
)  # fmt: skip
"""Keys that change the arithmetic in ways that the engine lacks, unless they are false, 0 or empty."""
MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale", "scale_emb", "is_causal")
"""The same, unless they are 1 or true."""


def text_model(raw: Raw) -> Raw:
    """Without the vision model, if there is one."""
    nested = raw.get("text_config")
    if raw.get("model_type") not in WITH_VISION:
        return raw
    kind = {"model_type": raw["model_type"] + "_text"}
    if not isinstance(nested, dict):
        return raw | kind
    outer = {key: raw[key] for key in OUTER_KEYS if raw.get(key) is not None}
    tied = raw.get("tie_word_embeddings", FAMILIES[kind["model_type"]].defaults.get("tie_word_embeddings", False))
    return nested | outer | kind | {"tie_word_embeddings": tied}  # The head belongs to the outer model.


def layer_windows(raw: Raw, family: Family) -> list[int]:
    """For each layer, how many tokens a query sees, its own included; 0 for all. Empty if no layer has a window."""
    switched_off = "use_sliding_window" in family.defaults and not raw.get("use_sliding_window")
    window = 0 if switched_off else raw.get("sliding_window", 0)
    windows = [window * family.slides(raw, layer) for layer in range(raw["num_hidden_layers"] if window else 0)]
    return windows if any(windows) else []


def with_one_rope(raw: Raw) -> Raw:
    """Gemma 3's `rope_parameters` for each kind of layer, in its older spelling. Any others are left to be refused."""
    kinds = raw.get("rope_parameters")
    if "rope_local_base_freq" not in FAMILIES[raw["model_type"]].honours or not kinds:
        return raw
    local = {"rope_type": "default", "rope_theta": raw["rope_local_base_freq"]} | (kinds.get("sliding_attention") or {})
    if set(kinds) - {"sliding_attention", "full_attention"} or local["rope_type"] != "default" or len(local) > 2:
        raise ValueError("rope_parameters must be given for each kind of layer, and scale only the full ones")
    full = (kinds.get("full_attention") or {}) | raw.get("rope_scaling", {})
    return raw | {"rope_parameters": full, "rope_local_base_freq": local["rope_theta"]}
