"""Keeps every port of an engine on this machine's loopback, and checks that it has stayed there."""

import ipaddress
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from engines.spec import Adapter, EngineError

ALLOW_VARIABLE = "HARNESS_OPEN_PORTS"
NODE_VARIABLE = "HARNESS_NODE_ADDRESS"  # the hook reads it
HOOK = Path(__file__).with_name("sitecustomize.py")
EVERYWHERE = "its API listens on every interface, whatever host it is given"
REMEDY = (
    "Use --on docker with a bridge network, which keeps its ports inside the container. "
    f"If no one else can reach this machine, as when it is a container itself, set {ALLOW_VARIABLE}=1."
)
# Starts the interpreter again, with the same arguments and one more folder on its path.
_RESTART = (
    "import os, sys; at = sys.orig_argv.index('-c'); "
    "os.environ['PYTHONPATH'] = os.pathsep.join(filter(None, (sys.argv[1], os.environ.get('PYTHONPATH')))); "
    "os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:at], *sys.argv[2:]])"
)


def applies_to(adapter: Adapter) -> bool:
    """A user's own command listens where the user tells it to."""
    return not adapter.generic and os.environ.get(ALLOW_VARIABLE) != "1"


def files() -> dict[str, str]:
    """To be written into the engine's scratch folder."""
    return {HOOK.name: HOOK.read_text()}


def environment(env: Mapping[str, str], scratch: str) -> dict[str, str]:
    """`env`, with the variables that keep PyTorch's rendezvous store and its collectives on loopback."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(filter(None, (scratch, env.get("PYTHONPATH"))))
    return {**env, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


def past_wrapper(command: Sequence[str], python: str, scratch: str) -> tuple[str, ...]:
    """An environment's `python` may be a shell script that replaces PYTHONPATH. This puts our folder back after it."""
    if command[0] == python:
        with suppress(OSError), Path(python).open("rb") as file:
            if file.read(2) == b"#!":
                return (python, "-c", _RESTART, scratch, *command[1:])
    return tuple(command)


def check(label: str, pids: Iterable[int]) -> None:
    """Raises if one of these processes takes TCP connections from other machines."""
    import psutil

    exposed = set()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            for socket in psutil.Process(pid).net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and socket.laddr and not _is_loopback(socket.laddr.ip):
                    exposed.add(f"port {socket.laddr.port} of {socket.laddr.ip}")
    if exposed:
        where = ", ".join(sorted(exposed)[:4])
        raise EngineError(f"{label} was stopped, because other machines could reach it on {where}. {REMEDY}")


def _is_loopback(text: str) -> bool:
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
