"""Attention over a paged cache in plain PyTorch: the reference for the Triton kernels, and the CPU back end."""

import torch
from torch import Tensor
from torch.nn import functional

from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.inputs import Inputs


class _Step:
    """What every layer of a step needs from its inputs, worked out once."""

    def __init__(self, inputs: Inputs, block_size: int) -> None:
        self.inputs = inputs
        self.tables = [inputs.tables[at : at - (-length // block_size)] for at, length, *_ in inputs.spans]
        self.slots = inputs.slots.long()
        self.turns: dict[int, tuple[Tensor, Tensor]] = {}  # by table: the factors of a head, and of its swapped halves


class Attention:
    """`cache` is one layer's, as its format lays it out."""

    def __init__(self, cache_format: CacheFormat) -> None:
        self.format = cache_format
        self.config = cache_format.config
        self._last_step: _Step | None = None

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotary: Tensor, cache: Tensor, inputs: Inputs
    ) -> Tensor:
        """Normalise and rotate queries and keys, cache keys and values, and return queries [tokens, heads, dim].

        May overwrite `qkv`.
        """
        heads, kv_heads, dim = self.config.heads, self.config.kv_heads, self.config.head_dim
        qkv = qkv.view(len(qkv), -1, dim)
        qk = qkv[:, : heads + kv_heads]
        exact = qk.float()
        if qk_norm is not None:
            exact = functional.rms_norm(exact, (dim,), None, self.config.norm_eps)
            exact[:, :heads] *= qk_norm[0]
            exact[:, heads:] *= qk_norm[1]
        step = self._step(inputs)
        if id(rotary) not in step.turns:
            cos, sin = rotary[inputs.positions, None].chunk(2, dim=2)
            step.turns[id(rotary)] = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        own, swapped = step.turns[id(rotary)]
        qk.copy_(exact.roll(dim // 2, 2).mul_(swapped).addcmul_(exact, own))
        stored = self.format.encode(qkv[:, heads:]).transpose(0, 1)
        _as_copyable(cache).flatten(0, 1).index_copy_(1, step.slots, _as_copyable(stored))
        return qkv[:, :heads]

    def attend(self, queries: Tensor, cache: Tensor, inputs: Inputs, window: int = 0) -> Tensor:
        """Causal attention of each chunk over its sequence's cache: [tokens, heads * dim].

        Unless `window` is 0, a query sees only so many tokens, its own included.
        """
        _, heads, dim = queries.shape
        kv_heads = self.config.kv_heads
        blocks = _as_copyable(cache).view(2 * kv_heads, -1, self.format.block_size * dim)
        out = queries.new_zeros(queries.shape)
        step = self._step(inputs)
        for (_, length, first, last, *_), held in zip(inputs.spans, step.tables, strict=True):
            numbers = blocks.index_select(1, held).view(cache.dtype).to(queries.dtype)
            keys, values = numbers.view(2, 1, kv_heads, -1, dim)[:, :, :, :length]
            if first == last:  # The heads that share a key stand in for query positions, so it is read once.
                grouped = queries[first].view(1, kv_heads, -1, dim)
                keys, values = keys[:, :, -window:], values[:, :, -window:]
                out[first] = functional.scaled_dot_product_attention(grouped, keys, values).reshape(heads, dim)
                continue
            count = last + 1 - first
            mask = None
            if count < length or window:
                mask = torch.ones(count, length, dtype=torch.bool, device=out.device).tril(length - count)
                mask = mask.triu(length - count - window + 1) if window else mask
            chunk = queries[None, first : last + 1].transpose(1, 2)
            out[first : last + 1] = functional.scaled_dot_product_attention(
                chunk, keys, values, mask, is_causal=mask is None, enable_gqa=True
            )[0].transpose(0, 1)
        return out.flatten(1)

    def _step(self, inputs: Inputs) -> _Step:
        if self._last_step is None or self._last_step.inputs is not inputs:
            self._last_step = _Step(inputs, self.format.block_size)
        return self._last_step


def _as_copyable(numbers: Tensor) -> Tensor:
    """PyTorch cannot copy 8-bit floats by index."""
    return numbers.view(torch.uint8) if numbers.itemsize == 1 else numbers
