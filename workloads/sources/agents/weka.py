"""Weka's traces of coding agents: each session's calls, with their times and lengths and an id for each block."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workloads.definition import MAX_TOKENS, FileData
from workloads.errors import RowError, at_line
from workloads.readers.agent_format import ENTRIES, FILE
from workloads.readers.rows import Row, Rows, as_row
from workloads.readers.values import is_missing, non_negative, token_count
from workloads.sources.agents.blocks import BlockSessions, Call
from workloads.sources.agents.timeline import Span, check_options, subagent
from workloads.sources.messages import NO_TURNS
from workloads.sources.trace_blocks import packed_ids
from workloads.workload import EMPTY, OpenOptions, Workload

USUAL_BLOCK_SIZE = 64
_TIMES = (("apitime", "api_time"), ("thinktime", "think_time"))


def recognise(row: Row, file: FileData) -> Callable[[Rows, OpenOptions], Workload] | None:
    return partial(open_weka, file) if ENTRIES in row else None


def open_weka(file: FileData, rows: Rows, options: OpenOptions) -> Workload:
    check_options(file)
    options.need_tokenizer()
    sessions = BlockSessions(file, options)
    for line, row in rows:
        path = row.get(FILE, file.path)
        try:
            if ENTRIES not in row:
                raise RowError("this is not a Weka trace, which lists its `requests`. Keep other data apart.")
            size = token_count(row.get("blocksize", USUAL_BLOCK_SIZE)) or 0
            if not 1 <= size <= MAX_TOKENS:
                raise RowError("block_size must be a number of tokens, such as 64.")
            if (scope := str(row.get("hashidscope") or "local").strip().lower()) not in ("local", "global"):
                raise RowError(f"hash_id_scope must be local or global, not {scope[:40]!r}.")
        except RowError as error:
            raise at_line(path, line, error) from None
        sessions.skipped[NO_TURNS] += not row[ENTRIES]
        sessions.add(list(_spans(row[ENTRIES], 0.0, path, sessions)), size, is_global=scope == "global")
    return sessions.workload("a Weka trace")


def _spans(
    entries: Iterable[tuple[int, Any]], since: float, path: Path, sessions: BlockSessions
) -> Iterator[Span[Call]]:
    """The calls of one agent, which began at `since`. A subagent's times count from the session's start or its own."""
    origin, follows_a_call = None, False
    for line, entry in entries:
        if entry is None or entry == {}:
            sessions.skipped[EMPTY] += 1
            continue
        try:
            row = as_row(entry)
            start = non_negative(row.get("t"), "a request's t")
            origin = (since if start < since else 0.0) if origin is None else origin
            if "requests" in row or row.get("type") == "subagent":
                if not isinstance(inner := row.get("requests") or [], list):
                    raise RowError("a subagent's requests must be a list.")
                spans = list(_spans(((line, each) for each in inner), origin + start, path, sessions))
                yield from [subagent(spans)] if spans else []
                follows_a_call = False
                continue
            took, pause = (None if is_missing(row.get(key)) else non_negative(row[key], name) for key, name in _TIMES)
            call = _call(row, sessions)
        except RowError as error:
            raise at_line(path, line, error) from None
        if call:
            slack = (took or 0.0) % 1 if start.is_integer() else 0.0  # the published traces cut `t` to whole seconds
            yield Span(origin + start, origin + start + (took or 0.0), call, slack, pause if follows_a_call else None)
        follows_a_call = call is not None


def _call(row: Row, sessions: BlockSessions) -> Call | None:
    prompt, output = token_count(row.get("in")), token_count(row.get("out"))
    if prompt is None or output is None:
        sessions.skipped["a length is missing"] += 1
        return None
    if min(prompt, output) < 0:
        raise RowError("a request's length is negative.")
    return sessions.usable(Call(prompt, output, np.frombuffer(packed_ids(row.get("hashids")), np.uint64)))
