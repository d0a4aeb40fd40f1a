"""A conversation, and the model's template that turns it into a prompt."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NoReturn

import jinja2
import msgspec
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engines.llmeng.config import read_json
from engines.llmeng.settings import StartError


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class Call(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class ToolCall(msgspec.Struct):
    function: Call
    id: str | None = None
    type: Literal["function"] = "function"

    def for_template(self) -> dict[str, Any]:
        """The API has the arguments as JSON text, and templates expect an object."""
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            with suppress(msgspec.DecodeError, RecursionError):  # A model's broken call is part of the history too.
                arguments = msgspec.json.decode(arguments)
        call = {"type": self.type, "function": {"name": self.function.name, "arguments": arguments}}
        return call if self.id is None else {"id": self.id, **call}


class Message(msgspec.Struct):
    role: str
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # the same, as newer clients call it
    function_call: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.function_call:
            raise ValueError("function_call is not supported; use tool_calls")

    def for_template(self) -> dict[str, Any]:
        text = "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        optional = {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }
        role = "system" if self.role == "developer" else self.role  # Templates skip a role that they do not know.
        return {"role": role, "content": text or ""} | {key: value for key, value in optional.items() if value}


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training. In a prompt it is just its content."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_content"), [], [], body).set_lineno(line)

    def _content(self, caller: Callable[[], str]) -> str:
        return caller()


def load_chat_template(folder: Path) -> jinja2.Template | None:
    """The model's template, with the names that transformers gives to templates."""
    config = read_json(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    names: dict[str, Any] = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    names |= {"tools": None, "documents": None}
    for name, token in config.items():
        if name.endswith("_token") and token:
            names[name] = token.get("content") if isinstance(token, dict) else token
    try:
        source = file.read_text("utf-8") if file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next((each["template"] for each in source if each["name"] == "default"), None)
        return environment.from_string(source, names) if source else None
    except (OSError, ValueError, KeyError, TypeError, jinja2.TemplateError) as error:
        raise StartError(f"cannot read the chat template in {folder}: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
