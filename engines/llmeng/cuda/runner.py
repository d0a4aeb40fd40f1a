"""Runs batches on a GPU without waiting for it: by the megakernel, by a CUDA graph, or op by op."""

import itertools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from engines.llmeng.batch import Batch
from engines.llmeng.cuda.attention import verifying_span
from engines.llmeng.cuda.constraints import CudaConstrainer
from engines.llmeng.cuda.megakernel import Megakernel
from engines.llmeng.cuda.ops import TritonOps
from engines.llmeng.cuda.tails import TritonTails
from engines.llmeng.model.cache import Cache
from engines.llmeng.model.decoder import forward
from engines.llmeng.model.inputs import LARGEST_GRAPH, TILE, Inputs, Shape
from engines.llmeng.model.runner import Runner, has_held_tokens
from engines.llmeng.model.sharing import Sharing, plan_sharing
from engines.llmeng.model.weights import Weights
from engines.llmeng.settings import Settings

DECODE_BUCKETS = (1, 2, 4, *range(8, 128, 8), *range(128, 257, 16), *range(288, 513, 32))
MIXED_BUCKETS = (32, 64, *range(128, 1024, 128), *range(1024, 1280, 64), *range(1280, LARGEST_GRAPH + 1, 128))
SHARING_BUCKETS = (  # fewer of both kinds, as each graph lengthens the start
    (8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512),
    (64, *range(128, 1024, 128), *range(1024, LARGEST_GRAPH + 1, 256)),
)
PREFILLS_IN_A_GRAPH = 16

T = TypeVar("T")


class Route(NamedTuple):
    shape: Shape
    megakernel: bool = False

    @staticmethod
    def decoding(rows: int, *, megakernel: bool = False) -> "Route":
        return Route(Shape(rows, rows, rows, 0), megakernel)


@dataclass
class Captured(Generic[T]):
    graph: torch.cuda.CUDAGraph
    outputs: T

    def replay(self) -> T:
        self.graph.replay()
        return self.outputs


class CudaRunner(Runner):
    overlaps = True

    def __init__(self, ops: TritonOps, weights: Weights, cache: Cache, settings: Settings) -> None:
        super().__init__(ops, weights, cache)
        self.constrainer, self.tails = CudaConstrainer(), TritonTails(cache)
        self.megakernels: dict[int, Megakernel] = {}  # by rows
        self.graphs: dict[Route, Captured[tuple[Inputs, Tensor]]] = {}
        self._samplers: dict[tuple[Shape, bool], Captured[Tensor]] = {}  # by whether they apply top-k and top-p
        self._sample = partial(ops.sample, last_tokens=cache.last_tokens)
        self._forced = settings.megakernel == "on"
        # NCCL's watchdog thread asks after events, which would spoil a capture that guards all threads.
        self._capture_mode = "thread_local" if settings.tensor_parallel > 1 else "global"
        self._speculates = bool(settings.draft_tokens)
        self._span = span = verifying_span(ops.config, settings.draft_tokens)
        self._shares = settings.attention == "triton" and settings.prefix_cache
        self._buckets: dict[tuple[bool, bool], list[Shape]] = {}  # by whether they have prefills, and sharing
        tokens, rows = settings.max_batch_tokens, settings.max_rows
        self._largest = Shape(tokens, rows, rows, tokens // TILE + rows, self._shares, 1 if self._shares else span)
        counts = {1, *ops.products.token_counts()}
        self._warm_shapes = [self._largest, *(Shape(n, 1, 1, int(n > 1), span=span) for n in counts if n <= tokens)]
        size = sum(self._largest.sections()) + rows * -(-settings.max_context // cache.block_size)
        self._packed = torch.zeros(size, dtype=torch.int32, device="cuda")
        # Two steps are outstanding, and in each a draft reads once and then runs once for each guess.
        staging = [torch.empty(size, dtype=torch.int32, pin_memory=True) for _ in range(2 + 2 * settings.draft_tokens)]
        self._staging = itertools.cycle([(each, each.numpy().data.cast("B")) for each in staging])

    def compute(self, batch: Batch) -> tuple[Inputs, Tensor]:
        route, sharing = self.route(batch)
        self._send(batch, route.shape, sharing)
        captured = self.graphs.get(route)
        return captured.replay() if captured else self._run(route)

    def sample(self, batch: Batch, inputs: Inputs, logits: Tensor) -> Tensor:
        """However they were computed, the inputs and logits of one shape lie at the same addresses."""
        cuts = any(chunk.sampling.top_k or chunk.sampling.top_p < 1 for chunk in batch)
        captured = self._samplers.get((inputs.shape, cuts))
        return captured.replay() if captured else self._sample(logits, inputs, cuts=cuts)

    def route(self, batch: Batch) -> tuple[Route, Sharing | None]:
        """The smallest megakernel or bucket that holds the batch; failing that, its exact shape."""
        exact = Shape.of(batch)
        rows = next((rows for rows in self.megakernels if exact.rows <= rows), None)
        if rows and not exact.tiles and (self._forced or self.megakernels[rows].suits(batch)):
            return Route.decoding(rows, megakernel=True), None
        sharing = self._plan_sharing(batch) if self._shares else None
        exact = exact._replace(sharing=sharing is not None, span=1 if sharing else self._span)
        shapes = self._buckets.get((exact.tiles > 0, exact.sharing), [])
        index = bisect_left(shapes, (exact.tokens,))
        return Route(shapes[index] if index < len(shapes) and exact.tiles <= shapes[index].tiles else exact), sharing

    def upload(self, batch: Batch) -> Inputs:
        shape = Shape.of(batch)._replace(span=self._span)
        self._send(batch, shape)
        return Inputs.view(self._packed, shape)

    def download(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        copied = torch.Event("cuda")
        copied.record()

        def wait() -> list[Tensor]:
            copied.synchronize()
            return copies

        return wait

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile every kernel now, so that no request waits for one."""
        for shape in self._warm_shapes:
            self._send([], shape)
            inputs, logits = self._run(Route(shape))
            for cuts in (False, True):
                tokens = self._sample(logits, inputs, cuts=cuts)
            torch.cuda.synchronize()
        zeros = self._packed.new_zeros(1, 3)  # as a chunk: row 0, which is padding, without guesses
        self.constrainer.forbid(logits, zeros[0, :1], self._packed.new_zeros(1, -(-logits.shape[1] // 32)))
        if self._speculates:
            self.tails.place(inputs)
            for sure in (False, True):
                self.tails.accept(zeros, inputs, tokens, self.cache.last_tokens, sure=sure)
        torch.cuda.synchronize()

    @torch.inference_mode()
    def capture(self) -> None:
        """Capture a graph for each bucket. They share one pool of memory, which the largest sizes first."""
        tokens, rows = self._largest.tokens, self._largest.rows
        for sharing in {False, self._shares}:
            decodes, mixed = SHARING_BUCKETS if sharing else (DECODE_BUCKETS, MIXED_BUCKETS)
            span = 1 if sharing else self._span
            self._buckets[False, sharing] = [
                Shape(n, n, n, 0, sharing, span) for n in sorted({min(n, rows) for n in decodes})
            ]
            self._buckets[True, sharing] = [
                Shape(n, min(n, rows), min(n, rows), n // TILE + min(rows, PREFILLS_IN_A_GRAPH), sharing, span)
                for n in sorted({min(n, tokens) for n in mixed})
            ]
        routes = [Route(shape) for shapes in self._buckets.values() for shape in shapes]
        routes += [Route.decoding(rows, megakernel=True) for rows in self.megakernels]
        pool = torch.cuda.graph_pool_handle()

        def captured(work: Callable[[], T]) -> Captured[T]:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, self._capture_mode)
            outputs = work()
            graph.capture_end()
            return Captured(graph, outputs)

        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The allocator keeps what one stream has freed from all others.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            self.warm_up()  # cuBLAS allocates for each new stream, which it must not do in a capture.
            torch.cuda.empty_cache()
            for route in sorted(routes, reverse=True):
                self.graphs[route] = captured(partial(self._run, route))
                inputs, logits = self.graphs[route].outputs
                for cuts in (False, True):
                    if (route.shape, cuts) not in self._samplers:
                        self._samplers[route.shape, cuts] = captured(partial(self._sample, logits, inputs, cuts=cuts))
        for route, graph in self.graphs.items():  # The first replay uploads a graph, which takes milliseconds.
            self._send([], route.shape)
            graph.replay()
            for cuts in (False, True):
                self._samplers[route.shape, cuts].replay()
            torch.cuda.synchronize()
        self._send([], self._largest)
        self._run(Route(self._largest))  # If the largest step cannot have its memory, better now than under load.
        torch.cuda.synchronize()

    def _plan_sharing(self, batch: Batch) -> Sharing | None:
        """A span reads its sequence's blocks once anyway, so only what different sequences share is a reason."""
        size, config = self.cache.block_size, self.ops.config
        if self._span > 1 and not plan_sharing(list({chunk.seat: chunk for chunk in batch}.values()), size, config):
            return None
        return plan_sharing(batch, size, config)

    def _send(self, batch: Batch, shape: Shape, sharing: Sharing | None = None) -> None:
        packed = self.pack(batch, shape, sharing)
        pinned, memory = next(self._staging)
        memory[: len(packed)] = packed
        count = len(packed) // 4
        self._packed[:count].copy_(pinned[:count], non_blocking=True)
        if self._speculates and has_held_tokens(batch):
            self.tails.place(Inputs.view(self._packed, shape))

    def _run(self, route: Route) -> tuple[Inputs, Tensor]:
        inputs = Inputs.view(self._packed, route.shape)
        if route.megakernel:
            return inputs, self.megakernels[route.shape.rows].forward(inputs)
        return inputs, forward(self.ops, self.weights, self.cache, inputs)
