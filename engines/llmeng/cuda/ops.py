"""The ops, as launches of Triton kernels. None waits for the GPU, so a CUDA graph can hold them."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.delta import recall
from engines.llmeng.cuda.kernels import layers, sampling
from engines.llmeng.hybrid.delta import DeltaLayer, Recurrent
from engines.llmeng.model.attention import Attention
from engines.llmeng.model.inputs import Inputs
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.products import Products

RACE_BLOCK = 2048


class TritonOps(TorchOps):
    """Logits and tokens are views of buffers that the next step overwrites, so that all graphs can share them."""

    def __init__(self, config: ModelConfig, products: Products, attention: Attention, max_rows: int) -> None:
        super().__init__(config, products, attention)
        dtype, device = products.format.dtype, products.format.device
        self.all_logits = torch.empty(max_rows, config.vocab, dtype=dtype, device=device)
        self._tokens = torch.zeros(max_rows, dtype=torch.int32, device=device)
        self._histograms = self._tokens.new_zeros(max_rows, sampling.BINS.value)
        self._hidden = {"HIDDEN": config.hidden, "HIDDEN_PAD": next_power_of_2(config.hidden)}

    def embed(self, embedding: Tensor, inputs: Inputs, last_tokens: Tensor) -> Tensor:
        out = embedding.new_empty(inputs.shape.tokens, self.config.hidden)
        layers.embed[(inputs.shape.tokens,)](out, embedding, inputs.tokens, inputs.rows, last_tokens, **self._hidden)
        return out

    def room_for_logits(self, x: Tensor) -> Tensor:
        return self.all_logits[: x.shape[0]]

    def recall(self, projected: Tensor, layer: DeltaLayer, recurrent: Recurrent, inputs: Inputs) -> Tensor:
        assert self.config.delta
        return recall(self.config.delta, projected, layer, recurrent, inputs)

    def sample(self, logits: Tensor, inputs: Inputs, last_tokens: Tensor, *, cuts: bool = True) -> Tensor:
        """Without `cuts`, no row has a top-k or top-p."""
        if logits.itemsize > 2:  # too many values for the histogram
            return super().sample(logits, inputs, last_tokens)
        rows, vocab = logits.shape
        parts = cdiv(vocab, RACE_BLOCK)
        floors, tokens = self.find_floors(logits, inputs) if cuts else None, self._tokens[:rows]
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
