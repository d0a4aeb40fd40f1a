"""Builds and launches kernels/prefill.cu, Hopper's attention for prompts."""

import torch
from torch import Tensor

from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.driver import OptionalKernel, tensor_map
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.inputs import TILE, Inputs


class HopperPrefill:
    def __init__(self, cache_format: CacheFormat, window: int) -> None:
        config, bits = cache_format.config, 8 * cache_format.stored_dtype.itemsize
        constants: dict[str, float] = {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "CACHE_BITS": bits}
        self.kernel = OptionalKernel("prefill", constants | {"TILE": TILE, "WINDOW": window})

    @staticmethod
    def suits(cache_format: CacheFormat, device: Device) -> bool:
        sizes = cache_format.config.head_dim, cache_format.block_size
        return device.hopper and cache_format.dtype == torch.bfloat16 and sizes == (128, 64)

    def attend(self, out: Tensor, queries: Tensor, cache: Tensor, inputs: Inputs) -> bool:
        """Fill the prompts' rows of `out`. False if the kernel could not be built."""
        if kernel := self.kernel.built:
            lists = inputs.rows, inputs.tiles, inputs.tables
            kernel.launch(
                out, queries, cache, *lists, inputs.shape.tiles, cache.shape[2], tensor_map(cache.flatten(0, 2), 64)
            )
        return kernel is not None
