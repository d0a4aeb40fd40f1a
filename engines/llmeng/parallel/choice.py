"""Settles `--all-reduce` at start-up: checks peer memory against the library's all-reduce, and times both."""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor, distributed
from torch.nn import functional

from engines.llmeng.config import ModelConfig
from engines.llmeng.model.inputs import LARGEST_GRAPH
from engines.llmeng.parallel.nvshmem import Inboxes
from engines.llmeng.parallel.peer_memory import PeerMemory
from engines.llmeng.parallel.shards import least
from engines.llmeng.parallel.trial import in_trial
from engines.llmeng.settings import Settings, StartError

SIZES = (1, 4, 16, 64, 128)  # tokens; longer steps stay with NCCL
SUMS, TRIALS = 32, 5  # in a row, and of that


def choose_all_reduce(settings: Settings, models: list[ModelConfig]) -> tuple[Settings, PeerMemory | None]:
    """Every rank calls it, and gets the same answer. The first model's sums are timed."""
    library = distributed.get_backend()
    without = replace(settings, all_reduce=library)
    if settings.device == "cpu" or settings.all_reduce == "nccl":
        return without, None
    widths = models[0].hidden, max(each.hidden for each in models)
    peers: PeerMemory | None
    try:
        if settings.nnodes == 1:
            peers = _connect(settings, *widths)
            settings = _compare(settings, peers, widths[0])
        else:  # NVSHMEM ends or hangs a process in which it cannot start, and can never be unloaded.
            settings = in_trial(partial(_connect_and_compare, settings, *widths), settings.device, "NVSHMEM")
            peers = _connect(settings, *widths) if settings.peer_tokens else None
    except StartError as error:
        if settings.share_gpu or settings.all_reduce == "peer":
            raise StartError(f"{error}; give each rank a GPU, and use --all-reduce nccl") from error
        _say(f"using NCCL, as {error}")
        return without, None

    times = settings.all_reduce_us
    for tokens, own in times["peer"].items():
        _say(f"all-reduce and norm of {tokens} tokens: {times[library][tokens]} µs by {library}, {own} µs by peer")
    if not peers or not settings.peer_tokens:
        _say("every step uses NCCL")
        return replace(settings, all_reduce=library), None
    _say(f"steps of up to {settings.peer_tokens} tokens use {'NVSHMEM' if settings.nnodes > 1 else 'peer memory'}")
    peers.tokens = settings.peer_tokens
    peers.gathers = settings.share_gpu  # NCCL refuses such ranks, and a graph cannot hold gloo's collectives.
    return replace(settings, all_reduce="peer"), peers


def _connect(settings: Settings, width: int, widest: int) -> PeerMemory:
    rows = LARGEST_GRAPH if settings.share_gpu else SIZES[-1]
    return connect_checked(Inboxes if settings.nnodes > 1 else PeerMemory, rows, widest, _norm(settings, width))


def _compare(settings: Settings, peers: PeerMemory, width: int) -> Settings:
    """With the times, and the `peer_tokens` that follow from them."""
    library = distributed.get_backend()
    times = time_both(peers, _norm(settings, width), library, graphs=not (settings.eager or settings.share_gpu))
    if not least(int(not peers.late), settings.device):  # A rank that has stopped waiting would seem fast.
        raise StartError("a wait for another rank failed while peer memory was timed")
    forced = settings.all_reduce == "peer" or settings.share_gpu
    tokens = peers.rows if forced else faster_up_to(times["peer"], times[library])
    return replace(settings, peer_tokens=tokens, all_reduce_us=times)


def _connect_and_compare(settings: Settings, width: int, widest: int) -> Settings:
    return _compare(settings, _connect(settings, width, widest), width)


def _norm(settings: Settings, width: int) -> Tensor:
    return torch.ones(width, dtype=getattr(torch, settings.dtype), device=settings.device)


def faster_up_to(peer: dict[int, float], library: dict[int, float]) -> int:
    """The most tokens up to which peer memory always won; 0 if it lost with the fewest."""
    lost = min((tokens for tokens in peer if peer[tokens] >= library[tokens]), default=max(peer) + 1)
    return max((tokens for tokens in peer if tokens < lost), default=0)


def connect_checked(kind: type[PeerMemory], rows: int, width: int, norm: Tensor) -> PeerMemory:
    """Raises at every rank, or at none."""
    device, peers, problem = norm.device.type, None, "another rank failed"
    if kind is PeerMemory and not least(int(_reaches_its_peers(device)), device):
        raise StartError("these GPUs cannot reach each other's memory")
    try:
        peers = kind.connect(rows, width, norm.dtype)
    except (RuntimeError, ImportError, OSError) as error:
        problem = str(error).strip().partition("\n")[0]
    if not least(int(peers is not None), device) or not peers:
        raise StartError(f"the GPUs could not map each other's memory ({problem})")
    agreed = [_agrees(peers, norm, tokens) for tokens in SIZES]
    if not least(int(all(agreed) and not peers.late), device):
        raise StartError(f"a sum through peer memory differs from {distributed.get_backend()}'s")
    return peers


def time_both(peers: PeerMemory, norm: Tensor, library: str, *, graphs: bool) -> dict[str, dict[int, float]]:
    """Microseconds at the slowest rank, by method and tokens."""
    from engines.llmeng.cuda.kernels import layers

    def by_library(part: Tensor, out: Tensor) -> None:  # Rank 0's product has added the residual.
        distributed.all_reduce(part)
        layers.norm[(len(part),)](out, part, norm, 1e-6, len(norm), 1 << (len(norm) - 1).bit_length(), False)

    methods: dict[str, Callable[[Tensor, Tensor], object]] = {
        library: by_library,
        "peer": partial(peers.sum, norm=norm, eps=1e-6),
    }
    times: dict[str, dict[int, float]] = {name: {} for name in methods}
    for tokens in SIZES:
        zeros = norm.new_zeros(2, tokens, len(norm))
        for name, method in methods.items():
            method(*zeros)
            peers.starting = False
            times[name][tokens] = _time(partial(method, *zeros), norm.device, graphs, brief=library == "gloo")
            peers.starting = True
    return times


def _time(one: Callable[[], object], device: torch.device, graphs: bool, brief: bool) -> float:
    sums, trials = (1, 1) if brief else (SUMS, TRIALS)

    def run() -> None:
        for _ in range(sums):
            one()

    if graphs:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # as in `CudaRunner`
            run()
    seconds = []
    for _ in range(trials):
        least(0, device.type)  # All ranks start together, with idle GPUs.
        start = time.perf_counter()
        graph.replay() if graphs else run()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    return -least(-round(min(seconds) / sums * 1e7), device.type) / 10


def _agrees(peers: PeerMemory, norm: Tensor, tokens: int) -> bool:
    generator = torch.Generator().manual_seed(tokens * peers.ranks + peers.rank)
    part, residual = torch.randn(2, tokens, len(norm), generator=generator).to(norm)
    exact = part.float().clone()
    distributed.all_reduce(exact)
    exact += residual
    normed = peers.sum(part, residual, norm, 1e-6)
    pairs = (residual, exact), (normed, functional.rms_norm(exact, norm.shape, norm.float(), 1e-6))
    return all(torch.allclose(ours.float(), theirs, rtol=0.01, atol=1e-4) for ours, theirs in pairs)


def _reaches_its_peers(device: str) -> bool:
    if device == "cpu":
        return True
    own, used = torch.cuda.current_device(), torch.tensor(torch.cuda.current_device(), device=device)
    distributed.all_reduce(used, distributed.ReduceOp.MAX)
    return all(torch.cuda.can_device_access_peer(own, other) for other in range(int(used) + 1) if other != own)


def _say(text: str) -> None:
    if distributed.get_rank() == 0:
        print(f"llmeng: {text}", file=sys.stderr)
