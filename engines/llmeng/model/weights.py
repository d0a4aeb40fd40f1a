"""A model's tensors, fused for inference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.delta import DeltaLayer
from engines.llmeng.model.matrices import Matrix, Source, WeightFormat
from engines.llmeng.model.mlp import Mlp, SharedExpert

MatrixSource = Callable[[str, Matrix], None]
"""Fills a matrix from the module of that name."""

NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}  # modules, by field of a layer
POST_NORMS = NORMS | {
    "after_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "after_mlp_norm": "post_feedforward_layernorm",
}


@dataclass
class Layer(Mlp):
    attention_norm: Tensor  # [hidden]
    qkv: Matrix  # [(heads + 2 kv_heads) * head_dim, hidden]
    qk_norm: Tensor | None  # [2, head_dim]
    out: Matrix  # [hidden, heads * head_dim]
    after_attention_norm: Tensor | None = None  # [hidden]
    rotary: Tensor | None = None  # in place of the model's
    gate: Matrix | None = None  # [heads * head_dim, hidden], on what attention gives
    qkv_bias: Tensor | None = None
    window: int = 0  # how many tokens a query sees; 0 for all
    deltas: Sequence[DeltaLayer] = ()  # the layers that come before this one


@dataclass
class Weights:
    embedding: Tensor  # [vocab, hidden]
    layers: list[Layer]
    norm: Tensor  # [hidden]
    head: Tensor  # [vocab, hidden]
    rotary: Tensor  # [positions, head_dim] in float32: cosines, then sines
    embedding_scale: Tensor | None = None  # rounded to the model's type, as it was in training


class Projection(NamedTuple):
    """A matrix that joins the rows of several of a checkpoint's modules."""

    parts: dict[str, int]  # rows, by the module's name within its layer
    columns: int
    experts: int = 1  # Each has all the parts, with its number for the {} in their names.

    @property
    def rows(self) -> int:
        """Of one expert."""
        return sum(self.parts.values())


def projections(config: ModelConfig) -> dict[str, Projection]:
    """By field of `Layer`."""
    hidden, queries, keys = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    mlp, experts = ("mlp.experts.{}.", config.experts.count) if config.experts else ("mlp.", 1)
    return {
        "qkv": Projection({"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}, hidden),
        "out": Projection({"self_attn.o_proj": hidden}, queries),
        "gate_up": Projection({mlp + "gate_proj": config.mlp, mlp + "up_proj": config.mlp}, hidden, experts),
        "down": Projection({mlp + "down_proj": hidden}, config.mlp, experts),
    }


def shared_projections(config: ModelConfig) -> dict[str, Projection]:
    """By field of `SharedExpert`; none if the model has none."""
    at, width = "mlp.shared_expert.", config.experts.shared_mlp if config.experts else 0
    gate_up = Projection({at + "gate_proj": width, at + "up_proj": width}, config.hidden)
    return {"gate_up": gate_up, "down": Projection({at + "down_proj": config.hidden}, width)} if width else {}


class Reader:
    """Makes a model's tensors and fills them. `matrices` replaces the format's own way of reading `source`."""

    def __init__(self, source: Source, weight_format: WeightFormat, matrices: MatrixSource | None = None) -> None:
        self.source = source
        self.format = weight_format
        self.fill = matrices or partial(weight_format.read, source)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self.source(name, tensor := torch.empty(shape, dtype=dtype or self.format.dtype, device=self.format.device))
        return tensor

    def norm(self, module: str, size: int, offset: float, scale: float = 1) -> Tensor:
        if (offset, scale) == (0, 1):
            return self.tensor(f"{module}.weight", size)
        return ((self.tensor(f"{module}.weight", size, dtype=torch.float32) + offset) * scale).to(self.format.dtype)

    def unquantized(self, module: str, rows: int, columns: int) -> Tensor:
        plain = WeightFormat(self.format.dtype, self.format.device)
        plain.read(self.source, module, matrix := plain.empty(rows, columns))
        return matrix.values

    def matrix(self, prefix: str, projection: Projection) -> Matrix:
        """A part at a time, so that a model which is quantized as it loads is never held whole."""
        matrix, start = self.format.empty(projection.rows, projection.columns, projection.experts), 0
        for expert in range(projection.experts):
            for name, rows in projection.parts.items():
                self.fill(prefix + name.format(expert), matrix[start : start + rows])
                start += rows
        return matrix


def build_weights(config: ModelConfig, reader: Reader, positions: int, head_rows: slice = slice(None)) -> Weights:
    embedding = reader.unquantized("model.embed_tokens", config.vocab, config.hidden)
    own_rows = embedding[head_rows]
    layers = [build_layer(config, reader, index) for index in range(config.layers)]
    tables = {
        theta: rotary_table(replace(config, rope_type="default", rope_theta=theta), positions).to(embedding.device)
        for theta in set(config.local_thetas) - {0}
    }
    for layer, theta in zip(layers, config.local_thetas, strict=False):
        layer.rotary = tables.get(theta)
    return Weights(
        embedding=embedding,
        layers=layers,
        norm=reader.norm("model.norm", config.hidden, config.norm_offset),
        head=own_rows if config.tied else reader.unquantized("lm_head", len(own_rows), config.hidden),
        rotary=rotary_table(config, positions).to(embedding.device),
        embedding_scale=embedding.new_tensor(config.hidden**0.5) if config.scales_embedding else None,
    )


def build_layer(config: ModelConfig, reader: Reader, index: int) -> Layer:
    at, hidden, offset = f"model.layers.{index}.", config.hidden, config.norm_offset
    matrices: dict[str, Any] = {field: reader.matrix(at, each) for field, each in projections(config).items()}
    scales = {"q": config.query_scale, "k": 1} if config.qk_norm else {}
    qk_norms = [reader.norm(f"{at}self_attn.{each}_norm", config.head_dim, offset, by) for each, by in scales.items()]
    parts = projections(config)["qkv"].parts if config.qkv_bias else {}
    biases = [reader.tensor(f"{at}{name}.bias", rows) for name, rows in parts.items()]
    norms: dict[str, Any] = {
        field: reader.norm(at + name, hidden, offset)
        for field, name in (POST_NORMS if config.post_norms else NORMS).items()
    }
    return Layer(
        qk_norm=torch.stack(qk_norms) if qk_norms else None,
        qkv_bias=torch.cat(biases) if biases else None,
        window=config.windows[index] if config.windows else 0,
        **matrices | norms | read_routing(config, reader, at),
    )


def read_routing(config: ModelConfig, reader: Reader, at: str) -> dict[str, Any]:
    """The fields of `Mlp` that only a mixture has."""
    if not config.experts:
        return {}
    fields: dict[str, Any] = {"router": reader.unquantized(at + "mlp.gate", config.experts.count, config.hidden)}
    if shared := {field: reader.matrix(at, each) for field, each in shared_projections(config).items()}:
        share = reader.unquantized(at + "mlp.shared_expert_gate", 1, config.hidden)
        fields["shared"] = SharedExpert(**shared, share=share)
    return fields


def rotary_table(config: ModelConfig, positions: int) -> Tensor:
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim)
    scaling, length = config.rope_scaling, 1.0
    if config.rope_type == "linear":
        frequencies /= scaling["factor"]
    elif config.rope_type == "llama3":
        turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / scaling["factor"] + kept * frequencies
    elif config.rope_type == "yarn":
        frequencies, length = _yarn(frequencies, config.rope_theta, scaling)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * length


def _yarn(frequencies: Tensor, theta: float, scaling: dict[str, float]) -> tuple[Tensor, float]:
    """YaRN (Peng et al., 2023) slows only the pairs that turn few times in the original context.

    It also lengthens queries and keys, by the second result.
    """
    factor, pairs = scaling["factor"], len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * math.log(scaling["original_max_position_embeddings"] / (2 * math.pi * turns), theta)

    def length(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_with(scaling.get("beta_fast") or 32), pair_with(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    own, overall = scaling.get("mscale"), scaling.get("mscale_all_dim")
    usual = length(own) / length(overall) if own and overall else length(1)
    return frequencies * (1 - slowed + slowed / factor), scaling.get("attention_factor", usual)
