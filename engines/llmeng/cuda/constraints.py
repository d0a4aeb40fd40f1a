"""Constraints on a GPU, where they are queued behind a forward pass that is still running."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from triton import cdiv

from engines.llmeng.cuda.kernels import sampling
from engines.llmeng.model.constraints import Constrainer

BLOCK = 4096


class CudaConstrainer(Constrainer):
    def send(self, values: NDArray[Any]) -> Tensor:
        """A large copy from memory that is not pinned would wait for the GPU."""
        pinned = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), pin_memory=True)
        pinned.numpy()[...] = values
        return pinned.to("cuda", non_blocking=True)

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        vocab = logits.shape[1]
        sampling.forbid[len(rows), cdiv(vocab, BLOCK)](logits, rows, masks, vocab, masks.shape[1], BLOCK)
