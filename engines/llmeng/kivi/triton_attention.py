"""Attention over a quantized cache, as launches of Triton kernels."""

from torch import Tensor
from triton import next_power_of_2

from engines.llmeng.cuda.attention import TritonAttention
from engines.llmeng.kivi import kernels
from engines.llmeng.kivi.attention import KiviAttention
from engines.llmeng.model.inputs import MAX_PARTS, TILE, Inputs

# Chosen on an H100.
DECODE = {"num_warps": 1, "num_stages": 3}  # With more warps, each tile crosses shared memory again.
PREFILL = {"num_warps": 8, "num_stages": 2, "maxnreg": 128}
PACKERS = 16  # programs that share a prefill chunk's blocks


class TritonKiviAttention(KiviAttention, TritonAttention):
    def attend(self, queries: Tensor, cache: Tensor, inputs: Inputs, window: int = 0) -> Tensor:
        assert not window
        if not self.paged:
            return super().attend(queries, cache, inputs)
        heads, kv_heads, dim, shape = self.config.heads, self.config.kv_heads, self.config.head_dim, inputs.shape
        windows, pages = self.format.split(cache)
        memory = (self.fresh, windows, pages, inputs.rows, inputs.tables, self.fresh.shape[2])
        sizes = (kv_heads, dim, self.format.bits, self.format.value_group)
        out = queries.new_empty(shape.tokens, heads * dim)
        kernels.pack[kv_heads, shape.rows, PACKERS if shape.tiles else 1](*memory, *sizes)
        if shape.decodes:
            partials, sharing = (self._partials, self._partial_logs), max(16, next_power_of_2(heads // kv_heads))
            kernels.decode[kv_heads, shape.pieces](
                *partials, queries, inputs.pieces, *memory, heads, *sizes, sharing, **DECODE
            )
            kernels.merge[heads, shape.pieces](out, *partials, inputs.pieces, heads, dim, MAX_PARTS)
        if shape.tiles:
            kernels.prefill[heads, shape.tiles](out, queries, inputs.tiles, *memory, heads, *sizes, TILE, **PREFILL)
        kernels.remember[kv_heads, shape.rows](self.fresh, windows, inputs.rows, self.fresh.shape[2], kv_heads, dim)
        return out
