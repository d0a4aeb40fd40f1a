"""Constraints on a GPU, where they are queued behind a forward pass that is still running."""

from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from engines.llmeng.cuda.kernels import sampling
from engines.llmeng.model.constraints import Constrainer

BLOCK = 4096
LARGE_BYTES = 2**17  # A copy of this size is worth a stream of its own, beside the forward pass.


class CudaConstrainer(Constrainer):
    @cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def send(self, values: NDArray[Any]) -> Tensor:
        """A large copy from memory that is not pinned would wait for the GPU."""
        pinned = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
        pinned.numpy()[...] = values
        if values.nbytes < LARGE_BYTES:
            return pinned.to("cuda", non_blocking=True)
        computing = torch.cuda.current_stream()
        with torch.cuda.stream(self._copying):
            sent = pinned.to("cuda", non_blocking=True)
        computing.wait_stream(self._copying)
        sent.record_stream(computing)
        return sent

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        vocab = logits.shape[1]
        sampling.forbid[len(rows), cdiv(vocab, BLOCK)](logits, rows, masks, vocab, masks.shape[1], BLOCK)
