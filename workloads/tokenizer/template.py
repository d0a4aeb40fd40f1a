"""Renders a model's chat template, to tell how many tokens a server adds to messages."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from workloads.errors import WorkloadError

Messages = list[dict[str, Any]]


@cache
def chat_template(tokenizer: str) -> Callable[..., str] | None:
    """The template beside a tokenizer.json, if there is one. It raises WorkloadError for messages that it refuses."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    folder = Path(tokenizer).parent
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    try:
        config = _config(folder)
        source = _source(folder, config)
        if not source:
            return None
        template = environment.from_string(source)
        names = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
    except Exception as error:  # someone else's files and template code can fail in any way
        raise WorkloadError(f"The chat template in {folder} cannot be read ({error}).") from None

    def render(messages: Messages, tools: list[Any] | None = None) -> str:
        try:
            return template.render(
                messages=list(map(_as_templates_take_it, messages)) if tools else messages,
                add_generation_prompt=True,
                tools=tools,
                documents=None,
                raise_exception=_refuse,
                strftime_now=datetime.now().strftime,
                **names,
            )
        except Exception as error:
            raise WorkloadError(f"The chat template in {folder} refuses the messages ({error}).") from None

    return render


def template_source(tokenizer: str) -> str:
    """The text of the template, which is empty if there is none."""
    folder = Path(tokenizer).parent
    return _source(folder, _config(folder)) if chat_template(tokenizer) else ""


def _config(folder: Path) -> dict[str, Any]:
    settings = folder / "tokenizer_config.json"
    return json.loads(settings.read_bytes()) if settings.exists() else {}


def _as_templates_take_it(message: dict[str, Any]) -> dict[str, Any]:
    """Servers give a template the arguments of a tool call as an object, and an absent content as empty text."""
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        with suppress(ValueError):
            call = call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
        calls.append(call)
    return message | {"content": message["content"] or "", "tool_calls": calls}


def _source(folder: Path, config: dict[str, Any]) -> str:
    own_file = folder / "chat_template.jinja"
    source = own_file.read_text(encoding="utf-8") if own_file.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    # The tag `generation` only marks the assistant's part for training, and plain Jinja does not know it.
    return re.sub(r"(?<=[%\s-])(end)?generation(?=\s*-?%})", lambda tag: "endif" if tag[1] else "if true", source or "")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
