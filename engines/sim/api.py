"""How the simulated engine reads a request: what it refuses, how it counts, and what it has cached."""

import math
import zlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engines.sim.other_apis import APIS, BATCH_APIS, batch_reply
from engines.sim.replies import Generation, error_response, response

_BLOCK = 16
_SHORT_REPLY = 10


class _Message(Struct):
    content: str | list[dict[str, Any]] | None = None


class _Body(Struct):
    prompt: str | list[int] | None = None
    messages: list[_Message] | None = None
    max_tokens: int | None = None
    input: list[_Message] | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    ignore_eos: bool | None = None


class _Batch(Struct):
    input: str | list[str] = []
    query: str | None = None
    documents: list[str] = []


class Api:
    def __init__(self, options: Namespace) -> None:
        self.requests = 0
        self.hit_tokens = 0
        self.blocks: set[int] = set()
        self._options = options
        self._quirks = frozenset(options.quirk)
        self._tokenizer: Any = None
        if options.tokenizer:
            from tokenizers import Tokenizer

            path = Path(options.tokenizer)
            self._tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))

    def read(self, path: str, data: bytes) -> Generation | bytes:
        """What to generate for this request, or the bytes of an HTTP response that rejects it."""
        options, quirks, chat = self._options, self._quirks, "chat" in path or path in APIS
        try:
            if path in BATCH_APIS:
                return self._read_batch(msgspec.json.decode(data, type=_Batch))
            body = msgspec.json.decode(data, type=_Body)
        except ValueError as error:
            return error_response(400, f"The body cannot be read: {error}")
        body.messages = body.messages or body.input
        if not chat and "chat-only" in quirks:
            return error_response(404, "Only chat is served")
        if isinstance(body.prompt, list) and "no-ids" in quirks:
            return error_response(400, "The prompt must be a string")
        if body.ignore_eos is not None and "rejects-ignore-eos" in quirks:
            return error_response(422, "Unexpected field: ignore_eos")
        if not (body.messages if chat else body.prompt):
            return error_response(400, "The prompt is empty")
        prompt = self._tokens(body, chat)
        limits = body.max_output_tokens, body.max_completion_tokens, body.max_tokens
        asked = next((each for each in limits if each is not None), 16)
        if asked < 1 or len(prompt) + asked > options.context:
            return error_response(
                400, f"{len(prompt)} + {asked} tokens do not fit the context length of {options.context}"
            )
        fault = "error-event" if body.ignore_eos and "fails-on-ignore-eos" in quirks else self._next_fault()
        if fault == "redirect":
            return response(307, "", f"location: {path}\r\n")
        if fault and fault.startswith("http-"):
            wait = f"retry-after: {options.retry_after}\r\n" if options.retry_after else ""
            return error_response(int(fault.removeprefix("http-")), "The simulated engine refuses this request", wait)
        cached = self._use_cache(prompt) if options.prefix_cache else 0
        cached_ms = options.ttft_ms / 10 if options.cached_ttft_ms is None else options.cached_ttft_ms
        cached_share = cached / max(len(prompt) // _BLOCK * _BLOCK, 1)
        ttft_ms = options.ttft_ms + (cached_ms - options.ttft_ms) * cached_share
        tokens = self._length(asked, bool(body.ignore_eos), fault)
        return Generation(
            chat=chat,
            api=APIS.get(path),
            stream=body.stream,
            usage=bool((body.stream_options or {}).get("include_usage")) and "no-usage" not in quirks,
            prompt_tokens=len(prompt),
            cached_tokens=None if "no-cache-report" in quirks else min(cached, max(len(prompt) - 1, 0)),
            tokens=tokens,
            finish_reason="length" if tokens == asked else "stop",
            ttft_s=ttft_ms / 1e3 * (10 if fault == "slow" else 1),
            fault=fault,
        )

    def _read_batch(self, batch: _Batch) -> Generation:
        options, texts = (
            self._options,
            batch.documents or ([batch.input] if isinstance(batch.input, str) else batch.input),
        )
        tokens = sum(options.bos_tokens + len(self._encode(batch.query or "") + self._encode(text)) for text in texts)
        return Generation(
            document=batch_reply(options.model, batch.query, texts, tokens, options.reply),
            chat=False,
            stream=False,
            usage=True,
            prompt_tokens=tokens,
            cached_tokens=None,
            tokens=0,
            finish_reason="stop",
            ttft_s=(options.ttft_ms + options.itl_ms * (len(texts) - 1)) / 1e3,
            fault=None,
        )

    def _tokens(self, body: _Body, chat: bool) -> Sequence[int]:
        if chat:
            contents = [message.content or "" for message in body.messages or ()]
            texts = [
                each if isinstance(each, str) else " ".join(p["text"] for p in each if "text" in p) for each in contents
            ]
            parts = (part for each in contents if not isinstance(each, str) for part in each)
            images = [zlib.crc32(repr(part).encode()) for part in parts if "image" in part.get("type", "")]
            words = [token for text in texts for token in self._encode(text)]
            return [-1] * int(self._options.template_tokens) + words + images * int(self._options.image_tokens)
        if isinstance(body.prompt, str):
            return [-2] * int(self._options.bos_tokens) + self._encode(body.prompt)
        return body.prompt or ()

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return [zlib.crc32(word.encode()) for word in text.split()]

    def _next_fault(self) -> str | None:
        self.requests += 1
        number, share = self.requests - self._options.fault_after, self._options.fault_share
        applies = number > 0 and math.floor(number * share + 1e-9) > math.floor((number - 1) * share + 1e-9)
        return self._options.fault if applies else None

    def _length(self, asked: int, ignore_eos: bool, fault: str | None) -> int:
        if fault in ("empty", "short"):
            return min(asked, _SHORT_REPLY) if fault == "short" else 0
        eos_after: int | None = self._options.eos_after
        if "disobeys-ignore-eos" in self._quirks:
            return min(asked, eos_after or max(asked // 2, 1))
        return asked if ignore_eos else min(asked, eos_after or asked)

    def _use_cache(self, prompt: Sequence[int]) -> int:
        """Adds the prompt to the prefix cache, and returns how many of its tokens were there already."""
        cached = chain = 0
        for start in range(0, len(prompt) - _BLOCK + 1, _BLOCK):
            chain = hash((chain, *prompt[start : start + _BLOCK]))
            cached += _BLOCK * (chain in self.blocks)
            self.blocks.add(chain)
        self.hit_tokens += cached
        return cached
