"""Reads a user's messages, tools and response formats into the spelling of OpenAI's Chat Completions API."""

import json
from typing import Any

from workloads.errors import RowError
from workloads.readers.json_stream import MAX_NESTING, nesting
from workloads.readers.rows import Row
from workloads.readers.values import is_missing
from workloads.request import Request
from workloads.sources.images import PARTS, as_image, read_image
from workloads.workload import NO_IMAGE

ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
ROLES |= {"bot": "assistant", "model": "assistant"}
ROLES |= {role: role for role in ("system", "developer", "user", "assistant", "tool")}
NOT_TEXT = "not a text prompt"
NOT_UNICODE = "not valid Unicode text"
NO_TURNS = "no turns"
DEFAULT_OUTPUT = 256

ChatFields = dict[str, Any]
"""Those of `tools`, `tool_choice` and `response_format` that a row has."""


class SkippedRow(Exception):
    """A row that cannot be sent as it is. The argument is the reason."""


def read_message(entry: dict[str, Any], of_agent: bool = False, images: bool = False) -> dict[str, Any]:
    """An agent's message also keeps its reasoning, and a null `content` beside its tool calls."""
    fields = {name.lower(): value for name, value in entry.items() if value is not None}
    role = ROLES.get(str(fields.get("role", fields.get("from"))).strip().lower())
    if role is None:
        raise SkippedRow("a message has an unknown role")
    content = fields.get("content", fields.get("value", ""))
    parts = _parts_with_images(content) if images and isinstance(content, list) else None
    if parts:
        content = "\n".join(part["text"] for part in parts if "text" in part).strip() or "."
    elif isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "\n".join(part["text"] for part in content)  # engines would each join the parts their own way
    if not isinstance(content, str):
        raise SkippedRow(NOT_TEXT)
    message: dict[str, Any] = {"role": role, "content": content} | ({PARTS: parts} if parts else {})
    message |= {name: fields[name] for name in ("name", "tool_calls", "tool_call_id") if fields.get(name)}
    if of_agent:
        if isinstance(reasoning := fields.get("reasoning_content", fields.get("reasoning")), str):
            message["reasoning_content"] = reasoning  # vLLM reads either name, and SGLang only this one
        if "tool_calls" in message:
            message["tool_calls"] = _tool_calls(message["tool_calls"])
            message["content"] = None if entry.get("content", "") is None else content
    return message


def with_images(messages: list[dict[str, Any]], images: list[Any]) -> list[dict[str, Any]]:
    """Puts a column's images before the user's first text, without the tags that hold their place in LLaVA's files."""
    first = next((place for place, message in enumerate(messages) if message["role"] == "user"), None)
    if not images or first is None or any(PARTS in message for message in messages):
        return messages
    text = messages[first]["content"].replace("<image>", "").strip()
    content = [*map(as_image, images), *([{"type": "text", "text": text}] if text else [])]
    pictured = read_message(messages[first] | {"content": content}, images=True)
    return [*messages[:first], pictured, *messages[first + 1 :]]


def _parts_with_images(content: list[Any]) -> list[dict[str, Any]] | None:
    """None unless there are images, and besides them only text."""
    parts = []
    for part in content:
        if image := read_image(part):
            if not image["image_url"]["url"].lower().startswith(("data:image/", "http://", "https://", "file://")):
                raise SkippedRow(NO_IMAGE)
            parts.append(image)
        elif isinstance(part, dict) and isinstance(part.get("text"), str):
            parts.append({"type": "text", "text": part["text"]})
        else:
            return None
    return parts if any("image_url" in part for part in parts) else None


def _tool_calls(calls: Any) -> list[dict[str, Any]]:
    """Data sets often hold a call's arguments as an object, which the API takes only as JSON text."""
    try:
        functions = [each["function"] | {"arguments": as_text(each["function"].get("arguments", {}))} for each in calls]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function"} | call | {"function": f} for call, f in zip(calls, functions, strict=True)]
    except (TypeError, KeyError, AttributeError):
        pass
    raise SkippedRow("a tool call names no function")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def json_cell(value: Any, name: str) -> Any:
    """A list or an object, which a table or an attribute may hold as JSON text. None if it is empty."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise RowError(f"{name} is not valid JSON.") from None
        if nesting(value) > MAX_NESTING:
            raise RowError(f"{name} is nested deeper than the limit of {MAX_NESTING} levels.")
    return None if is_missing(value) else value or None


def read_chat_fields(row: Row) -> ChatFields:
    fields: ChatFields = {}
    if tools := json_cell(row.get("tools"), "tools"):
        if not isinstance(tools, list):
            raise SkippedRow("tools is not a list")
        fields["tools"] = [_tool(each) for each in tools]
        choice = row.get("toolchoice")
        if choice := choice if choice == "none" else json_cell(choice, "tool_choice"):  # which takes "none" for empty
            if choice not in ("auto", "none", "required") and not isinstance(choice, dict):
                raise SkippedRow("an unknown tool_choice")
            fields["tool_choice"] = choice
    if isinstance(response_format := json_cell(row.get("responseformat"), "response_format"), dict):
        if response_format.get("type") not in ("text", "json_object", "json_schema"):
            raise SkippedRow("an unknown response_format")
        fields["response_format"] = response_format
    return fields


def _tool(tool: Any) -> dict[str, Any]:
    """A tool as it is, or else nested under `function` where it is spelled flat, as other APIs and traces do."""
    if isinstance(tool, dict) and tool.get("type", "function") == "function":
        if "function" not in tool:
            flat = {key.replace("input_schema", "parameters"): value for key, value in tool.items() if key != "type"}
            tool = {"function": flat}
        if isinstance(tool["function"], dict) and isinstance(tool["function"].get("name"), str):
            return {"type": "function", **tool}
    raise SkippedRow("a tool is not a named function")


def has_schema(fields: ChatFields) -> bool:
    return bool(fields) and Request("", None, 1, **fields).has_schema


def has_strict_tool(fields: ChatFields) -> bool:
    return any(tool["function"].get("strict") for tool in fields.get("tools") or ())


def output_limit(reference_tokens: int, default: int | None) -> int:
    """The limit for a reply that ends by itself. At its reference's own length, about half would be cut off."""
    return max(2 * reference_tokens, default or DEFAULT_OUTPUT)


def generated_text(replies: list[dict[str, Any]]) -> bytes:
    """All that a model wrote for these messages: reasoning, answer and tool calls."""
    texts = [reply.get(name) or "" for reply in replies for name in ("reasoning_content", "content")]
    calls = [call["function"] for reply in replies for call in reply.get("tool_calls", ())]
    return "".join([*texts, *(call["name"] + call["arguments"] for call in calls)]).encode(errors="replace")
