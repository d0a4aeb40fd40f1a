"""Builds and launches decode/decode.cu, which decodes a very small batch through all layers in one launch."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from engines.llmeng.batch import Batch
from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.driver import CudaError, Kernel, compile_cubin
from engines.llmeng.model.cache import Cache
from engines.llmeng.model.inputs import Inputs
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.weights import Layer, Weights, projections
from engines.llmeng.settings import Settings

ROW_COUNTS = (1, 2, 4, 8)
MIXTURE_ROW_COUNTS = (1, 2)  # Rows that chose the same expert each read it.
THREADS = 384
SHARED_BYTES = 227 * 1024
ACTIVATION_BYTES = 100 * 1024  # of the shared memory; most of the rest is the ring of weights
MAX_SPLITS = 16
WEIGHT_BITS = {"none": 16, "fp8": 8, "awq": 4}
GROUP = 128  # columns that a warp multiplies at once, and so the only group that a scale may cover
LINE_BYTES = 2048  # of each line of a matrix, in a whole stage
SMALL_LAYER = 2**26  # parameters; below this, a layer's time goes as much to hand-overs as to reading weights
UNEVEN_PAGES = 32  # The time to attend over this many is about what the megakernel saves on a layer.
PHASES = ("qkv", "attention", "merge", "out", "router", "gate_up", "down", "head", "guess")


def constants(config: ModelConfig, cache: Cache, rows: int, blocks: int, guesses: int = 0) -> dict[str, float]:
    experts, (method, group) = config.experts, config.quantization
    return {
        "LAYERS": config.layers,
        "HIDDEN": config.hidden,
        "MLP": config.mlp,
        "HEADS": config.heads,
        "KV_HEADS": config.kv_heads,
        "DIM": config.head_dim,
        "VOCAB": config.vocab,
        "EPS": config.norm_eps,
        "QK_NORM": int(config.qk_norm),
        "EXPERTS": experts.count if experts else 0,
        "ACTIVE": experts.active if experts else 0,
        "RENORMALIZE": int(experts.renormalize) if experts else 0,
        "WEIGHT_BITS": WEIGHT_BITS[method],
        "GROUPED": int(group > 0),
        "CACHE_BITS": 8 * cache.kv.itemsize,
        "ROWS": rows,
        "CHAIN": min(rows, 1 + guesses),
        "BLOCKS": blocks,
        "PAGE": cache.block_size,
        "CACHE_SLOTS": cache.kv.shape[3],
        "SHARED_BYTES": SHARED_BYTES,
        "MAX_SPLITS": MAX_SPLITS,
        "TIMELINE": 0,
        **_pacing(config),
    }


def _pacing(config: ModelConfig) -> dict[str, int]:
    """How many stages the loader has in flight and the scout is ahead, and the cycles between the scout's fetches.

    Chosen on an H100 with benchmarks/llmeng_kernels.py.
    """
    in_flight, ahead, bits = 3, 8, WEIGHT_BITS[config.quantization.method]
    if sum(each.experts * each.rows * each.columns for each in projections(config).values()) < SMALL_LAYER:
        in_flight = 2
    elif bits < 16 and config.experts:
        in_flight, ahead = 4, 0
    elif bits < 16:
        ends_in_a_short_stage = config.hidden * bits // 8 % LINE_BYTES
        in_flight, ahead = (4 if ends_in_a_short_stage else 3), 16
    return {"IN_FLIGHT": in_flight, "AHEAD": ahead, "SCOUT_PAUSE": 90, "GUESS_PAUSE": 170}


def inner_width(config: ModelConfig, rows: int) -> int:
    return config.mlp * (rows * config.experts.active if config.experts else 1)


def compile_megakernel(values: dict[str, float]) -> bytes:
    return compile_cubin(Path(__file__).parent / "decode" / "decode.cu", values)


def start_compiling(
    config: ModelConfig, dtype: torch.dtype, cache: Cache, settings: Settings
) -> dict[int, Future[bytes]]:
    """A binary for each number of rows, smallest first, built in the background. Raises if none would work."""
    gpu = torch.cuda.get_device_properties()
    blocks, experts = gpu.multi_processor_count, config.experts
    counts = [
        rows
        for rows in (MIXTURE_ROW_COUNTS if experts else ROW_COUNTS)
        if rows <= min(settings.max_rows, blocks // config.kv_heads)
        and 2 * rows * max(config.hidden, inner_width(config, rows), config.heads * config.head_dim) <= ACTIVATION_BYTES
    ]
    needs = {
        "a Hopper GPU": (gpu.major, gpu.minor) == (9, 0),
        "a single rank": settings.tensor_parallel == 1,
        "a model without delta-net layers, biases, windows or Gemma's norms": not (
            config.delta or config.qkv_bias or any(config.windows) or config.post_norms
        ),
        "at most 128 experts, in eights, up to 1,024 wide and 32 to a token": not experts
        or (experts.count in range(8, 129, 8) and config.mlp <= 1024 and experts.active <= 32),
        "a multiprocessor for every 8 experts": not experts or experts.count <= 8 * blocks,
        "bfloat16": dtype == torch.bfloat16,
        "a cache of 16 or 8 bits": cache.kv.is_floating_point(),
        f"quantization in groups of {GROUP}": config.quantization.group in (0, GROUP),
        "2 to 255 layers": 2 <= config.layers <= 255,
        "a head size of 64 or 128": config.head_dim in (64, 128),
        "at most 8 heads for each key": config.heads <= 8 * config.kv_heads,
        "widths that are multiples of 32": config.hidden % 32 == 0 and config.mlp % 32 == 0,
        "activations that fit in shared memory": bool(counts),
    }
    if missing := [need for need, met in needs.items() if not met]:
        raise CudaError(f"it needs {' and '.join(missing)}")
    pool, guesses = ThreadPoolExecutor(), settings.draft_tokens
    futures = {
        rows: pool.submit(compile_megakernel, constants(config, cache, rows, blocks, guesses)) for rows in counts
    }
    pool.shutdown(wait=False)
    return futures


def attention_router(layer: Layer, stored: WeightFormat) -> Tensor | None:
    """Gives what attention's output adds to the router's scores, but for the scale of their norm."""
    if layer.router is None:
        return None
    out = replace(stored, dtype=torch.float32).expand(layer.out).float()
    return ((layer.router.float() * layer.mlp_norm) @ out).to(layer.router.dtype)


class LayerTable:
    """Each layer's addresses on the GPU, as in `struct Layer`."""

    def __init__(self, weights: Weights, stored: WeightFormat, cache: Cache) -> None:
        self._routers = [attention_router(layer, stored) for layer in weights.layers]
        rows = [_addresses(*each) for each in zip(weights.layers, self._routers, cache.kv, strict=True)]
        self.addresses = torch.tensor(rows, dtype=torch.int64, device="cuda")


def _addresses(layer: Layer, router: Tensor | None, cache: Tensor) -> list[int]:
    tensors = [layer.attention_norm, layer.qk_norm, layer.mlp_norm, layer.router, router]
    for matrix in (layer.qkv, layer.out, layer.gate_up, layer.down):
        tensors += [matrix.values] if matrix.scales is None else [matrix.values, matrix.scales]
    return [0 if tensor is None else tensor.data_ptr() for tensor in (*tensors, cache)]


class Megakernel:
    def __init__(
        self,
        cubin: bytes,
        rows: int,
        config: ModelConfig,
        weights: Weights,
        layers: LayerTable,
        cache: Cache,
        logits: Tensor,
    ) -> None:
        blocks = torch.cuda.get_device_properties().multi_processor_count
        self._kernel = Kernel(cubin, "decode", THREADS, SHARED_BYTES)
        self._layers, self._logits = layers, logits[:rows]
        self._page, self._blocks_a_head = cache.block_size, blocks // config.kv_heads
        self._splits = min(MAX_SPLITS, self._blocks_a_head // rows)
        head_words = 2 * config.head_dim + MAX_SPLITS * (config.head_dim + 8)
        words = config.heads * head_words + 2 * config.kv_heads * config.head_dim + 2 * config.hidden
        words += 2 * (config.experts.count if config.experts else 4) + inner_width(config, rows)
        mail = torch.zeros(rows * words, dtype=torch.int32, device="cuda")  # struct Mail
        self.cycles = torch.zeros(blocks, len(PHASES), 2, dtype=torch.int32, device="cuda")
        """If built with TIMELINE, each block's clock cycles in each phase: waiting for its input, and working."""
        self._fixed = (weights.embedding, weights.norm, weights.head, weights.rotary, cache.last_tokens, mail)

    def suits(self, batch: Batch) -> bool:
        """Each row gets the same share of the GPU for attention, so one far longer than the rest is better batched."""
        pages = [chunk.start // self._page + 1 for chunk in batch]
        return max(pages) / self._splits - sum(pages) / self._blocks_a_head < UNEVEN_PAGES

    def forward(self, inputs: Inputs) -> Tensor:
        batch = inputs.tokens, inputs.rows, inputs.tables
        self._kernel.launch_together(self._layers.addresses, *self._fixed, *batch, self._logits, self.cycles)
        return self._logits
