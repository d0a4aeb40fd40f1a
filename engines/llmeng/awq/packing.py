"""A 4-bit matrix in three forms: plain codes, AutoAWQ's tensors, and the single tensor that the engine multiplies.

The engine's form is int32 [rows, row_words]. A row holds its codes and then a word for each group:

- A group's codes take group / 4 half-words. Nibble j of its half-word i is the code of its column j * group / 4 + i.
- A group's own word is its scale in float32, with the zero point in the last nibble, which a 16-bit scale leaves 0.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

TOP = 15
AUTOAWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of eight consecutive outputs in a word
SMALLEST_SCALE = 2.0**-20  # not 0 in float16


class Codes(NamedTuple):
    """A weight is (code - zero) * scale."""

    codes: Tensor  # [rows, groups, group]
    zeros: Tensor  # [rows, groups, 1]
    scales: Tensor  # [rows, groups, 1]

    def matrix(self) -> Tensor:
        return (self.codes - self.zeros).float().mul_(self.scales).flatten(1)


def round_to_nearest(matrix: Tensor, group: int, reach: Tensor | float = 1.0) -> Codes:
    """Each group's 16 levels include 0, and span `reach` of the way to its extremes."""
    groups = torch.unflatten(matrix.float(), 1, (-1, group))
    low, high = groups.amin(2, keepdim=True).clamp_(max=0), groups.amax(2, keepdim=True).clamp_(min=0)
    scales = ((high - low) * reach / TOP).clamp_(min=SMALLEST_SCALE).half().float()
    zeros = (-low * reach / scales).round_().clamp_(0, TOP)
    return Codes((groups / scales).round_().add_(zeros).clamp_(0, TOP), zeros, scales)


def to_autoawq(matrix: Codes) -> dict[str, Tensor]:
    """Its tensors are transposed: [columns or groups, rows], with eight rows in a word."""
    shifts = torch.tensor(AUTOAWQ_SHIFTS, dtype=torch.int32, device=matrix.codes.device)

    def words(nibbles: Tensor) -> Tensor:
        eights = torch.unflatten(nibbles.flatten(1).T.int(), 1, (-1, 8))
        return (eights << shifts).sum(2, dtype=torch.int32).contiguous()

    scales = matrix.scales.flatten(1).T.half().contiguous()
    return {"qweight": words(matrix.codes), "qzeros": words(matrix.zeros), "scales": scales}


def from_autoawq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Codes:
    shifts = torch.tensor(AUTOAWQ_SHIFTS, dtype=torch.int32, device=qweight.device)
    codes, zeros = (((words[:, :, None] >> shifts) & TOP).flatten(1).T for words in (qweight, qzeros))
    return Codes(torch.unflatten(codes, 1, (len(scales), -1)), zeros[:, :, None], scales.T[:, :, None].float())


def row_words(columns: int, group: int) -> int:
    """Rows start at multiples of 16 bytes."""
    return (columns // 8 + columns // group + 3) & ~3


def pack(matrix: Codes) -> Tensor:
    _, groups, group = matrix.codes.shape
    shifted = torch.unflatten(matrix.codes.short(), 2, (4, -1)) << _shifts(matrix.codes)
    codes = shifted.sum(2, dtype=torch.int16).contiguous().view(torch.int32)
    own = (matrix.scales.contiguous().view(torch.int32) & ~TOP) | matrix.zeros.int()
    words = torch.cat([codes.flatten(1), own.flatten(1)], dim=1)
    return functional.pad(words, (0, row_words(groups * group, group) - words.shape[1])).contiguous()


def unpack(packed: Tensor, columns: int, group: int) -> Codes:
    halves = torch.unflatten(packed.view(torch.int16)[:, : columns // 4], 1, (-1, 1, group // 4))
    own = packed[:, columns // 8 : columns // 8 + columns // group, None]
    return Codes((halves >> _shifts(packed)).bitwise_and_(TOP).flatten(2), own & TOP, (own & ~TOP).view(torch.float32))


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 16, 4, dtype=torch.int16, device=like.device)[:, None]
