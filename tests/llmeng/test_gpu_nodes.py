"""The all-reduce between nodes on real NVSHMEM. On one GPU its puts are copies, so no network is tested."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from engines.llmeng.parallel.group import open_store
from tests.llmeng.ranks import ENVIRONMENT, eventually

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

RANK = str(Path(__file__).with_name("nvshmem_rank.py"))
ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo", "NVSHMEM_REMOTE_TRANSPORT": "none"}


@pytest.mark.timeout(140)
@pytest.mark.parametrize("ranks", [1, 2], ids=["alone", "together"])
def test_sums_through_nvshmem(ranks):
    store, processes = open_store("127.0.0.1"), []
    with ExitStack() as stack:
        for rank in range(ranks):
            line = [sys.executable, "-P", RANK, str(rank), str(ranks), str(store.port)]
            processes.append(stack.enter_context(subprocess.Popen(line, env=ENVIRONMENT | ON_LOOPBACK)))
            stack.callback(processes[-1].kill)
        eventually(lambda: any(each.poll() for each in processes) or all(each.poll() == 0 for each in processes), 130)
        assert [each.returncode for each in processes] == [0] * ranks
