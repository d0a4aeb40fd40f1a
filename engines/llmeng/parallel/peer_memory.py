"""Sums over the ranks of one node through each other's GPU memory. `cuda/kernels/peers.py` gives the protocol."""

import math

import torch
from torch import Tensor, distributed

from engines.llmeng.settings import StartError

PROGRAMS = 64  # few enough that all run at once, as each waits for its like on the other GPUs
PATIENCE = 2**26  # reads of a flag, one after the other, before a wait fails
TOO_LATE = "a rank's GPU waited too long for the others; if all ranks are healthy, start with --all-reduce nccl"


class PeerMemory:
    """`boxes` and `flags` are each rank's, as this one has mapped them. All ranks must make the same calls."""

    def __init__(self, rank: int, boxes: list[Tensor], flags: list[Tensor]) -> None:
        self.rank, self.ranks = rank, len(boxes)
        _, self.rows, self._room = boxes[0].shape
        self.tokens = self.rows  # the most that a step should send this way
        self.gathers = False  # whether logits should too
        self.patience = PATIENCE
        self.starting = True  # Ranks may then be minutes apart, so they wait for each other on the host.
        self.late = flags[rank][-1:]
        """Not 0 once a wait has failed at any rank, which spoils that sum and all later ones."""
        self._mapped = boxes, flags
        self._boxes, self._flags = (
            torch.tensor([each.data_ptr() for each in tensors], device=self.late.device) for tensors in self._mapped
        )
        self._turns = self.late.new_zeros(PROGRAMS)

    @staticmethod
    def connect(rows: int, width: int, dtype: torch.dtype) -> "PeerMemory":
        """For sums of up to [rows, width]."""
        shape = 2, rows, (width + 15) & ~15
        size, flag_count = math.prod(shape), PROGRAMS * distributed.get_world_size() + 1
        mapped = map_everywhere(size + flag_count * 4 // dtype.itemsize, dtype)
        boxes, flags = [each[:size].view(shape) for each in mapped], [each[size:].view(torch.int32) for each in mapped]
        return PeerMemory(distributed.get_rank(), boxes, flags)

    def start_serving(self) -> None:
        self.starting = False
        if self.late:
            raise StartError(TOO_LATE)

    def sum(
        self, partial: Tensor, residual: Tensor | None = None, norm: Tensor | None = None, eps: float = 0
    ) -> Tensor:
        """Of all ranks' `partial` and of `residual`, which is left holding it. The result has been through `norm`."""
        (tokens, width), out = partial.shape, torch.empty_like(partial)
        assert tokens <= self.rows
        assert width <= self._room
        if self.starting and not (partial.is_cuda and torch.cuda.is_current_stream_capturing()):
            distributed.barrier()
        self._launch(out, partial, residual, norm, eps)
        return out

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's, stacked. It is a sum with zeros, for where a graph has no other collective to hold."""
        size = self.ranks * part.numel()
        lines = part.new_zeros(-(-size // self._room), self._room)
        lines.view(-1)[:size].view(self.ranks, *part.shape)[self.rank] = part
        sums = [self.sum(each) for each in torch.split(lines, self.rows)]
        return torch.cat(sums).view(-1)[:size].view(-1, *part.shape)

    def spread_late(self) -> None:
        """Called after a step's last sum. Here the kernel has already told every rank."""

    def _launch(self, out: Tensor, partial: Tensor, residual: Tensor | None, norm: Tensor | None, eps: float) -> None:
        from engines.llmeng.cuda.kernels import peers

        tokens, width = partial.shape
        peers.all_reduce[(min(tokens, PROGRAMS),)](
            out, residual, partial, norm, self._boxes, self._flags, self._turns, tokens, self.rank, self.patience,
            eps, width, 1 << (width - 1).bit_length(), self.ranks, 1 << (self.ranks - 1).bit_length(),
            self.rows, self._room, PROGRAMS, num_warps=8, num_stages=1,
        )  # fmt: skip


def map_everywhere(size: int, dtype: torch.dtype) -> list[Tensor]:
    """A tensor of zeros on each rank's GPU, by PyTorch's symmetric memory."""
    from torch.distributed import _symmetric_memory as symmetric

    assert distributed.group.WORLD
    own = symmetric.empty((size,), dtype=dtype, device=torch.device("cuda", torch.cuda.current_device())).zero_()
    torch.cuda.synchronize()
    handle = symmetric.rendezvous(own, distributed.group.WORLD.group_name)
    mapped = [handle.get_buffer(rank, (size,), dtype) for rank in range(distributed.get_world_size())]
    mapped[distributed.get_rank()] = own  # which keeps the memory and its mappings alive
    return mapped
