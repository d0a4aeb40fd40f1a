"""The ops, as launches of Triton kernels. None waits for the GPU, so a CUDA graph can hold them."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.delta import recall
from engines.llmeng.cuda.experts import ExpertKernels
from engines.llmeng.cuda.kernels import attention, layers, sampling
from engines.llmeng.hybrid.delta import DeltaLayer, Recurrent
from engines.llmeng.model.inputs import EXTRA_PIECES, MAX_PARTS, TILE, Inputs
from engines.llmeng.model.ops import TorchOps

# Chosen on an H100 with benchmarks/llmeng_kernels.py.
PREFILL = {"num_warps": 8, "num_stages": 2}
HOPPER_PREFILL = {"maxnreg": 128}  # two programs on each multiprocessor
DECODE = {"num_warps": 4, "num_stages": 2}
GATED = {"M": 128, "N": 128, "K": 64, "BAND": 16, "num_warps": 8, "num_stages": 4}
FUSE_GATE_FROM = 512  # tokens; below this, cuBLAS and a separate activation are faster
RACE_BLOCK = 2048


class TritonOps(TorchOps):
    """Logits and tokens are views of buffers that the next step overwrites, so that all graphs can share them."""

    def __init__(self, config: ModelConfig, block_size: int, max_rows: int, like: Tensor, *, paged: bool = True):
        super().__init__(config, block_size)
        self.paged = paged
        self.all_logits = like.new_empty(max_rows, config.vocab)
        self._tokens = like.new_zeros(max_rows, dtype=torch.int32)
        self._histograms = like.new_zeros(max_rows, sampling.BINS.value, dtype=torch.int32)
        self._partials = like.new_empty(max_rows + EXTRA_PIECES, config.heads, config.head_dim, dtype=torch.float32)
        self._partial_logs = like.new_empty(max_rows + EXTRA_PIECES, config.heads, dtype=torch.float32)
        self._arrivals = like.new_zeros(max_rows, config.kv_heads, dtype=torch.int32)
        self.experts = ExpertKernels(config.experts, like) if config.experts else None

        gpu = torch.cuda.get_device_properties(like.device) if like.is_cuda else None
        self.processors = gpu.multi_processor_count if gpu else 2
        hopper = gpu is not None and gpu.major == 9 and like.itemsize == 2
        self.prefill_options = PREFILL | (HOPPER_PREFILL if hopper and config.head_dim <= 128 else {})
        self.decode_options = DECODE
        self._fuses_gate = hopper and config.hidden % 8 == 0 and config.mlp % 8 == 0
        self._heads = {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "DIM": config.head_dim}
        self._paging = {**self._heads, "DIM_PAD": max(16, next_power_of_2(config.head_dim)), "BLOCK": block_size}
        self._hidden = {"HIDDEN": config.hidden, "HIDDEN_PAD": next_power_of_2(config.hidden)}

    def embed(self, embedding: Tensor, inputs: Inputs, last_tokens: Tensor) -> Tensor:
        out = embedding.new_empty(inputs.shape.tokens, self.config.hidden)
        layers.embed[(inputs.shape.tokens,)](out, embedding, inputs.tokens, inputs.rows, last_tokens, **self._hidden)
        return out

    def norm(self, x: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty_like(x)
        layers.norm[(x.shape[0],)](out, x, weight, self.config.norm_eps, **self._hidden)
        return out

    def gated_linear(self, x: Tensor, gate_up: Tensor) -> Tensor:
        tokens, mlp = x.shape[0], self.config.mlp
        if self._fuses_gate and tokens >= FUSE_GATE_FROM:
            return self.fused_gated_linear(x, gate_up)
        out = x.new_empty(tokens, mlp)
        layers.activate[tokens, cdiv(mlp, 1024)](out, self.linear(x, gate_up), mlp, 1024)
        return out

    def fused_gated_linear(self, x: Tensor, gate_up: Tensor) -> Tensor:
        (tokens, hidden), mlp = x.shape, self.config.mlp
        m, n, k = GATED["M"], GATED["N"], GATED["K"]
        out = x.new_empty(tokens, mlp)
        layers.gated_linear[(min(self.processors, cdiv(tokens, m) * cdiv(mlp, n)),)](
            TensorDescriptor.from_tensor(out, [m, n]),
            TensorDescriptor.from_tensor(x, [m, k]),
            TensorDescriptor.from_tensor(gate_up.view(2, mlp, hidden), [2, n, k]),
            tokens, hidden, mlp, PROGRAMS=self.processors, **GATED,
        )  # fmt: skip
        return out

    def add_experts(self, residual: Tensor, x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        assert self.experts
        return self.experts.add(residual, x, self.linear(x, router), gate_up, down)

    def room_for_logits(self, x: Tensor) -> Tensor:
        return self.all_logits[: x.shape[0]]

    def rotate_and_store(
        self, qkv: Tensor, qk_norm: Tensor | None, rotary: Tensor, cache: Tensor, inputs: Inputs
    ) -> Tensor:
        config, tokens = self.config, inputs.shape.tokens
        layers.rotate_and_store[tokens, cdiv(config.heads + 2 * config.kv_heads, 16)](
            qkv, qk_norm, rotary, cache, inputs.positions, inputs.slots, cache.shape[2], config.norm_eps,
            **self._heads, HALF_PAD=next_power_of_2(config.head_dim // 2), HEADS_AT_ONCE=16,
        )  # fmt: skip
        return qkv.view(tokens, -1, config.head_dim)[:, : config.heads]

    def attend(self, queries: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        """`queries` must be what `rotate_and_store` returned: the kernels assume its strides."""
        if not self.paged:
            return super().attend(queries, cache, inputs)
        config, shape, slots = self.config, inputs.shape, cache.shape[2]
        out = queries.new_empty(shape.tokens, config.heads * config.head_dim)
        if shape.decodes:
            attention.decode[config.kv_heads, shape.pieces](
                out, queries, cache, inputs.rows, inputs.pieces, inputs.tables,
                self._partials, self._partial_logs, self._arrivals, slots, **self._paging,
                GROUP_PAD=max(16, next_power_of_2(config.heads // config.kv_heads)), MAX_PARTS=MAX_PARTS,
                **self.decode_options,
            )  # fmt: skip
        if shape.tiles:
            attention.prefill[config.heads, shape.tiles](
                out, queries, cache, inputs.rows, inputs.tiles, inputs.tables, slots, **self._paging, TILE=TILE,
                **self.prefill_options,
            )  # fmt: skip
        return out

    def recall(self, projected: Tensor, layer: DeltaLayer, recurrent: Recurrent, inputs: Inputs) -> Tensor:
        assert self.config.delta
        return recall(self.config.delta, projected, layer, recurrent, inputs)

    def sample(self, logits: Tensor, inputs: Inputs, last_tokens: Tensor) -> Tensor:
        if logits.itemsize > 2:  # too many values for the histogram
            return super().sample(logits, inputs, last_tokens)
        rows, vocab = logits.shape
        parts = cdiv(vocab, RACE_BLOCK)
        floors, tokens = self.find_floors(logits, inputs), self._tokens[:rows]
        scores, ids = logits.new_empty(rows, parts, dtype=torch.float32), self._tokens.new_empty(rows, parts)
        sampling.race[rows, parts](scores, ids, logits, inputs.rows, floors, vocab, RACE_BLOCK, num_warps=8)
        sampling.pick[(rows,)](tokens, last_tokens, scores, ids, inputs.rows, vocab, parts, next_power_of_2(parts))
        return tokens

    def find_floors(self, logits: Tensor, inputs: Inputs) -> Tensor:
        """For each row, the lowest logit that top-k and top-p keep."""
        rows, vocab = logits.shape
        floors = logits.new_empty(rows, dtype=torch.float32)
        sampling.tally[rows, cdiv(vocab, 4096)](self._histograms, logits, inputs.rows, vocab, 4096)
        sampling.find_floor[(rows,)](floors, self._histograms, logits, inputs.rows, 8192, num_warps=16)
        return floors
