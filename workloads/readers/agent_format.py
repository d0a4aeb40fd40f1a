"""Agents' traces, which are JSON documents too large to be one row, alone or in a folder.

Each of OpenTelemetry's spans is a row. So is a Weka session, whose requests are read one at a time.
"""

import re
from array import array
from contextlib import suppress
from pathlib import Path
from typing import Any

from workloads.definition import FileData
from workloads.errors import WorkloadError, at_line
from workloads.readers.columns import normalize_name
from workloads.readers.json_stream import nested_values
from workloads.readers.rows import Rows, as_row
from workloads.readers.textfile import open_text, suffix

# Keys of a row that no column can have
FILE = "read from"
SPAN = "is a span"
ENTRIES = "its requests"  # each with its line

MAX_FILES = 100_000
_CONTAINERS = ("resourcespans", "scopespans", "instrumentationlibraryspans", "batches")
_SIGNS = (
    (r'"resource_?spans"\s*:\s*\[',),
    (r'"spans"\s*:\s*\[', r'"(gen_ai\.[\w.]+|trace_?id)"\s*:'),
    (r'"requests"\s*:\s*\[', r'"(in|hash_id_scope|tool_tokens)"\s*:'),
    (r'"requests"\s*:\s*\[', r'"block_size"\s*:', r'"(api_time|subagent|agent_id)"'),
)


def matches(file: FileData) -> bool:
    if file.column or file.input_column or suffix(file.path) in (".csv", ".tsv", ".txt"):
        return False
    with open_text(file.path) as text:
        start = text.read(2**18)
    return any(all(re.search(sign, start, re.IGNORECASE) for sign in signs) for signs in _SIGNS)


def files_in(path: Path) -> list[Path]:
    """The file itself, or a folder's JSON files in the order of their names."""
    if not path.is_dir():
        return [path]
    try:
        files = sorted(p for p in path.iterdir() if suffix(p) in (".json", ".jsonl") and not p.name.startswith("."))
    except OSError as error:
        raise WorkloadError(f"{path} cannot be read: {error.strerror}.") from None
    if not 0 < len(files) <= MAX_FILES:
        raise WorkloadError(
            f"{path} is a folder. Name a file, or a folder of 1 to {MAX_FILES:,} agents' traces in JSON."
        )
    return files


def read(file: FileData) -> Rows:
    for path in files_in(file.path):
        entries: list[tuple[int, Any]] = []
        with open_text(path) as text:
            for line, name, value in nested_values(text, path, _CONTAINERS, ("spans", "requests")):
                if name == "spans":
                    yield line, as_row(value) | {FILE: path, SPAN: True}
                elif name == "requests":
                    entries.append((line, _packed(value)))
                elif "requests" in (row := as_row(value)):
                    if row["requests"] != []:
                        raise at_line(path, line, "requests must be a list.")
                    yield line, row | {FILE: path, ENTRIES: entries}
                    entries = []
                elif "attributes" in row:
                    yield line, row | {FILE: path, SPAN: True}
                elif row and row.keys().isdisjoint(("spans", *_CONTAINERS)):
                    cause = "this is neither a Weka trace nor OpenTelemetry spans. Keep other data apart from those."
                    raise at_line(path, line, cause)


def _packed(entry: Any) -> Any:
    """A session lists millions of ids, which take a fifth of the memory in an array."""
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if isinstance(value, list) and normalize_name(key) == "hashids":
            with suppress(TypeError, OverflowError):
                entry[key] = array("Q", value)
        elif isinstance(value, list) and key == "requests":
            entry[key] = list(map(_packed, value))
    return entry
