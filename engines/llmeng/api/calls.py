"""Reads tool calls from a reply as it is written, in the forms that models use."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import msgspec
from tokenizers import Tokenizer

from engines.llmeng.api.text import StopStrings
from engines.llmeng.api.tools import Function

OPEN, CLOSE = "<tool_call>", "</tool_call>"
LONGEST_HEAD = 400  # characters before a call's arguments

_HEAD = r'\{\s*"name"\s*:\s*"(?P<name>[^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
_FIRST_HEAD, _NEXT_HEAD = re.compile(r"\s*\[?\s*" + _HEAD), re.compile(_HEAD)
_XML_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class Part(NamedTuple):
    """Of a call. One with a name starts a call; the others continue its arguments."""

    name: str | None
    arguments: str


class CallReader:
    """What is no call is content. Arguments are passed on as they come, so they are only as valid as the model's."""

    def __init__(self, functions: list[Function], *, parallel: bool = True) -> None:
        self._functions = {each.name: each for each in functions}
        self._parallel = parallel
        self._state: Callable[[bool], bool] = self._outside  # Each reads from `_held`, and tells whether to go on.
        self._held = self._content = ""
        self._parts: list[Part] = []
        self._calls = self._depth = 0
        self._in_string = self._escaped = False

    @property
    def cut_off(self) -> bool:
        """Whether the text so far ends within a call's arguments."""
        return self._state == self._arguments

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Part]]:
        """The content that is safe to send, and what `piece` adds to the calls."""
        self._held, self._content, self._parts = self._held + piece, "", []
        while self._state(last):
            pass
        return self._content, self._parts

    def _outside(self, last: bool) -> bool:
        raise NotImplementedError

    def _after_arguments(self, last: bool) -> bool:
        raise NotImplementedError

    def _begin(self, head: re.Match[str]) -> bool:
        self._emit(head["name"], "")
        self._held, self._state, self._depth = self._held[head.end() :], self._arguments, 0
        return True

    def _emit(self, name: str | None, arguments: str) -> None:
        self._calls += name is not None
        if (name or arguments) and (self._parallel or self._calls == 1):
            self._parts.append(Part(name, arguments))

    def _arguments(self, last: bool) -> bool:
        """They end with their brace, or at a tag if the model has left that out."""
        end = None
        for at, character in enumerate(self._held):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth or character == "<":
                end = at + (character != "<")
                break
        self._emit(None, self._held[:end])
        self._held = "" if end is None else self._held[end:]
        self._state = self._arguments if end is None else self._after_arguments
        return end is not None


class BareCalls(CallReader):
    """The whole reply is a call in JSON, or several: as Llama 3 and Mistral write them, or a grammar forces."""

    def _outside(self, last: bool) -> bool:
        head = _FIRST_HEAD.match(self._held)
        if head and head["name"] in self._functions:
            return self._begin(head)
        start = "".join(self._held.split()).removeprefix("[")
        if head or last or len(self._held) > LONGEST_HEAD or not '{"name":'.startswith(start[:8]):
            self._state = self._text
        return self._state == self._text

    def _text(self, last: bool) -> bool:
        self._content, self._held = self._held, ""
        return False

    def _after_arguments(self, last: bool) -> bool:
        head = _NEXT_HEAD.search(self._held)
        self._held = self._held if head else self._held[-LONGEST_HEAD:]
        return head is not None and self._begin(head)


class TaggedCalls(CallReader):
    """Between OPEN and CLOSE: JSON, as Qwen2.5 and Qwen3 write it, or Qwen3.5's tags, whose calls come whole."""

    def _outside(self, last: bool) -> bool:
        safe, opened = StopStrings([OPEN]).add(self._held, armed=True, last=last)
        self._content += safe
        self._held = self._held[len(safe) + opened * len(OPEN) :]
        self._state = self._inside if opened else self._outside
        return opened

    def _inside(self, last: bool) -> bool:
        if head := _NEXT_HEAD.match(self._held, len(self._held) - len(self._held.lstrip())):
            return self._begin(head)
        inner, closed, rest = self._held.partition(CLOSE)
        if not (closed or last):
            return False
        if call := self._whole(inner):
            self._emit(call[0], json.dumps(call[1], ensure_ascii=False))
        else:
            self._content += OPEN + inner + closed
        self._held, self._state = rest, self._outside
        return True

    def _after_arguments(self, last: bool) -> bool:
        _, closed, rest = self._held.partition(CLOSE)
        if closed:
            self._held, self._state = rest, self._outside
        return bool(closed)

    def _whole(self, text: str) -> tuple[str, dict[str, Any]] | None:
        if call := _XML_CALL.fullmatch(text):
            function = self._functions.get(call[1])
            schemas = function and (function.parameters or {}).get("properties")
            schemas = schemas if isinstance(schemas, dict) else {}
            return call[1], {key: _typed(value, schemas.get(key)) for key, value in _XML_ARGUMENT.findall(call[2])}
        with suppress(msgspec.DecodeError, RecursionError):
            written = msgspec.json.decode(text, type=_Written)
            return written.name, written.arguments
        return None


class _Written(msgspec.Struct):
    name: str
    arguments: dict[str, Any] = {}


def _typed(text: str, schema: Any) -> Any:
    """A tag's text is the value itself if that may be a string, and otherwise JSON, or Python's words for it."""
    choices = (schema.get("anyOf") or [schema]) if isinstance(schema, dict) else []
    if text not in ("null", "None") and any(
        isinstance(each, dict) and "string" in str(each.get("type")) for each in choices
    ):
        return text
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text


def reader_for(template: jinja2.Template | None, tokenizer: Tokenizer) -> type[CallReader] | None:
    """The one that can read a call as this template shows it to the model."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        texts = (
            [template.render(messages=messages[:n], add_generation_prompt=n == 1) for n in (1, 2)] if template else [""]
        )
    except (jinja2.TemplateError, TypeError, ValueError):
        return None
    reply = texts[-1][len(os.path.commonprefix(texts)) :]  # noqa: RUF071 - these are no paths
    plain = tokenizer.decode(tokenizer.encode(reply, add_special_tokens=False).ids, skip_special_tokens=True)
    for kind, text in ((TaggedCalls, texts[-1]), (BareCalls, plain)):
        _, parts = kind([Function("probe")]).add(text, last=True)
        if parts and parts[0].name == "probe" and "".join(part.arguments for part in parts) == '{"key": 1}':
            return kind
    return None
