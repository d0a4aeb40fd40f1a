"""Starts the ranks of one node. It imports no torch."""

import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Start
from engines.llmeng.settings import Settings


def start_ranks(start: Start, ranks: Iterable[int]) -> dict[int, "subprocess.Popen[bytes]"]:
    """Each ends when its standard input closes, and so when this process does, however that happens."""
    processes = {}
    for rank in ranks:
        command = [sys.executable, "-P", "-m", "engines.llmeng.parallel.follower", str(rank)]
        processes[rank] = process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        assert process.stdin
        process.stdin.write(msgspec.json.encode(start) + b"\n")
    return processes


def serve_node(settings: Settings, config: ModelConfig, folder: Path) -> int:
    """The life of a node other than the first: it ends with the first of its ranks that does."""
    first = settings.node_rank * settings.local_ranks
    processes = start_ranks(Start(settings, config, str(folder)), range(first, first + settings.local_ranks))
    try:
        while not (ended := [rank for rank, process in processes.items() if process.poll() is not None]):
            time.sleep(0.1)
        print(f"llmeng: rank {ended[0]} ended with status {processes[ended[0]].returncode}", file=sys.stderr)
        return 1
    finally:
        for process in processes.values():
            process.kill()
            process.wait()
