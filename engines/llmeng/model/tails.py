"""The end of each sequence, kept on the device, so that a step can start before the last one's result is known."""

import torch
from torch import Tensor

from engines.llmeng.batch import HELD, PENDING
from engines.llmeng.model.cache import Cache
from engines.llmeng.model.inputs import Field, Inputs

RING = 32  # more than the two newest tokens and the most guesses


class Tails:
    """In plain PyTorch: the reference for the kernels, and the CPU back end. A model and its draft share one."""

    def __init__(self, cache: Cache) -> None:
        self.block_size = cache.block_size
        self.tokens = cache.last_tokens.new_zeros(cache.seats + 1, RING)  # by seat, and position modulo RING
        self.newest = cache.last_tokens.new_zeros(cache.seats + 1)  # the position of a seat's newest sure token

    def place(self, inputs: Inputs) -> None:
        """Give each row with a HELD token its value, position, length and slot."""
        for index, token in enumerate(inputs.tokens[: inputs.shape.decodes].tolist()):
            if token < PENDING:
                row = inputs.rows[index]
                position = int(self.newest[row[Field.SEAT]]) + HELD - token
                inputs.tokens[index] = self.tokens[row[Field.SEAT], position % RING]
                inputs.positions[index], row[Field.LENGTH] = position, position + 1
                block = inputs.tables[row[Field.TABLE] + position // self.block_size]
                inputs.slots[index] = block * self.block_size + position % self.block_size

    def accept(self, chunks: Tensor, inputs: Inputs, sampled: Tensor, last_tokens: Tensor, *, sure: bool) -> Tensor:
        """How many guesses each chunk keeps. The token sampled after those joins its tail: `sure`, or as a guess.

        `chunks` has for each its first row, its guesses, and `Chunk.forced`. A guess that is kept enters `sampled`.
        """
        kept = []
        for first, guesses, forced in chunks.tolist():
            row = first
            for _ in range(guesses if forced < 0 else forced):
                if forced < 0 and sampled[row] != inputs.tokens[row + 1]:
                    break
                sampled[row] = inputs.tokens[row + 1]
                row += 1
            kept.append(row - first)
            _, length, _, last, seat, *_ = inputs.rows[row].tolist()
            self.tokens[seat, length % RING] = sampled[row]
            if sure:
                self.newest[seat], last_tokens[seat] = length, sampled[row]
                if inputs.tokens[last] != PENDING:  # That one has been there since the step before.
                    self.tokens[seat, (length - 1) % RING] = inputs.tokens[last]
        return torch.tensor(kept)
