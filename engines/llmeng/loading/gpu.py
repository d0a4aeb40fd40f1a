"""Choose a GPU's kernels for the formats in use, compile them, and capture the graphs."""

import sys

import torch
from msgspec.structs import replace

from engines.llmeng.awq.format import Awq
from engines.llmeng.awq.triton_products import AwqProducts
from engines.llmeng.config import ModelConfig
from engines.llmeng.cuda.attention import TritonAttention
from engines.llmeng.cuda.device import Device
from engines.llmeng.cuda.driver import CudaError
from engines.llmeng.cuda.megakernel import LayerTable, Megakernel, start_compiling
from engines.llmeng.cuda.ops import TritonOps
from engines.llmeng.cuda.products import TritonProducts
from engines.llmeng.cuda.runner import CudaRunner
from engines.llmeng.fp8.format import Fp8
from engines.llmeng.fp8.triton_products import Fp8Products
from engines.llmeng.kivi.layout import Layout
from engines.llmeng.kivi.triton_attention import TritonKiviAttention
from engines.llmeng.loading.formats import cache_format, weight_format
from engines.llmeng.model.cache import CacheFormat
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.weights import Weights
from engines.llmeng.parallel.peer_memory import PeerMemory
from engines.llmeng.parallel.shards import over_ranks
from engines.llmeng.settings import Settings, StartError


def triton_ops(weights: WeightFormat, cache: CacheFormat, max_rows: int, *, paged: bool = True) -> TritonOps:
    """Without `paged`, attention is the reference's."""
    config, device = cache.config, Device.named(weights.device)
    products: TritonProducts
    if isinstance(weights, Awq):
        products = AwqProducts(config, weights, device)
    elif isinstance(weights, Fp8) and weights.rounds_inputs:
        products = Fp8Products(config, weights, device)
    else:
        products = TritonProducts(config, weights, device)
    kind = TritonKiviAttention if isinstance(cache, Layout) else TritonAttention
    return TritonOps(config, products, kind(cache, max_rows, device, paged=paged), max_rows)


def load_cuda_runner(
    settings: Settings, config: ModelConfig, weights: Weights, blocks: int, peers: PeerMemory | None = None
) -> tuple[Settings, CudaRunner]:
    paged = _has_paged_attention(settings, config)
    eager = settings.eager or not paged  # SDPA needs each sequence's length on the host.
    stored, layout = weight_format(settings, config), cache_format(settings, config)
    if isinstance(stored, Fp8) and config.experts and not stored.rounds_inputs:
        eager = True  # The reference asks the host which experts were chosen.
    settings = replace(settings, attention="triton" if paged else "sdpa", eager=eager)
    torch.cuda.empty_cache()  # of what loading used
    cache = layout.allocate(blocks, "cuda")
    ops = over_ranks(triton_ops(stored, layout, settings.max_rows, paged=paged), settings.tensor_parallel, peers)
    runner = CudaRunner(ops, weights, cache, settings)
    forced = settings.megakernel == "on"
    try:
        wanted = forced or (settings.megakernel == "auto" and not eager and not isinstance(layout, Layout))
        compiling = start_compiling(config, stored.dtype, cache, settings) if wanted else {}
        runner.warm_up()
        if compiling:
            layers = LayerTable(weights, stored, cache)
            runner.megakernels = {
                rows: Megakernel(binary.result(), rows, config, weights, layers, cache, ops.all_logits)
                for rows, binary in compiling.items()
            }
    except CudaError as error:
        if forced:
            raise StartError(f"--megakernel on: {error}; use --megakernel auto") from error
        print(f"llmeng: decoding without the megakernel: {error}", file=sys.stderr)
        runner.warm_up()
    if not eager:
        runner.capture()
    megakernel = settings.megakernel if runner.megakernels else "off"
    return replace(settings, megakernel=megakernel), runner


def _has_paged_attention(settings: Settings, config: ModelConfig) -> bool:
    """Without tensor cores the attention kernels take minutes to compile, and larger heads overflow shared memory."""
    generation, _ = torch.cuda.get_device_capability()
    suitable = settings.dtype != "float32" and generation >= 8 and config.head_dim <= (256 if generation == 9 else 128)
    if settings.attention == "triton" and not suitable:
        raise StartError(
            "--attention triton needs a 16-bit dtype, Ampere or newer, and heads of at most 128 (on Hopper, 256); "
            "use sdpa"
        )
    return suitable and settings.attention != "sdpa"
