"""Tensor parallelism on gloo, with real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import torch
from safetensors.torch import load_file, save_file

from engines.llmeng.config import read_config
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Sampling, Start
from engines.llmeng.model.checkpoint import Checkpoint, random_source
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.parallel.follower import connect
from engines.llmeng.parallel.leader import Followers
from engines.llmeng.parallel.peers import Hello, fingerprint
from engines.llmeng.parallel.shards import Shard
from engines.llmeng.settings import Settings, StartError, parse_flags
from engines.llmeng.support import check_features

SIZES = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
DENSE = {"model_type": "qwen2", **SIZES, **HEADS}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MOE = DENSE | EXPERTS | {"num_key_value_heads": 1, "tie_word_embeddings": True}
PLAIN = WeightFormat(torch.float32, "cpu")
PROMPTS = [[5, 6, 7, 8] * 7, [256, 1], list(range(120, 141))]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}


@pytest.fixture
def save(tmp_path, byte_tokenizer):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
        tensors, fill = {}, random_source("cpu")

        def record(name, tensor):
            fill(name, tensor)
            tensors[name] = tensor.contiguous().clone()

        build_weights(read_config(tmp_path), Reader(record, PLAIN), 1)
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return save


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def cluster(folder, nodes, *flags):
    """The URL, and each node's process."""
    port, meeting = free_port(), ["--nnodes", nodes, "--master-port", free_port()] if nodes > 1 else []
    common = ["--model", folder, "--device", "cpu", "--port", port, "--tensor-parallel", 2, *meeting, *flags]
    with ExitStack() as stack:
        processes = []
        for node in range(nodes):
            line = [sys.executable, "-P", "-m", "engines.llmeng", *map(str, common), "--node-rank", str(node)]
            processes.append(stack.enter_context(subprocess.Popen(line, env=ENVIRONMENT)))
            stack.callback(processes[-1].terminate)

        def listening():
            assert all(process.poll() is None for process in processes)
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        eventually(listening)
        yield f"http://127.0.0.1:{port}", processes


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("config", "nodes", "flags"),
    [(DENSE, 1, ["--max-batch-tokens", 16]), (MOE, 2, ["--speculative", "ngram"])],
    ids=["one node", "two nodes"],
)
def test_two_ranks_give_one_ranks_tokens_and_fail_together(save, generate, byte_tokenizer, config, nodes, flags):
    folder = save(config)
    settings, (runner,) = load_runners(Settings(model="", device="cpu"), read_config(folder), folder)
    asked = [Generate(n, prompt, 24, Sampling(logprobs=0), score_prompt=True) for n, prompt in enumerate(PROMPTS)]
    expected, _ = generate(runner, settings, asked, runner.cache.blocks, runner.cache.block_size)

    with cluster(folder, nodes, *flags) as (url, processes):
        body = {"temperature": 0, "max_tokens": 24, "ignore_eos": True, "logprobs": 0, "echo": True}
        choices = requests.post(url + "/v1/completions", json={"prompt": PROMPTS, **body}).json()["choices"]
        for choice, tokens in zip(choices, expected, strict=True):
            logprobs = [each.chosen for each in tokens[0].prompt_logprobs + [token.logprobs for token in tokens]]
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(logprobs, abs=1e-4)
            assert choice["text"].endswith(byte_tokenizer.decode([token.id for token in tokens])[4:])
        biased = {"prompt": PROMPTS[0], "max_tokens": 9, "logit_bias": {"64": 100}}
        assert requests.post(url + "/v1/completions", json=biased).json()["choices"][0]["text"] == "a" * 9
        assert ("llmeng:accepted_tokens_total" in requests.get(url + "/metrics").text) == ("ngram" in flags)

        family = [each for process in processes for each in psutil.Process(process.pid).children(recursive=True)]
        listeners = {c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listeners == {"127.0.0.1"}

        (follower,) = (each for each in family if "engines.llmeng.parallel.follower" in each.cmdline())
        follower.kill()
        assert [process.wait(60) for process in processes] == [1] * nodes
        eventually(lambda: all(map(gone, family)), 60)


def test_a_node_with_other_weights_is_refused(save):
    folder = save(DENSE)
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
        with (leader := connect(settings)).socket:
            leader.send(Hello(1, 2, "cpu", config, fingerprint(tuned)))
            with pytest.raises(StartError, match="rank 1 has other weights"):
                joining.result()


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_shards_make_up_the_model(save, ranks):
    folder = save(DENSE)
    config = read_config(folder)
    whole = build_weights(config, Reader(Checkpoint(folder), PLAIN), 1)
    for rank in range(ranks):
        shard = Shard(config, rank, ranks)
        own = build_weights(shard.config, Reader(shard.source(folder), PLAIN), 1, shard.head_rows)
        queries, keys, values = whole.layers[1].qkv.values.split([32, 16, 16])
        key_heads = [each.chunk(2)[rank * 2 // ranks] for each in (keys, values)]
        assert torch.equal(own.layers[1].qkv.values, torch.cat([queries.chunk(ranks)[rank], *key_heads]))
        assert torch.equal(own.layers[1].down.values, whole.layers[1].down.values.chunk(ranks, dim=1)[rank])
        assert torch.equal(own.head, whole.head[shard.head_rows])
        assert len(own.head) == 256 // ranks + 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensor-parallel 3", "use 1 or 2 or 4"),
        ("--tensor-parallel 2 --speculative draft:3:m", "a draft model is not supported together"),
        ("--nnodes 2", "a multiple of --nnodes"),
        ("--tensor-parallel 2 --nnodes 2 --node-rank 2", "--node-rank from 0"),
    ],
)
def test_splits_that_cannot_work_are_refused(make_config, flags, message):
    with pytest.raises(StartError, match=message):
        check_features(parse_flags(["--model", "m", *flags.split()]), make_config())
