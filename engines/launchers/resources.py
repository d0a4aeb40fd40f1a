"""What an engine takes from this machine, and must have given back before the next one starts."""

import random
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from engines.spec import EngineError

# Below the range from which the kernel picks, so no other socket takes the port while the engine loads. Some engines
# also use the ports that follow their own.
PORT_BLOCK = 32
_BLOCKS = range(10016, 32000, PORT_BLOCK)
_GPU_SLACK_BYTES = 256 << 20
_GPU_WAIT_S = 20.0


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return _binds(probe, port)


def _binds(unbound: socket.socket, port: int) -> bool:
    try:
        unbound.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


@contextmanager
def reserved_port(port: int | None) -> Iterator[int]:
    """An engine binds its port only once it has loaded. Until then, the UDP port of the same number keeps other jobs
    off it, those of other processes too.
    """
    with socket.socket(type=socket.SOCK_DGRAM) as claim:
        if port is None:
            blocks = random.SystemRandom().sample(_BLOCKS, len(_BLOCKS))
            free = (start for start in blocks if all(map(is_free, range(start, start + PORT_BLOCK))))
            port = next((start for start in free if _binds(claim, start)), None)
            if port is None:
                raise EngineError("No port is free for the engine. Stop some servers on this machine.")
        elif not 0 < port < 65536:
            raise EngineError(f"{port} is not a port. Choose one from 1 to 65535.")
        elif not (is_free(port) and _binds(claim, port)):
            raise EngineError(f"Port {port} is taken. Stop what listens there, or choose another port.")
        yield port


@contextmanager
def gpu_memory_returned(gpu_ids: Sequence[int]) -> Iterator[None]:
    """The driver frees a process's memory some time after its end, and engines size their caches by what is free."""
    before = _used_bytes(gpu_ids)
    try:
        yield
    finally:
        deadline = time.monotonic() + _GPU_WAIT_S
        while _used_bytes(gpu_ids) > before + _GPU_SLACK_BYTES and time.monotonic() < deadline:
            time.sleep(0.2)


def _used_bytes(gpu_ids: Sequence[int]) -> int:
    if not gpu_ids:
        return 0
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return sum(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(i)).used for i in gpu_ids)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return 0
