"""What one rank holds and computes: some of the heads, a slice of each MLP or expert, and a slice of the vocabulary."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor, distributed
from torch.nn import functional

from engines.llmeng.config import ModelConfig
from engines.llmeng.model.checkpoint import Checkpoint, Cut
from engines.llmeng.model.matrices import Matrix
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.products import Products
from engines.llmeng.parallel.peer_memory import PeerMemory

Ops = TypeVar("Ops", bound=TorchOps)


@dataclass(frozen=True)
class Shard:
    whole: ModelConfig
    rank: int
    ranks: int

    @property
    def config(self) -> ModelConfig:
        """With fewer key-value heads than ranks, neighbours hold the same one."""
        whole, ranks = self.whole, self.ranks
        return replace(
            whole, heads=whole.heads // ranks, kv_heads=max(1, whole.kv_heads // ranks), mlp=whole.mlp // ranks
        )

    @property
    def head_rows(self) -> slice:
        """Equally many on each rank, so the last ranks may overlap."""
        count = -(-self.whole.vocab // self.ranks)
        first = min(self.rank * count, self.whole.vocab - count)
        return slice(first, first + count)

    def source(self, folder: Path) -> Checkpoint:
        """Reads only this rank's part of each tensor."""
        whole, dim = self.whole, self.whole.head_dim
        queries = whole.heads * dim, self.rank * self.config.heads * dim
        keys = whole.kv_heads * dim, self.rank * whole.kv_heads // self.ranks * dim
        mlp = whole.mlp, self.rank * self.config.mlp
        cuts = {
            "q_proj": Cut(0, *queries),
            "k_proj": Cut(0, *keys),
            "v_proj": Cut(0, *keys),
            "o_proj": Cut(1, *queries),
            "gate_proj": Cut(0, *mlp),
            "up_proj": Cut(0, *mlp),
            "down_proj": Cut(1, *mlp),
            "lm_head": Cut(0, whole.vocab, self.head_rows.start),
        }
        return Checkpoint(folder, cuts if self.ranks > 1 else None)


class ShardedProducts(Products):
    """One rank's products, in any format. Every rank ends with the same residual and logits, and so the same tokens.

    A sum through peer memory is put off until the norm that always reads the residual next, and one kernel does both.
    """

    def __init__(self, own: Products, peers: PeerMemory | None) -> None:
        super().__init__(own.config, own.format)
        self.peers = peers
        self._own = own
        self._unsummed: Tensor | None = None

    def token_counts(self) -> list[int]:
        return self._own.token_counts()

    def norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return self._own.norm(*self._settled(x, weight))

    def linear(self, x: Tensor, matrix: Matrix, norm: Tensor | None = None) -> Tensor:
        x, norm = self._settled(x, norm)
        return self._own.linear(x, matrix, norm)

    def gated_linear(self, x: Tensor, gate_up: Matrix, norm: Tensor | None = None) -> Tensor:
        x, norm = self._settled(x, norm)
        return self._own.gated_linear(x, gate_up, norm)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        own = self._own
        if self._peers_for(x):
            self._unsummed = own.linear(x, matrix)
            return residual
        return _summed(own.linear(x, matrix) if distributed.get_rank() else own.add_linear(residual, x, matrix))

    def add_branch(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Tensor | None) -> Tensor:
        if norm is None:
            return self.add_linear(residual, x, matrix)
        partial = self._own.linear(x, matrix)
        if peers := self._peers_for(x):
            return residual.add_(peers.sum(partial, None, norm, self.config.norm_eps))
        return residual.add_(self._own.norm(_summed(partial), norm))

    def add_experts(
        self, residual: Tensor, x: Tensor, norm: Tensor | None, router: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        (x, norm), peers = self._settled(x, norm), self._peers_for(x)
        start = torch.zeros_like(residual) if peers or distributed.get_rank() else residual
        partial = self._own.add_experts(start, x, norm, router, gate_up, down)
        if not peers:
            return _summed(partial)
        self._unsummed = partial
        return residual

    def logits(self, x: Tensor, head: Tensor, out: Tensor) -> Tensor:
        ranks, count, vocab = distributed.get_world_size(), len(head), self.config.vocab
        if self.peers:
            self.peers.spread_late()
        if self.peers and self.peers.gathers:
            parts = self.peers.gather(functional.linear(x, head))
        else:
            distributed.all_gather(list(parts := x.new_empty(ranks, len(x), count)), functional.linear(x, head))
        unseen = [part[:, max(0, (rank + 1) * count - vocab) :] for rank, part in enumerate(parts)]
        return torch.cat(unseen, dim=1, out=out)

    def _peers_for(self, x: Tensor) -> PeerMemory | None:
        return self.peers if self.peers and len(x) <= self.peers.tokens else None

    def _settled(self, x: Tensor, norm: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """An input, and the norm that it still needs. If a sum is due, `x` is the residual, and gains it."""
        partial, self._unsummed = self._unsummed, None
        if partial is None:
            return x, norm
        assert self.peers
        assert norm is not None
        return self.peers.sum(partial, x, norm, self.config.norm_eps), None


def over_ranks(ops: Ops, ranks: int, peers: PeerMemory | None = None) -> Ops:
    """Makes `ops` those of one rank among several."""
    if ranks > 1:
        ops.products = ShardedProducts(ops.products, peers)
    return ops


def _summed(partial: Tensor) -> Tensor:
    distributed.all_reduce(partial)
    return partial


def least(count: int, device: str) -> int:
    """Among the ranks."""
    counts = torch.tensor(count, device=device)
    distributed.all_reduce(counts, distributed.ReduceOp.MIN)
    return int(counts)
