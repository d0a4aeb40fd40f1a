"""The seam for cache formats: how keys and values are laid out, and what they cost."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from engines.llmeng.batch import Batch
from engines.llmeng.config import ModelConfig
from engines.llmeng.hybrid.delta import Recurrent


@dataclass
class Cache:
    """What sequences keep on the device between steps. A spare block and a spare seat take padding's writes."""

    blocks: int
    block_size: int
    seats: int
    kv: Tensor  # [layers, ...], as its format lays it out; an unwritten slot may hold anything, NaN too
    last_tokens: Tensor  # [seats + 1]
    recurrent: Recurrent | None = None  # of the seats, and then of the prefix cache's slots

    def copy_states(self, batch: Batch) -> None:
        """Do what the chunks' `keep` and `resume` ask."""
        if self.recurrent:
            moves = [(chunk.seat, self.seats + chunk.keep) for chunk in batch if chunk.keep >= 0]
            moves += [(self.seats + chunk.resume, chunk.seat) for chunk in batch if chunk.resume >= 0]
            for source, target in moves:
                for tensor in (self.recurrent.recent, self.recurrent.states):
                    tensor[:, target] = tensor[:, source]


@dataclass(frozen=True)
class CacheFormat:
    """A layer's cache is [2 (keys, values), kv_heads, slots, head_dim]; a block is `block_size` adjacent slots."""

    config: ModelConfig
    block_size: int
    seats: int
    dtype: torch.dtype  # the model's
    kept_states: int = field(default=0, kw_only=True)

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def block_bytes(self) -> int:
        """In all layers."""
        config = self.config
        return 2 * config.layers * config.kv_heads * config.head_dim * self.block_size * self.stored_dtype.itemsize

    @property
    def fixed_bytes(self) -> int:
        """What it takes whatever the number of blocks."""
        states = self.seats + self.kept_states
        return self.block_bytes + (Recurrent.size(self.config, states, self.dtype) if self.config.delta else 0)

    def allocate(self, blocks: int, device: str) -> Cache:
        config = self.config
        size = (config.layers, 2, config.kv_heads, (blocks + 1) * self.block_size, config.head_dim)
        kv = torch.empty(size, dtype=self.stored_dtype, device=device)
        recurrent = (
            Recurrent.allocate(config, self.seats + self.kept_states, self.dtype, device) if config.delta else None
        )
        last_tokens = kv.new_zeros(self.seats + 1, dtype=torch.int32)
        return Cache(blocks, self.block_size, self.seats, kv, last_tokens, recurrent)

    def encode(self, numbers: Tensor) -> Tensor:
        """Keys or values, as they are stored."""
        return numbers
