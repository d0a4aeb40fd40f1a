"""OpenAI's Responses API. Every request carries its whole history, and asks the server to store nothing."""

from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import Protocol, error_message
from harness.loadgen.protocols.stream import StreamReader

if TYPE_CHECKING:
    from workloads.request import Request

_TEXT = frozenset({"response.output_text.delta", "response.refusal.delta"})
_ARGUMENTS = frozenset({"response.function_call_arguments.delta", "response.custom_tool_call_input.delta"})
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed"})


def body(request: "Request") -> dict[str, Any]:
    messages: Any = request.prompt
    fields: dict[str, Any] = {"input": [item for message in messages for item in _items(message)]}
    if request.tools is not None:  # here a tool is strict unless it says otherwise, and in a chat it is not
        fields["tools"] = [{"strict": False} | _flat(tool) if "function" in tool else tool for tool in request.tools]
    if (choice := request.tool_choice) is not None:
        fields["tool_choice"] = choice if isinstance(choice, str) else _flat(choice)
    if request.response_format is not None:
        fields["text"] = {"format": _flat(request.response_format)}
    return fields | {"max_output_tokens": request.output_tokens, "stream": True}


def _flat(typed: dict[str, Any]) -> dict[str, Any]:
    """Chat Completions nests an object's fields under the name of its type, and this API does not."""
    inner = typed.get(typed.get("type", ""))
    return {"type": typed["type"], **inner} if isinstance(inner, dict) else typed


def _items(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A message of the Chat Completions API as input items."""
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        content = openai.text_in(content)
    elif not isinstance(content, str):
        content = list(map(_part, content))
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content}]
    calls = [
        {"type": "function_call", "call_id": call.get("id"), **call.get("function", {})}
        for call in message.get("tool_calls") or ()
    ]
    return [{"role": role, "content": content}, *calls] if content or not calls else calls


def _part(part: dict[str, Any]) -> dict[str, Any]:
    if part.get("type") == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}
    return {"type": "input_text", "text": part["text"]} if part.get("type") == "text" else part


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct, gc=False):
    model: Any = None
    status: str | None = None
    error: Any = None
    incomplete_details: _Incomplete | None = None
    usage: _Usage | None = None


class _Item(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item: _Item | None = None
    response: _Response | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class ResponseReader(StreamReader):
    """A summary of the reasoning is not the reasoning: its tokens count as hidden."""

    __slots__ = ("_call",)
    OUTPUT_KEY = b'"output"'
    EVENT = _Event

    def __init__(self, asked_tokens: int) -> None:
        super().__init__(asked_tokens)
        self._call = 0  # items come one after another, and not every server numbers them

    def read_event(self, name: bytes, data: bytes) -> None:
        try:
            event = _decode(data)
        except (ValueError, RecursionError):
            if (event := self.decode_odd(name, data)) is None:
                return
        kind = event.type or name.decode(errors="replace")
        if isinstance(event.delta, str):
            self._read_delta(kind, event.delta, event.output_index)
        elif kind in ("error", "response.error") or event.error:
            self.finish(f"server_error: {error_message(data)}")
        elif kind == "response.output_item.added" and event.item and event.item.name:
            self._call = self._call + 1 if event.output_index is None else event.output_index
            self.note_output(event.item.name)
            if self.kept is not None:
                self.kept.add_to_call(self._call, event.item.name)
        elif kind == "response.output_item.done" and event.item and event.item.name and self.kept is not None:
            index = self._call if event.output_index is None else event.output_index
            if not self.kept.calls.get(index, ([], []))[1]:  # its arguments were not streamed
                self.kept.add_to_call(index, event.item.name, event.item.arguments)
        elif kind in _ENDINGS:
            self._end(kind.removeprefix("response."), event.response or _Response())

    def _read_delta(self, kind: str, text: str, index: int | None) -> None:
        if kind in _TEXT:
            self.note_output(text)
            if self.kept is not None:
                self.kept.content.append(text)
        elif kind in _ARGUMENTS:
            self.note_output(text)
            if self.kept is not None:
                self.kept.add_to_call(self._call if index is None else index, None, text)
        elif kind == "response.reasoning_text.delta":
            self.note_output(text, reasoning=True)

    def _end(self, kind: str, response: _Response) -> None:
        status = response.status if kind == "completed" and response.status else kind
        reason = response.incomplete_details and response.incomplete_details.reason
        if status == "failed" or response.error:
            return self.finish(f"server_error: {error_message(msgspec.json.encode(response.error or 'it failed'))}")
        if status not in ("completed", "incomplete") or reason not in (None, "max_output_tokens"):
            return self.finish(f"aborted: the finish reason is {reason or status!r}")
        self.note_model(response.model)
        if usage := response.usage:
            cached = (usage.input_tokens_details or _Details()).cached_tokens
            reasoning = (usage.output_tokens_details or _Details()).reasoning_tokens
            self.note_usage(usage.input_tokens, usage.output_tokens, cached, reasoning)
        at_limit = status == "incomplete" or self.output_tokens == self.asked_tokens  # some call both completed
        self.finish_reason, self.finished_at = "length" if at_limit else "stop", self.arrived
        return self.end_stream(None)


PROTOCOL = Protocol(
    name="responses",
    forms=("chat",),
    route="/responses",
    headers=openai.headers,
    body=body,
    optional_fields={"store": False},
    reader=ResponseReader,
)
