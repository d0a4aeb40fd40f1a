"""What the simulated engine writes for one request, and when. No I/O."""

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec

from engines.sim import other_apis

TimedWrites = Iterator[tuple[float, bytes, int]]
"""For each write: seconds since the request got its slot, the bytes, and their tokens. Empty bytes mean close."""

_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\nserver: simulated\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_END = b"0\r\n\r\n"
_PING_S = 0.02
_TOKENS_BEFORE_FAULT = 2
_BREAKING = ("error-event", "abort", "cut", "silence", "endless-pings")


@dataclass(frozen=True, kw_only=True)
class Generation:
    chat: bool
    document: Any = None  # the whole reply, where nothing is generated
    api: str | None = None  # one of other_apis.APIS
    stream: bool
    usage: bool
    prompt_tokens: int
    cached_tokens: int | None
    tokens: int
    finish_reason: str
    ttft_s: float
    fault: str | None


def response(status: int, body: Any, headers: str = "") -> bytes:
    kind, data = (
        ("text/plain", body.encode()) if isinstance(body, str) else ("application/json", msgspec.json.encode(body))
    )
    head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nserver: simulated\r\ncontent-type: {kind}\r\n{headers}"
    return f"{head}content-length: {len(data)}\r\n\r\n".encode() + data


def error_response(status: int, message: str, headers: str = "") -> bytes:
    return response(status, {"error": {"message": message, "code": status}}, headers)


class ReplyFormatter:
    def __init__(self, options: Namespace) -> None:
        self._options = options
        self._quirks = frozenset(options.quirk)
        self._words = [f" {word}" for word in options.reply.split()]
        self._blank_line = b"\r\n\r\n" if "crlf" in self._quirks else b"\n\n"
        self._token_events: dict[tuple[str, int, int, str | None], bytes] = {}

    def writes(self, generation: Generation) -> TimedWrites:
        if generation.fault == "drop":
            return iter([(0.0, b"", 0)])
        if generation.fault == "bare-error":
            return iter([(0.0, _STREAM_HEAD + _chunk(b"The simulated engine is overloaded") + _END, 0)])
        if generation.document:
            writes: TimedWrites = iter([(generation.ttft_s, response(200, generation.document), 1)])
        elif generation.api:
            writes = self._other_stream(generation.api, generation)
        else:
            writes = self._stream(generation) if generation.stream else self._unstreamed(generation)
        if "one-write" in self._quirks:
            writes = _joined(writes)
        return _split(writes) if "split" in self._quirks else writes

    def _unstreamed(self, generation: Generation) -> TimedWrites:
        text = self._text(0, generation.tokens)
        output = {"message": {"role": "assistant", "content": text}} if generation.chat else {"text": text}
        body = self._envelope(generation.chat, [{"index": 0, **output, "finish_reason": generation.finish_reason}])
        events = math.ceil(generation.tokens / self._options.tokens_per_event)
        at = generation.ttft_s + max(events - 1, 0) * self._options.itl_ms / 1e3
        yield at, response(200, body | {"usage": _usage(generation)}), generation.tokens

    def _stream(self, generation: Generation) -> TimedWrites:
        quirks, chat, step = self._quirks, generation.chat, self._options.tokens_per_event
        role = self._choice(chat, {"delta": {"role": "assistant", "content": ""}}, None) if chat else b""
        yield 0.0, _STREAM_HEAD + role, 0
        if "pings" in quirks:
            for number in range(math.ceil(generation.ttft_s / _PING_S)):
                yield number * _PING_S, self._ping(), 0
        broken = generation.fault in _BREAKING
        tokens = min(generation.tokens, _TOKENS_BEFORE_FAULT) if broken else generation.tokens
        finish_apart = broken or not tokens or bool({"separate-finish", "usage-on-finish"} & quirks)
        field = "text" if not chat else "tool_calls" if "tool-calls" in quirks else "content"
        reasoning = tokens // 2 if chat and "reasoning" in quirks else 0
        at, gap, words, known = generation.ttft_s, self._options.itl_ms / 1e3, len(self._words), self._token_events
        for first in range(0, tokens, step):
            last = first + step >= tokens
            count = tokens - first if last else step
            finish = generation.finish_reason if last and not finish_apart else None
            key = ("reasoning_content" if first < reasoning else field, first % words, count, finish)
            event = known.get(key) or known.setdefault(key, self._token_event(*key))
            if finish:
                yield at, event + self._trailer(generation), count
            else:
                yield at, event, count
            at += 0.0 if last else gap
        if broken:
            yield from self._broken_ending(generation, at + gap)
        elif finish_apart:
            usage = _usage(generation) if generation.usage and "usage-on-finish" in quirks else None
            yield at, self._finish(chat, generation.finish_reason, usage) + self._trailer(generation), 0
        if "stays-open" in quirks:
            yield math.inf, b"", 0
        if "closes" in quirks:
            yield at, b"", 0

    def _other_stream(self, api: str, generation: Generation) -> TimedWrites:
        def framed(*events: other_apis.Event) -> bytes:
            lines = (b"event: %b\ndata: %b" % (each["type"].encode(), msgspec.json.encode(each)) for each in events)
            return b"".join(_chunk(line + self._blank_line) for line in lines)

        usage = api, self._options.model, generation.prompt_tokens, generation.cached_tokens or 0
        yield 0.0, _STREAM_HEAD + framed(*other_apis.opening(*usage)), 0
        at = generation.ttft_s
        for place in range(generation.tokens):
            at = generation.ttft_s + place * self._options.itl_ms / 1e3
            yield at, framed(other_apis.token(api, self._text(place, 1))), 1
        yield at, framed(*other_apis.ending(*usage, generation.tokens, generation.finish_reason == "length")) + _END, 0

    def _broken_ending(self, generation: Generation, at: float) -> TimedWrites:
        if generation.fault == "error-event":
            error = {"error": {"message": "The simulated engine failed", "code": 500}}
            yield at, self._event(error) + self._data(b"[DONE]") + _END, 0
        elif generation.fault == "abort":
            yield at, self._finish(generation.chat, "abort", None) + self._data(b"[DONE]") + _END, 0
        elif generation.fault == "endless-pings":
            yield from ((at + number * _PING_S, self._ping(), 0) for number in itertools.count())
        else:
            yield at if generation.fault == "cut" else math.inf, b"", 0

    def _trailer(self, generation: Generation) -> bytes:
        trailer = b""
        if generation.usage and "usage-on-finish" not in self._quirks:
            trailer += self._event(self._envelope(generation.chat, []) | {"usage": _usage(generation)})
        if "no-done" not in self._quirks:
            trailer += self._data(b"[DONE]")
        return trailer if "stays-open" in self._quirks else trailer + _END

    def _text(self, first: int, count: int) -> str:
        return "".join(self._words[place % len(self._words)] for place in range(first, first + count))

    def _token_event(self, field: str, first: int, count: int, finish: str | None) -> bytes:
        text = self._text(first, count)
        if field == "text":
            return self._choice(False, {"text": text}, finish)
        value = [{"index": 0, "function": {"arguments": text}}] if field == "tool_calls" else text
        return self._choice(True, {"delta": {field: value}}, finish)

    def _finish(self, chat: bool, reason: str, usage: dict[str, Any] | None) -> bytes:
        return self._choice(chat, {"delta": {}} if chat else {"text": ""}, reason, usage)

    def _choice(self, chat: bool, output: dict[str, Any], finish: str | None, usage: Any = None) -> bytes:
        choice = {"index": 0, **output, "logprobs": None, "finish_reason": finish}
        return self._event(self._envelope(chat, [choice]) | {"usage": usage})

    def _envelope(self, chat: bool, choices: list[dict[str, Any]]) -> dict[str, Any]:
        kind = "chat.completion.chunk" if chat else "text_completion"
        return {"id": "cmpl-simulated", "object": kind, "created": 0, "model": self._options.model, "choices": choices}

    def _event(self, value: dict[str, Any]) -> bytes:
        return self._data(msgspec.json.encode(value))

    def _data(self, data: bytes) -> bytes:
        return _chunk(b"data: " + data + self._blank_line)

    def _ping(self) -> bytes:
        return _chunk(b": ping" + self._blank_line)


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def _usage(generation: Generation) -> dict[str, Any]:
    prompt, output, cached = generation.prompt_tokens, generation.tokens, generation.cached_tokens
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output, **details}


def _joined(writes: TimedWrites) -> TimedWrites:
    """Joins consecutive writes of tokens into one, at the time of the last."""
    for has_tokens, group in itertools.groupby(writes, key=lambda write: write[2] > 0):
        if has_tokens:
            times, pieces, tokens = zip(*group, strict=True)
            yield times[-1], b"".join(pieces), sum(tokens)
        else:
            yield from group


def _split(writes: TimedWrites) -> TimedWrites:
    for at, data, tokens in writes:
        for start in range(0, len(data) or 1, 7):
            yield at, data[start : start + 7], tokens if start + 7 >= len(data) else 0
