"""Rank 0's side."""

import socket
import sys
import time
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path

from msgspec.structs import replace

from engines.llmeng.batch import Batch, Constraints, Sampled
from engines.llmeng.messages import Refused, Start, frame
from engines.llmeng.model.runner import Runner
from engines.llmeng.parallel.group import claim_device, join, open_store
from engines.llmeng.parallel.nodes import start_ranks
from engines.llmeng.parallel.peer_memory import TOO_LATE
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
from engines.llmeng.parallel.shards import ShardedProducts
from engines.llmeng.settings import Settings, StartError


class Followers:
    """The other ranks, once all are in the process group. `refuse` is called, in a thread, if one cannot load."""

    def __init__(self, start: Start, refuse: Callable[[Refused], None]) -> None:
        settings, ranks = start.settings, start.settings.tensor_parallel
        device = claim_device(settings, 0)
        with _listen(settings) as listener:
            address, port = listener.getsockname()[:2]
            if ip_address(address).is_unspecified:
                raise StartError(f"--master-addr must be one address of the first node, not {address}")
            here = replace(settings, master_addr=address, master_port=port)
            self._processes = start_ranks(replace(start, settings=here), range(1, settings.local_ranks))
            self.peers: dict[int, Peer] = {}
            if settings.nnodes > 1:
                print(f"llmeng: waiting for the other nodes at {address}:{port}", file=sys.stderr)
            weights = "" if settings.dummy_weights else fingerprint(Path(start.folder))
            self._gather(listener, Hello(0, ranks, device, start.config, weights), refuse)
        store = open_store(address)
        for peer in self.peers.values():
            peer.send(Welcome(settings, store.port))
        join(store, 0, settings, device, address)

    def _gather(self, listener: socket.socket, own: Hello, refuse: Callable[[Refused], None]) -> None:
        def deliver(message: Message) -> None:
            if isinstance(message, Refused):
                refuse(message)

        deadline = time.monotonic() + JOIN_TIMEOUT_S
        listener.settimeout(0.2)
        while missing := [rank for rank in range(1, own.ranks) if rank not in self.peers]:
            if time.monotonic() > deadline:
                raise StartError(f"ranks {missing} did not join in {JOIN_TIMEOUT_S} s; start every node")
            for rank, process in self._processes.items():
                if process.poll() is not None:
                    leave(f"rank {rank} has gone")
            try:
                peer = Peer(listener.accept()[0])
            except TimeoutError:
                continue
            peer.socket.settimeout(10)
            hello = next(peer.messages, None)
            if isinstance(hello, Refused):
                raise StartError(hello.reason)
            if not isinstance(hello, Hello):  # a port check, perhaps
                peer.socket.close()
                continue
            if hello.rank not in missing or replace(hello, rank=0, weights=own.weights) != own:
                raise StartError(
                    f"rank {hello.rank} does not match: give every node the same --model, --device, "
                    "--tensor-parallel and --nnodes, and its own --node-rank"
                )
            if own.weights not in ("", hello.weights):
                raise StartError(f"rank {hello.rank} has other weights; give every node a copy of the same files")
            self.peers[hello.rank] = peer
            peer.watch(deliver, f"rank {hello.rank} has gone")


class Leader:
    """An executor that has every rank run each batch. `model` is the runner's place among a rank's."""

    def __init__(self, runner: Runner, followers: Followers, model: int) -> None:
        assert isinstance(runner.ops.products, ShardedProducts)
        self.overlaps = runner.overlaps
        self._runner = runner
        self._followers = followers
        self._model = model
        self._peers = None if model else runner.ops.products.peers  # A draft's failure shows in the next step.

    def launch(self, batch: Batch) -> Callable[[], Sampled]:
        self._tell(frame(Run(batch, self._model)))
        wait = self._runner.launch(batch)
        if not self._peers:
            return wait
        late = self._runner.download([self._peers.late])

        def checked() -> Sampled:
            if late()[0]:
                leave(TOO_LATE)
            return wait()

        return checked

    def constrain(self, constraints: Constraints) -> None:
        self._tell(frame(Constrain(constraints)))
        self._runner.constrain(constraints)

    def _tell(self, message: bytes) -> None:
        for peer in self._followers.peers.values():
            peer.socket.sendall(message)


def _listen(settings: Settings) -> socket.socket:
    address = settings.master_addr, settings.master_port
    try:
        return socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    except OSError as error:
        raise StartError(
            f"cannot listen on {address[0]}:{address[1]}: {error.strerror}; "
            "--master-addr must be the first node's address, and --master-port free"
        ) from error
