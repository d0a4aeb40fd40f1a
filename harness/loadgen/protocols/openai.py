"""What OpenAI's APIs share: their headers, their messages, and the chunks of the two Completions APIs."""

from typing import Any

import msgspec
from msgspec import Struct

from harness.loadgen.protocols.base import KeptReply, error_message
from harness.loadgen.protocols.stream import StreamReader, decode_leniently

USAGE_FIELDS = {"stream_options": {"include_usage": True}}
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")
_NORMAL_ENDINGS = frozenset(
    {"stop", "length", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "max_tokens"}
    | {"model_length"}
)


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    """A typed part of the content, as Mistral sends, or an entry of OpenRouter's reasoning_details."""

    type: str | None = None
    text: str | None = None
    summary: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Struct, gc=False):
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None
    detail: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


def headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def text_in(content: str | list[dict[str, Any]]) -> str:
    """The text of a message's content."""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


class ChunkReader(StreamReader):
    """Takes either API's kind of chunk, whichever route was called."""

    __slots__ = ("_call", "_call_key", "_latest_model")
    OUTPUT_KEY = b'"choices"'
    EVENT = _Chunk

    def __init__(self, asked_tokens: int) -> None:
        super().__init__(asked_tokens)
        self._latest_model: Any = None
        self._call, self._call_key = -1, ""  # the latest tool call's number and id, where a server gives no index

    def read_event(self, name: bytes, data: bytes) -> None:
        if name == b"error":
            return self.finish(f"server_error: {error_message(data)}")
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            if data.strip() == b"[DONE]":
                return self.end_stream(None)
            if not data.strip() or name not in (b"", b"message"):
                return None  # a ping
            if (repaired := decode_leniently(data, _Chunk)) is None:
                return self.finish(f"server_error: {error_message(data)}")
            event = repaired
        if event.error or (not event.choices and (event.detail or event.message) and name != b"ping"):
            return self.finish(f"server_error: {error_message(data)}")
        if event.choices:
            choice = event.choices[0]
            if choice.error:
                return self.finish(f"server_error: {error_message(msgspec.json.encode(choice.error))}")
            text = choice.text if choice.delta is None else self._generated(choice.delta) or choice.text
            if text:
                self.times.append(self.arrived)
                self.text += text.encode()
                if event.model != self._latest_model or not self.first_bytes:
                    self._note_first_text_or_model(event.model)
            elif _is_blank(choice) and not self.finish_reason:
                self.blanks.append(len(self.times))
                self.times.append(self.arrived)
            if choice.finish_reason:
                if choice.finish_reason.lower() not in _NORMAL_ENDINGS:
                    return self.finish(f"aborted: the finish reason is {choice.finish_reason!r}")
                if self.finish_reason is None:
                    self.finish_reason, self.finished_at = choice.finish_reason, self.arrived
        if event.x_groq is not None:
            if event.x_groq.error:
                return self.finish(f"server_error: {error_message(msgspec.json.encode(event.x_groq.error))}")
            event.usage = event.x_groq.usage or event.usage
        if event.usage is not None:
            self._read_usage(event.usage)
        return None

    def _generated(self, delta: _Delta) -> str:
        text = delta.content or delta.refusal or ""
        reasoning = delta.reasoning_content or delta.reasoning or delta.reasoning_details
        if not isinstance(text, str):
            reasoning = reasoning or [part for part in text if part.type != "text"]
            text = _text_of([part for part in text if part.type == "text"])
        if self.kept is not None:
            self._keep(self.kept, text, delta)
        if reasoning:
            reasoning = _text_of(reasoning)
            self.reasoning_bytes += len(reasoning.encode())
            text = reasoning + text
        if delta.tool_calls or delta.function_call:
            for function in [delta.function_call, *(call.function for call in delta.tool_calls or ())]:
                if function:
                    text += f"{function.name or ''}{function.arguments or ''}"
        return text

    def _keep(self, kept: KeptReply, text: str, delta: _Delta) -> None:
        if text:
            kept.content.append(text)
        for call in delta.tool_calls or ([_ToolCall(0, None, delta.function_call)] if delta.function_call else ()):
            if call.index is None and (self._call < 0 or call.id not in (None, "", self._call_key)):
                self._call, self._call_key = self._call + 1, call.id or ""
            function = call.function or _Function()
            arguments = function.arguments
            if not isinstance(arguments, str | None):  # some send the object itself
                arguments = msgspec.json.encode(arguments).decode()
            kept.add_to_call(self._call if call.index is None else call.index, function.name, arguments)

    def _note_first_text_or_model(self, model: Any) -> None:
        """Only events with text name the model: gateways put an alias, or nothing, in those that they add."""
        self.first_bytes, self._latest_model = self.first_bytes or len(self.text), model
        self.note_model(model)

    def _read_usage(self, usage: _Usage) -> None:
        prompt, output = usage.prompt_tokens, usage.completion_tokens
        cached = usage.cached_tokens if usage.prompt_cache_hit_tokens is None else usage.prompt_cache_hit_tokens
        if usage.prompt_tokens_details and usage.prompt_tokens_details.cached_tokens is not None:
            cached = usage.prompt_tokens_details.cached_tokens
        reasoning = (usage.completion_tokens_details or usage).reasoning_tokens
        # Gemini leaves thinking out of completion_tokens, but not out of the total.
        left_out = (usage.total_tokens or 0) - (prompt or 0) - (output or 0)
        if prompt and left_out > 0 and left_out != cached:
            output, reasoning = (output or 0) + left_out, reasoning or left_out
        self.note_usage(prompt, output, cached, reasoning)


def _text_of(parts: str | list[_Part]) -> str:
    if isinstance(parts, str):
        return parts
    return "".join(part.text or part.summary or _text_of(part.thinking or "") for part in parts)


def _is_blank(choice: _Choice) -> bool:
    """Whether a choice without text may still stand for a token."""
    if choice.finish_reason:
        return False
    return choice.text == "" if choice.delta is None else choice.delta.content == "" and not choice.delta.role
