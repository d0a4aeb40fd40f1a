"""The sequences' tails, as launches of Triton kernels."""

from torch import Tensor

from engines.llmeng.cuda.kernels import tails
from engines.llmeng.model.inputs import Inputs
from engines.llmeng.model.tails import Tails


class TritonTails(Tails):
    def place(self, inputs: Inputs) -> None:
        lists = inputs.tokens, inputs.positions, inputs.slots, inputs.rows, inputs.tables
        tails.place[(inputs.shape.decodes,)](self.tokens, self.newest, *lists, self.block_size, num_warps=1)

    def accept(self, chunks: Tensor, inputs: Inputs, sampled: Tensor, last_tokens: Tensor, *, sure: bool) -> Tensor:
        kept = chunks.new_empty(len(chunks))
        tails.accept[(len(chunks),)](
            kept, self.tokens, self.newest, last_tokens, sampled, chunks, inputs.tokens, inputs.rows, sure, num_warps=1
        )
        return kept
