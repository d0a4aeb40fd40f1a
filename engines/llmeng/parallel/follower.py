"""The process of a rank other than 0: join, load a shard, and run the batches that rank 0 sends."""

import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec

from engines.llmeng.messages import Refused, Start
from engines.llmeng.parallel.peers import (
    JOIN_TIMEOUT_S,
    Constrain,
    Hello,
    Message,
    Peer,
    Run,
    Welcome,
    fingerprint,
    leave,
)
from engines.llmeng.settings import Settings, StartError


def connect(settings: Settings) -> Peer:
    address, deadline = (settings.master_addr, settings.master_port), time.monotonic() + JOIN_TIMEOUT_S
    said = False
    while True:
        try:
            return Peer(socket.create_connection(address, timeout=10))
        except OSError as error:
            problem = f"rank 0 does not answer at {address[0]}:{address[1]} ({error})"
            if time.monotonic() > deadline:
                leave(f"{problem}; check --master-addr")
            if not said:
                print(f"llmeng: {problem}; waiting for it", file=sys.stderr)
                said = True
            time.sleep(0.2)


def follow(rank: int, start: Start) -> None:
    from engines.llmeng.loading.runners import load_runners
    from engines.llmeng.parallel.group import claim_device, join, reach_store

    leader, inbox = connect(start.settings), SimpleQueue[Message]()
    leader.watch(inbox.put, "rank 0 has gone" if start.settings.node_rank else "")  # Node 0 speaks for itself.
    try:
        ranks, device = start.settings.tensor_parallel, claim_device(start.settings, rank)
        leader.send(Hello(rank, ranks, device, start.config, fingerprint(Path(start.folder))))
        try:
            welcome = inbox.get(timeout=JOIN_TIMEOUT_S)
        except Empty:
            leave(f"no welcome from rank 0 in {JOIN_TIMEOUT_S} s; check that --master-port is not another program's")
        assert isinstance(welcome, Welcome)
        store = reach_store(leader.socket.getpeername()[0], welcome.store_port)
        join(store, rank, welcome.settings, device, leader.socket.getsockname()[0])
        _, runners = load_runners(welcome.settings, start.config, Path(start.folder), rank)
    except StartError as error:
        leader.send(Refused(f"rank {rank}: {error}"))
        threading.Event().wait()  # Rank 0 gives the reason and ends; leaving first would hide it behind a lost rank.
    gc.freeze()
    wait = None
    while isinstance(message := inbox.get(), Run | Constrain):
        if isinstance(message, Constrain):
            runners[0].constrain(message.constraints)
        elif message.model:
            runners[message.model].launch(message.batch)
        else:
            earlier, wait = wait, runners[0].launch(message.batch)
            if earlier:
                earlier()


def end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in the step loop
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Start)
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        follow(int(sys.argv[1]), order)
    except Exception:  # An orderly exit could wait for a collective.
        leave(traceback.format_exc())
