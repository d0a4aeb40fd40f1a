"""Sessions whose messages were recorded. Every engine is sent the recorded history, whatever it answered itself."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from workloads.definition import MAX_TOKENS, FileData
from workloads.request import History, PromptForm, Request, Selection, Session
from workloads.sources.agents.timeline import Span, Step, pause_note, session_facts, steps_of
from workloads.sources.agents.token_rates import tokens_per_byte
from workloads.sources.messages import (
    DEFAULT_OUTPUT,
    NOT_UNICODE,
    ChatFields,
    SkippedRow,
    has_schema,
    has_strict_tool,
    output_limit,
)
from workloads.sources.prompt_marker import marked_fields, marked_messages, marker, marker_room
from workloads.sources.prompt_overlap import PrefixIndex, index_prefixes, spread
from workloads.tokenizer.template import Messages
from workloads.workload import TOO_LONG, OpenOptions, Workload, no_usable_row

NO_PART = -1
MARGIN, TEMPLATE_TOKENS = 1.1, 64  # kept free in the context, for the estimate's error and a template's own text
_decode = msgspec.json.decode


class Call(NamedTuple):
    part: int  # the last of its prompt
    fields: int  # its tools and response format, in Log.fields
    reply: bytes = b""  # the text that was generated
    output_tokens: int | None = None  # as recorded
    max_tokens: int | None = None


@dataclass
class Log:
    """All prompts of a file as a tree of parts, in which what several prompts share is stored once."""

    parts: list[tuple[int, bytes]] = field(default_factory=list)  # the part before, and messages as JSON
    ends: list[int] = field(default_factory=list)  # the bytes of each part and all before it
    fields: list[bytes] = field(default_factory=list)
    _known_parts: dict[tuple[int, bytes], int] = field(default_factory=dict)
    _known_fields: dict[bytes, int] = field(default_factory=dict)

    def add_part(self, before: int, messages: Messages) -> int:
        part = before, _encode(messages)
        if part not in self._known_parts:
            self._known_parts[part] = len(self.parts)
            self.parts.append(part)
            self.ends.append(len(part[1]) + (0 if before == NO_PART else self.ends[before]))
        return self._known_parts[part]

    def add_fields(self, fields: ChatFields) -> int:
        if (encoded := _encode(fields)) not in self._known_fields:
            self._known_fields[encoded] = len(self.fields)
            self.fields.append(encoded)
        return self._known_fields[encoded]

    def unseen(self, part: int, seen: set[int] | dict[int, Any]) -> list[int]:
        """The parts of a prompt that follow the last one in `seen`, in order."""
        parts = []
        while part != NO_PART and part not in seen:
            parts.append(part)
            part = self.parts[part][0]
        return parts[::-1]

    def text(self, calls: list[Call]) -> list[bytes]:
        """What these calls send, with nothing twice."""
        seen: dict[int, None] = {}
        for call in calls:
            seen |= dict.fromkeys(self.unseen(call.part, seen))
        return [*(self.parts[part][1] for part in seen), *(self.fields[n] for n in sorted({c.fields for c in calls}))]


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except (UnicodeError, TypeError, OverflowError):
        raise SkippedRow(NOT_UNICODE) from None


class _Sized(NamedTuple):
    part: int
    fields: int
    input_tokens: int  # an estimate
    output_tokens: int


class _Recorded(NamedTuple):
    start: float
    steps: list[Step[_Sized]]
    tokens_per_byte: float


@dataclass(frozen=True)
class _Overlap:
    """What the sessions share. A *branch* is a prompt that no other prompt of its session continues."""

    messages: PrefixIndex  # of the branches, in the order in which they are sent
    fields: PrefixIndex
    branches: list[list[int]]  # for each step of each session, the first branch that continues it
    firsts: list[int]  # each session's first branch


@dataclass(frozen=True)
class Logs:
    log: Log
    recorded: list[_Recorded]
    overlap: _Overlap
    is_timed: bool  # as in a trace, the measured sessions begin with the first, and the warm-up only borrows them
    tokenizer: str | None

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        def session(index: int) -> Session:
            is_borrowed = self.is_timed and index < warmup
            lap, earlier = divmod(index - warmup if self.is_timed and not is_borrowed else index, len(self.recorded))
            first_marked = 0 if is_borrowed else selection.first_marked_pass
            is_marked = first_marked is not None and lap >= first_marked
            mark = marker(f"{selection.words_key}/{'warm-up' * is_borrowed}{lap}") if is_marked else ""
            first = 0 if self.is_timed else selection.first_row % len(self.recorded)
            return tuple(self._requests((first + earlier) % len(self.recorded), first, mark))

        return session

    def _requests(self, number: int, first: int, mark: str) -> Iterator[Request]:
        log, overlap, recorded = self.log, self.overlap, self.recorded[number]
        histories: dict[int, History] = {}
        roles: dict[int, str] = {}  # of the first message of each part's prompt
        fields: dict[tuple[int, str], ChatFields] = {}
        shares: dict[int, tuple[int, int]] = {}  # the bytes of each branch's messages and tools that were sent before
        sent_fields: set[int] = set()
        for (call, after, pause_s), branch in zip(recorded.steps, overlap.branches[number], strict=True):
            new = log.unseen(call.part, histories)
            for part in new:
                before, messages = log.parts[part][0], _decode(log.parts[part][1])
                roles[part] = roles.get(before) or messages[0]["role"]
                is_marked = mark and before == NO_PART
                histories[part] = History(
                    histories.get(before), marked_messages(mark, messages) if is_marked else messages
                )
            if (key := (call.fields, roles[call.part])) not in fields:
                fields[key] = marked_fields(self.tokenizer, mark, key[1], _decode(log.fields[call.fields]))
            if branch not in shares:
                earlier = (branch - overlap.firsts[first]) % len(overlap.messages.order)
                shares[branch] = (
                    4 * overlap.messages.with_earlier(branch, earlier),
                    4 * overlap.fields.with_earlier(branch, earlier),
                )
            own = log.ends[call.part] - sum(len(log.parts[part][1]) for part in new)
            tools = len(log.fields[call.fields])
            shared = max(own, min(shares[branch][0], log.ends[call.part]))
            shared += tools if call.fields in sent_fields else min(shares[branch][1], tools)
            sent_fields.add(call.fields)
            yield Request(
                histories[call.part].part,
                None,
                call.output_tokens,
                math.ceil(shared * recorded.tokens_per_byte),
                pause_s,
                bool(mark),
                history=histories[call.part].before,
                after=after,
                likely_tokens=call.input_tokens,
                **fields[key],
            )


def open_logs(
    file: FileData,
    log: Log,
    sessions: list[list[Span[Call]]],
    skipped: Counter[str],
    options: OpenOptions,
    *,
    what: str,
    is_timed: bool,
) -> Workload:
    context = min(options.context or MAX_TOKENS, MAX_TOKENS)
    room = TEMPLATE_TOKENS + 2 * marker_room(options.tokenizer)
    recorded = list(_sized(file, log, sessions, skipped, options.tokenizer, context - room))
    if not recorded:
        raise no_usable_row(file.path, skipped, context)
    if is_timed:
        file.refuse(["order"], "sessions with times")
        recorded.sort(key=lambda session: session.start)
    elif file.order != "file":
        recorded = spread(recorded)
    starts = np.round([session.start - recorded[0].start for session in recorded], 6)
    steps = [session.steps for session in recorded]
    calls = [step.call for session in steps for step in session]
    return Workload(
        digest=_digest(log, recorded, starts.tobytes() if is_timed else b""),
        source=Logs(log, recorded, _overlap(log, recorded), is_timed, options.tokenizer),
        longest=max(math.ceil(MARGIN * call.input_tokens) + call.output_tokens for call in calls) + room,
        mean_input=float(np.mean([call.input_tokens for call in calls])),
        mean_output=float(np.mean([call.output_tokens for call in calls])),
        forms=("chat",),
        rows=len(recorded),
        seeded=False,
        skipped=dict(+skipped),
        notes=(f"{what}: a row is a session, and its input lengths are estimates", pause_note(steps, file)),
        arrival_s=starts if is_timed else None,
        has_schemas=any(has_schema(_decode(log.fields[each])) for each in {call.fields for call in calls}),
        has_strict_tools=any(has_strict_tool(_decode(log.fields[each])) for each in {call.fields for call in calls}),
        **session_facts(steps),
    )


def _sized(
    file: FileData, log: Log, sessions: list[list[Span[Call]]], skipped: Counter[str], tokenizer: str | None, room: int
) -> Iterator[_Recorded]:
    """The sessions with the length of each call, and without the calls that do not fit in `room` tokens."""
    calls = [[span.call for span in spans if isinstance(span.call, Call)] for spans in sessions]
    texts = [log.text(each) for each in calls]
    rates = tokens_per_byte(tokenizer, [sum(map(len, text)) for text in texts], lambda n: b"".join(texts[n]))
    replies = [call.reply for each in calls for call in each]
    reply_rates = iter(tokens_per_byte(tokenizer, list(map(len, replies)), replies.__getitem__))
    ends_by_itself = [has_schema(_decode(each)) for each in log.fields]
    for spans, own_calls, rate in zip(sessions, calls, rates, strict=True):
        fitting: list[Span[_Sized]] = []
        for span, call, reply_rate in zip(spans, own_calls, reply_rates, strict=False):
            tokens = math.ceil((log.ends[call.part] + len(log.fields[call.fields])) * rate)
            free = room - math.ceil(MARGIN * tokens)
            reference = call.output_tokens or (max(round(len(call.reply) * reply_rate), 1) if call.reply else None)
            most = output = reference or call.max_tokens or file.output or DEFAULT_OUTPUT
            if reference and ends_by_itself[call.fields]:
                most = output_limit(reference, file.output)
            cap = min(call.max_tokens or MAX_TOKENS, file.max_output or MAX_TOKENS)
            if min(output, cap) > free:
                skipped[TOO_LONG] += 1
            else:
                fitting.append(Span(span.start, span.end, _Sized(call.part, call.fields, tokens, min(most, cap, free))))
        if steps := steps_of(fitting, file, skipped):
            yield _Recorded(min(span.start for span in fitting), steps, rate)


def _digest(log: Log, recorded: list[_Recorded], starts: bytes) -> str:
    """It numbers the parts as they are first sent, so that the order in which spans were exported plays no part."""
    digest = hashlib.sha256(starts)
    parts: dict[int, int] = {}
    fields: dict[int, int] = {}
    for session in recorded:
        for call, after, pause_s in session.steps:
            for part in log.unseen(call.part, parts):
                parts[part] = len(parts)
                digest.update(b"%d" % parts.get(log.parts[part][0], NO_PART) + log.parts[part][1])
            if call.fields not in fields:
                fields[call.fields] = len(fields)
                digest.update(log.fields[call.fields])
            digest.update(_encode([parts[call.part], fields[call.fields], call.output_tokens, after, pause_s]))
        digest.update(b"\n")
    return digest.hexdigest()[:16]


def _overlap(log: Log, recorded: list[_Recorded]) -> _Overlap:
    texts: list[bytes] = []
    fields: list[bytes] = []
    branches, firsts = [], []
    for session in recorded:
        firsts.append(len(texts))
        calls = [step.call for step in session.steps]
        continued: set[int] = set()
        for call in calls:
            continued.update(log.unseen(log.parts[call.part][0], continued))
        branch_of: dict[int, int] = {}
        for call in calls:
            if call.part not in continued and call.part not in branch_of:
                branch_of |= dict.fromkeys(log.unseen(call.part, branch_of), len(texts))
                texts.append(b"".join(log.parts[part][1] for part in log.unseen(call.part, set())))
                fields.append(log.fields[call.fields])
        branches.append([branch_of[call.part] for call in calls])
    return _Overlap(index_prefixes(texts), index_prefixes(fields), branches, firsts)
