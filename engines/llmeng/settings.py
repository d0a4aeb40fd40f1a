"""The command line."""

import argparse
import os
import re
from pathlib import Path
from typing import NoReturn

import msgspec

POLICIES = ("fifo", "spf", "ljf", "random")
MAX_DRAFT_TOKENS = 16
TAGGED_CALLS, BARE_CALLS = ("hermes", "qwen3_coder"), ("llama3_json", "mistral")  # by vLLM's names for their parsers
MASTER_PORT = 29500
PACKED_CACHES = ("int4", "int2")
UNQUANTIZED_TOKENS = 64  # A sequence no longer than this reads nothing packed from those.


class StartError(Exception):
    """The engine cannot start as asked. The message names the cause and the remedy."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What the user asked for. The step loop replaces 0 and "auto" with what it has settled on."""

    model: str
    served_name: str = ""
    host: str = "127.0.0.1"
    port: int = 8000
    device: str = "auto"
    dtype: str = "auto"
    max_context: int = 0
    max_running: int = 0
    max_batch_tokens: int = 0
    memory_fraction: float = 0
    prefix_cache: bool = True
    kept_states: int = 0  # recurrent states in the prefix cache
    chunked_prefill: bool = True
    eager: bool = False
    dummy_weights: bool = False
    policy: str = "fifo"
    attention: str = "auto"
    megakernel: str = "auto"
    quantization: str = "auto"
    kv_cache: str = "auto"
    profile: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    speculative: str = "none"  # or ngram:TOKENS, draft:TOKENS:MODEL or ssd:TOKENS:MODEL
    forced_acceptance: float | None = None
    tensor_parallel: int = 1
    share_gpu: bool = False
    all_reduce: str = "auto"  # in effect, also gloo
    peer_tokens: int = 0  # in the largest step that sums through peer memory
    all_reduce_us: dict[str, dict[int, float]] = {}  # as timed at start-up, by method and tokens
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int = 0  # any

    @property
    def local_ranks(self) -> int:
        return self.tensor_parallel // self.nnodes

    @property
    def draft_tokens(self) -> int:
        return 0 if self.speculative == "none" else int(self.speculative.split(":")[1])

    @property
    def draft_model(self) -> str | None:
        return self.speculative.split(":", 2)[2] if self.speculative.startswith(("draft:", "ssd:")) else None

    @property
    def draft_is_separate(self) -> bool:
        """Whether it has a process of its own."""
        return self.speculative.startswith("ssd:")

    @property
    def max_rows(self) -> int:
        """Chunks and guesses in a batch."""
        return min(self.max_running * (1 + self.draft_tokens), self.max_batch_tokens)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see --help)")


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _speculation(text: str) -> str:
    text = "ngram:3" if text == "ngram" else text
    match = re.fullmatch(r"none|ngram:([0-9]+)|(?:draft|ssd):([0-9]+):.+", text)
    if not match or not 0 < int(match[1] or match[2] or 1) <= MAX_DRAFT_TOKENS:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not none, ngram[:TOKENS], draft:TOKENS:MODEL or ssd:TOKENS:MODEL, "
            f"with 1 to {MAX_DRAFT_TOKENS} tokens"
        )
    return text


def parse_flags(arguments: list[str]) -> Settings:
    parser = _Parser(
        prog="python -P -m engines.llmeng",
        description="Serve a language model over the OpenAI API. Set LLMENG_API_KEY to require a key.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True, help="a hub name or a folder")
    add("--served-name", help="the name in requests (default: --model)")
    add("--host", help="default 127.0.0.1")
    add("--port", type=int, help="default 8000")
    add("--device", choices=("auto", "cpu", "cuda"))
    add("--dtype", choices=("auto", "float32", "bfloat16", "float16"), help="auto is float32 on a CPU")
    add("--max-context", type=_count, help="prompt plus output tokens (default: the model's limit, if it fits)")
    add("--max-running", type=_count, help="sequences in a batch (default 256 on a GPU, 64 on a CPU)")
    add("--max-batch-tokens", type=_count, help="tokens in a step (default 8192 on a GPU, 1024 on a CPU)")
    add("--memory-fraction", type=float, help="of the device's memory (default 0.92 on a GPU, 0.25 on a CPU)")
    add("--no-prefix-cache", dest="prefix_cache", action="store_false")
    add("--kept-states", type=_count, help="recurrent states in Qwen3.5's prefix cache (default: by the free memory)")
    add("--no-chunked-prefill", dest="chunked_prefill", action="store_false")
    add("--eager", action="store_true", help="no CUDA graphs")
    add("--dummy-weights", action="store_true", help="random weights: only the config and tokenizer are read")
    add("--policy", choices=POLICIES, help="the order of admission (default fifo)")
    add("--attention", choices=("auto", "triton", "sdpa"))
    add("--megakernel", choices=("auto", "on", "off"), help="decode very small batches in one launch")
    add("--quantization", choices=("auto", "fp8", "awq"), help="8- or 4-bit weights; auto follows the checkpoint")
    add("--kv-cache", choices=("auto", "fp8", *PACKED_CACHES), help="int4 and int2 turn the prefix cache off")
    add("--tool-call-parser", choices=TAGGED_CALLS + BARE_CALLS, help="default: as the chat template writes calls")
    add("--reasoning-parser", choices=("qwen3", "deepseek_r1"), help="give what is in <think> tags a field of its own")
    add("--profile", metavar="FILE", help="write a PyTorch profiler trace of the first steps, for Perfetto")
    add(
        "--speculative", type=_speculation, metavar="HOW", help="ngram[:TOKENS], draft:TOKENS:MODEL or ssd:TOKENS:MODEL"
    )
    add(
        "--forced-acceptance", type=float, metavar="RATE", help="accept this share of guesses, right or not: for timing"
    )
    add("--tensor-parallel", type=_count, metavar="RANKS", help="split the model over so many GPUs or processes")
    add("--share-gpu", action="store_true", help="all ranks take turns on one GPU: to check results, not for speed")
    add("--all-reduce", choices=("auto", "nccl", "peer"), help="for small steps; auto times both at start-up")
    add("--nnodes", type=_count, help="machines that share the ranks equally (default 1)")
    add("--node-rank", type=int, help="this machine's number; node 0 serves the API (default 0)")
    add("--master-addr", help="node 0's address, where the ranks meet (default 127.0.0.1)")
    add("--master-port", type=int, help=f"default {MASTER_PORT} with several nodes, and otherwise any")
    given = vars(parser.parse_args(arguments))
    if given.get("nnodes", 1) > 1:
        given.setdefault("master_port", MASTER_PORT)
    settings = Settings(**{"served_name": given["model"], **given})

    if not 0 < settings.port < 65536:
        parser.error("--port must be from 1 to 65535")
    if "master_port" in given and not 0 < settings.master_port < 65536:
        parser.error("--master-port must be from 1 to 65535")
    if settings.tensor_parallel % settings.nnodes or not 0 <= settings.node_rank < settings.nnodes:
        parser.error("--tensor-parallel must be a multiple of --nnodes, and --node-rank from 0 to one below --nnodes")
    if "memory_fraction" in given and not 0 < settings.memory_fraction <= 1:
        parser.error("--memory-fraction must be above 0 and at most 1")
    if settings.forced_acceptance is not None and not (settings.draft_tokens and 0 <= settings.forced_acceptance <= 1):
        parser.error("--forced-acceptance must be from 0 to 1, and needs --speculative")
    if settings.profile is not None:
        trace = Path(settings.profile)
        if trace.is_dir() or not os.access(trace.parent, os.W_OK):
            parser.error(f"--profile: cannot write {trace}; name a file in a folder that exists")
    return settings
