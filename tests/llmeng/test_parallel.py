"""Tensor parallelism on gloo, with real processes on loopback."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import requests
import torch
from safetensors.torch import load_file, save_file
from torch import distributed

from engines.llmeng.batch import Chunk
from engines.llmeng.config import read_config
from engines.llmeng.loading import runners
from engines.llmeng.messages import Sampling, Start
from engines.llmeng.model.checkpoint import Checkpoint
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.parallel import choice, leader, peer_memory
from engines.llmeng.parallel.follower import connect
from engines.llmeng.parallel.leader import Followers
from engines.llmeng.parallel.peers import Hello, fingerprint
from engines.llmeng.parallel.shards import Shard
from engines.llmeng.settings import Settings, StartError, parse_flags
from engines.llmeng.support import check_features, check_limits
from engines.redact import redact_reported
from tests.llmeng.ranks import (
    CASES,
    DENSE,
    GEMMA,
    MOE,
    PLAIN,
    PROMPTS,
    WORDS,
    accepted_share,
    cluster,
    errors_against_one_rank,
    eventually,
    free_port,
    in_forks,
    save,
)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_and_fail_together(case, tmp_path, generate):
    config, kv_cache, speculative = CASES[case]
    folder, nodes = save(config, tmp_path), 2 if "experts" in case else 1
    flags = ["--device", "cpu", "--max-batch-tokens", 48, "--kv-cache", kv_cache]
    with cluster(folder, nodes, *flags, "--speculative", speculative.format(folder)) as (url, processes):
        errors = errors_against_one_rank(url, folder, kv_cache, generate, 24)
        assert errors.median() < 1e-4
        assert errors.max() < (1e-4 if kv_cache == "auto" else 0.02)  # A last bit can flip a code.
        assert "draft" not in case or accepted_share(url) == 1  # It drafts for itself.
        biased = {"prompt": PROMPTS[0], "max_tokens": 9, "logit_bias": {"64": 100}}
        assert requests.post(url + "/v1/completions", json=biased).json()["choices"][0]["text"] == WORDS[64] * 9
        assert requests.get(url + "/version").json()["settings"]["all_reduce"] == "gloo"

        family = [each for process in processes for each in psutil.Process(process.pid).children(recursive=True)]
        listeners = {c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listeners == {"127.0.0.1"}

        (follower,) = (each for each in family if "engines.llmeng.parallel.follower" in each.cmdline())
        follower.kill()
        assert [process.wait(60) for process in processes] == [1] * nodes
        eventually(lambda: all(map(gone, family)), 60)


def test_a_node_with_other_weights_is_refused(tmp_path):
    folder = save(DENSE, tmp_path)
    config, ours = read_config(folder), fingerprint(folder)
    tensors = load_file(folder / "model.safetensors")
    (tuned := folder / "tuned").mkdir()
    save_file(tensors, tuned / "model.safetensors")
    assert fingerprint(tuned) == ours
    tensors["model.layers.1.mlp.up_proj.weight"] += 0.01
    save_file(tensors, tuned / "model.safetensors")

    settings = Settings(model="", device="cpu", tensor_parallel=2, nnodes=2, master_port=free_port())
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(Followers, Start(settings, config, str(folder)), print)
        with (first := connect(settings)).socket:
            first.send(Hello(1, 2, "cpu", config, fingerprint(tuned)))
            with pytest.raises(StartError, match="rank 1 has other weights"):
                joining.result()


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_shards_make_up_the_model(tmp_path, ranks):
    folder = save(DENSE, tmp_path)
    config = read_config(folder)
    whole = build_weights(config, Reader(Checkpoint(folder), PLAIN), 1)
    for rank in range(ranks):
        shard = Shard(config, rank, ranks)
        own = build_weights(shard.config, Reader(shard.source(folder), PLAIN), 1, shard.head_rows)
        queries, keys, values = whole.layers[1].qkv.values.split([256, 128, 128])
        key_heads = [each.chunk(2)[rank * 2 // ranks] for each in (keys, values)]
        assert torch.equal(own.layers[1].qkv.values, torch.cat([queries.chunk(ranks)[rank], *key_heads]))
        assert torch.equal(own.layers[1].down.values, whole.layers[1].down.values.chunk(ranks, dim=1)[rank])
        assert torch.equal(own.head, whole.head[shard.head_rows])
        assert len(own.head) == 256 // ranks + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel 3", "use 1 or 2 or 4"),
        ("--tensor-parallel 2 --quantization awq --dummy-weights", "into whole groups of 32; use 1$"),
        ("--share-gpu", "needs several ranks"),
        ("--tensor-parallel 2 --share-gpu --all-reduce nccl", "not supported together"),
        ("--tensor-parallel 2 --nnodes 2 --share-gpu", "not supported together"),
        ("--tensor-parallel 2 --all-reduce peer --device cpu", "need a CUDA device"),
        ("--nnodes 2", "a multiple of --nnodes"),
        ("--tensor-parallel 2 --nnodes 2 --node-rank 2", "--node-rank from 0"),
    ],
)
def test_splits_that_cannot_work_are_refused(make_config, flags, message):
    def check():
        check_features(settings := parse_flags(["--model", "m", *flags.split()]), make_config())
        check_limits(settings, make_config())

    with pytest.raises(StartError, match=message):
        check()


@pytest.mark.parametrize(("peer", "tokens"), [((9, 1, 1), 0), ((1, 9, 1), 1), ((1, 1, 5), 4), ((1, 1, 1), 16)])
def test_peer_memory_is_used_up_to_the_first_size_at_which_it_is_no_faster(peer, tokens):
    assert choice.faster_up_to(dict(zip((1, 4, 16), peer, strict=True)), {1: 5, 4: 5, 16: 5}) == tokens


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu_ranks.py runs the compiled kernel")
def test_sums_through_peer_memory_between_two_processes(tmp_path, triton_ops, monkeypatch):
    """The kernel runs in Triton's interpreter, and shared memory stands in for the GPUs'."""
    from engines.llmeng.cuda.kernels import layers, peers  # noqa: F401 (once, for both processes)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(peer_memory, "PROGRAMS", 2)
    monkeypatch.setattr(choice, "SIZES", (1, 3))
    memory = torch.zeros(2, 2000).share_memory_()
    monkeypatch.setattr(peer_memory, "map_everywhere", lambda size, _: list(memory[:, :size]))
    folders = [save(config, tmp_path / config["model_type"]) for config in (GEMMA, MOE)]
    steps = [
        [Chunk(range(7), 0, [0], 0, Sampling())],
        [Chunk([9], 7, [0], 0, Sampling()), Chunk([1, 2], 0, [1], 1, Sampling())],
    ]

    def logits(folder, rank=0, ranks=1):
        asked = Settings(model="", device="cpu", tensor_parallel=ranks, max_running=2)
        _, (runner,) = runners.load_runners(asked, read_config(folder), folder, rank)
        return runner, torch.cat([runner.compute(batch)[1] for batch in steps])

    def run(rank):
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        own = choice.connect_checked(peer_memory.PeerMemory, 5, 128, norm := torch.ones(128))
        assert all(each[3] > 0 for each in choice.time_both(own, norm, "gloo", graphs=False).values())
        own.gathers = True
        monkeypatch.setattr(runners, "choose_all_reduce", lambda settings, _: (settings, own))
        for folder, exact in zip(folders, expected, strict=True):
            runner, ours = logits(folder, rank, 2)
            assert torch.allclose(ours, exact, atol=1e-4)

        distributed.barrier()
        if rank == 0:  # The other rank never comes.
            own.patience = 3
            monkeypatch.setattr(leader, "leave", pytest.fail)
            with pytest.raises(pytest.fail.Exception, match="waited too long"):
                leader.Leader(runner, SimpleNamespace(peers={}), 0).launch(steps[1][:1])()
        distributed.barrier()
        with pytest.raises(StartError, match="differs from gloo's"):  # Both have been told.
            choice.connect_checked(peer_memory.PeerMemory, 5, 128, norm)

    expected = [logits(folder)[1] for folder in folders]
    in_forks(run, 2)


def test_the_choice_and_its_times_reach_the_results():
    times = {"nccl": {"128": 1234.5}, "peer": {"128": 6.5}}
    recorded = {"all_reduce": "peer", "peer_tokens": 2560, "all_reduce_us": times, "kept_states": 1024}
    assert recorded.keys() <= set(Settings.__struct_fields__)
    assert redact_reported(recorded) == recorded
