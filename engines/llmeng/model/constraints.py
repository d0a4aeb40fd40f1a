"""The stage between the forward pass and sampling: changes the logits of the rows that ask for it."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.llmeng.batch import Constraint, Constraints


class Constrainer:
    """In plain PyTorch, and without waiting for the device."""

    def send(self, values: NDArray[Any]) -> Tensor:
        """To the device."""
        return torch.tensor(values)

    def forbid(self, logits: Tensor, rows: Tensor, masks: Tensor) -> None:
        """`masks` is int32 [rows, words]: a bit for each token that is allowed, the lowest first."""
        for row, mask in zip(rows.tolist(), masks.cpu().numpy().view(np.uint8), strict=True):
            allowed = np.unpackbits(mask, count=logits.shape[1], bitorder="little").view(np.bool_)
            logits[row].masked_fill_(torch.from_numpy(~allowed).to(logits.device), -torch.inf)

    def apply(self, logits: Tensor, constraints: Constraints) -> None:
        """In place."""
        rows, masked = constraints.rows, constraints.masked
        if biased := [each for each in rows if each.bias]:
            at = self._places(biased, [np.fromiter(each.bias, np.int32) for each in biased])
            biases = np.concatenate([np.fromiter(each.bias.values(), np.float32) for each in biased])
            logits[at] = (logits[at] + self.send(biases)).to(logits.dtype)
        if penalised := [each for each in rows if each.seen]:
            self._penalise(logits, penalised)
        if masked:
            masks = np.frombuffer(constraints.masks, np.int32).reshape(len(masked), -1)
            self.forbid(logits, self.send(np.array(masked, np.int32)), self.send(masks))
        if cut := [each for each in rows if each.min_p]:
            chosen = self.send(np.array([each.row for each in cut]))
            gaps = self.send(np.array([[each.temperature * math.log(each.min_p)] for each in cut], np.float32))
            own = logits[chosen]
            logits[chosen] = own.masked_fill_(own < own.amax(1, keepdim=True) + gaps, -torch.inf)

    def _penalise(self, logits: Tensor, rows: list[Constraint]) -> None:
        seen = [np.frombuffer(each.seen, np.int32) for each in rows]
        sizes, at = [len(each) for each in seen], self._places(rows, seen)
        counts = np.frombuffer(b"".join(each.counts for each in rows), np.int32)
        repetition, presence, frequency = np.array([each.penalties for each in rows], np.float32).T.repeat(sizes, 1)
        factors, amounts = self.send(np.array([repetition, presence * (counts > 0) + frequency * counts], np.float32))
        own = logits[at].float()
        logits[at] = (torch.where(own > 0, own / factors, own * factors) - amounts).to(logits.dtype)

    def _places(self, rows: list[Constraint], tokens: list[NDArray[np.int32]]) -> tuple[Tensor, Tensor]:
        owners = np.repeat([each.row for each in rows], [len(each) for each in tokens])
        row, token = self.send(np.stack([owners, np.concatenate(tokens)]))
        return row, token
