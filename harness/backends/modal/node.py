"""What each container of `harness serve --on modal` runs: the engine, and on the first node the gateway too."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from engines.launchers import launcher_for
from engines.launchers.managed import START_TIMEOUT_S
from engines.launchers.nodes import Node, as_node, new_lines
from engines.launchers.spec import Running
from engines.server.health import wait_healthy
from engines.spec import Engine, EngineError

CONFIG_VARIABLE = "HARNESS_NODE_CONFIG"
READY = "harness: ready"


class NodeConfig(msgspec.Struct, frozen=True):
    engine: Engine
    key: str
    host: str
    port: int
    cwd: str  # what the engine's relative paths start from


async def relay_log(running: Running, log: Path) -> None:
    """Returns when the engine has ended."""
    with log.open("rb") as file:
        while True:
            ended = running.exited() is not None
            for line in new_lines(file, to_the_end=ended):
                print(line, flush=True)
            if ended:
                return
            await asyncio.sleep(0.25)


async def serve_behind_gateway(running: Running, config: NodeConfig, log: Path) -> None:
    from harness.backends.modal.gateway import gateway

    relay = asyncio.create_task(relay_log(running, log))
    try:
        await asyncio.to_thread(wait_healthy, running, START_TIMEOUT_S)
    except EngineError:
        if running.exited() is None:
            raise
        return await relay  # its last words, and then its exit status, say it all
    async with gateway(running.url, config.key, config.host, config.port):
        print(READY, flush=True)
        return await relay


def main(arguments: Sequence[str]) -> int:
    config = msgspec.json.decode(os.environ.pop(CONFIG_VARIABLE), type=NodeConfig)
    Path(config.cwd).mkdir(parents=True, exist_ok=True)
    os.chdir(config.cwd)
    rank = int(arguments[0]) if arguments else 0
    engine, addresses = config.engine, arguments[1:]
    if addresses:
        engine = as_node(engine, Node(rank=rank, count=len(addresses), address=addresses[rank], first=addresses[0]))
    with (
        tempfile.TemporaryDirectory() as scratch,
        launcher_for(engine).start(log := Path(scratch, "engine.log")) as running,
    ):
        asyncio.run(relay_log(running, log) if rank else serve_behind_gateway(running, config, log))
        ended = running.exited()
        return ended.code if ended and ended.code else 1
