"""The weight format of AWQ: matrices packed as `packing.py` describes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engines.llmeng.awq.packing import Codes, from_autoawq, pack, round_to_nearest, row_words, unpack
from engines.llmeng.model.checkpoint import Checkpoint
from engines.llmeng.model.matrices import Matrix, Source, WeightFormat
from engines.llmeng.settings import StartError


@dataclass(frozen=True)
class Awq(WeightFormat):
    group: int
    parts: int = 1  # of so many columns, in each group of a checkpoint

    def empty(self, rows: int, columns: int, experts: int = 1) -> Matrix:
        if columns % self.group or rows % 8:
            raise StartError(f"AWQ cannot hold a matrix of {[rows, columns]} in groups of {self.group}")
        size = experts * rows, row_words(columns, self.group)
        return Matrix(columns, torch.empty(size, dtype=torch.int32, device=self.device))

    def read(self, source: Source, module: str, matrix: Matrix) -> None:
        """From AutoAWQ's tensors. A matrix that lacks them, as dummy weights do, is rounded without calibration."""
        if isinstance(source, Checkpoint) and f"{module}.weight" not in source:
            codes = self._stored_codes(source, module, matrix)
        else:
            source(f"{module}.weight", plain := torch.empty(len(matrix), matrix.columns, device=self.device))
            codes = round_to_nearest(plain, self.group)
        matrix.values.copy_(pack(codes))

    def expand(self, matrix: Matrix) -> Tensor:
        return unpack(matrix.values, matrix.columns, self.group).matrix().to(self.dtype)

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return 4 * rows * row_words(columns, self.group)

    def scratch_bytes(self, tokens: int, rows: int, columns: int) -> int:
        return rows * columns * self.dtype.itemsize  # A long prefill expands the matrix.

    def _stored_codes(self, checkpoint: Checkpoint, module: str, matrix: Matrix) -> Codes:
        """This rank's rows and columns. Each part of a stored group gets a copy of its scale and zero point."""
        own = torch.empty(len(matrix), matrix.columns, device="meta")
        (rows, columns), (own_rows, own_columns) = checkpoint.locate(f"{module}.weight", own)
        (first, end, _), stored_group = own_rows.indices(rows), self.group * self.parts
        words, groups = slice(first // 8, end // 8), columns // stored_group
        own_groups = torch.arange(columns)[own_columns][:: self.group] // stored_group
        return from_autoawq(
            checkpoint.whole(f"{module}.qweight", [columns, rows // 8])[own_columns, words].to(self.device),
            checkpoint.whole(f"{module}.qzeros", [groups, rows // 8])[own_groups, words].to(self.device),
            checkpoint.whole(f"{module}.scales", [groups, rows])[own_groups, own_rows].to(self.device),
        )
