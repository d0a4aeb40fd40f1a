"""The table of file formats. A new format is one module, and an entry here."""

from collections.abc import Callable, Generator
from pathlib import Path
from typing import NamedTuple

from workloads.definition import FileData
from workloads.errors import at_line
from workloads.readers import agent_format, csv_format, json_format, parquet_format, txt_format
from workloads.readers.rows import MAX_EMPTY_ROWS, Row, Rows
from workloads.readers.textfile import check_line_count


class Format(NamedTuple):
    matches: Callable[[FileData], bool]
    read: Callable[[FileData], Rows]
    check_size: Callable[[Path], None]  # refuses a file of too many rows, without parsing any


FORMATS = (
    Format(lambda file: file.path.is_dir(), agent_format.read, lambda path: None),
    Format(parquet_format.matches, parquet_format.read, parquet_format.check_row_count),
    Format(agent_format.matches, agent_format.read, check_line_count),
    Format(json_format.matches, json_format.read, check_line_count),
    Format(txt_format.matches, txt_format.read, check_line_count),
    Format(lambda file: True, csv_format.read, check_line_count),
)
"""The first that matches reads the file. Binary formats go first, since the others refuse a file that is not text."""


def read_rows(file: FileData) -> Generator[tuple[int, Row]]:
    empty = 0
    for line, row in _format_of(file).read(file):
        if not row and (empty := empty + 1) > MAX_EMPTY_ROWS:
            raise at_line(file.path, line, f"more than the limit of {MAX_EMPTY_ROWS:,} rows are empty. Remove them.")
        yield line, row


def check_size(file: FileData) -> None:
    if file.rows is None:
        _format_of(file).check_size(file.path)


def _format_of(file: FileData) -> Format:
    return next(each for each in FORMATS if each.matches(file))
