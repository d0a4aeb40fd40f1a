"""What srun starts on each node but the first: that node's part of the engine, until standard input closes."""

import os
import select
import signal
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import structs

from engines.launchers.nodes import new_lines
from engines.launchers.slurm import allocation
from engines.launchers.slurm.launcher import SIGNALLED, Orders, launcher_of_node
from engines.spec import EngineError


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(SIGNALLED))
    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    rank, address = int(os.environ["SLURM_PROCID"]) + 1, allocation.own_address(orders.first.address)
    engine = orders.engine
    if engine.gpu_ids:
        engine = structs.replace(engine, gpu_ids=tuple(allocation.granted_numbers()[: len(engine.gpu_ids)]))
    launcher = launcher_of_node(engine, structs.replace(orders.first, rank=rank, address=address))
    with (
        tempfile.TemporaryDirectory() as scratch,
        launcher.start(log := Path(scratch, "engine.log")) as running,
        log.open("rb") as file,
    ):
        while True:
            stop = select.select([sys.stdin], [], [], 0.25)[0]
            ended = running.exited()
            for line in new_lines(file, to_the_end=bool(stop or ended)):
                print(f"[{allocation.this_node()}] {line}", flush=True)
            if stop or ended:
                return 0 if stop else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EngineError as error:
        sys.exit(f"[{allocation.this_node()}] {error}")
