"""Parses one row of a user's prompts: what is sent, in how many turns, and how long each reply is."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from workloads.definition import MAX_TURNS, FileData
from workloads.errors import RowError
from workloads.readers.columns import CONVERSATION, OUTPUT_TOKENS, REPLY, PromptColumns
from workloads.readers.rows import Row
from workloads.readers.values import is_missing, nested_json, token_count
from workloads.sources.messages import (
    NO_TURNS,
    NOT_TEXT,
    ChatFields,
    SkippedRow,
    generated_text,
    json_cell,
    read_chat_fields,
    read_message,
    with_images,
)
from workloads.tokenizer.template import Messages
from workloads.workload import NO_OUTPUT


@dataclass(frozen=True)
class Conversation:
    prompt: str | Messages
    turns: list[tuple[int, int | str | None]]  # for each turn: how many messages it sends; the reply's length or text
    fields: ChatFields = field(default_factory=dict)


def read_conversation(row: Row, columns: PromptColumns, file: FileData, as_chat: bool) -> Conversation:
    if not (fields := read_chat_fields(row)):
        return _read(row, columns, file, as_chat, has_tools=False)
    return replace(_read(row, columns, file, True, has_tools="tools" in fields), fields=fields)


def _read(row: Row, columns: PromptColumns, file: FileData, as_chat: bool, has_tools: bool) -> Conversation:
    value = row[columns.prompt]
    if isinstance(value, str) and columns.prompt in ("messages", *CONVERSATION):
        value = nested_json(value)
        if isinstance(value, str) and value.lstrip().startswith("[{"):
            raise RowError("the messages are not valid JSON.")
    output = _output(row, columns)
    system = row.get(columns.system or "")
    opening = [{"role": "system", "content": system}] if isinstance(system, str) and system.strip() else []
    images = _images(row.get(columns.images or ""))
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        has_tools = has_tools or any(entry.get("tool_calls") for entry in value)
        messages = with_images([read_message(entry, has_tools, images=True) for entry in value], images)
        if messages and messages[0]["role"] != "system":
            messages = opening + messages
        if columns.prompt in CONVERSATION or file.turns:
            return (_call_by_call if has_tools else _turn_by_turn)(messages, output, file.turns)
        return _one_request(messages, output)
    text = _text(value)
    if isinstance(context := row.get(columns.context or ""), str) and context.strip():
        text += "\n\n" + context
    if opening or images or as_chat:
        return _one_request(with_images([*opening, {"role": "user", "content": text}], images), output)
    return Conversation(text, [(0, output)])


def _images(value: Any) -> list[Any]:
    value = json_cell(value, "the column of images")
    return [each for each in (value if isinstance(value, list) else [value]) if each]


def _text(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if value is None or (isinstance(value, str) and not value.strip()):
        raise SkippedRow("empty prompt")
    if not isinstance(value, str):
        raise SkippedRow(NOT_TEXT)
    return value


def _output(row: Row, columns: PromptColumns) -> int | str | None:
    for column in columns.outputs:
        value = row[column]
        if column in OUTPUT_TOKENS or (column not in REPLY and _is_count(value)):
            if (count := token_count(value)) is None:
                continue
            if count < 1:
                raise SkippedRow(NO_OUTPUT)
            return count
        if isinstance(value, int | float) and not is_missing(value):
            return str(value)
        if isinstance(value, str) and value.strip():
            return value
    return None


def _is_count(value: Any) -> bool:
    try:
        token_count(value)
    except RowError:
        return False
    return True


def _one_request(messages: Messages, output: int | str | None) -> Conversation:
    if messages and messages[-1]["role"] == "assistant":
        *messages, reply = messages
        output = output or (generated_text([reply]).decode() if "tool_calls" in reply else reply["content"]) or None
    asked = [message["content"] for message in messages if message["role"] == "user"]
    if not asked:
        raise SkippedRow(NO_TURNS)
    _text(asked[-1])
    return Conversation(messages, [(len(messages), output)])


def _turn_by_turn(messages: Messages, output: int | str | None, most: int | None) -> Conversation:
    roles = [message["role"] for message in messages]
    start = next((position for position, role in enumerate(roles) if role not in ("system", "developer")), None)
    if start is None:
        raise SkippedRow(NO_TURNS)
    if roles[start] != "user":
        raise SkippedRow("the first turn is not the user's")
    turns: list[tuple[int, int | str | None]] = []
    for position in range(start, len(messages), 2)[:most]:
        if roles[position] != "user" or roles[position + 1 : position + 2] not in ([], ["assistant"]):
            raise SkippedRow("turns do not alternate")
        _text(messages[position]["content"])
        reply = messages[position + 1]["content"] if position + 1 < len(messages) else output
        turns.append((position + 1, output if isinstance(output, int) else reply or None))
    return _within_limit(messages, turns)


def _call_by_call(messages: Messages, output: int | str | None, most: int | None) -> Conversation:
    """A request for each reply to the user or to a tool's results."""
    turns: list[tuple[int, int | str | None]] = []
    for end, (message, reply) in enumerate(itertools.zip_longest(messages, messages[1:]), 1):
        if message["role"] in ("user", "tool") and (reply is None or reply["role"] == "assistant"):
            is_given = reply is None or isinstance(output, int)
            turns.append((end, output if is_given else generated_text([reply]).decode() or None))
    if not turns:
        raise SkippedRow(NO_TURNS)
    return _within_limit(messages, turns[:most])


def _within_limit(messages: Messages, turns: list[tuple[int, int | str | None]]) -> Conversation:
    if len(turns) > MAX_TURNS:
        raise SkippedRow(f"more than {MAX_TURNS:,} turns")
    return Conversation(messages[: turns[-1][0]], turns)
