"""What the HTTP process and the step loop say to each other: length-prefixed MessagePack on a socket pair."""

import socket
from collections.abc import Iterator
from typing import Any

import msgspec

from engines.llmeng.config import ModelConfig
from engines.llmeng.settings import Settings


class Sampling(msgspec.Struct, frozen=True, array_like=True):
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0  # 31 bits
    logprobs: int | None = None  # how many alternatives to report


class Rules(msgspec.Struct, frozen=True, array_like=True):
    """What changes the logits before a token is sampled."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    logit_bias: dict[int, float] = {}
    grammar: str = ""  # in llguidance's form


class Logprobs(msgspec.Struct, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Stats(msgspec.Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    preemptions: int = 0
    prefix_hits: int = 0
    prefix_queries: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    draft_rounds: int = 0
    prepared_rounds: int = 0


class Token(msgspec.Struct, array_like=True, gc=False):
    request: int
    id: int
    cached_tokens: int
    finish_reason: str | None
    logprobs: Logprobs | None
    prompt_logprobs: list[Logprobs] | None  # with the first token, if asked: for each prompt token but the first


class Start(msgspec.Struct, tag=True, array_like=True):
    settings: Settings
    config: ModelConfig
    folder: str


class Generate(msgspec.Struct, tag=True, array_like=True):
    request: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    min_tokens: int = 0
    stop_ids: tuple[int, ...] = ()
    score_prompt: bool = False  # needs sampling.logprobs
    cache_salt: str = ""  # Only requests with the same one share blocks.
    rules: Rules | None = None


class Abort(msgspec.Struct, tag=True, array_like=True):
    request: int


class ResetCache(msgspec.Struct, tag=True, array_like=True):
    pass


class Ready(msgspec.Struct, tag=True, array_like=True):
    settings: Settings
    cache_tokens: int


class Refused(msgspec.Struct, tag=True, array_like=True):
    reason: str


class Step(msgspec.Struct, tag=True, array_like=True):
    tokens: list[Token]
    stats: Stats


class CacheReset(msgspec.Struct, tag=True, array_like=True):
    success: bool


Command = Start | Generate | Abort | ResetCache
Report = Ready | Refused | Step | CacheReset

_HEADER = 4
_encode = msgspec.msgpack.Encoder(enc_hook=list).encode  # The hook is for the arrays in a batch.


def frame(message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER, "little") + body


class Unframer:
    """Bytes in, whole messages out."""

    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER:
            end = _HEADER + int.from_bytes(buffer[:_HEADER], "little")
            if len(buffer) < end:
                break
            messages.append(self._decode(buffer[_HEADER:end]))
            del buffer[:end]
        return messages


def receive(connection: socket.socket, kind: Any) -> Iterator[Any]:
    """Waits for each message, until the other end closes."""
    unframer = Unframer(kind)
    while data := connection.recv(1 << 16):
        yield from unframer.feed(data)
