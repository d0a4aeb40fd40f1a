"""Choose the formats of the weights and of the cache, and their reference ops."""

import math

import torch

from engines.llmeng.awq.format import Awq
from engines.llmeng.config import ModelConfig
from engines.llmeng.fp8.format import Fp8, Fp8Cache
from engines.llmeng.kivi.attention import KiviAttention
from engines.llmeng.kivi.layout import BITS, BLOCK, Layout
from engines.llmeng.model.attention import Attention
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.ops import TorchOps
from engines.llmeng.model.products import Products
from engines.llmeng.settings import Settings

BLOCK_SIZE = {"cpu": 16, "cuda": 64}


def weight_format(settings: Settings, config: ModelConfig) -> WeightFormat:
    """`config` is that of one rank."""
    dtype, device, (method, group) = getattr(torch, settings.dtype), settings.device, config.quantization
    split_widths = (config.mlp, config.heads * config.head_dim, config.experts.shared_mlp if config.experts else 0)
    own_group = group  # A rank's columns may start inside a stored group.
    if group and settings.tensor_parallel > 1:
        own_group = math.gcd(group, *split_widths)
    if method == "awq":
        return Awq(dtype, device, own_group, group // own_group)
    if method == "fp8":
        hopper = device == "cuda" and torch.cuda.get_device_capability()[0] == 9
        aligned = math.gcd(config.hidden, *split_widths) % 16 == 0 and own_group % 32 == 0
        return Fp8(dtype, device, own_group, rounds_inputs=hopper and aligned and dtype.itemsize == 2)
    return WeightFormat(dtype, device)


def cache_format(settings: Settings, config: ModelConfig) -> CacheFormat:
    seats, dtype = settings.max_running, getattr(torch, settings.dtype)
    if settings.kv_cache in BITS:
        return Layout(config, BLOCK, seats, dtype, BITS[settings.kv_cache])
    kind = Fp8Cache if settings.kv_cache == "fp8" else CacheFormat
    return kind(config, BLOCK_SIZE[settings.device], seats, dtype, kept_states=settings.kept_states)


def reference_ops(weights: WeightFormat, cache: CacheFormat) -> TorchOps:
    attention = KiviAttention(cache) if isinstance(cache, Layout) else Attention(cache)
    return TorchOps(cache.config, Products(cache.config, weights), attention)
