"""What the tests of several ranks share, on CPUs and on a GPU: tiny checkpoints, real servers, and the comparison."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from string import ascii_lowercase

import requests
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engines.llmeng.awq.config import FORMAT
from engines.llmeng.awq.packing import round_to_nearest, to_autoawq
from engines.llmeng.config import read_config
from engines.llmeng.fp8.format import quantize
from engines.llmeng.loading.runners import load_runners
from engines.llmeng.messages import Generate, Sampling
from engines.llmeng.model.checkpoint import random_source
from engines.llmeng.model.matrices import WeightFormat
from engines.llmeng.model.weights import Reader, build_weights
from engines.llmeng.settings import Settings

SIZES = {"vocab_size": 257, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 64}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 192}
DENSE = {"model_type": "qwen2", **SIZES, **HEADS}
GEMMA = DENSE | {"model_type": "gemma3_text", "sliding_window": 24, "sliding_window_pattern": 2}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
MOE = DENSE | EXPERTS | {"num_key_value_heads": 1, "tie_word_embeddings": True}
AWQ = {"quantization_config": FORMAT | {"group_size": 64}}  # Two ranks cut the MLP inside a group.
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CASES = {  # a config, the cache, and `speculative`, where {} is the model's folder
    "awq, int4 cache": (DENSE | AWQ, "int4", "none"),
    "experts, fp8, fp8 cache": (MOE | FP8, "fp8", "ngram"),
    "gemma, draft": (GEMMA | {"tie_word_embeddings": False}, "auto", "draft:2:{}"),
}
PLAIN = WeightFormat(torch.float32, "cpu")
PROMPTS = [[5, 6, 7, 8] * 7, [256, 1], list(range(100, 241))]
WORDS = [first + second for first in ascii_lowercase for second in ascii_lowercase][: SIZES["vocab_size"]]
SEARCHED = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(SEARCHED), "OMP_NUM_THREADS": "1"}


def save(config, folder):
    """With random weights in the config's quantization, and two letters for each token."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    tensors, fill, (method, group) = {}, random_source("cpu"), read_config(folder).quantization

    def record(name, tensor):
        fill(name, tensor)
        if method == "none" or not name.endswith("_proj.weight"):
            tensors[name] = tensor.contiguous().clone()
        elif method == "awq":
            parts = to_autoawq(round_to_nearest(tensor, group))
            tensors.update({name.replace("weight", key): part for key, part in parts.items()})
        else:
            codes, scales = quantize(tensor, group)
            tensors.update({name: codes.contiguous(), f"{name}_scale_inv": scales[::group].contiguous()})

    build_weights(read_config(folder), Reader(record, PLAIN), 1)
    save_file(tensors, folder / "model.safetensors")
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def in_forks(run, ranks):
    processes = [multiprocessing.get_context("fork").Process(target=run, args=[n], daemon=True) for n in range(ranks)]
    for process in processes:
        process.start()
    try:
        eventually(
            lambda: any(each.exitcode for each in processes) or not any(each.is_alive() for each in processes), 200
        )
        assert [process.exitcode for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


@contextmanager
def cluster(folder, nodes, *flags, seconds=200):
    """The URL, and each node's process."""
    port, meeting = free_port(), ["--nnodes", nodes, "--master-port", free_port()] if nodes > 1 else []
    common = ["--model", folder, "--port", port, "--tensor-parallel", 2, *meeting, *flags]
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

        eventually(listening, seconds)
        yield f"http://127.0.0.1:{port}", processes


def errors_against_one_rank(url, folder, kv_cache, generate, count):
    """For each token that the server samples, how far its logprob is from that of one rank in float32."""
    body = {"prompt": PROMPTS, "seed": 1, "max_tokens": count, "ignore_eos": True, "logprobs": 0}
    choices = requests.post(url + "/v1/completions", json=body, timeout=60).json()["choices"]
    replies = [[WORDS.index(word) for word in choice["logprobs"]["tokens"]] for choice in choices]
    assert [len(reply) for reply in replies] == [count] * len(PROMPTS)
    settings, (runner,) = load_runners(Settings(model="", device="cpu", kv_cache=kv_cache), read_config(folder), folder)
    asked = [
        Generate(n, PROMPTS[n] + reply, 1, Sampling(logprobs=0), score_prompt=True) for n, reply in enumerate(replies)
    ]
    scored, _ = generate(runner, settings, asked, runner.cache.blocks, runner.cache.block_size)
    expected = [[each.chosen for each in token.prompt_logprobs[-count:]] for (token,) in scored]
    return (torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices]) - torch.tensor(expected)).abs()


def accepted_share(url):
    """Of the guesses."""
    lines = (line.split() for line in requests.get(url + "/metrics").text.splitlines())
    values = {name: float(value) for name, value, *_ in lines if name != "#"}
    return values["llmeng:accepted_tokens_total"] / values["llmeng:draft_tokens_total"]
