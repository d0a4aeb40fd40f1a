"""Anthropic's Messages API. It has no field that makes a reply go on past the end of its text."""

import json
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import KeptReply, Protocol, error_message
from harness.loadgen.protocols.stream import StreamReader

if TYPE_CHECKING:
    from workloads.request import Request

VERSION = "2023-06-01"
_ENDINGS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
_ENDINGS |= {"model_context_window_exceeded": "length"}
_SYSTEM = ("system", "developer")


def headers(key: str) -> dict[str, str]:
    return {"anthropic-version": VERSION} | ({"x-api-key": key} if key else {})


def body(request: "Request") -> dict[str, Any]:
    history: Any = request.prompt
    system = "\n\n".join(openai.text_in(each.get("content") or "") for each in history if each["role"] in _SYSTEM)
    messages: list[dict[str, Any]] = []
    previous = None
    for message in (each for each in history if each["role"] not in _SYSTEM):
        if message["role"] == "tool" == previous:  # the results of one turn's calls go in one message
            messages[-1]["content"] += _message(message)["content"]
        else:
            messages.append(_message(message))
        previous = message["role"]
    fields: dict[str, Any] = {"messages": messages} | ({"system": system} if system else {})
    if request.tools is not None:
        fields["tools"] = list(map(_tool, request.tools))
    if request.tool_choice is not None:
        fields["tool_choice"] = _tool_choice(request.tool_choice)
    if (shape := request.response_format) and shape.get("type") != "text":
        schema = shape.get("json_schema", {}).get("schema", {"type": "object"})
        fields["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    return fields | {"max_tokens": request.output_tokens, "stream": True}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    own = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
    return own | {"input_schema": function.get("parameters") or {"type": "object", "properties": {}}}


def _tool_choice(choice: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice["function"].get("name")} if "function" in choice else choice


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """A message of the Chat Completions API in this one's terms."""
    content = message.get("content") or ""
    content = content if isinstance(content, str) else list(map(_block, content))
    if message["role"] == "tool":
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": content}
        return {"role": "user", "content": [result]}
    if calls := message.get("tool_calls"):
        said = [{"type": "text", "text": content}] if content and isinstance(content, str) else list(content)
        content = [*said, *map(_tool_use, calls)]
    return {"role": message["role"], "content": content}


def _block(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") != "image_url":
        return part
    url = part["image_url"]["url"]
    head, is_inline, data = url.partition(";base64,")
    if is_inline and head.startswith("data:"):
        return {"type": "image", "source": {"type": "base64", "media_type": head.removeprefix("data:"), "data": data}}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _tool_use(call: dict[str, Any]) -> dict[str, Any]:
    """This API takes only an object, so a recorded call whose arguments are something else is wrapped in one."""
    function = call.get("function", {})
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    given = parsed if isinstance(parsed, dict) else {"arguments": arguments}
    return {"type": "tool_use", "id": call.get("id"), "name": function.get("name"), "input": given}


class _Thinking(Struct, gc=False):
    thinking_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None  # without the two below
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _Thinking | None = None


class _Message(Struct, gc=False):
    model: Any = None
    usage: _Usage | None = None


class _Content(Struct, gc=False):
    """The start of a block, an addition to it, or the message's ending."""

    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    message: _Message | None = None
    content_block: _Content | None = None
    delta: _Content | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class MessageReader(StreamReader):
    __slots__ = ("_prompt",)
    OUTPUT_KEY = b'"content"'
    EVENT = _Event

    def __init__(self, asked_tokens: int) -> None:
        super().__init__(asked_tokens)
        self._prompt: tuple[int | None, ...] = (None, None, None)  # its tokens: plain, read from the cache, written

    def read_event(self, name: bytes, data: bytes) -> None:
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            if (event := self.decode_odd(name, data)) is None:
                return
        kind = event.type or name.decode(errors="replace")
        if kind == "content_block_delta" and (delta := event.delta):
            if text := delta.text or delta.thinking or delta.partial_json:
                self.note_output(text, bool(delta.thinking))
            elif delta.text == "":
                self.note_output("")
            if self.kept is not None:
                _keep(self.kept, event.index, delta)
        elif kind == "error" or event.error:
            self.finish(f"server_error: {error_message(data)}")
        elif kind == "content_block_start" and (block := event.content_block):
            if text := block.text or block.thinking or block.name:
                self.note_output(text, bool(block.thinking))
            if self.kept is not None:
                _keep(self.kept, event.index, block)
        elif kind == "content_block_stop" and self.kept is not None:
            if event.index in self.kept.calls and not self.kept.calls[event.index][1]:
                self.kept.add_to_call(event.index, None, "{}")  # a call without arguments streams none
        elif kind == "message_start" and event.message:
            self.note_model(event.message.model)
            self._read_prompt_usage(event.message.usage or _Usage())  # its count of the output is only a start
        elif kind == "message_delta":
            self._read_ending((event.delta or _Content()).stop_reason, event.usage or _Usage())
        elif kind == "message_stop":
            self.end_stream(None)

    def _read_ending(self, reason: str | None, usage: _Usage) -> None:
        self._read_prompt_usage(usage)
        self.note_usage(None, usage.output_tokens, None, (usage.output_tokens_details or _Thinking()).thinking_tokens)
        if reason in _ENDINGS:
            self.finish_reason, self.finished_at = _ENDINGS[reason], self.arrived
        elif reason:
            self.finish(f"aborted: the finish reason is {reason!r}")

    def _read_prompt_usage(self, usage: _Usage) -> None:
        """The counts are cumulative, and a later event may leave any of them out."""
        later = usage.input_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens
        if any(later):
            self._prompt = tuple(old if new is None else new for old, new in zip(self._prompt, later, strict=True))
            self.note_usage(sum(filter(None, self._prompt)), None, self._prompt[1])


def _keep(kept: KeptReply, index: int, content: _Content) -> None:
    if content.text:
        kept.content.append(content.text)
    elif content.name or content.partial_json:
        kept.add_to_call(index, content.name, content.partial_json)


PROTOCOL = Protocol(
    name="messages",
    forms=("chat",),
    route="/messages",
    headers=headers,
    body=body,
    forces_length=False,
    reader=MessageReader,
)
