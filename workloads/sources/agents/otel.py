"""OpenTelemetry's GenAI spans, as an SDK or a collector exports them. A conversation, or else a trace, is a session."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, cast

from workloads.definition import FileData
from workloads.errors import RowError, WorkloadError, at_line
from workloads.readers.agent_format import FILE, SPAN
from workloads.readers.columns import prompt_columns, trace_columns
from workloads.readers.rows import Row, Rows
from workloads.readers.values import non_negative, token_count
from workloads.sources.agents import blocks
from workloads.sources.agents.logs import NO_PART, Call, Log, open_logs
from workloads.sources.agents.otel_messages import Attributes, attributes_of, chat_fields, prompt_of, reply_of
from workloads.sources.agents.timeline import Span, check_options
from workloads.sources.messages import SkippedRow
from workloads.workload import EMPTY, OpenOptions, Workload

MODEL_CALLS = ("chat", "text_completion", "generate_content")
OTHER_OPERATIONS = ("embeddings", "retrieval", "execute_tool", "create_agent", "invoke_agent", "invoke_workflow")
NO_MESSAGES = "no messages were recorded"
NOT_A_CALL = "not a model call"
_INPUT_TOKENS = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens")
_OUTPUT_TOKENS = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")


class _ModelCall(NamedTuple):
    trace: str
    id: Any
    parent: Any
    start: float
    end: float
    call: Call | blocks.Call


def recognise(row: Row, file: FileData) -> Callable[[Rows, OpenOptions], Workload] | None:
    is_like_a_span = "attributes" in row and not {"starttime", "starttimeunixnano"}.isdisjoint(row)
    is_span = SPAN in row or (is_like_a_span and not (prompt_columns(row, file) or trace_columns(row, file)))
    return partial(open_spans, file) if is_span else None


def open_spans(file: FileData, rows: Rows, options: OpenOptions) -> Workload:
    check_options(file)
    log, skipped = Log(), Counter[str]()
    calls: list[_ModelCall] = []
    conversations: dict[str, str] = {}  # by trace
    for line, row in rows:
        try:
            if not row.keys() - {SPAN, FILE}:
                raise SkippedRow(EMPTY)
            context = row["context"] if isinstance(row.get("context"), dict) else {}
            trace = str(row.get("traceid") or context.get("trace_id") or row.get(FILE))
            attributes = attributes_of(row.get("attributes"))
            if conversation := attributes.get("gen_ai.conversation.id") or attributes.get("session.id"):
                conversations.setdefault(trace, f"conversation {conversation}")
            call = _call(row, attributes, log)
            span_id, parent = (
                row.get("spanid") or context.get("span_id"),
                row.get("parentspanid") or row.get("parentid"),
            )
            calls.append(_ModelCall(trace, span_id and str(span_id), parent and str(parent), *_times(row), call))
        except SkippedRow as skip:
            skipped[str(skip)] += 1
        except RowError as error:
            raise at_line(row.get(FILE, file.path), line, error) from None
    if not calls and skipped.keys() == {NOT_A_CALL}:
        raise WorkloadError(
            f"{file.path} has no model call: no chat span with gen_ai.input.messages or gen_ai.usage.*."
        )
    with_text = [each for each in calls if isinstance(each.call, Call)]
    if with_text or not calls:
        skipped[NO_MESSAGES] += len(calls) - len(with_text)
        sessions = _sessions(with_text, conversations, skipped)
        return open_logs(file, log, sessions, +skipped, options, what="OpenTelemetry spans", is_timed=True)
    lengths = blocks.BlockSessions(file, options, skipped)
    for spans in _sessions(calls, conversations, skipped):
        lengths.add([replace(span, call=usable) for span in spans if (usable := lengths.usable(cast(Any, span.call)))])
    return lengths.workload("OpenTelemetry spans without messages")


def _call(row: Row, attributes: Attributes, log: Log) -> Call | blocks.Call:
    def count(*names: str) -> int | None:
        counts = (token_count(attributes.get(name)) for name in names)
        return next((each for each in counts if each is not None and each > 0), None)

    operation = str(attributes.get("gen_ai.operation.name")).strip().lower()
    has_input = any(name in attributes for name in ("gen_ai.input.messages", *_INPUT_TOKENS))
    if not (operation in MODEL_CALLS or (has_input and operation not in OTHER_OPERATIONS)):
        raise SkippedRow(NOT_A_CALL)
    status = row["status"] if isinstance(row.get("status"), dict) else {}
    if str(status.get("code") or status.get("status_code")).upper().endswith(("2", "ERROR")):
        raise SkippedRow("the call failed in the trace")
    output, limit = count(*_OUTPUT_TOKENS), count("gen_ai.request.max_tokens")
    if not (messages := prompt_of(attributes)):
        if (tokens := count(*_INPUT_TOKENS)) is None:
            raise SkippedRow(NO_MESSAGES)
        return blocks.Call(tokens, output or 0)
    part, start = NO_PART, 0
    for end in range(1, len(messages) + 1):  # each part after the first begins with a reply
        if end == len(messages) or messages[end]["role"] == "assistant" != messages[end - 1]["role"]:
            part, start = log.add_part(part, messages[start:end]), end
    return Call(part, log.add_fields(chat_fields(attributes)), b"" if output else reply_of(attributes), output, limit)


def _times(row: Row) -> tuple[float, float]:
    start, end = (_seconds(row, side) for side in ("start", "end"))
    if end < start:
        raise RowError("the span ends before it starts.")
    return start, end


def _seconds(row: Row, side: str) -> float:
    if (nanoseconds := row.get(f"{side}timeunixnano")) is not None:
        return non_negative(nanoseconds, f"{side}TimeUnixNano") / 1e9
    value = row.get(f"{side}time")
    try:
        if isinstance(value, str) and not value.replace(".", "").strip().isdecimal():
            time = datetime.fromisoformat(value.strip())
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
        number = non_negative(value, "")
    except (ValueError, OverflowError, RowError):
        example = "such as 2026-02-25T10:00:00Z, or a Unix time"
        raise RowError(f"{side}_time must be an ISO 8601 time, {example}, not {str(value)[:40]!r}.") from None
    return next((number / unit for unit in (1e9, 1e6, 1e3) if number / unit > 1e8), number)


def _sessions(calls: list[_ModelCall], conversations: dict[str, str], skipped: Counter[str]) -> list[list[Span[Any]]]:
    """Where both a framework and its client library recorded a call, the framework's span is the other's parent."""
    parents = {(each.trace, each.parent) for each in calls if each.parent}
    seen: set[tuple[str, Any]] = set()
    sessions: dict[str, list[Span[Any]]] = {}
    for each in sorted(calls, key=lambda each: (each.start, each.end)):
        if (name := (each.trace, each.id)) in parents or name in seen:
            skipped["another span records the same call"] += 1
            continue
        seen.update([name] if each.id else [])
        session = conversations.get(each.trace, each.trace)
        sessions.setdefault(session, []).append(Span(each.start, each.end, each.call))
    return list(sessions.values())
