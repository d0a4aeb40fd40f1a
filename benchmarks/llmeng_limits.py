"""Send the in-tree engine requests near and past its limits, and time how long each holds up /health.

    python -m benchmarks.llmeng_limits [CASE...]

It serves a tiny model with random weights, SmolLM2's tokenizer and a context of 131,072, so that the time is the API's.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import requests

from engines.llmeng.config import find_model

TINY = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 2**17}
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
HELLO = {"role": "user", "content": "Hello"}
LONG_SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"enum": [f"word {n}" for n in range(9000)]}}}
MANY = {"prompt": ["a"] * 16, "n": 128}

CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "1,000,000 messages": lambda: {"messages": [{"role": ""}] * 1_000_000},
    "5,000,000 empty prompts": lambda: {"prompt": [""] * 5_000_000},
    "8,000,000 token ids": lambda: {"prompt": [1] * 8_000_000},
    "2,400,000 token ids": lambda: {"prompt": [1] * 2_400_000},
    "15 MB of text": lambda: {"prompt": "Some words. " * 1_250_000},
    "15 MB in 10,000 messages": lambda: {"messages": [HELLO | {"content": "Some words. " * 125}] * 10_000},
    "15 MB in 2,000 prompts": lambda: {"prompt": ["Some words. " * 625] * 2000},
    "a tool with 2,400,000 numbers": lambda: {
        "messages": [HELLO],
        "tools": [{"function": {"name": "f", "parameters": {"enum": [1] * 2_400_000}}}],
        "tool_choice": "required",
    },
    "2,048 choices with a long schema": lambda: MANY | {"response_format": LONG_SCHEMA},
    "2,048 choices with 1,024 biases": lambda: MANY | {"logit_bias": dict.fromkeys(range(1024), 1)},
    "128 echoes of 16,000 tokens": lambda: {"prompt": [500] * 16_000, "n": 128, "echo": True},
    "20 logprobs for 13,000 tokens": lambda: {"prompt": [500] * 13_000, "echo": True, "logprobs": 20},
    "the same, streamed": lambda: {"prompt": [500] * 13_000, "echo": True, "logprobs": 20, "stream": True},
}


@contextmanager
def serving(folder: Path) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = "--model", str(folder), "--port", str(port), "--device", "cpu", "--dummy-weights"
    with subprocess.Popen([sys.executable, "-P", "-m", "engines.llmeng", *flags]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def measure(url: str, server: psutil.Process, body: dict[str, Any]) -> str:
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    data = json.dumps(body | {"max_tokens": 1}, separators=(",", ":")).encode()
    before, began, longest, most = server.memory_info().rss, time.perf_counter(), 0.0, 0
    with ThreadPoolExecutor() as pool, requests.Session() as http:
        reply = pool.submit(requests.post, url + route, data)
        while not reply.done():
            longest = max(longest, http.get(url + "/health").elapsed.total_seconds())
            most = max(most, server.memory_info().rss - before)
            time.sleep(0.005)
    return (
        f"{reply.result().status_code} after {time.perf_counter() - began:.2f} s, "
        f"/health took at most {1e3 * longest:.0f} ms, {most / 2**20:.0f} MiB more"
    )


def main(names: list[str]) -> None:
    source = find_model("HuggingFaceTB/SmolLM2-135M-Instruct", with_weights=False)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(source / file, folder)
        config = json.loads((source / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | TINY | ONE_HEAD))
        with serving(folder) as (url, server):
            for case in names or CASES:
                print(f"{case}: {measure(url, server, CASES[case]())}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
