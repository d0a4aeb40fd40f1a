"""Qwen3.5's config.json."""

from typing import Any

from engines.llmeng.settings import StartError


def hybrid_fields(raw: dict[str, Any], rope: dict[str, Any]) -> dict[str, Any]:
    """From here on, the number of layers counts the attention layers alone."""
    layers, kinds = raw["num_hidden_layers"], raw.get("layer_types")
    period = kinds.index("full_attention") + 1 if kinds and "full_attention" in kinds else 0
    period = period or raw.get("full_attention_interval", 4)
    pattern = (["linear_attention"] * (period - 1) + ["full_attention"]) * (layers // period)
    if layers % period or (kinds or pattern) != pattern or not raw.get("attn_output_gate", True):
        raise StartError("layer_types must repeat one run of delta-net layers that ends in a gated attention layer")
    if raw.get("output_gate_type", "silu") not in ("silu", "swish") or not raw.get("norm_topk_prob", True):
        raise StartError("output_gate_type must be silu and norm_topk_prob true; use another engine for this model")
    head_dim = raw["head_dim"]
    rotary_dim = int(head_dim * rope.get("partial_rotary_factor", raw.get("partial_rotary_factor", 0.25)))
    if rotary_dim % 2 or rotary_dim > head_dim or raw["linear_num_value_heads"] % raw["linear_num_key_heads"]:
        raise StartError("an even number of channels must rotate, and value heads must be a multiple of key heads")
    return {
        "num_hidden_layers": layers // period,
        "delta": raw | {"run": period - 1, "rotary_dim": rotary_dim},
    }
