"""Linear layers in plain PyTorch, for any weight format: the reference for the Triton ones, and the CPU back end."""

import torch
from torch import Tensor
from torch.nn import functional

from engines.llmeng.config import ModelConfig
from engines.llmeng.families import GELU
from engines.llmeng.model.matrices import Matrix, WeightFormat


class Products:
    """Expands a quantized matrix each time it is used.

    A product that follows a norm is given the norm's weights, so that a format can prepare its input in the same pass.
    """

    def __init__(self, config: ModelConfig, weight_format: WeightFormat) -> None:
        self.config = config
        self.format = weight_format
        self.gelu = config.activation == GELU

    def token_counts(self) -> list[int]:
        """Steps of these sizes use every kernel."""
        return [1]

    def norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else functional.rms_norm(x, weight.shape, weight, self.config.norm_eps)

    def linear(self, x: Tensor, matrix: Matrix, norm: Tensor | None = None) -> Tensor:
        return functional.linear(self.format.round_input(self.norm(x, norm)), self.expand(matrix))

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Matrix) -> Tensor:
        """May overwrite `residual`."""
        return residual.addmm_(self.format.round_input(x), self.expand(matrix).T)

    def add_branch(self, residual: Tensor, x: Tensor, matrix: Matrix, norm: Tensor | None) -> Tensor:
        """Like `add_linear`, with a norm on the product if there is one."""
        if norm is None:
            return self.add_linear(residual, x, matrix)
        return residual.add_(self.norm(self.linear(x, matrix), norm))

    def gated_linear(self, x: Tensor, gate_up: Matrix, norm: Tensor | None = None) -> Tensor:
        gate, up = self.linear(x, gate_up, norm).chunk(2, dim=1)
        return (functional.gelu(gate, approximate="tanh") if self.gelu else functional.silu(gate)).mul_(up)

    def add_experts(
        self, residual: Tensor, x: Tensor, norm: Tensor | None, router: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        """May overwrite `residual`."""
        experts, hidden, mlp = self.config.experts, self.config.hidden, self.config.mlp
        assert experts
        x = self.norm(x, norm)
        shares, chosen = functional.linear(x, router).float().softmax(dim=1).topk(experts.active)
        if experts.renormalize:
            shares /= shares.sum(dim=1, keepdim=True)
        total = residual.float()
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, ranks = torch.where(chosen == expert)
            gated = self.gated_linear(x[tokens], gate_up[expert * 2 * mlp : (expert + 1) * 2 * mlp])
            result = self.linear(gated, down[expert * hidden : (expert + 1) * hidden])
            total.index_add_(0, tokens, result * shares[tokens, ranks, None])
        return total.to(residual.dtype)

    def logits(self, x: Tensor, head: Tensor, out: Tensor) -> Tensor:
        return torch.mm(x, head.T, out=out)

    def expand(self, matrix: Matrix) -> Tensor:
        return self.format.expand(matrix)
