"""Turns an engine into one node of an engine that spans several."""

import os
from collections.abc import Callable
from typing import Any, BinaryIO

import psutil
from msgspec import Struct, structs

from engines.settings import PASSED, convert
from engines.spec import Engine, EngineError


class Node(Struct, frozen=True, kw_only=True):
    rank: int
    count: int
    address: str
    first: str  # the address of node 0, which serves the API
    port: int = 19500  # where the nodes meet there


def _master(node: Node) -> list[str]:
    return ["--master-addr", node.first, "--master-port", str(node.port)]


# For each engine that can span nodes: any variable that holds a node's own address, and its flags.
SPANNING: dict[str, tuple[str | None, Callable[[Node], list[str]]]] = {
    "llmeng": (None, _master),
    "vllm": ("VLLM_HOST_IP", lambda node: [*_master(node), *(["--headless"] if node.rank else [])]),
    "sglang": ("SGLANG_HOST_IP", lambda node: ["--dist-init-addr", f"{node.first}:{node.port}"]),
}


def as_node(engine: Engine, node: Node) -> Engine:
    """Its ranks meet on the interface that has the node's address. Its API stays on loopback."""
    variable, flags = SPANNING[engine.name]
    args = ["--nnodes", str(node.count), "--node-rank", str(node.rank), *flags(node)]
    env = {variable: node.address} if variable else {}
    env["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME") or interface_of(node.address)
    settings = engine.settings | {
        "args": [*args, *_passed(engine, "args", [])],
        "env": env | _passed(engine, "env", {}),
    }
    return structs.replace(engine, settings=settings)


def _passed(engine: Engine, key: str, default: Any) -> Any:
    return convert(key, engine.settings.get(key, default), PASSED[key])


def interface_of(address: str) -> str:
    for name, known in psutil.net_if_addrs().items():
        if any(each.address == address for each in known):
            return str(name)
    raise EngineError(f"No interface here has the address {address}. Name one in GLOO_SOCKET_IFNAME.")


def new_lines(file: BinaryIO, *, to_the_end: bool = False) -> list[str]:
    """What has been added to a file that another process writes. Half a line is left for the next call."""
    text = file.read()
    whole = text if to_the_end else text[: text.rfind(b"\n") + 1]
    file.seek(len(whole) - len(text), os.SEEK_CUR)
    return [line.decode(errors="replace") for line in whole.splitlines()]
