"""Launches the kernels of a gated delta net."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.config import DeltaNet
from engines.llmeng.cuda.kernels import delta as kernels
from engines.llmeng.hybrid.delta import DeltaLayer, Recurrent
from engines.llmeng.model.inputs import Inputs

CONVOLVE_DECODE = {"TOKENS": 8, "BLOCK": 128}
CONVOLVE_PREFILL = {"TOKENS": 16, "BLOCK": 128}
DECODE = {"BLOCK": 16, "num_warps": 1}
# The fastest of seven on an H100. One tile of 6 levels, where every product is a wgmma, read illegal addresses: ptxas
# 12.8 is known to miscompile such kernels.
PREFILL = {"BLOCK": 64, "LEVELS": 5, "num_warps": 4, "num_stages": 2}
FLOAT32_PREFILL = {"BLOCK": 16, "LEVELS": 4, "num_stages": 1}  # the smallest, as it has no tensor cores to feed


def recall(net: DeltaNet, projected: Tensor, layer: DeltaLayer, recurrent: Recurrent, inputs: Inputs) -> Tensor:
    (tokens, width), shape = projected.shape, inputs.shape
    mixed = projected.new_empty(tokens, net.channels)
    out = projected.new_empty(tokens, net.value_heads, net.value_dim)
    for count, tiles, tile in ((shape.decodes, None, CONVOLVE_DECODE), (shape.tiles, inputs.tiles, CONVOLVE_PREFILL)):
        if count:
            kernels.convolve[cdiv(net.channels, tile["BLOCK"]), count](
                mixed, projected, layer.taps, recurrent.recent[layer.index], inputs.rows, tiles,
                width, net.channels, net.taps, **tile,
            )  # fmt: skip

    tensors = (out, mixed, projected, layer.rates, recurrent.states[layer.index], inputs.rows)
    sizes = (net.key_heads, net.value_heads, net.key_dim, net.value_dim, max(16, next_power_of_2(net.key_dim)))
    if shape.decodes:
        programs = net.value_heads * cdiv(net.value_dim, DECODE["BLOCK"])
        kernels.decode[programs, shape.decodes](*tensors, *sizes, **DECODE)
    if shape.tiles:
        tile = FLOAT32_PREFILL if out.dtype == torch.float32 else PREFILL
        programs = net.value_heads * cdiv(net.value_dim, tile["BLOCK"])
        kernels.prefill[programs, shape.tiles](*tensors, inputs.tiles, *sizes, **tile)
    return out
