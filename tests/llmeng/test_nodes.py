"""The all-reduce between nodes without a GPU: its protocol in Triton's interpreter, and the trial that guards it."""

import multiprocessing
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace
from torch import distributed

from engines.llmeng.batch import Chunk
from engines.llmeng.config import read_config
from engines.llmeng.loading import runners
from engines.llmeng.messages import Sampling
from engines.llmeng.parallel import choice, group, leader, nvshmem, trial
from engines.llmeng.settings import Settings, StartError, parse_flags
from engines.llmeng.support import check_features
from tests.llmeng.ranks import ENVIRONMENT, GEMMA, eventually, in_forks, save

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_nodes.py runs NVSHMEM itself")

# The engine makes no choice for "cpu", and torch takes this for the same device.
NODES = Settings(model="", device="cpu:0", dtype="float32", eager=True, tensor_parallel=2, nnodes=2)
HANG, EXIT = "import time; time.sleep(600)", "import os, time; time.sleep(1); os._exit(255)"


@pytest.fixture
def join(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    port = multiprocessing.get_context("fork").SimpleQueue()

    def join(rank, ranks):
        torch.set_num_threads(1)
        store = group.reach_store("127.0.0.1", port.get()) if rank else group.open_store("127.0.0.1")
        for _ in range(0 if rank else ranks - 1):
            port.put(store.port)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)

    return join


@pytest.fixture
def heaps(triton_ops, monkeypatch):
    """Shared memory stands in for NVSHMEM's heaps, and a copy for its put."""
    from engines.llmeng.cuda.kernels import layers, peers  # noqa: F401 (once, for all processes)

    heaps = torch.zeros(3, 2**15, dtype=torch.uint8).share_memory_()

    def at(peer, tensor):
        start = tensor.data_ptr() - heaps[distributed.get_rank()].data_ptr()
        return heaps[peer, start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def put(rows, count, peer):
        at(peer, rows).copy_(rows)
        at(peer, count).add_(1)

    monkeypatch.setattr(nvshmem, "allocate", lambda size: heaps[distributed.get_rank(), :size].zero_())
    monkeypatch.setattr(nvshmem, "put", put)
    monkeypatch.setattr(choice, "SIZES", (1, 5))


def test_three_ranks_sum_any_sizes_while_two_are_a_turn_ahead(join, heaps, monkeypatch):
    sizes = [(5, 40), (1, 40), (4, 24), (5, 40), (2, 24)]
    parts = [torch.randn(3, *size) for size in sizes]

    def run(rank):
        join(rank, 3)
        own, put = nvshmem.Inboxes.connect(5, 40, torch.float32), nvshmem.put
        own.start_serving()
        distributed.barrier()

        def put_and_lag(rows, count, peer):
            put(rows, count, peer)
            if peer == 2 and count < len(sizes):
                eventually(lambda: (own._counts[1:] > count).all(), 60)

        if rank == 0:
            monkeypatch.setattr(nvshmem, "put", put_and_lag)
        for part in parts:
            assert torch.equal(own.sum(part[rank]), part[0] + part[1] + part[2])
        assert not own.late

        if rank < 2:  # The third never comes.
            own.patience = 3
            own.sum(parts[0][rank])
            with pytest.raises(StartError, match="waited too long"):
                own.start_serving()
            own.patience = 2**30
            own.sum(parts[1][rank])  # Nor is it waited for again.
        distributed.barrier()

    in_forks(run, 3)


def test_a_model_matches_one_rank_and_the_leader_hears_of_a_wait_that_failed_elsewhere(
    join, heaps, tmp_path, monkeypatch
):
    folder, batch = save(GEMMA, tmp_path), [Chunk(range(4), 0, [0], 0, Sampling())]
    config, alone = read_config(folder), Settings(model="", device="cpu", max_running=2)
    expected = runners.load_runners(alone, config, folder)[1][0].compute(batch)[1]
    monkeypatch.setattr(choice, "in_trial", lambda work, *_: work())

    def run(rank):
        join(rank, 2)
        asked = replace(NODES, all_reduce="peer")
        settings, own = choice.choose_all_reduce(asked, [config])
        assert (type(own), settings.all_reduce, settings.peer_tokens) == (nvshmem.Inboxes, "peer", 5)
        assert {name: tuple(each) for name, each in settings.all_reduce_us.items()} == {"gloo": (1, 5), "peer": (1, 5)}
        monkeypatch.setattr(runners, "choose_all_reduce", lambda settings, _: (settings, own))
        _, (runner,) = runners.load_runners(replace(alone, tensor_parallel=2), config, folder, rank)
        assert torch.allclose(runner.compute(batch)[1], expected, atol=1e-4)

        if rank:
            own.patience = 3
            runner.launch(batch)()
        else:  # Every sum that rank 0 waits for is there, and wrong.
            turn = int(own._counts[0])
            eventually(lambda: own._counts[1] > turn + 1, 60)
            monkeypatch.setattr(leader, "leave", pytest.fail)
            with pytest.raises(pytest.fail.Exception, match="waited too long"):
                leader.Leader(runner, SimpleNamespace(peers={}), 0).launch(batch)()

    in_forks(run, 2)


def test_nvshmem_stays_out_of_the_engine_if_it_lost_its_trial(join, make_config, monkeypatch):
    times = {"gloo": {1: 5.0}, "peer": {1: 9.0}}
    monkeypatch.setattr(choice, "in_trial", lambda *_: replace(NODES, all_reduce_us=times))
    monkeypatch.setattr(nvshmem, "allocate", pytest.fail)

    def run(rank):
        join(rank, 1)
        chosen = choice.choose_all_reduce(NODES, [make_config()])
        assert chosen == (replace(NODES, all_reduce="gloo", all_reduce_us=times), None)

    in_forks(run, 1)


@pytest.mark.slow
def test_without_nvshmem_auto_falls_back_and_peer_is_refused(join, make_config):
    check_features(parse_flags(["--model=m", "--tensor-parallel=2", "--nnodes=2", "--all-reduce=peer"]), make_config())

    def run(rank):
        join(rank, 2)
        assert choice.choose_all_reduce(NODES, [make_config()]) == (replace(NODES, all_reduce="gloo"), None)
        with pytest.raises(StartError, match=r"a trial of NVSHMEM failed at rank .*--all-reduce nccl"):
            choice.choose_all_reduce(replace(NODES, all_reduce="peer"), [make_config()])

    in_forks(run, 2)


@pytest.mark.slow
def test_ranks_outlive_children_that_exit_or_hang(join, monkeypatch):
    def run(rank):
        join(rank, 2)
        assert trial.in_trial(distributed.get_rank, "cpu", "ranks") == rank
        began = time.monotonic()
        with pytest.raises(StartError, match="a trial of exits failed at rank 1: it ended with status 255"):
            trial.in_trial(partial(exec, EXIT if rank else HANG), "cpu", "exits")
        assert time.monotonic() - began < trial.LIMIT_S / 2
        monkeypatch.setattr(trial, "LIMIT_S", 1)
        with pytest.raises(StartError, match="did not end in 1 s"):
            trial.in_trial(partial(exec, HANG), "cpu", "hangs")
        assert not psutil.Process().children()

    in_forks(run, 2)
