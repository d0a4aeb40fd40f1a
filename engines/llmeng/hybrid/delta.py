"""The gated delta net in plain PyTorch: the reference for its Triton kernels, and the CPU back end.

A head's state S is [key_dim, value_dim]. For each token, S fades, and then moves towards storing v under k:

    S *= exp(log_decay);  S += outer(k, strength * (v - k @ S));  output = q @ S
"""

from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from engines.llmeng.config import DeltaNet, ModelConfig
from engines.llmeng.model.matrices import Matrix
from engines.llmeng.model.mlp import Mlp

SPAN = 64  # tokens whose updates are solved for together
UNIT_EPS = 1e-6


@dataclass
class DeltaLayer(Mlp):
    index: int  # among the delta-net layers
    norm: Tensor  # [hidden]
    inward: Matrix  # [channels + 2 value_heads, hidden]: queries, keys, values, strengths and time steps
    taps: Tensor  # [taps, channels], the oldest token's first
    rates: Tensor  # [2, value_heads] in float32: log_decay = rates[0] * softplus(time step + rates[1])
    gate: Matrix  # [value_heads * value_dim, hidden]
    out_norm: Tensor  # [value_dim]
    out: Matrix  # [hidden, value_heads * value_dim]


@dataclass
class Recurrent:
    """What each seat's sequence remembers. A chunk that starts at position 0 does not read it."""

    recent: Tensor  # [layers, seats, taps - 1, channels]: the convolution's last inputs
    states: Tensor  # [layers, seats, value_heads, key_dim, value_dim] in float32

    @staticmethod
    def allocate(config: ModelConfig, seats: int, dtype: torch.dtype, device: str) -> "Recurrent":
        recent, states = _sizes(config, seats)
        return Recurrent(torch.empty(recent, dtype=dtype, device=device), torch.empty(states, device=device))

    @staticmethod
    def size(config: ModelConfig, seats: int, dtype: torch.dtype) -> int:
        """In bytes."""
        recent, states = _sizes(config, seats)
        return dtype.itemsize * prod(recent) + 4 * prod(states)


def _sizes(config: ModelConfig, seats: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    net = config.delta
    assert net
    outer = config.layers * net.run, seats
    return (*outer, net.taps - 1, net.channels), (*outer, net.value_heads, net.key_dim, net.value_dim)


def continue_sequence(net: DeltaNet, layer: DeltaLayer, projected: Tensor, recent: Tensor, state: Tensor) -> Tensor:
    """One chunk's outputs [tokens, value_heads, value_dim]. Updates `recent` and `state`."""
    count, keys = len(projected), net.key_heads * net.key_dim
    raw, strengths, steps = projected.split_with_sizes([net.channels, net.value_heads, net.value_heads], dim=1)
    window = torch.cat([recent, raw]).float()
    recent.copy_(window[count:])
    mixed = window[:count] * layer.taps[0]
    for tap in range(1, net.taps):
        mixed.addcmul_(window[tap : tap + count], layer.taps[tap])
    mixed = functional.silu(mixed)

    qk = mixed[:, : 2 * keys].view(count, 2, net.key_heads, net.key_dim)
    qk = qk * (qk.square().sum(dim=3, keepdim=True) + UNIT_EPS).rsqrt()
    q, k = qk.repeat_interleave(net.value_heads // net.key_heads, dim=2).permute(1, 2, 0, 3)
    v = mixed[:, 2 * keys :].view(count, net.value_heads, net.value_dim).transpose(0, 1)
    log_decays = layer.rates[0] * functional.softplus(steps.float() + layer.rates[1])
    parts = (q * net.key_dim**-0.5, k, v, strengths.float().sigmoid().T[:, :, None], log_decays.T[:, :, None])
    spans = zip(*(part.split(SPAN, dim=1) for part in parts), strict=True)
    return torch.cat([_advance(state, *span) for span in spans], dim=1).transpose(0, 1)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor) -> Tensor:
    """All are [heads, tokens, ...]. What a token writes depends linearly on what earlier ones wrote."""
    faded = log_decays.cumsum(dim=1)
    between = (faded - faded.mT).tril().exp().tril()
    writes = torch.linalg.solve_triangular(
        strengths * between * (k @ k.mT), strengths * (v - faded.exp() * (k @ state)), upper=False, unitriangular=True
    )
    out: Tensor = faded.exp() * (q @ state) + (between * (q @ k.mT)) @ writes
    state.mul_(faded[:, -1:].exp()).baddbmm_((k * between[:, -1:].mT).mT, writes)
    return out
