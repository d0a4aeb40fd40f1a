"""One rank of `test_gpu_nodes.py`. NVSHMEM starts once in a process, and ends it on failure, so each has its own."""

import os
import sys
from types import SimpleNamespace

import torch
from torch import distributed

from engines.llmeng.parallel import choice, group, nvshmem
from engines.llmeng.settings import Settings

WIDTH = 4096


def replay_in_any_order(peers):
    """Graphs of odd and even numbers of sums, with sums outside graphs between them."""
    device, graphs = peers.late.device, []
    for tokens, sums in (128, 1), (1, 2), (7, 3):
        parts, graph = torch.zeros(sums, tokens, WIDTH, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
        peers.sum(parts[0])
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outs = [peers.sum(part) for part in parts]
        graphs.append((graph, parts, outs))
    distributed.barrier()
    peers.start_serving()
    generator, results = torch.Generator(device).manual_seed(0), []
    for index in 0, 0, 1, 2, 2, 0, 1, 1, 2, 0:
        graph, parts, outs = graphs[index]
        everyones = torch.randn(peers.ranks, *parts.shape, generator=generator, device=device).bfloat16()
        parts.copy_(everyones[peers.rank])
        graph.replay()
        exact = everyones.float().sum(0).bfloat16()
        results.append((torch.stack(outs) == exact).all())
        if index == 2:
            results.append((peers.sum(parts[0]) == exact[0]).all())
    assert all(results), results
    assert not peers.late


def alone():
    """The engine's whole choice, with its trial, beside NCCL."""
    asked = Settings(model="", device="cuda", dtype="bfloat16", nnodes=2, all_reduce="peer")
    settings, peers = choice.choose_all_reduce(asked, [SimpleNamespace(hidden=WIDTH)])
    assert (type(peers), settings.all_reduce, settings.peer_tokens) == (nvshmem.Inboxes, "peer", 128)
    assert {name: tuple(each) for name, each in settings.all_reduce_us.items()} == dict.fromkeys(
        ("nccl", "peer"), choice.SIZES
    )
    replay_in_any_order(peers)
    peers.spread_late()
    count, graph = peers._counts[0], torch.cuda.CUDAGraph()
    nvshmem.put(peers._own[:1], count, 0)  # A lone rank's sums make none.
    before = int(count)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        nvshmem.put(peers._own[:1], count, 0)
        peers.spread_late()
    for _ in range(3):
        graph.replay()
    assert (int(count), int(peers.late)) == (before + 3, 0)


def together():
    peers = choice.connect_checked(nvshmem.Inboxes, 128, WIDTH, torch.ones(WIDTH, dtype=torch.bfloat16, device="cuda"))
    print("the sums agree with gloo's", file=sys.stderr)
    replay_in_any_order(peers)
    print("graphs replay in any order", file=sys.stderr)
    distributed.barrier()
    if peers.rank:  # Rank 0 never comes.
        peers.patience = 1000
        peers.sum(torch.zeros(128, WIDTH, dtype=torch.bfloat16, device="cuda"))
    assert int(peers.late) == peers.rank
    peers.spread_late()
    assert int(peers.late) == 1
    distributed.barrier()


if __name__ == "__main__":
    rank, ranks, port = map(int, sys.argv[1:])
    torch.cuda.set_device(0)
    store = group.reach_store("127.0.0.1", port)
    group.join(store, rank, Settings(model="", tensor_parallel=ranks, share_gpu=ranks > 1), "cuda", "127.0.0.1")
    alone() if ranks == 1 else together()
    print(f"rank {rank} of {ranks} has passed its checks", file=sys.stderr)
    if rank or ranks == 1:  # As in the engine, rank 0 must be able to end in order after the others have vanished.
        os._exit(0)
