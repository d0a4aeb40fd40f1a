"""Builds and launches kernels/prefill.cu, Hopper's attention for prompts."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.driver import CudaError, Kernel, compile_cubin, tensor_map
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.inputs import TILE, Inputs

THREADS = 384
SHARED_BYTES = 225 * 1024


class HopperPrefill:
    """It is compiled in the background."""

    def __init__(self, cache_format: CacheFormat, window: int) -> None:
        config, bits = cache_format.config, 8 * cache_format.stored_dtype.itemsize
        constants: dict[str, float] = {"HEADS": config.heads, "KV_HEADS": config.kv_heads, "CACHE_BITS": bits}
        constants |= {"TILE": TILE, "WINDOW": window, "SHARED_BYTES": SHARED_BYTES}
        pool = ThreadPoolExecutor(1)
        self._cubin = pool.submit(compile_cubin, Path(__file__).parent / "kernels" / "prefill.cu", constants)
        pool.shutdown(wait=False)

    @staticmethod
    def suits(cache_format: CacheFormat, device: Device) -> bool:
        sizes = cache_format.config.head_dim, cache_format.block_size
        return device.hopper and cache_format.dtype == torch.bfloat16 and sizes == (128, 64)

    def attend(self, out: Tensor, queries: Tensor, cache: Tensor, inputs: Inputs) -> bool:
        """Fill the prompts' rows of `out`. False if the kernel could not be built."""
        if self._kernel:
            lists = inputs.rows, inputs.tiles, inputs.tables
            self._kernel.launch(
                out, queries, cache, *lists, inputs.shape.tiles, cache.shape[2], tensor_map(cache.flatten(0, 2), 64)
            )
        return self._kernel is not None

    @cached_property
    def _kernel(self) -> Kernel | None:
        try:
            return Kernel(self._cubin.result(), "prefill", THREADS, SHARED_BYTES)
        except CudaError as error:
            print(f"llmeng: long prompts will be slower: {error}", file=sys.stderr)
            return None
