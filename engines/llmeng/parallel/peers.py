"""The connections between rank 0 and the others. They carry batches, and by closing they tell of a death."""

import hashlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from engines.llmeng.batch import Chunk, Constraints
from engines.llmeng.config import ModelConfig
from engines.llmeng.messages import Refused, Unframer, frame
from engines.llmeng.settings import Settings

JOIN_TIMEOUT_S = 900  # Nodes download the model first, each at its own pace.
SAMPLES = 64  # from each file
# A node that vanishes without closing its sockets is given up after 20 s.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}


class Hello(msgspec.Struct, tag=True, array_like=True):
    rank: int
    ranks: int
    device: str
    config: ModelConfig
    weights: str  # from `fingerprint`


class Welcome(msgspec.Struct, tag=True, array_like=True):
    settings: Settings
    store_port: int


class Run(msgspec.Struct, tag=True, array_like=True):
    batch: list[Chunk]
    model: int = 0  # 1 for the draft


class Constrain(msgspec.Struct, tag=True, array_like=True):
    constraints: Constraints


Message = Hello | Welcome | Run | Constrain | Refused


class Peer:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        self.messages = self._read()

    def send(self, message: Message) -> None:
        self.socket.sendall(frame(message))

    def watch(self, deliver: Callable[[Message], None], last_words: str) -> None:
        """Deliver messages in a thread, and end this process when they stop: it may be waiting in a collective."""

        def relay() -> None:
            for message in self.messages:
                deliver(message)
            leave(last_words)

        self.socket.settimeout(None)
        threading.Thread(target=relay, daemon=True).start()

    def _read(self) -> Iterator[Message]:
        unframer = Unframer(Message)
        with suppress(OSError, msgspec.DecodeError):
            while data := self.socket.recv(1 << 16):
                yield from unframer.feed(data)


def fingerprint(folder: Path) -> str:
    """Of samples from a checkpoint: enough to tell a model from a fine-tune, which shares its config."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        with suppress(OSError), path.open("rb") as file:  # Loading explains a file that cannot be read.
            size = file.seek(0, os.SEEK_END)
            for sample in range(SAMPLES):
                file.seek(size * sample // SAMPLES)
                digest.update(file.read(256))
    return digest.hexdigest()


def leave(reason: str) -> NoReturn:
    """End the process from any thread, without waiting for the device or the other ranks."""
    try:
        if reason:
            print(f"llmeng: {reason}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)
