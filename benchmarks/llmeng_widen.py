"""Write a small Llama, such as SmolLM2-135M, as a wider model that computes the same, for `llmeng_accuracy`.

    python -m benchmarks.llmeng_widen MODEL OUT_FOLDER [--mixture] [--store fp8-blocks | 4-bit]

On a GPU, the widths decide which kernels run. Padded with zeros to heads of 128 and a width of 1,024, a small model's
real weights take the kernels that large models take. With --mixture, its MLPs also become experts of Qwen3's kind.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional

from engines.llmeng.awq.config import FORMAT
from engines.llmeng.awq.packing import round_to_nearest, to_autoawq
from engines.llmeng.config import find_model, read_json
from engines.llmeng.fp8.config import BLOCK
from engines.llmeng.fp8.format import quantize

HIDDEN, HEAD = 1024, 128
COPIES, CHOSEN_COPIES = 4, 2  # of an MLP, in a mixture
TINY = 2.0**-20

Config = dict[str, Any]
Tensors = dict[str, Tensor]


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def spread_heads(matrix: Tensor, head: int) -> Tensor:
    """A head's rows move apart, so that each keeps its partner and its frequency in the rotary embedding."""
    wide = matrix.new_zeros(len(matrix) * HEAD // head, matrix.shape[1])
    wide[:: HEAD // head] = matrix
    return wide


def widen(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    head, share = head_size(config), config["hidden_size"] / HIDDEN

    def pad(tensor: Tensor) -> Tensor:
        return functional.pad(tensor, (0, HIDDEN - tensor.shape[-1]))

    def widened(name: str, tensor: Tensor) -> Tensor:
        match name.split(".")[-2]:
            case "q_proj":  # Scores are divided by the root of a head's size.
                return pad(spread_heads(tensor, head)) * (HEAD / head) ** 0.5
            case "k_proj" | "v_proj":
                return pad(spread_heads(tensor, head))
            case "o_proj":
                return pad(spread_heads(tensor.T, head)).T
            case "down_proj":
                return pad(tensor.T).T
            case module if module.endswith("norm"):  # The zeros lower the mean square.
                return pad(tensor) * share**0.5
        return pad(tensor)

    changes = {"hidden_size": HIDDEN, "head_dim": HEAD, "rms_norm_eps": config["rms_norm_eps"] * share}
    # transformers holds a Llama's width to a multiple of its heads. A Mistral without a window is the same model.
    changes |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": None}
    return config | changes, {name: widened(name, tensor) for name, tensor in tensors.items()}


def as_mixture(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Each copy of an MLP is shuffled, and cut into two experts that the router scores alike, and so chooses together.

    Qwen3 also norms its queries and keys. They are made so small that the norm divides them by the root of its epsilon.
    """
    tensors, width, draw = dict(tensors), config["intermediate_size"], torch.Generator().manual_seed(0)
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for kind in "qk":
            tensors[f"{layer}.self_attn.{kind}_proj.weight"] = tensors[f"{layer}.self_attn.{kind}_proj.weight"] * TINY
            tensors[f"{layer}.self_attn.{kind}_norm.weight"] = torch.full([HEAD], config["rms_norm_eps"] ** 0.5 / TINY)
        router = torch.randn(COPIES, HIDDEN, generator=draw) * HIDDEN**-0.5
        tensors[f"{layer}.mlp.gate.weight"] = router.repeat_interleave(2, 0)
        gate, up, down = (tensors.pop(f"{layer}.mlp.{kind}_proj.weight") for kind in ("gate", "up", "down"))
        halves = [half for _ in range(COPIES) for half in torch.randperm(width, generator=draw).chunk(2)]
        for index, half in enumerate(halves):
            parts = {"gate": gate[half], "up": up[half], "down": 2 * down[:, half]}
            tensors |= {f"{layer}.mlp.experts.{index}.{kind}_proj.weight": part for kind, part in parts.items()}
    changes = {
        "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": width // 2,
        "num_experts": 2 * COPIES, "num_experts_per_tok": 2 * CHOSEN_COPIES, "norm_topk_prob": True,
    }  # fmt: skip
    return config | changes, tensors


def in_fp8_blocks(matrix: Tensor) -> Tensors:
    codes, scales = quantize(matrix, BLOCK)
    return {"weight": codes, "weight_scale_inv": scales[::BLOCK]}


def in_4_bits(matrix: Tensor) -> Tensors:
    return to_autoawq(round_to_nearest(matrix, BLOCK))


STORED = {
    "fp8-blocks": ({"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}, in_fp8_blocks),
    "4-bit": (FORMAT | {"group_size": BLOCK}, in_4_bits),
}


def quantized(config: Config, tensors: Tensors, kind: str) -> tuple[Config, Tensors]:
    stated, encode = STORED[kind]
    stored = {name: tensor for name, tensor in tensors.items() if not name.endswith("_proj.weight")}
    for name in tensors.keys() - stored.keys():
        stored |= {name.removesuffix("weight") + suffix: part for suffix, part in encode(tensors[name]).items()}
    return config | {"quantization_config": stated}, stored


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--mixture", action="store_true")
    parser.add_argument("--store", choices=STORED)
    flags = parser.parse_args()
    if flags.out.exists():
        parser.error(f"{flags.out} exists; name a new folder")
    if flags.mixture and flags.store == "4-bit":
        parser.error("llmeng serves no mixture in 4 bits")
    folder = find_model(flags.model, with_weights=True)
    config = read_json(folder / "config.json")
    head, biased = head_size(config), config.get("attention_bias") or config.get("mlp_bias")
    if config["model_type"] != "llama" or config["hidden_size"] > HIDDEN or HEAD % head or biased:
        parser.error(f"give a Llama without biases, at most {HIDDEN} wide, whose head size divides {HEAD}")

    config, tensors = widen(config, load_file(folder / "model.safetensors"))
    if flags.mixture:
        config, tensors = as_mixture(config, tensors)
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    if flags.store:
        config, tensors = quantized(config, tensors, flags.store)
    flags.out.mkdir(parents=True)
    save_file({name: each.contiguous() for name, each in tensors.items()}, flags.out / "model.safetensors")
    (flags.out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    shutil.copyfile(folder / "tokenizer.json", flags.out / "tokenizer.json")


if __name__ == "__main__":
    main()
