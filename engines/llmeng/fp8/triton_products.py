"""Linear layers on Hopper's FP8 tensor cores: which kernel multiplies how many tokens, and its launch."""

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.experts import ExpertKernels
from engines.llmeng.cuda.kernels.products import MAX_SPLITS
from engines.llmeng.cuda.products import TritonProducts
from engines.llmeng.fp8 import kernels
from engines.llmeng.fp8.blocks import BlockProducts
from engines.llmeng.fp8.format import E4M3, Fp8
from engines.llmeng.hybrid.weights import extra_projections
from engines.llmeng.model.matrices import Matrix
from engines.llmeng.model.weights import projections

Tile = dict[str, int]

# Chosen on an H100 with benchmarks/llmeng_kernels.py.
NARROW_TOKENS = (16, 32, 64)
NARROW: Tile = {"ROWS": 64, "K": 256, "STAGES": 4}
SHALLOW: Tile = {"ROWS": 64, "K": 128, "STAGES": 6}  # Two of these fit a multiprocessor, whatever their tokens.
WIDE: dict[int, Tile] = {  # by the relative time that one tile takes
    23: {"M": 64, "N": 32, "K": 256, "num_warps": 4, "num_stages": 6},
    30: {"M": 128, "N": 32, "K": 256, "num_warps": 8, "num_stages": 4},
    42: {"M": 128, "N": 64, "K": 128, "num_warps": 8, "num_stages": 6},
    68: {"M": 128, "N": 128, "K": 128, "num_warps": 8, "num_stages": 4},
}
BAND = 16
SETTLED = 2**14  # tokens, by which every matrix has met every tile that it ever gets


class Fp8Products(TritonProducts):
    format: Fp8

    def __init__(self, config: ModelConfig, weight_format: Fp8, device: Device) -> None:
        super().__init__(config, weight_format, device)
        self._splits_done = torch.zeros(device.processors, dtype=torch.int32, device=device.name)
        self._blocks = BlockProducts(weight_format.dtype) if weight_format.group and device.hopper else None

    def expert_kernels(self) -> ExpertKernels:
        return ExpertKernels(self.config, self.device, self.format.dtype, E4M3.itemsize, self.format.group)

    def token_counts(self) -> list[int]:
        matrices = [*projections(self.config).values(), *extra_projections(self.config)]
        counts = range(SETTLED + 1, max(NARROW_TOKENS), -64)
        fewest = {(each.rows, self._wide_cost(n, each.rows)): n for each in matrices for n in counts}
        return [*NARROW_TOKENS, *fewest.values(), *(self.experts.token_counts() if self.experts else ())]

    def linear(self, x: Tensor, matrix: Matrix, norm: Tensor | None = None) -> Tensor:
        rounded = self.quantize(x, norm)
        if blocks := self._by_blocks(x, matrix):
            return blocks.multiply(rounded, matrix)
        return self._multiply(x.new_empty(len(x), len(matrix)), rounded, matrix)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        if self._by_blocks(x, matrix):
            return residual.add_(self.linear(x, matrix))
        return self._multiply(residual, self.quantize(x), matrix, add=True)

    def gated_linear(self, x: Tensor, gate_up: Matrix, norm: Tensor | None = None) -> Tensor:
        if self._by_blocks(x, gate_up) or self.gelu:
            return self.activate(self.linear(x, gate_up, norm))
        return self._multiply(x.new_empty(len(x), len(gate_up) // 2), self.quantize(x, norm), gate_up, gated=True)

    def add_experts(
        self, residual: Tensor, x: Tensor, norm: Tensor | None, router: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        experts = self.experts
        assert experts
        rounded = self.quantize(x, norm, normed := torch.empty_like(x))
        routing = experts.route(functional.linear(normed, router))
        rounded = self.quantize(experts.multiply(routing, rounded, gate_up, gated=True))
        return experts.combine(routing, residual, experts.multiply(routing, rounded, down))

    def quantize(self, x: Tensor, norm: Tensor | None = None, normed: Tensor | None = None) -> Matrix:
        """`x` after its norm, in FP8. `normed`, if given, gets it unrounded."""
        tokens, width = x.shape
        codes, scales = torch.empty_like(x, dtype=E4M3), x.new_empty(tokens, 1, dtype=torch.float32)
        padded = next_power_of_2(width)
        each = 4 if width <= 1024 else 1  # Experts have so many short rows that starting programs would take longest.
        kernels.quantize[(cdiv(tokens, each),)](
            codes, scales, normed, x, norm, tokens, self.config.norm_eps, width, padded, each,
            num_warps=min(16, cdiv(each * padded, 1024)), **self.device.early,
        )  # fmt: skip
        return Matrix(width, codes, scales)

    def _by_blocks(self, x: Tensor, matrix: Matrix) -> BlockProducts | None:
        suits = self._blocks and self._blocks.suits(matrix) and len(x) > max(NARROW_TOKENS)
        return self._blocks if suits else None

    def _multiply(self, out: Tensor, x: Matrix, matrix: Matrix, *, gated: bool = False, add: bool = False) -> Tensor:
        if len(x) <= max(NARROW_TOKENS) or len(matrix) % 16:  # TMA needs each half's results aligned.
            return self._narrow(out, x, matrix, gated, add)
        return self._wide(out, x, matrix, gated, add)

    def _narrow(self, out: Tensor, x: Matrix, matrix: Matrix, gated: bool, add: bool) -> Tensor:
        group, tokens = self.format.group, min((n for n in NARROW_TOKENS if len(x) <= n), default=max(NARROW_TOKENS))
        crowded = tokens == max(NARROW_TOKENS) and len(matrix) > NARROW["ROWS"] * self.device.processors
        tile = SHALLOW | {"K": group} if group else SHALLOW if crowded else NARROW
        down, across = cdiv(len(matrix), tile["ROWS"]), cdiv(len(x), tokens)
        # Adding up splits takes about a microsecond, which pays only for a few long rows.
        splits = min(self.device.processors // (down * across), matrix.columns // len(matrix))
        splits = max(1, min(splits, MAX_SPLITS.value, matrix.columns // tile["K"]))
        room = down * across * splits * tile["ROWS"] * tokens if splits > 1 else 1
        kernels.narrow_product[down, across, splits](
            out, x.values, x.scales, matrix.values, matrix.scales, out.new_empty(room, dtype=torch.float32),
            self._splits_done, len(x), out.shape[1], matrix.columns, bool(group), gated, add,
            TOKENS=tokens, **tile, **self.device.early,
        )  # fmt: skip
        return out

    def _wide(self, out: Tensor, x: Matrix, matrix: Matrix, gated: bool, add: bool) -> Tensor:
        group, half = self.format.group, len(matrix) // 2
        tile = WIDE[self._wide_cost(len(x), len(matrix))] | ({"K": group} if group else {})
        m, n, k = tile["M"], tile["N"], tile["K"]
        low, high = (TensorDescriptor.from_tensor(part, [m, n]) for part in (out[:, :half], out[:, -half:]))
        kernels.wide_product[(min(self.device.processors, cdiv(len(x), m) * cdiv(half, n)),)](
            low, high, TensorDescriptor.from_tensor(x.values, [m, k]), x.scales,
            TensorDescriptor.from_tensor(matrix.values.view(2, half, -1), [2, n, k]), matrix.scales,
            len(x), half, matrix.columns, bool(group), gated, add, BAND=BAND, **tile, **self.device.early,
        )  # fmt: skip
        return out

    def _wide_cost(self, tokens: int, rows: int) -> int:
        """The key in WIDE of the tile with which the multiprocessors finish first."""

        def time(cost: int) -> int:
            tiles = cdiv(tokens, WIDE[cost]["M"]) * cdiv(rows, 2 * WIDE[cost]["N"])
            return cost * int(cdiv(tiles, self.device.processors))

        # A group's products take registers of their own, which the largest tile does not leave.
        return min((cost for cost in WIDE if not self.format.group or cost < max(WIDE)), key=time)
