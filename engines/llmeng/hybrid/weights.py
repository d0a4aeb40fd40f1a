"""Qwen3.5's tensors, rearranged so that its attention layers are Qwen3's with a gate."""

import re
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.delta import DeltaLayer
from engines.llmeng.model.matrices import Matrix
from engines.llmeng.model.weights import (
    Projection,
    Reader,
    Weights,
    build_weights,
    projections,
    read_routing,
    rotary_table,
    shared_projections,
)


def delta_projections(config: ModelConfig) -> dict[str, Projection]:
    """By field of `DeltaLayer`."""
    net, hidden, usual = config.delta, config.hidden, projections(config)
    assert net
    inward = {"qkv": net.channels, "b": net.value_heads, "a": net.value_heads}
    values = net.value_heads * net.value_dim
    return {
        "inward": Projection({f"linear_attn.in_proj_{name}": rows for name, rows in inward.items()}, hidden),
        "gate": Projection({"linear_attn.in_proj_z": values}, hidden),
        "out": Projection({"linear_attn.out_proj": hidden}, values),
        "gate_up": usual["gate_up"],
        "down": usual["down"],
    }


def extra_projections(config: ModelConfig) -> list[Projection]:
    """What each attention layer brings beyond Qwen3's: its gate, a run of delta-net layers, and shared experts."""
    if not config.delta:
        return []
    gate = Projection({"self_attn.q_proj": config.heads * config.head_dim}, config.hidden)
    shared = list(shared_projections(config).values())
    return [gate, *shared, *[*delta_projections(config).values(), *shared] * config.delta.run]


def build_hybrid(config: ModelConfig, reader: Reader, positions: int) -> Weights:
    net, hidden, dim, device = config.delta, config.hidden, config.head_dim, reader.format.device
    assert net
    # Only the first channels of a head rotate. Moved to the start of each half, they pair up as in other models.
    turning, still = torch.arange(net.rotary_dim).chunk(2), torch.arange(net.rotary_dim, dim).view(2, -1)
    order = torch.cat([turning[0], still[0], turning[1], still[1]]).to(device)
    gates = []

    def stored_name(name: str) -> str:
        return re.sub(r"\d+", lambda index: str((int(index[0]) + 1) * (net.run + 1) - 1), name, count=1)

    def tensor_as_qwen3(name: str, tensor: Tensor) -> None:
        reader.source(stored_name(name), tensor)
        if name.split(".")[-2] in ("q_norm", "k_norm"):
            tensor.copy_(tensor[order])

    def matrix_as_qwen3(module: str, matrix: Matrix) -> None:
        if not module.endswith(("q_proj", "k_proj")):
            reader.fill(stored_name(module), matrix)
            return
        parts = 2 if module.endswith("q_proj") else 1  # Each head's queries are followed by its gate.
        stored = reader.matrix("", Projection({stored_name(module): parts * len(matrix)}, hidden))
        rows = torch.arange(len(stored), device=device).view(-1, parts, dim)
        matrix.copy_(stored[rows[:, 0, order].flatten()])
        if parts == 2:
            gates.append(reader.format.empty(len(matrix), hidden))
            gates[-1].copy_(stored[rows[:, 1].flatten()])

    def delta_layer(index: int) -> DeltaLayer:
        at = f"model.layers.{index + index // net.run}."
        own = at + "linear_attn."
        log_rates, biases = (
            reader.tensor(own + name, net.value_heads, dtype=torch.float32) for name in ("A_log", "dt_bias")
        )
        matrices: dict[str, Any] = {field: reader.matrix(at, each) for field, each in delta_projections(config).items()}
        return DeltaLayer(
            index=index,
            norm=reader.norm(at + "input_layernorm", hidden, config.norm_offset),
            taps=reader.tensor(own + "conv1d.weight", net.channels, 1, net.taps)[:, 0].T.contiguous(),
            rates=torch.stack([-log_rates.exp(), biases]),
            out_norm=reader.tensor(own + "norm.weight", net.value_dim),
            mlp_norm=reader.norm(at + "post_attention_layernorm", hidden, config.norm_offset),
            **matrices | read_routing(config, reader, at),
        )

    weights = build_weights(config, Reader(tensor_as_qwen3, reader.format, matrix_as_qwen3), 0)
    for index, (layer, gate) in enumerate(zip(weights.layers, gates, strict=True)):
        layer.gate = gate
        layer.deltas = [delta_layer(index * net.run + each) for each in range(net.run)]
    cos, sin = rotary_table(replace(config, head_dim=net.rotary_dim), positions).chunk(2, dim=1)
    rest = (0, (dim - net.rotary_dim) // 2)
    weights.rotary = torch.cat([functional.pad(cos, rest, value=1), functional.pad(sin, rest)], dim=1).to(device)
    return weights
