"""Products with packed matrices, as launches of Triton kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.awq import kernels
from engines.llmeng.awq.format import Awq
from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.kernels.products import MAX_SPLITS
from engines.llmeng.cuda.products import TritonProducts
from engines.llmeng.model.matrices import Matrix

# Tiles were timed on an H100 with up to 128 tokens; FUSED_UP_TO extrapolates those times.
VECTOR_ROWS, VECTOR_WARPS = 8, 4
FUSED_UP_TO = 256  # tokens; beyond this, expanding the matrix once for cuBLAS costs less than doing so for each tile
TILES = {  # by the most tokens: a tile, and how many programs to aim at for each multiprocessor
    16: ({"ROWS": 64, "TOKENS": 16, "num_stages": 4}, 2),
    32: ({"ROWS": 64, "TOKENS": 32, "num_stages": 4}, 2),
    FUSED_UP_TO: ({"ROWS": 64, "TOKENS": 64, "num_stages": 3}, 3),
}


class AwqProducts(TritonProducts):
    format: Awq

    def __init__(self, config: ModelConfig, weight_format: Awq, device: Device) -> None:
        super().__init__(config, weight_format, device)
        most = device.processors * max(each for _, each in TILES.values())
        self._splits_done = torch.zeros(most, dtype=torch.int32, device=device.name)

    def token_counts(self) -> list[int]:
        return [1, *TILES, FUSED_UP_TO + 1]

    def expand(self, matrix: Matrix) -> Tensor:
        rows, columns, group = len(matrix), matrix.columns, self.format.group
        out = matrix.values.new_empty(rows, columns, dtype=self.format.dtype)
        kernels.expand[columns // group, cdiv(rows, 64)](
            out, matrix.values, rows, columns, matrix.values.stride(0), group, 64
        )
        return out

    def linear(self, x: Tensor, matrix: Matrix, norm: Tensor | None = None) -> Tensor:
        if len(x) > FUSED_UP_TO:
            return super().linear(x, matrix, norm)
        return self._multiply(x.new_empty(len(x), len(matrix)), self.norm(x, norm), matrix.values)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if len(x) > FUSED_UP_TO:
            return super().add_linear(residual, x, matrix)
        return self._multiply(residual, x, matrix.values, add=True)

    def gated_linear(self, x: Tensor, gate_up: Matrix, norm: Tensor | None = None) -> Tensor:
        if len(x) > FUSED_UP_TO or self.gelu:
            return super().gated_linear(x, gate_up, norm)
        return self._multiply(x.new_empty(len(x), len(gate_up) // 2), self.norm(x, norm), gate_up.values, gated=True)

    def _multiply(self, out: Tensor, x: Tensor, weight: Tensor, *, gated: bool = False, add: bool = False) -> Tensor:
        (tokens, columns), rows, group = x.shape, len(weight), self.format.group
        product = (out.shape[1], columns, weight.stride(0), group, gated, add)
        if tokens == 1:
            warps = min(VECTOR_WARPS, next_power_of_2(cdiv(columns, 32 * 32)))
            kernels.vector_product[(cdiv(rows, VECTOR_ROWS),)](
                out, x, weight, *product, ROWS=VECTOR_ROWS, SPANS=32 * warps,
                num_warps=warps, maxnreg=min(255, 16 * VECTOR_ROWS), **self.device.early,
            )  # fmt: skip
        else:
            # float32 has no tensor cores to feed, so it takes the smallest tile.
            tile, each = TILES[min(limit for limit in TILES if tokens <= limit or x.itemsize > 2)]
            down, across = cdiv(rows, tile["ROWS"]), cdiv(tokens, tile["TOKENS"])
            most = min(MAX_SPLITS.value, columns // group)
            splits = max(1, min(self.device.processors * each // (down * across), most))
            room = down * across * splits * tile["ROWS"] * tile["TOKENS"] if splits > 1 else 1
            kernels.matrix_product[down, across, splits](
                out, x, weight, x.new_empty(room, dtype=torch.float32), self._splits_done, tokens, *product,
                **tile, **self.device.early,
            )  # fmt: skip
        return out
