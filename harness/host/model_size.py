"""A model's size, worked out from its config."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from reports.store.records import ModelFacts

COUNTED = {"llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral"}
"""Architectures that the formulas below describe. For others, no size is better than a wrong one."""

RECURRENT_KEY = re.compile(r"linear_(attn|conv|num)_|mamba_|ssm_|state_size")
"""Keys of a config that describe linear attention or a state-space layer."""

RESIZES = re.compile(
    r"-q|-ngl|-ot|-n?cmoe|--(n-)?cpu-moe|--(n-)?gpu-layers|--override-tensor|--model-format|--load-format|--config"
    r"|--hf-(overrides|config-path)|--json-model-override-args|--quant(ization|ize)[\w.-]*|--torchao-config"
    r"|--modelopt-quant|--kt-[\w-]+|--cpu-offload-[\w-]+|--offload-[\w-]+"
)
"""Engines' flags that quantize the weights, keep some off the device, or change the model's shape."""


def model_facts(config: Mapping[str, Any], revision: str | None) -> ModelFacts:
    text = config.get("text_config") or config
    context = text.get("max_position_embeddings")
    packing = config.get("quantization_config") or text.get("quantization_config")
    facts = ModelFacts(
        revision=revision,
        quantization=str(packing.get("quant_method")) if isinstance(packing, dict) else "none",
        model_type=kind if isinstance(kind := config.get("model_type"), str) else None,
        recurrent=any(map(RECURRENT_KEY.match, text)),
        context=context if isinstance(context, int) and not stretched(text) else None,
        weight_bits=weight_bits(packing) if isinstance(packing, dict) else None,
        dtype=text.get("dtype") or text.get("torch_dtype"),
    )
    if config.get("model_type") not in COUNTED:
        return facts
    try:
        return structs.replace(facts, **sizes(config))
    except (KeyError, TypeError, ZeroDivisionError):
        return facts


def weight_bits(packing: Mapping[str, Any]) -> int | None:
    """From a checkpoint's `quantization_config`. None if it does not say, or has several widths."""
    if packing.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return 8
    try:
        groups = packing.get("config_groups") or {}  # compressed-tensors and ModelOpt
        (bits,) = {group["weights"]["num_bits"] for group in groups.values()} or {packing["bits"]}
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return bits if type(bits) is int and bits > 0 else None


def stretched(config: Mapping[str, Any]) -> bool:
    """With these kinds of rotary scaling, engines allow more positions than the config states."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic")


def sizes(config: Mapping[str, Any]) -> dict[str, int]:
    """Norms and biases are left out: they are under 0.1% of any model."""
    hidden, layers, heads = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    kv_heads = config.get("num_key_value_heads") or heads
    attention = 2 * hidden * head * (heads + kv_heads)
    experts = config.get("num_experts") or config.get("num_local_experts") or 0
    mlp = 3 * hidden * (config.get("moe_intermediate_size") or config["intermediate_size"])
    router = hidden * experts
    embedding = hidden * config["vocab_size"]
    chosen = config.get("num_experts_per_tok", 1)
    routed = {"expert_parameters": layers * mlp * experts, "experts": experts, "experts_per_token": chosen}
    attending = {"kv_values_per_token": 2 * layers * kv_heads * head, "attention_width": layers * heads * head}
    return {
        **(routed if experts else {}),
        "parameters": layers * (attention + router + mlp * max(experts, 1))
        + embedding * (1 if config.get("tie_word_embeddings") else 2),
        "active_parameters": layers * (attention + router + mlp * chosen) + embedding,
        "head_parameters": embedding,
        **({} if slides(config) else attending),
    }


def slides(config: Mapping[str, Any]) -> bool:
    """With a sliding window, the cost of attention does not grow with the context as the formulas assume."""
    if config["model_type"] in ("mistral", "mixtral"):
        return bool(config.get("sliding_window", config["model_type"] == "mistral"))
    return bool(config.get("use_sliding_window"))


def weight_bytes(facts: ModelFacts, settings: Mapping[str, Any]) -> int | None:
    """The least memory that the weights take; None where that is not known."""
    flags = (str(word).partition("=")[0].replace("_", "-") for word in settings.get("args", ()))
    resized = settings.get("quantization", "none") != "none" or "gguf" in settings or any(map(RESIZES.fullmatch, flags))
    if facts.parameters is None or resized or facts.quantization not in (None, "none"):
        return None
    return facts.parameters * (4 if settings.get("dtype") == "float32" else 2)
