"""Reads a GenAI span's attributes: its messages, in OpenTelemetry's spelling or OpenAI's, and its tools."""

from collections.abc import Iterator
from typing import Any

from workloads.errors import RowError
from workloads.sources.messages import (
    NO_TURNS,
    NOT_TEXT,
    ChatFields,
    SkippedRow,
    as_text,
    generated_text,
    json_cell,
    read_chat_fields,
    read_message,
)
from workloads.tokenizer.template import Messages

Attributes = dict[str, Any]


def attributes_of(value: Any) -> Attributes:
    """A collector lists attributes as keys and typed values."""
    value = json_cell(value, "attributes") or {}
    if isinstance(value, dict):
        return value
    try:
        return {each["key"]: _untyped(each.get("value") or {}) for each in value}
    except (TypeError, KeyError, AttributeError):
        raise RowError("attributes must be an object, or a list of keys and typed values.") from None


def _untyped(typed: dict[str, Any]) -> Any:
    for kind, value in typed.items():
        if kind.startswith("array"):
            return [_untyped(each) for each in value.get("values", ())]
        return attributes_of(value.get("values")) if kind.startswith("kvlist") else value
    return None


def _decoded(attributes: Attributes, name: str) -> Any:
    """SDKs cut long attributes short, so one that is not JSON is no sign of a wrong file."""
    try:
        return json_cell(attributes.get(name), name)
    except RowError:
        raise SkippedRow(f"{name} is cut short, or not JSON") from None


def prompt_of(attributes: Attributes) -> Messages:
    if not (messages := _messages(attributes, "gen_ai.input.messages")):
        return []
    if not any(message["role"] in ("user", "tool") for message in messages):
        raise SkippedRow(NO_TURNS)
    instructions = _decoded(attributes, "gen_ai.system_instructions")
    if instructions and messages[0]["role"] != "system":
        parts = instructions if isinstance(instructions, list) else [instructions]
        messages = [*_from_parts({"role": "system"}, parts), *messages]
    return messages


def reply_of(attributes: Attributes) -> bytes:
    """Empty where it is not known."""
    try:
        replies = _messages(attributes, "gen_ai.output.messages")[:1]
    except SkippedRow:
        replies = []
    return generated_text(replies or [{"content": as_text(attributes.get("gen_ai.output.text") or "")}])


def chat_fields(attributes: Attributes) -> ChatFields:
    return read_chat_fields({"tools": _decoded(attributes, "gen_ai.tool.definitions")})


def _messages(attributes: Attributes, name: str) -> Messages:
    entries = _decoded(attributes, name) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SkippedRow(f"{name} is not a list of messages")
    messages: Messages = []
    for entry in entries:
        parts = entry.get("parts")
        messages += _from_parts(entry, parts) if isinstance(parts, list) else [read_message(entry, of_agent=True)]
    return messages


def _from_parts(entry: dict[str, Any], parts: list[Any]) -> Iterator[dict[str, Any]]:
    """Each result of a tool is a message of its own, and the other parts make one."""
    texts: dict[str, list[str]] = {"text": [], "reasoning": []}
    calls, has_results = [], False
    for part in parts:
        match part:
            case str():
                texts["text"].append(part)
            case {"type": "text" | "reasoning" as kind}:
                texts[kind].append(as_text(part.get("content", part.get("text")) or ""))
            case {"type": "tool_call"}:
                function = {"name": part.get("name"), "arguments": part.get("arguments") or {}}
                calls.append({"id": str(part.get("id") or "call"), "type": "function", "function": function})
            case {"type": "tool_call_response"}:
                has_results, result = True, as_text(part.get("response", part.get("result", "")))
                yield {"role": "tool", "content": result, "tool_call_id": str(part.get("id") or "call")}
            case _:
                raise SkippedRow(NOT_TEXT)
    if calls or any(texts.values()) or not has_results:
        content, reasoning = ("\n".join(each) or None for each in texts.values())
        message = {"role": entry.get("role"), "content": content, "reasoning_content": reasoning, "tool_calls": calls}
        yield read_message(message, of_agent=True)
