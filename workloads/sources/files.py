"""The table of sources that read a user's file. The file's columns decide which one opens it.

A new source is a module with a `recognise` function, and an entry here. Given a row that it understands, `recognise`
returns the function that turns all the rows into a Workload. For any other row it returns None.
"""

import itertools
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from workloads.definition import FileData
from workloads.errors import RowError, at_line
from workloads.readers.columns import no_column
from workloads.readers.formats import check_size, read_rows
from workloads.readers.rows import Rows
from workloads.sources import prompts, traces
from workloads.sources.agents import mlperf, otel, weka
from workloads.workload import OpenOptions, Workload

FILE_SOURCES = (weka.recognise, otel.recognise, mlperf.recognise, prompts.recognise, traces.recognise)
"""The first that recognises a row opens the file, so a narrower kind goes before a wider one."""

SEARCHED_ROWS = 1_000
PROGRESS_ROWS = 1_000


def open_file(file: FileData, options: OpenOptions) -> Workload:
    check_size(file)
    try:
        with closing(read_rows(file)) as rows:
            return _open(file, _with_progress(itertools.islice(rows, file.rows), options.progress), options)
    except prompts.MixedRows:
        return open_file(file, replace(options, chat=True))


def _open(file: FileData, rows: Rows, options: OpenOptions) -> Workload:
    top = []
    for line, row in itertools.islice(rows, SEARCHED_ROWS):
        top.append((line, row))
        try:
            opener = next(filter(None, (recognise(row, file) for recognise in FILE_SOURCES)), None)
        except RowError as error:
            raise at_line(file.path, line, error) from None
        if opener:
            return opener(itertools.chain(top, rows), options)
    for line, row in top:
        if row:
            raise at_line(file.path, line, no_column(row, file))
    return prompts.open_prompts(file, itertools.chain(top, rows), options)  # only empty rows so far


def _with_progress(rows: Rows, progress: Callable[[int], None]) -> Rows:
    for count, row in enumerate(rows, 1):
        if count % PROGRESS_ROWS == 0:
            progress(count)
        yield row
