"""MLPerf's agentic logs: a row for each message. Each of the assistant's rows is the reply to one request."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from workloads.definition import FileData
from workloads.errors import RowError, at_line
from workloads.readers.columns import prompt_columns
from workloads.readers.rows import Row, Rows
from workloads.readers.values import is_missing, non_negative
from workloads.sources.agents.logs import NO_PART, Call, Log, open_logs
from workloads.sources.agents.timeline import Span, check_options
from workloads.sources.messages import (
    NO_TURNS,
    SkippedRow,
    as_text,
    generated_text,
    json_cell,
    read_chat_fields,
    read_message,
)
from workloads.tokenizer.template import Messages
from workloads.workload import EMPTY, OpenOptions, Workload

KEYS = {"conversationid": "conversation_id", "turn": "turn", "role": "role"}


class _Entry(NamedTuple):
    turn: float
    line: int
    is_reply: bool
    messages: Messages | SkippedRow
    system: str | None = None
    fields: int | None = None
    delay_s: float = 0.0


def recognise(row: Row, file: FileData) -> Callable[[Rows, OpenOptions], Workload] | None:
    is_message = {"conversationid", "role"} <= row.keys() and not (file.column or file.input_column)
    return partial(open_mlperf, file) if is_message and not prompt_columns(row, file) else None


def open_mlperf(file: FileData, rows: Rows, options: OpenOptions) -> Workload:
    check_options(file)
    log, skipped = Log(), Counter[str]()
    conversations: dict[str, list[_Entry]] = {}
    for line, row in rows:
        if not row:
            skipped[EMPTY] += 1
            continue
        try:
            entry = _entry(row, line, log)
        except RowError as error:
            raise at_line(file.path, line, error) from None
        conversations.setdefault(str(row["conversationid"]).strip(), []).append(entry)
    sessions = []
    for name in list(conversations):
        entries = sorted(conversations.pop(name), key=lambda entry: entry.turn)
        for one, other in itertools.pairwise(entries):
            if one.turn == other.turn:
                cause = f"turn {one.turn:g} of this conversation is on line {one.line} too. Number each row once."
                raise at_line(file.path, other.line, cause)
        sessions.append(list(_calls(entries, log, skipped)))
    return open_logs(file, log, sessions, skipped, options, what="an MLPerf agentic log", is_timed=False)


def _entry(row: Row, line: int, log: Log) -> _Entry:
    for key, name in KEYS.items():
        if row.get(key) is None or row[key] == "":
            raise RowError(f"the row has no {name}. Each row of an MLPerf log needs {', '.join(KEYS.values())}.")
    turn = non_negative(row["turn"], "turn")
    delay_s = 0.0 if is_missing(row.get("delayseconds")) else non_negative(row["delayseconds"], "delay_seconds")
    is_reply = str(row["role"]).strip().lower() == "assistant"
    try:
        fields = read_chat_fields(row)
        system = row["system"] if isinstance(row.get("system"), str) and row["system"].strip() else None
        return _Entry(turn, line, is_reply, _messages(row), system, log.add_fields(fields) if fields else None, delay_s)
    except SkippedRow as skip:
        return _Entry(turn, line, is_reply, SkippedRow(*skip.args))


def _messages(row: Row) -> Messages:
    if results := json_cell(row.get("toolresults"), "tool_results"):
        if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
            raise RowError("tool_results must list objects with a tool_call_id and a content.")
        entries = [result | {"role": "tool"} for result in results]
    else:
        entry = {
            "role": row["role"],
            "content": row.get("content"),
            "reasoning_content": row.get("reasoningcontent") or None,
            "tool_calls": json_cell(row.get("toolcalls"), "tool_calls"),
            "tool_call_id": row.get("toolcallid"),
        }
        entries = [entry]
    for entry in entries:
        if isinstance(entry.get("content"), dict | int | float):
            entry["content"] = as_text(entry["content"])
    return [read_message(entry, of_agent=True) for entry in entries]


def _calls(entries: list[_Entry], log: Log, skipped: Counter[str]) -> Iterator[Span[Call]]:
    """A call takes no time here, so that each waits for the one before, and then for the delays between them."""
    part, fields, clock = NO_PART, log.add_fields({}), 0.0
    new: Messages = []
    for place, entry in enumerate(entries):
        clock += entry.delay_s
        fields = fields if entry.fields is None else entry.fields
        if entry.system and not place:
            new.append({"role": "system", "content": entry.system})
        try:
            if isinstance(entry.messages, SkippedRow):
                raise entry.messages
            if entry.is_reply and new and new[-1]["role"] in ("user", "tool"):
                part, new = log.add_part(part, new), []
                yield Span(clock, clock, Call(part, fields, generated_text(entry.messages)))
            elif entry.is_reply:
                skipped["a reply to no message"] += 1
            new += entry.messages
        except SkippedRow as skip:  # every later prompt holds this row too
            skipped[str(skip)] += max(sum(each.is_reply for each in entries[place:]), 1)
            return
    if not entries[-1].is_reply:
        skipped["no reply follows" if part != NO_PART else NO_TURNS] += 1
