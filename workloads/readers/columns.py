"""Which column of a user's file holds what."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache

from workloads.definition import FileData
from workloads.errors import RowError

# Each in order of preference, as `normalize_name` spells them.
CONVERSATION = ("conversations", "conversation")
PROMPT = (
    *("messages", *CONVERSATION, "prompt", "prompts", "question", "instruction", "query", "text", "input", "inputs"),
    *("prompttext", "inputtext", "textinput", "userprompt", "usermessage", "problem", "content"),
)
SYSTEM = ("system", "systemprompt")
CONTEXT = ("input", "context")  # what an `instruction` refers to
TEXTS = (  # to embed
    *("input", "inputs", "text", "texts", "prompt", "prompts", "sentence"),
    *("sentences", "document", "documents", "passage", "passages", "content", "question", "query"),
)
QUERY = ("query", "question")
DOCUMENTS = ("documents", "texts", "passages", "docs", "document", "passage", "text")  # to rank
IMAGES = ("image", "images", "imageurl", "imageurls", "imagefile", "imagefiles", "imagepath", "imagepaths")
REPLY = ("completion", "response", "output", "answer", "reply", "reference", "target")
INPUT_TOKENS = ("inputlength", "contexttokens", "requesttokens", "inputtokens", "prompttokens", "inputlen", "promptlen")
OUTPUT_TOKENS = (
    *("outputlength", "generatedtokens", "responsetokens", "outputtokens", "completiontokens", "outputlen"),
    *("maxtokens", "maxcompletiontokens", "maxoutputtokens", "maxnewtokens"),
)
TIME = ("timestamp", "timestampms", "timestamps", "arrivaltime", "time", "datetime")
TRACE_TIME_UNITS = {"timestampms": "ms", "timestamps": "s", "inputlength": "ms", "requesttokens": "s"}


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """A column's name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold()) or name.strip()


@dataclass(frozen=True)
class PromptColumns:
    prompt: str
    context: str | None
    system: str | None
    outputs: tuple[str, ...]  # counts, then replies; the first with a value decides
    images: str | None = None


@dataclass(frozen=True)
class TraceColumns:
    input: str
    output: str
    time: str | None


def header_names(file: FileData) -> Collection[str]:
    """The column names that mark a line as a header, or an object as a row."""
    named = file.column or file.input_column
    return (normalize_name(named),) if named else (*PROMPT, *INPUT_TOKENS, *TEXTS)


def prompt_columns(names: Collection[str], file: FileData) -> PromptColumns | None:
    prompt = None if file.input_column else _find(names, file.column, PROMPT)
    if prompt is None or (prompt == "content" and "role" in names and not file.column):
        return None
    outputs = [normalize_name(file.output_column)] if file.output_column else [*OUTPUT_TOKENS, *REPLY]
    return PromptColumns(
        prompt,
        _find(names, None, CONTEXT) if prompt == "instruction" and not file.column else None,
        None if file.column else _find(names, None, SYSTEM),
        tuple(name for name in outputs if name in names and name != prompt),
        None if file.column else _find(names, None, IMAGES),
    )


def trace_columns(names: Collection[str], file: FileData) -> TraceColumns | None:
    prompt = None if file.column else _find(names, file.input_column, INPUT_TOKENS)
    if prompt is None:
        return None
    output = _find(names, file.output_column, OUTPUT_TOKENS)
    time = _find(names, file.time_column, TIME)
    if output is None:
        raise RowError(f"no column of output lengths among {listed(names)}. Name it with output_column=NAME.")
    if file.time_column and time is None:
        raise RowError(f"no column {file.time_column!r} among {listed(names)}.")
    return TraceColumns(prompt, output, time)


def no_column(names: Collection[str], file: FileData) -> str:
    if named := file.column or file.input_column:
        return f"no column {named!r} among {listed(names)}."
    return (
        f"no column of prompts or of prompt lengths among {listed(names)}. "
        f"Name it, as in {file.path.name}:column=NAME (text) or :input_column=NAME (lengths)."
    )


def listed(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:12]) + (", ..." if len(names) > 12 else "")


def _find(names: Collection[str], named: str | None, usual: tuple[str, ...]) -> str | None:
    return next((name for name in ((normalize_name(named),) if named else usual) if name in names), None)
