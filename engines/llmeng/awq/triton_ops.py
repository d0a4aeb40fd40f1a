"""Products with packed matrices, as launches of Triton kernels."""

from functools import cached_property

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.awq import kernels
from engines.llmeng.awq.ops import AwqOps
from engines.llmeng.cuda.ops import TritonOps

# Tiles were timed on an H100 with up to 128 tokens; FUSED_UP_TO extrapolates those times.
VECTOR_ROWS, VECTOR_WARPS = 8, 4
FUSED_UP_TO = 256  # tokens; beyond this, expanding the matrix once for cuBLAS costs less than doing so for each tile
TILES = {  # by the most tokens: a tile, and how many programs to aim at for each multiprocessor
    16: ({"ROWS": 64, "TOKENS": 16, "num_stages": 4}, 2),
    32: ({"ROWS": 64, "TOKENS": 32, "num_stages": 4}, 2),
    FUSED_UP_TO: ({"ROWS": 64, "TOKENS": 64, "num_stages": 3}, 3),
}
TOKEN_COUNTS = [1, *TILES, FUSED_UP_TO + 1]  # Steps of these sizes use every kernel.


class TritonAwqOps(AwqOps, TritonOps):
    @cached_property
    def starts_early(self) -> bool:
        return self.all_logits.is_cuda and torch.cuda.get_device_capability() >= (9, 0)

    @cached_property
    def _splits_done(self) -> Tensor:
        most = self.processors * max(each for _, each in TILES.values())
        return self.all_logits.new_zeros(most, dtype=torch.int32)

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        if not self.starts_early or len(x) > FUSED_UP_TO:
            return super().norm(x, weight)
        out = torch.empty_like(x)
        kernels.norm[(len(x),)](out, x, weight, self.config.norm_eps, **self._hidden, launch_pdl=True)
        return out

    def expand(self, weight: Tensor, x: Tensor) -> Tensor:
        rows, columns = len(weight), x.shape[1]
        out = x.new_empty(rows, columns)
        kernels.expand[columns // self.group, cdiv(rows, 64)](
            out, weight, rows, columns, weight.stride(0), self.group, 64
        )
        return out

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype != torch.int32 or len(x) > FUSED_UP_TO:
            return super().linear(x, weight)
        return self._multiply(x.new_empty(len(x), len(weight)), x, weight)

    def add_linear(self, residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) > FUSED_UP_TO:
            return super().add_linear(residual, x, weight)
        return self._multiply(residual, x, weight, add=True)

    def gated_linear(self, x: Tensor, gate_up: Tensor) -> Tensor:
        if len(x) > FUSED_UP_TO:
            return super().gated_linear(x, self.expand(gate_up, x))
        return self._multiply(x.new_empty(len(x), len(gate_up) // 2), x, gate_up, gated=True)

    def _multiply(self, out: Tensor, x: Tensor, weight: Tensor, *, gated: bool = False, add: bool = False) -> Tensor:
        (tokens, columns), rows = x.shape, len(weight)
        product = (out.shape[1], columns, weight.stride(0), self.group, gated, add, self.starts_early)
        if tokens == 1:
            warps = min(VECTOR_WARPS, next_power_of_2(cdiv(columns, 32 * 32)))
            kernels.vector_product[(cdiv(rows, VECTOR_ROWS),)](
                out, x, weight, *product, VECTOR_ROWS, 32 * warps,
                num_warps=warps, maxnreg=min(255, 16 * VECTOR_ROWS), launch_pdl=self.starts_early,
            )  # fmt: skip
        else:
            # float32 has no tensor cores to feed, so it takes the smallest tile.
            tile, each = TILES[min(limit for limit in TILES if tokens <= limit or x.itemsize > 2)]
            down, across = cdiv(rows, tile["ROWS"]), cdiv(tokens, tile["TOKENS"])
            most = min(kernels.MAX_SPLITS.value, columns // self.group)
            splits = max(1, min(self.processors * each // (down * across), most))
            room = down * across * splits * tile["ROWS"] * tile["TOKENS"] if splits > 1 else 1
            kernels.matrix_product[down, across, splits](
                out, x, weight, x.new_empty(room, dtype=torch.float32), self._splits_done, tokens, *product,
                **tile, launch_pdl=self.starts_early,
            )  # fmt: skip
        return out
