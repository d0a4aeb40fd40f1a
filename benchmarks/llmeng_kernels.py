"""Time the in-tree engine's GPU kernels, with random weights in the shape of a model.

    python -m benchmarks.llmeng_kernels MODEL_FOLDER PART ...

The parts are attention, fp8-attention, fp8-products, experts, fp8-experts, fp8-block-experts, gate, sampling,
megakernel and fp8-megakernel. Several of these can run at once: they compile side by side, and take turns on the GPU.
"""

import fcntl
import itertools
import statistics
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from engines.llmeng.batch import Batch, Chunk
from engines.llmeng.config import ModelConfig, Quantization, read_config
from engines.llmeng.cuda import megakernel, products
from engines.llmeng.cuda.attention import TritonAttention
from engines.llmeng.cuda.device import Device
from engines.llmeng.fp8 import triton_products as fp8
from engines.llmeng.fp8.format import Fp8, Fp8Cache
from engines.llmeng.loading.gpu import triton_ops
from engines.llmeng.messages import Sampling
from engines.llmeng.model import inputs
from engines.llmeng.model.cache import Cache, CacheFormat
from engines.llmeng.model.checkpoint import random_source
from engines.llmeng.model.matrices import Matrix, WeightFormat
from engines.llmeng.model.sharing import Sharing, plan_sharing
from engines.llmeng.model.weights import Reader, build_weights, projections

BLOCK, BLOCKS, ROWS, CONTEXT = 64, 4700, 256, 8192
PLAIN = WeightFormat(torch.bfloat16, "cuda")
GREEDY = Sampling()


@contextmanager
def own_gpu(how: int = fcntl.LOCK_EX) -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / "llmeng-gpu.lock").open("w") as lock:
        fcntl.flock(lock, how)
        yield
        torch.cuda.synchronize()


def microseconds(work: Callable[[], object], calls: int = 10, turns: int = 5) -> float:
    """The median time of one call, replayed from a graph."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    times = []
    for _ in range(turns):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / calls)
    return statistics.median(times)


def compare(cases: dict[str, Callable[[], object]], calls: int = 10) -> None:
    for work in cases.values():
        work()
    with own_gpu():
        for name, work in cases.items():
            print(f"{name}: {microseconds(work, calls):.1f} us", flush=True)


def make_batch(*groups: tuple[int, int, int], sampling: Sampling = GREEDY, block: int = BLOCK) -> Batch:
    """From (rows, tokens already cached, new tokens) triples."""
    blocks = itertools.count()
    spans = [(start, count) for rows, start, count in groups for _ in range(rows)]
    return [
        Chunk(
            range(seat, seat + n), start, array("i", itertools.islice(blocks, -(-(start + n) // block))), seat, sampling
        )
        for seat, (start, n) in enumerate(spans)
    ]


def upload(batch: Batch, sharing: Sharing | None = None) -> inputs.Inputs:
    shape = inputs.Shape.of(batch)._replace(sharing=sharing is not None)
    packed = inputs.pack(batch, shape, BLOCK, 0, ROWS, sharing)
    return inputs.Inputs.view(torch.frombuffer(packed, dtype=torch.int32).cuda(), shape)


def noise(*size: int) -> torch.Tensor:
    return torch.randn(*size, dtype=torch.bfloat16, device="cuda")


def usual_cache(config: ModelConfig) -> CacheFormat:
    return CacheFormat(config, BLOCK, ROWS, torch.bfloat16)


def filled(layout: CacheFormat, blocks: int) -> Cache:
    cache = layout.allocate(blocks, "cuda")
    for layer in cache.kv:
        layer.copy_(noise(*layer.shape[2:]))
    return cache


def attention(config: ModelConfig, kind: type[CacheFormat] = CacheFormat) -> None:
    layout = kind(replace(config, layers=1), BLOCK, ROWS, torch.bfloat16)
    fast, cache = TritonAttention(layout, ROWS, Device.named("cuda")), filled(layout, BLOCKS).kv[0]
    queries = noise(CONTEXT, config.heads + 2 * config.kv_heads, config.head_dim)[:, : config.heads]

    def attend(batch: inputs.Inputs, **changes: object) -> None:
        usual = dict(vars(fast))
        vars(fast).update(changes)
        fast.attend(queries, cache, batch)
        vars(fast).update(usual)

    cases = {}
    for group in [(8, 0, 1024), (1, 8000, 200), (1, 16384, 8192)]:
        cases[f"prefill {group}"] = partial(attend, batch := upload(make_batch(group)))
        cases[f"prefill {group} in Triton"] = partial(attend, batch, hopper_prefills={})
    for group, warps, stages in itertools.product([(256, 1087, 1), (48, 1087, 1)], (2, 4), (2, 3)):
        options = {"num_warps": warps, "num_stages": stages}
        cases[f"decode {group} {options}"] = partial(attend, upload(make_batch(group)), decode_options=options)
    rows = make_batch((64, 275, 1))
    for index, chunk in enumerate(rows):  # two prefixes of 8,000 tokens
        first = BLOCKS - 125 * (1 + index % 2)
        chunk.blocks, chunk.start = array("i", [*range(first, first + 125), *chunk.blocks]), chunk.start + 8000
    cases["64 decodes that each read their prefix"] = partial(attend, upload(rows))
    cases["64 decodes that read it once"] = partial(attend, upload(rows, plan_sharing(rows, BLOCK, config)))
    compare(cases)


def fp8_products(config: ModelConfig) -> None:
    """Each with the rounding of its input, and in turn over enough matrices that none stays in the L2 cache."""
    stored = Fp8(torch.bfloat16, "cuda", rounds_inputs=True)
    fast, reader = fp8.Fp8Products(config, stored, Device.named("cuda")), Reader(random_source("cuda"), stored)
    tiles = fp8.WIDE

    def multiply(x: torch.Tensor, matrices: Iterator[Matrix], cost: int) -> None:
        fp8.WIDE = {cost: tiles[cost]}
        fast.linear(x, next(matrices))

    cases: dict[str, Callable[[], object]] = {}
    for name, projection in projections(config).items():
        matrices = itertools.cycle([reader.matrix("", projection._replace(experts=1)) for _ in range(10)])
        for tokens in (16, 48, 128, 256, 1024, 8192):
            x = noise(tokens, projection.columns)
            for cost in tiles if tokens > max(fp8.NARROW_TOKENS) else [min(tiles)]:
                cases[f"{name}, {tokens} tokens, tile {cost}"] = partial(multiply, x, matrices, cost)
    compare(cases)


def experts(config: ModelConfig, stored: WeightFormat = PLAIN) -> None:
    """A layer's mixture, from its norm to the residual. The router spreads the tokens evenly."""
    assert config.experts
    fast, reader = triton_ops(stored, usual_cache(config), ROWS).products, Reader(random_source("cuda"), stored)
    assert isinstance(fast, products.TritonProducts)
    gate_up, down = (reader.matrix("", projections(config)[name]) for name in ("gate_up", "down"))
    router, norm = noise(config.experts.count, config.hidden) / config.hidden**0.5, noise(config.hidden)

    def add(x: torch.Tensor, hopper: object) -> None:
        vars(fast.experts).update(hopper=hopper)
        fast.add_experts(x, x, norm, router, gate_up, down)

    cases: dict[str, Callable[[], object]] = {}
    for tokens in (1, 4, 16, 64, 256, 1024, 2048, 8192):
        cases[f"{tokens} tokens"] = partial(add, x := noise(tokens, config.hidden), vars(fast.experts)["hopper"])
        cases[f"{tokens} tokens in Triton"] = partial(add, x, {})
    compare(cases)


def gate(config: ModelConfig) -> None:
    fast = products.TritonProducts(config, PLAIN, Device.named("cuda"))
    gate_up = noise(2 * config.mlp, config.hidden) / config.hidden**0.5
    products.FUSE_GATE_FROM = sys.maxsize
    usual = products.GATED

    def fused(x: torch.Tensor, changes: dict[str, int]) -> None:
        products.GATED = usual | changes
        fast.fused_gated_linear(x, gate_up)

    cases: dict[str, Callable[[], object]] = {}
    for tokens in (128, 256, 1024, 8192):
        x = noise(tokens, config.hidden)
        cases[f"{tokens} tokens, cuBLAS and activation"] = partial(fast.gated_linear, x, Matrix.of(gate_up))
        for changes in ({}, {"num_stages": 3}, {"BAND": 8}, {"N": 64}):
            cases[f"{tokens} tokens, fused {changes}"] = partial(fused, x, changes)
    compare(cases)


def sampling(config: ModelConfig) -> None:
    fast = triton_ops(PLAIN, usual_cache(config), ROWS)
    last_tokens = torch.zeros(ROWS + 1, dtype=torch.int32, device="cuda")
    cases = {}
    for rows in (1, ROWS):
        logits = noise(rows, config.vocab)
        for how in (GREEDY, Sampling(1.0), Sampling(1.0, top_p=0.9), Sampling(1.0, top_k=20, top_p=0.9)):
            cases[f"{rows} rows, {how}"] = partial(
                fast.sample, logits, upload(make_batch((rows, 9, 1), sampling=how)), last_tokens
            )
    compare(cases)


def time_megakernel(config: ModelConfig, stored: WeightFormat = PLAIN) -> None:
    cache, blocks = filled(usual_cache(config), 130), torch.cuda.get_device_properties().multi_processor_count
    variants = [(1, {}), (1, {"TIMELINE": 1}), (2, {})]
    variants += [(1, {"IN_FLIGHT": count}) for count in (2, 3, 5)]
    variants += [(1, {"AHEAD": count}) for count in (0, 8, 16)] + [(1, {"SCOUT_PAUSE": n}) for n in (0, 130)]
    variants += [(1, {"GUESS_PAUSE": 0})] if config.experts else []  # no guessing
    variants += [(n, {}) for n in (4, 8) if not config.experts and 2 * n * config.mlp <= megakernel.ACTIVATION_BYTES]
    with ThreadPoolExecutor() as pool:
        values = [megakernel.constants(config, cache, rows, blocks) | changes for rows, changes in variants]
        cubins = list(pool.map(megakernel.compile_megakernel, values))
    with own_gpu():
        weights = build_weights(config, Reader(random_source("cuda"), stored), CONTEXT)
        layers = megakernel.LayerTable(weights, stored, cache)
        for (rows, changes), cubin in zip(variants, cubins, strict=True):
            kernel = megakernel.Megakernel(cubin, rows, config, weights, layers, cache, noise(rows, config.vocab))
            for context in (8000, 640) if (rows, changes) == (1, {}) else (640,):
                took = microseconds(partial(kernel.forward, upload(make_batch((rows, context - 1, 1)))), 5, 3)
                print(f"{rows} rows, context {context}, {changes}: {took:.1f} us", flush=True)
            if "TIMELINE" in changes:
                print("  thousands of cycles waiting + working, in the mean block that has work")
                for phase, cycles in zip(megakernel.PHASES, kernel.cycles.unbind(1), strict=True):
                    waiting, working = cycles[cycles[:, 1] > 0].float().mean(0) / 1000
                    print(f"  {phase}: {waiting:.1f} + {working:.1f}")
        del weights, layers, kernel
        torch.cuda.empty_cache()


def fp8_megakernel(config: ModelConfig) -> None:
    time_megakernel(replace(config, quantization=Quantization("fp8")), Fp8(torch.bfloat16, "cuda"))


if __name__ == "__main__":
    parts: dict[str, Callable[[ModelConfig], None]] = {
        "attention": attention,
        "fp8-attention": partial(attention, kind=Fp8Cache),
        "fp8-products": fp8_products,
        "experts": experts,
        "fp8-experts": partial(experts, stored=Fp8(torch.bfloat16, "cuda", rounds_inputs=True)),
        "fp8-block-experts": partial(experts, stored=Fp8(torch.bfloat16, "cuda", 128, rounds_inputs=True)),
        "gate": gate,
        "sampling": sampling,
        "megakernel": time_megakernel,
        "fp8-megakernel": fp8_megakernel,
    }
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[2:]:
        parts[part](read_config(Path(sys.argv[1])))
