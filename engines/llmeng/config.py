"""Find a model's files and read its shape."""

import json
import math
import operator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from engines.llmeng.awq import config as awq
from engines.llmeng.families import (
    FAMILIES,
    MULTIPLIERS,
    UNSUPPORTED,
    WITH_VISION,
    layer_windows,
    text_model,
    with_one_rope,
)
from engines.llmeng.fp8 import config as fp8
from engines.llmeng.hybrid import config as hybrid
from engines.llmeng.settings import StartError

ORIGINAL = "original_max_position_embeddings"
ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": ("factor", ORIGINAL),
}
YARN_OPTIONS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")

Size = Annotated[int, msgspec.Meta(gt=0)]
Width = Annotated[int, msgspec.Meta(ge=0)]


class Experts(msgspec.Struct, frozen=True):
    count: Size = msgspec.field(name="num_experts")
    active: Size = msgspec.field(name="num_experts_per_tok")
    renormalize: bool = msgspec.field(name="norm_topk_prob", default=False)
    shared_mlp: Width = msgspec.field(name="shared_expert_intermediate_size", default=0)  # see `SharedExpert`


class DeltaNet(msgspec.Struct, frozen=True):
    run: Size  # delta-net layers before each attention layer
    rotary_dim: Size  # of the attention layers
    key_heads: Size = msgspec.field(name="linear_num_key_heads")
    value_heads: Size = msgspec.field(name="linear_num_value_heads")
    key_dim: Size = msgspec.field(name="linear_key_head_dim")
    value_dim: Size = msgspec.field(name="linear_value_head_dim")
    taps: Size = msgspec.field(name="linear_conv_kernel_dim")

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


class Quantization(NamedTuple):
    """Of the matrices in the layers."""

    method: str = "none"  # or awq, or fp8
    group: int = 0  # columns that share a scale; 0 for a whole row


UNQUANTIZED = Quantization()


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    layers: Size = msgspec.field(name="num_hidden_layers")  # with attention
    hidden: Size = msgspec.field(name="hidden_size")
    mlp: Size = msgspec.field(name="intermediate_size")  # of one expert, if there are experts
    heads: Size = msgspec.field(name="num_attention_heads")
    kv_heads: Size = msgspec.field(name="num_key_value_heads")
    head_dim: Size
    vocab: Size = msgspec.field(name="vocab_size")
    max_positions: Size = msgspec.field(name="max_position_embeddings")
    norm_eps: float = msgspec.field(name="rms_norm_eps", default=1e-6)
    tied: bool = msgspec.field(name="tie_word_embeddings", default=False)
    qk_norm: bool  # from here to `overflows_float16` as in `Family`
    qkv_bias: bool = False
    norm_offset: float = 0
    post_norms: bool = False
    scales_embedding: bool = False
    overflows_float16: bool = False
    activation: str = "silu"
    query_scale: float = 1  # on attention's scores, beside the usual division by the root of head_dim
    windows: tuple[Width, ...] = ()  # see `layer_windows`
    local_thetas: tuple[float, ...] = ()  # for each layer, a base that it rotates by without scaling; 0 for the usual
    rope_type: str
    rope_theta: float
    rope_scaling: dict[str, float]
    stored_dtype: str
    eos_ids: tuple[int, ...]
    experts: Experts | None = None
    quantization: Quantization = UNQUANTIZED
    delta: DeltaNet | None = None


def find_model(name: str, *, with_weights: bool) -> Path:
    """The model's folder, downloaded if `name` is on the hub and not yet in its cache."""
    if Path(name).is_dir():
        return Path(name)
    if name.startswith((".", "/", "~")) or Path(name).exists():
        raise StartError(f"{name} is not a folder; give a folder with a config.json, or a hub name")

    from huggingface_hub import hf_hub_download, snapshot_download

    patterns = [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ]
    if with_weights:
        patterns += ["model*.safetensors", "model.safetensors.index.json"]
    try:
        read_config(Path(hf_hub_download(name, "config.json")).parent)  # Refuse before fetching gigabytes.
        return Path(snapshot_download(name, allow_patterns=patterns))
    except StartError:
        raise
    except Exception as error:  # The hub client lets its HTTP library's own errors through.
        cause = str(error).strip().partition("\n")[0]
        raise StartError(f"{name} is not a folder and could not be fetched from the hub: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    raw = text_model(read_json(path))
    if not raw:
        raise StartError(f"{path} is missing or empty; --model takes a folder in the Hugging Face layout")
    if str(raw.get("model_type")) not in FAMILIES:
        known = ", ".join(sorted([*FAMILIES, *WITH_VISION]))
        raise StartError(f"model type {raw.get('model_type')!r} is not supported; use one of {known}")
    raw = {key: value for key, value in (FAMILIES[raw["model_type"]].defaults | raw).items() if value is not None}
    raw["quantization"] = read_quantization(raw.get("quantization_config"), path)
    try:
        _check_arithmetic(raw := with_one_rope(raw), path)
        config = msgspec.convert(raw | _derived(raw, folder), ModelConfig)
    except KeyError as error:
        raise StartError(f"{path} lacks {error}") from error
    except (msgspec.ValidationError, ValueError, TypeError, AttributeError, ZeroDivisionError, IndexError) as error:
        raise StartError(f"{path} is not a valid config: {error}") from error
    if config.heads % config.kv_heads or config.head_dim % 2:
        raise StartError(f"{path}: heads must be a multiple of key-value heads, and the head size even")
    if config.experts and (config.experts.active > config.experts.count or raw.get("decoder_sparse_step", 1) != 1):
        raise StartError(f"{path}: every layer must have experts, and at least as many as a token uses")
    return config


def read_quantization(stated: Any, path: Path) -> Quantization:
    """From a `quantization_config`. One that would be misread is refused."""
    if not stated:
        return UNQUANTIZED
    if not isinstance(stated, dict):
        raise StartError(f"{path}: quantization_config must be an object")

    def require(given: dict[str, Any], allowed: dict[str, list[Any]]) -> None:
        for key, choices in allowed.items():
            value = given.get(key)
            if (value.lower() if isinstance(value, str) else value) not in choices:
                raise StartError(
                    f"{path}: quantization_config has {key} = {json.dumps(value)}; "
                    f"use a checkpoint with {' or '.join(map(json.dumps, choices))}"
                )

    require(stated, {"quant_method": ["awq", "fp8"]})
    if stated["quant_method"].lower() == "fp8":
        require(fp8.DEFAULTS | stated, fp8.ALLOWED)
        return Quantization("fp8", fp8.BLOCK)
    require(given := awq.DEFAULTS | stated, awq.ALLOWED)
    if given.get("modules_to_not_convert") not in (None, [], ["lm_head"]) or given.get("lm_head"):
        raise StartError(f"{path}: quantization_config must cover every projection of the layers, and not the head")
    return Quantization("awq", int(given["group_size"]))


def _check_arithmetic(raw: dict[str, Any], path: Path) -> None:
    """Refuse a model that would load, and then give other output than it was trained to."""
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    family = FAMILIES[raw["model_type"]]
    keys = [key for key in UNSUPPORTED if raw.get(key) and key not in family.honours]
    keys += [key for key in MULTIPLIERS if raw.get(key, 1) != 1]
    if rope.get(ORIGINAL) not in (None, raw.get(ORIGINAL, rope.get(ORIGINAL))):
        keys.append(f"two values of {ORIGINAL}")
    if not family.delta_net:
        windows = layer_windows(raw, family) or [0] * raw["num_hidden_layers"]
        served = ["sliding_attention" if window else "full_attention" for window in windows]
        keys += ["layer_types"] if any(map(operator.ne, raw.get("layer_types", ()), served)) else []
        keys += ["partial_rotary_factor"] if (raw | rope).get("partial_rotary_factor", 1) != 1 else []
    if any(isinstance(value, dict) for value in rope.values()):
        keys.append("rope_parameters for each kind of layer")
    if raw.get("rope_parameters") and rope | raw.get("rope_scaling", {}) != rope:
        keys.append("rope_scaling beside other rope_parameters")
    if keys:
        raise StartError(f"{path} sets {' and '.join(keys)}, which is not supported; use another engine for this model")
    key, activation = family.activation
    if raw.get(key, activation) != activation:
        raise StartError(f"activation {raw[key]!r} is not supported for this family; only {activation} is")


def _derived(raw: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields that have defaults, or whose spelling changed between versions of transformers."""
    rope = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if rope_type not in ROPE_FIELDS:
        raise StartError(f"rotary scaling {rope_type!r} is not supported; use one of {', '.join(ROPE_FIELDS)}")
    eos: set[int] = set()
    for ids in (raw.get("eos_token_id"), read_json(folder / "generation_config.json").get("eos_token_id")):
        eos.update([ids] if isinstance(ids, int) else ids or [])
    family = FAMILIES[raw["model_type"]]
    if family.delta_net:  # Its config does not name the token that ends a chat turn.
        end = read_json(folder / "tokenizer_config.json").get("eos_token")
        added = read_json(folder / "tokenizer.json").get("added_tokens", [])
        eos.update(token["id"] for token in added if token["content"] == end)
    head_dim, windows = (
        raw.get("head_dim", raw["hidden_size"] // raw["num_attention_heads"]),
        layer_windows(raw, family),
    )
    derived = {
        **{key: value for key, value in family._asdict().items() if key in ModelConfig.__struct_fields__},
        "activation": family.activation[1],
        "num_key_value_heads": raw.get("num_key_value_heads", raw["num_attention_heads"]),
        "head_dim": head_dim,
        "query_scale": math.sqrt(head_dim / raw.get("query_pre_attn_scalar", head_dim)),
        "windows": windows,
        "local_thetas": [local * bool(each) for each in windows] if (local := raw.get("rope_local_base_freq")) else [],
        "experts": None,
        "delta": None,
        "rope_type": rope_type,
        "rope_theta": rope.get("rope_theta", raw.get("rope_theta", 10_000)),
        "rope_scaling": {key: rope[key] for key in ROPE_FIELDS[rope_type]},
        "stored_dtype": raw.get("dtype", raw.get("torch_dtype", "bfloat16")),
        "eos_ids": sorted(token for token in eos if 0 <= token < raw["vocab_size"]),
    }
    if rope_type == "yarn":  # Qwen's configs leave max_position_embeddings as it was before the scaling.
        derived["rope_scaling"] |= {key: float(rope[key]) for key in YARN_OPTIONS if rope.get(key) is not None}
        scaled = int(rope[ORIGINAL] * rope["factor"])
        derived["max_position_embeddings"] = max(raw["max_position_embeddings"], scaled)
    if family.experts:
        count = raw.get("num_local_experts") or raw["num_experts"]
        experts = raw | {"num_experts": count} | ({"norm_topk_prob": True} if family.delta_net else {})
        derived |= {"experts": experts, "intermediate_size": raw["moe_intermediate_size"]}
    return derived | (hybrid.hybrid_fields(raw, rope) if family.delta_net else {})
