"""Launches the kernels of a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.driver import OptionalKernel, tensor_map
from engines.llmeng.cuda.kernels import experts as kernels
from engines.llmeng.model.matrices import Matrix

# By the bytes of a weight, and then by the least mean number of tokens for an expert. Small tiles spread the reading of
# a few experts over the whole GPU; large ones feed the tensor cores.
TILES = {
    1: {
        0: {"M": 16, "N": 128, "K": 256, "num_warps": 4, "num_stages": 3},
        8: {"M": 64, "N": 128, "K": 128, "num_warps": 4, "num_stages": 3},
        160: {"M": 128, "N": 256, "K": 128, "num_warps": 8, "num_stages": 3},
    },
    2: {
        0: {"M": 16, "N": 64, "K": 128, "num_warps": 4, "num_stages": 4},
        8: {"M": 64, "N": 128, "K": 64, "num_warps": 4, "num_stages": 4},
        56: {"M": 128, "N": 256, "K": 64, "num_warps": 8, "num_stages": 3},
    },
    4: {0: {"M": 16, "N": 64, "K": 128, "num_warps": 4, "num_stages": 4}},  # Larger ones overflow shared memory.
}
COMBINE_BLOCK = 512
HOPPER_FROM = 32  # pairs. With fewer, the large tiles of kernels/experts.cu leave most of the GPU idle.


class Routing(NamedTuple):
    lists: Tensor  # [experts, tokens]: the pairs that each expert has
    shares: Tensor  # [pairs]


class ExpertKernels:
    """A layer calls `route`, `multiply` twice, and `combine`.

    `dtype` is that of activations. FP8 weights have a scale for each row, or with `group` for each so many columns.
    """

    def __init__(
        self, config: ModelConfig, device: Device, dtype: torch.dtype, weight_bytes: int, group: int = 0
    ) -> None:
        assert config.experts
        self._experts = experts = config.experts
        self._early, self._dtype, self._tiles, self._group = device.early, dtype, TILES[weight_bytes], group
        padded = next_power_of_2(experts.count)
        self._sizes = {"EXPERTS": experts.count, "EXPERTS_PAD": padded, "ACTIVE": experts.active}
        self._counts = torch.zeros(padded * kernels.APART.value, dtype=torch.int32, device=device.name)

        suits = device.hopper and dtype == torch.bfloat16 and group in (0, 128)
        constants = self._sizes | {"APART": kernels.APART.value, "BITS": 8 * weight_bytes, "GROUPED": int(bool(group))}
        self.hopper = {  # by whether the product is gated
            gated: OptionalKernel("experts", {**constants, "ROWS": rows, "DEPTH": depth, "GATED": int(gated)})
            for gated, rows, depth in [(True, 2 * config.mlp, config.hidden), (False, config.hidden, config.mlp)]
            if suits and rows % 256 == 0 and depth * weight_bytes % 128 == 0
        }

    def token_counts(self) -> list[int]:
        """One for each size of tile."""
        return [max(1, cdiv(least * self._experts.count, self._experts.active)) for least in self._tiles]

    def route(self, logits: Tensor) -> Routing:
        tokens, experts = len(logits), self._experts
        lists = self._counts.new_empty(experts.count, tokens)
        shares = logits.new_empty(tokens * experts.active, dtype=torch.float32)
        kernels.route[(tokens,)](
            self._counts, lists, shares, logits, tokens, **self._sizes, RENORMALIZE=experts.renormalize, num_warps=1,
            **self._early,
        )  # fmt: skip
        return Routing(lists, shares)

    def multiply(self, routing: Routing, x: Matrix, weights: Matrix, *, gated: bool = False) -> Tensor:
        """A row for each pair. `x` is in the weights' format, but in FP8 always with one scale for a row."""
        (count, tokens), pairs = routing.lists.shape, len(routing.shares)
        tiles, group, rows = self._tiles, self._group, len(weights) // count
        out = x.values.new_empty(pairs, rows // 2 if gated else rows, dtype=self._dtype)
        if pairs >= HOPPER_FROM and gated in self.hopper and (kernel := self.hopper[gated].built):
            boxes = tensor_map(weights.values, 128, fetch=256)
            kernel.launch_early(out, x.values, x.scales, weights.scales, self._counts, routing.lists, tokens, boxes)
            return out
        tile = tiles[max(least for least in tiles if least * count <= pairs)]
        if group:
            tile = tile | {"K": group, "N": min(tile["N"], 128)}  # A group's products take registers of their own.
        kernels.multiply[cdiv(rows, tile["N"]), min(pairs, pairs // tile["M"] + count)](
            out, x.values, x.scales, weights.values, weights.scales, self._counts, routing.lists, tokens, **self._sizes,
            ROWS=rows, DEPTH=weights.columns, GATED=gated, GROUPED=bool(group), STAGES=tile["num_stages"], **tile,
            **self._early,
        )  # fmt: skip
        return out

    def combine(self, routing: Routing, residual: Tensor, results: Tensor) -> Tensor:
        tokens, hidden = residual.shape
        kernels.combine[tokens, cdiv(hidden, COMBINE_BLOCK)](
            residual, results, routing.shares, self._counts, **self._sizes, HIDDEN=hidden, BLOCK=COMBINE_BLOCK,
            num_warps=2, **self._early,
        )  # fmt: skip
        return residual
