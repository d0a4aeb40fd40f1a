"""Joins torch.distributed's process group."""

import os
import socket
from datetime import timedelta

import psutil
import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from engines.llmeng.loading.defaults import choose_device
from engines.llmeng.parallel.peers import JOIN_TIMEOUT_S
from engines.llmeng.settings import Settings, StartError

TIMEOUT = timedelta(seconds=JOIN_TIMEOUT_S)


def claim_device(settings: Settings, rank: int) -> str:
    """Take this rank's GPU, or its share of the node's threads."""
    device, local = choose_device(settings), settings.local_ranks
    if device == "cpu":
        torch.set_num_threads(max(1, torch.get_num_threads() // local))
    elif settings.share_gpu:
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        torch.cuda.set_device(0)
    elif (gpus := torch.cuda.device_count()) < local:
        raise StartError(
            f"--tensor-parallel {settings.tensor_parallel} needs {local} GPUs here, and torch sees {gpus}; "
            "lower it, or only to check results add --share-gpu"
        )
    else:
        torch.cuda.set_device(rank % local)
    return device


def open_store(address: str) -> TCPStore:
    """Left to itself, the store would listen on every interface."""
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_store(address: str, port: int) -> TCPStore:
    return TCPStore(address, port, timeout=TIMEOUT)


def join(store: TCPStore, rank: int, settings: Settings, device: str, address: str) -> None:
    """Collectives use the interface that has `address`, unless the environment names one."""
    if address.startswith("127."):  # The loopback interface lists only one of its addresses.
        address = "127.0.0.1"
    for interface, known in psutil.net_if_addrs().items():
        if any(each.address == address for each in known):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    backend = "nccl" if device == "cuda" and not settings.share_gpu else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=settings.tensor_parallel, timeout=TIMEOUT
    )
