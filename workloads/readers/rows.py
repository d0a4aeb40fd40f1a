"""The rows that every file format is read into."""

import re
from collections.abc import Iterator
from typing import Any

from workloads.readers.columns import normalize_name

Row = dict[str, Any]
"""Values by normalized column name. An empty row is an empty mapping."""
Rows = Iterator[tuple[int, Row]]
"""Rows, each with the number of the line on which it starts."""

MAX_EMPTY_ROWS = 2_000_000  # a spreadsheet may export all of its 1,048,576
NOT_GENERATION = re.compile("/(embeddings|moderations|rerank|score)/?$")


def as_row(value: Any) -> Row:
    """A decoded record as a row. A bare value is taken as a prompt."""
    if not isinstance(value, dict):
        return {} if value is None else {"prompt": value}
    row = {normalize_name(name): inner for name, inner in value.items()}
    if isinstance(body := row.get("body"), dict):  # a line of an OpenAI batch file
        return {"prompt": False, "body": as_row(body)} if NOT_GENERATION.search(str(row.get("url"))) else as_row(body)
    return row
