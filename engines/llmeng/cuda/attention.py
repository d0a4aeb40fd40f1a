"""Attention over a paged cache, as launches of Triton kernels."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.kernels import attention, layers
from engines.llmeng.cuda.prefill import HopperPrefill
from engines.llmeng.model.attention import Attention
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.inputs import EXTRA_PIECES, MAX_PARTS, TILE, Inputs
from engines.llmeng.model.sharing import MAX_SHARES, SHARE_QUERIES

# Chosen on an H100 with benchmarks/llmeng_kernels.py.
PREFILL = {"num_warps": 8, "num_stages": 2}
HOPPER_PREFILL = {"maxnreg": 128}  # two programs on each multiprocessor
DECODE = {"num_warps": 4, "num_stages": 2}
FP8_DECODE = {"num_warps": 2, "num_stages": 3}
SHARED = {"num_warps": 4, "num_stages": 3}
VERIFIED_QUERIES = 32  # in a program: rows of a sequence, times the heads that have one key


def verifying_span(config: ModelConfig, guesses: int) -> int:
    """How many rows of a sequence attend in one pass over its cache. That kernel has no window."""
    most = 1 if any(config.windows) else VERIFIED_QUERIES // (config.heads // config.kv_heads)
    return max(1, min(1 + guesses, most))


class TritonAttention(Attention):
    """Without `paged`, only keys and values are stored by a kernel, and attention is the reference's."""

    def __init__(self, cache_format: CacheFormat, max_rows: int, device: Device, *, paged: bool = True) -> None:
        super().__init__(cache_format)
        config, pieces = self.config, max_rows + EXTRA_PIECES
        self.paged = paged
        self._early = device.early
        self._partials = torch.empty(pieces, config.heads, config.head_dim, device=device.name)
        self._partial_logs = torch.empty(pieces, config.heads, device=device.name)
        self._arrivals = torch.zeros(max_rows, config.kv_heads, dtype=torch.int32, device=device.name)
        self._shared = torch.empty(config.kv_heads, MAX_SHARES * SHARE_QUERIES, config.head_dim, device=device.name)
        self._shared_logs = torch.empty(self._shared.shape[:2], device=device.name)

        windows = set(config.windows or [0]) if paged and HopperPrefill.suits(cache_format, device) else ()
        self.hopper_prefills = {window: HopperPrefill(cache_format, window) for window in windows}
        self.prefill_options = PREFILL | (HOPPER_PREFILL if device.hopper and config.head_dim <= 128 else {})
        self.decode_options = FP8_DECODE if cache_format.stored_dtype.itemsize == 1 else DECODE
        self.shared_options = SHARED | ({"num_stages": 2} if config.head_dim > 128 else {})  # Three fill shared memory.
        self._heads = {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "DIM": config.head_dim}
        padded = max(16, next_power_of_2(config.head_dim))
        self._paging = {**self._heads, "DIM_PAD": padded, "BLOCK": cache_format.block_size, **self._early}

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotary: Tensor, cache: Tensor, inputs: Inputs
    ) -> Tensor:
        config, tokens = self.config, inputs.shape.tokens
        layers.rotate_and_store[tokens, cdiv(config.heads + 2 * config.kv_heads, 16)](
            qkv, qk_norm, rotary, cache, inputs.positions, inputs.slots, cache.shape[2], config.norm_eps,
            **self._heads, HALF_PAD=next_power_of_2(config.head_dim // 2), HEADS_AT_ONCE=16, **self._early,
        )  # fmt: skip
        return qkv.view(tokens, -1, config.head_dim)[:, : config.heads]

    def attend(self, queries: Tensor, cache: Tensor, inputs: Inputs, window: int = 0) -> Tensor:
        """`queries` must be what `rotate_and_store` returned: the kernels assume its strides."""
        if not self.paged:
            return super().attend(queries, cache, inputs, window)
        config, shape, slots = self.config, inputs.shape, cache.shape[2]
        out = queries.new_empty(shape.tokens, config.heads * config.head_dim)
        sharing, hopper = shape.sharing and not window, self.hopper_prefills.get(window)
        if sharing:
            attention.shared_prefix[config.kv_heads, MAX_SHARES](
                self._shared, self._shared_logs, queries, cache, inputs.rows, inputs.shares, inputs.members,
                inputs.tables, slots, **self._paging, **self.shared_options,
            )  # fmt: skip
        if shape.decodes and shape.span > 1:
            self._verify(out, queries, cache, inputs)
        elif shape.decodes:
            attention.decode[config.kv_heads, shape.pieces](
                out, queries, cache, inputs.rows, inputs.pieces, inputs.tables,
                self._partials, self._partial_logs, self._arrivals,
                inputs.prefixes if sharing else None, self._shared, self._shared_logs, slots, **self._paging,
                GROUP_PAD=max(16, next_power_of_2(config.heads // config.kv_heads)), MAX_PARTS=MAX_PARTS,
                WINDOW=window, **self.decode_options,
            )  # fmt: skip
        if shape.tiles and not (hopper and hopper.attend(out, queries, cache, inputs)):
            attention.prefill[config.heads, shape.tiles](
                out, queries, cache, inputs.rows, inputs.tiles, inputs.tables, slots, **self._paging, TILE=TILE,
                WINDOW=window, **self.prefill_options,
            )  # fmt: skip
        return out

    def _verify(self, out: Tensor, queries: Tensor, cache: Tensor, inputs: Inputs) -> None:
        config, shape = self.config, inputs.shape
        count = shape.span * config.heads // config.kv_heads
        logs = self._partial_logs.new_empty(config.kv_heads, shape.pieces, count)
        partials = logs.new_empty(*logs.shape, config.head_dim)
        attention.verify[config.kv_heads, shape.pieces](
            out, queries, cache, inputs.rows, inputs.pieces, inputs.tables, partials, logs, self._arrivals,
            cache.shape[2], **self._paging, SPAN=shape.span, QUERIES_PAD=max(16, next_power_of_2(count)), **DECODE,
        )  # fmt: skip
