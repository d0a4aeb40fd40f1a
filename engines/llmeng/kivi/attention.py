"""Attention over a quantized cache in plain PyTorch: the reference for the Triton kernels, and the CPU back end."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from engines.llmeng.kivi.layout import BLOCK, WINDOW, Layout
from engines.llmeng.model.attention import Attention
from engines.llmeng.model.inputs import Inputs


class KiviAttention(Attention):
    """A step's keys and values wait in `fresh` [2, kv_heads, tokens, head_dim] until `attend` files them."""

    format: Layout
    fresh: Tensor
    _in_order: tuple[Inputs, Inputs] | None = None  # a step's inputs, and the same with slots that index `fresh`

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotary: Tensor, cache: Tensor, inputs: Inputs
    ) -> Tensor:
        if self._in_order is None or self._in_order[0] is not inputs:
            slots = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
            self._in_order = inputs, replace(inputs, slots=slots)
        # Triton would compile again for a size that is not a multiple of 16.
        self.fresh = qkv.new_empty(2, self.config.kv_heads, (len(qkv) + 15) & ~15, self.config.head_dim)
        return super().rotate_and_store(qkv, qk_norm, rotary, self.fresh, self._in_order[1])

    def attend(self, queries: Tensor, cache: Tensor, inputs: Inputs, window: int = 0) -> Tensor:
        assert not window
        assert self._in_order is not None
        step, (windows, pages) = self._step(self._in_order[1]), self.format.split(cache)
        out = queries.new_zeros(queries.shape)
        for (_, length, first, last, seat, *_), table in zip(inputs.real_rows, step.tables, strict=True):
            start = length - (last + 1 - first)
            oldest = max(start // BLOCK - 1, 0) * BLOCK  # that any of these queries reads at full precision
            recent = torch.arange(oldest, length, device=out.device)
            remembered = windows[seat][:, :, recent[: start - oldest] % WINDOW]
            exact = torch.cat([remembered, self.fresh[:, :, first : last + 1]], dim=2)
            windows[seat][:, :, recent[-WINDOW:] % WINDOW] = exact[:, :, -WINDOW:]
            if len(completed := table[start // BLOCK : length // BLOCK]):
                blocks = exact[:, :, start // BLOCK * BLOCK - oldest : length // BLOCK * BLOCK - oldest]
                pages[completed] = self.format.pack(*torch.unflatten(blocks, 2, (-1, BLOCK))).transpose(0, 1)

            held = table[: max(len(table) - 2, 0)]
            packed = self.format.unpack(pages[held].transpose(0, 1)).flatten(2, 3)
            own = recent[start - oldest :, None]
            boundary = (own // BLOCK - 1) * BLOCK
            old = torch.arange(len(held) * BLOCK, device=out.device)
            mask = torch.cat([old < boundary, (boundary <= recent) & (recent <= own)], dim=1)
            keys, values = torch.cat([packed, exact], dim=2)[:, None]
            out[first : last + 1] = functional.scaled_dot_product_attention(
                queries[None, first : last + 1].transpose(1, 2), keys, values, mask, enable_gqa=True
            )[0].transpose(0, 1)
        return out.flatten(1)
