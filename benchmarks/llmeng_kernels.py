"""Time the in-tree engine's GPU kernels, with random weights in the shape of a model.

    python -m benchmarks.llmeng_kernels MODEL_FOLDER attention|gate|sampling|megakernel ...

Several of these can run at once: they compile side by side, and take turns on the GPU.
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
from engines.llmeng.config import ModelConfig, read_config
from engines.llmeng.cuda import megakernel, ops
from engines.llmeng.messages import Sampling
from engines.llmeng.model import inputs
from engines.llmeng.model.decoder import Cache
from engines.llmeng.model.weights import build_weights, random_source

BLOCK, BLOCKS, ROWS, CONTEXT = 64, 4700, 256, 8192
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


def upload(batch: Batch) -> inputs.Inputs:
    shape = inputs.Shape.of(batch)
    packed = inputs.pack(batch, shape, BLOCK, 0, ROWS)
    return inputs.Inputs.view(torch.frombuffer(packed, dtype=torch.int32).cuda(), shape)


def noise(*size: int) -> torch.Tensor:
    return torch.randn(*size, dtype=torch.bfloat16, device="cuda")


def filled_cache(config: ModelConfig, blocks: int) -> Cache:
    cache = Cache.allocate(config, blocks, BLOCK, ROWS, noise(1))
    cache.kv.normal_()
    return cache


def attention(config: ModelConfig) -> None:
    fast = ops.TritonOps(config, BLOCK, ROWS, noise(1))
    cache = filled_cache(replace(config, layers=1), BLOCKS).kv[0]
    queries = noise(CONTEXT, config.heads + 2 * config.kv_heads, config.head_dim)[:, : config.heads]

    def attend(batch: inputs.Inputs, tile: int, options: dict[str, int]) -> None:
        fast.prefill_options = fast.decode_options = options
        ops.TILE = tile
        fast.attend(queries, cache, batch)

    cases = {}
    for tile, warps, stages, registers in [(128, 8, 3, 255), (128, 8, 2, 128), (64, 4, 3, 255), (64, 4, 2, 255)]:
        inputs.TILE = tile
        options = {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
        for group in [(8, 0, 1024), (2, 0, 4096)]:
            cases[f"prefill {group} tile {tile} {options}"] = partial(attend, upload(make_batch(group)), tile, options)
    for warps, stages in [(4, 2), (4, 3), (4, 4), (2, 2), (2, 3), (8, 3)]:
        options = {"num_warps": warps, "num_stages": stages}
        for group in [(256, 1087, 1), (32, 1087, 1)]:
            cases[f"decode {group} {options}"] = partial(attend, upload(make_batch(group)), 128, options)
    compare(cases)


def gate(config: ModelConfig) -> None:
    fast = ops.TritonOps(config, BLOCK, ROWS, noise(1))
    gate_up = noise(2 * config.mlp, config.hidden) / config.hidden**0.5
    ops.FUSE_GATE_FROM = sys.maxsize
    usual = ops.GATED

    def fused(x: torch.Tensor, changes: dict[str, int]) -> None:
        ops.GATED = usual | changes
        fast.fused_gated_linear(x, gate_up)

    cases: dict[str, Callable[[], object]] = {}
    for tokens in (128, 256, 1024, 8192):
        x = noise(tokens, config.hidden)
        cases[f"{tokens} tokens, cuBLAS and activation"] = partial(fast.gated_linear, x, gate_up)
        for changes in ({}, {"num_stages": 3}, {"BAND": 8}, {"N": 64}):
            cases[f"{tokens} tokens, fused {changes}"] = partial(fused, x, changes)
    compare(cases)


def sampling(config: ModelConfig) -> None:
    fast = ops.TritonOps(config, BLOCK, ROWS, noise(1))
    last_tokens = torch.zeros(ROWS + 1, dtype=torch.int32, device="cuda")
    cases = {}
    for rows in (1, ROWS):
        logits = noise(rows, config.vocab)
        for how in (GREEDY, Sampling(1.0), Sampling(1.0, top_p=0.9), Sampling(1.0, top_k=20, top_p=0.9)):
            cases[f"{rows} rows, {how}"] = partial(
                fast.sample, logits, upload(make_batch((rows, 9, 1), sampling=how)), last_tokens
            )
    compare(cases)


def time_megakernel(config: ModelConfig) -> None:
    cache, blocks = filled_cache(config, 130), torch.cuda.get_device_properties().multi_processor_count
    variants = [(1, {}), (1, {"TIMELINE": 1}), (2, {}), (4, {}), (4, {"TIMELINE": 1})]
    variants += [(1, {"IN_FLIGHT": count}) for count in (2, 3)]
    variants += [(1, {"AHEAD": count}) for count in (0, 12)] + [(1, {"SCOUT_PAUSE": n}) for n in (0, 130)]
    variants += [(8, {})] if config.mlp * 16 <= megakernel.ACTIVATION_BYTES else []
    with ThreadPoolExecutor() as pool:
        values = [megakernel.constants(config, cache, rows, blocks) | changes for rows, changes in variants]
        cubins = list(pool.map(megakernel.compile_megakernel, values))
    with own_gpu():
        weights = build_weights(config, random_source("cuda"), CONTEXT, torch.bfloat16, "cuda")
        for (rows, changes), cubin in zip(variants, cubins, strict=True):
            kernel = megakernel.Megakernel(cubin, rows, config, weights, cache, noise(rows, config.vocab))
            for context in (8000, 640) if (rows, changes) == (1, {}) else (640,):
                took = microseconds(partial(kernel.forward, upload(make_batch((rows, context - 1, 1)))), 5, 3)
                print(f"{rows} rows, context {context}, {changes}: {took:.1f} us", flush=True)
            if "TIMELINE" in changes:
                print("  thousands of cycles waiting + working, in the mean block that has work")
                for phase, cycles in zip(megakernel.PHASES, kernel.cycles.unbind(1), strict=True):
                    waiting, working = cycles[cycles[:, 1] > 0].float().mean(0) / 1000
                    print(f"  {phase}: {waiting:.1f} + {working:.1f}")
        del weights, kernel
        torch.cuda.empty_cache()


if __name__ == "__main__":
    parts = {"attention": attention, "gate": gate, "sampling": sampling, "megakernel": time_megakernel}
    if len(sys.argv) < 3 or not set(sys.argv[2:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[2:]:
        parts[part](read_config(Path(sys.argv[1])))
