"""Linear layers on a GPU, for matrices that are in the model's own type or are expanded to it."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.experts import ExpertKernels
from engines.llmeng.cuda.kernels import layers
from engines.llmeng.model.matrices import Matrix, WeightFormat
from engines.llmeng.model.products import Products

# Chosen on an H100 with benchmarks/llmeng_kernels.py.
GATED = {"M": 128, "N": 128, "K": 64, "BAND": 16, "num_warps": 8, "num_stages": 4}
FUSE_GATE_FROM = 512  # tokens; below this, cuBLAS and a separate activation are faster


class TritonProducts(Products):
    def __init__(self, config: ModelConfig, weight_format: WeightFormat, device: Device) -> None:
        super().__init__(config, weight_format)
        self.device = device
        self.experts = self.expert_kernels() if config.experts else None
        aligned = math.gcd(config.hidden, config.mlp, config.experts.shared_mlp if config.experts else 0) % 8 == 0
        self._fuses_gate = device.hopper and weight_format.dtype.itemsize == 2 and aligned and not self.gelu

    def expert_kernels(self) -> ExpertKernels:
        return ExpertKernels(self.config, self.device, self.format.dtype, self.format.dtype.itemsize)

    def token_counts(self) -> list[int]:
        return self.experts.token_counts() if self.experts else [1]

    def norm(self, x: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return x
        out, (tokens, hidden) = torch.empty_like(x), x.shape
        layers.norm[(tokens,)](
            out, x, weight, self.config.norm_eps, hidden, next_power_of_2(hidden), **self.device.early
        )
        return out

    def gated_linear(self, x: Tensor, gate_up: Matrix, norm: Tensor | None = None) -> Tensor:
        if self._fuses_gate and len(x) >= FUSE_GATE_FROM:
            return self.fused_gated_linear(self.norm(x, norm), self.expand(gate_up))
        return self.activate(self.linear(x, gate_up, norm))

    def activate(self, gate_and_up: Tensor) -> Tensor:
        tokens, mlp = len(gate_and_up), gate_and_up.shape[1] // 2
        out = gate_and_up.new_empty(tokens, mlp)
        layers.activate[tokens, cdiv(mlp, 1024)](out, gate_and_up, mlp, 1024, self.gelu, **self.device.early)
        return out

    def fused_gated_linear(self, x: Tensor, gate_up: Tensor) -> Tensor:
        (tokens, hidden), mlp, processors = x.shape, len(gate_up) // 2, self.device.processors
        m, n, k = GATED["M"], GATED["N"], GATED["K"]
        out = x.new_empty(tokens, mlp)
        layers.gated_linear[(min(processors, cdiv(tokens, m) * cdiv(mlp, n)),)](
            TensorDescriptor.from_tensor(out, [m, n]),
            TensorDescriptor.from_tensor(x, [m, k]),
            TensorDescriptor.from_tensor(gate_up.view(2, mlp, hidden), [2, n, k]),
            tokens, hidden, mlp, PROGRAMS=processors, **GATED,
        )  # fmt: skip
        return out

    def add_experts(
        self, residual: Tensor, x: Tensor, norm: Tensor | None, router: Tensor, gate_up: Matrix, down: Matrix
    ) -> Tensor:
        assert self.experts
        if gate_up.values.dtype != x.dtype:  # Only the chosen experts are worth expanding.
            return super().add_experts(residual, x, norm, router, gate_up, down)
        x = self.norm(x, norm)
        routing = self.experts.route(functional.linear(x, router))
        gated = self.experts.multiply(routing, Matrix.of(x), gate_up, gated=True)
        return self.experts.combine(routing, residual, self.experts.multiply(routing, Matrix.of(gated), down))
