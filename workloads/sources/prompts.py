"""A user's own prompts and conversations."""

import hashlib
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import msgspec
import numpy as np

from workloads.definition import MAX_TOKENS, NO_PAUSE, TRACE_OPTIONS, FileData
from workloads.distribution import Distribution
from workloads.errors import RowError, WorkloadError, at_line
from workloads.readers.columns import PromptColumns, normalize_name, prompt_columns
from workloads.readers.formats import read_rows
from workloads.readers.rows import Row, Rows
from workloads.request import History, PromptForm, PromptKind, Request, Selection, Session
from workloads.sources.images import count_images, with_parts
from workloads.sources.messages import DEFAULT_OUTPUT, SkippedRow, has_schema, has_strict_tool
from workloads.sources.prompt_marker import (
    added_to_messages,
    marked_fields,
    marked_ids,
    marked_messages,
    marker,
    marker_room,
)
from workloads.sources.prompt_overlap import PrefixIndex, index_prefixes, spread
from workloads.sources.prompt_rows import Conversation, read_conversation
from workloads.sources.prompt_tokens import BYTES_PER_TOKEN, RowCounter
from workloads.tokenizer.overhead import expected_overhead
from workloads.tokenizer.template import chat_template
from workloads.workload import EMPTY, TOO_LONG, OpenOptions, Workload, no_usable_row

MAX_ROWS = 2_000_000
ASSUMED_CONTEXT = 2**20  # where none is known, so that a huge row is not tokenized whole
COUNTED_PROGRESS_ROWS = 10_000


class MixedRows(Exception):
    """A file holds both plain prompts and messages, so it must be read again as chat."""


@dataclass(frozen=True)
class Prompts:
    """The rows, in the order in which they are sent."""

    records: list[bytes]  # each row's prompt and turns in MessagePack, which takes less memory than objects
    units: list[bytes]  # each row's tokens as 32-bit numbers; without a tokenizer, one number for each byte
    overlap: PrefixIndex
    think: Distribution
    tokenizer: str | None
    around: tuple[list[int], list[int]]  # what the tokenizer adds to a text
    chat_overhead: int | None  # of the template that the messages were counted with

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        return lambda index: self._session(form, selection, index)

    def _session(self, form: PromptForm, selection: Selection, index: int) -> Session:
        lap, earlier = divmod(index, len(self.records))
        row = (selection.first_row + index) % len(self.records)
        prompt, turns, *more = msgspec.msgpack.decode(self.records[row])
        is_marked = selection.first_marked_pass is not None and lap >= selection.first_marked_pass
        mark = marker(f"{selection.words_key}/{lap}") if is_marked else ""
        shared = self.overlap.with_earlier(row, earlier) if earlier else None
        if isinstance(prompt, str):
            return (self._plain(form, row, mark, prompt, turns[0][2], shared),)
        extra = len(mark)
        fields = marked_fields(self.tokenizer, mark, prompt[0]["role"], msgspec.json.decode(more[0])) if more else {}
        if mark:
            if self.tokenizer and fields:
                extra = 2 * marker_room(self.tokenizer)
            elif self.tokenizer:
                extra = added_to_messages(self.tokenizer, mark, prompt[: turns[0][0]])
            prompt = marked_messages(mark, prompt)
        # A server that counts a single message as our copy of the template does is taken to use that template.
        # Servers write out tools each in their own way, and some describe a schema in the prompt.
        exact = form.overhead == self.chat_overhead and not fields
        unknown = max(form.overhead - (self.chat_overhead or 0), 0)
        requests: list[Request] = []
        history, before, images = None, 0, 0
        for sent, length, output in turns:
            think = self.think.sample(f"{selection.key}/{index}/{sent}") if requests else 0.0
            planned = min(shared, length) + extra + unknown if shared else 0
            images += count_images(prompt[before:sent])
            new = with_parts(prompt[before:sent], "" if before else mark)
            tokens = length + extra if exact and not images else None
            likely = length + (extra + unknown if images else 0) if (fields or images) and self.tokenizer else None
            known = {"history": history, "likely_tokens": likely, "images": images, **fields}
            requests.append(Request(new, tokens, output, planned, think, is_marked, **known))
            history, before = History(history, new), sent
            shared = max(shared or 0, length)
        return tuple(requests)

    def _plain(self, form: PromptForm, row: int, mark: str, text: str, output: int, shared: int | None) -> Request:
        """`shared` is None for the first request of a pass, which does not even share the marker."""
        ids, extra = memoryview(self.units[row]).cast("I").tolist(), len(mark)
        if mark and self.tokenizer:
            own, ids = len(ids), marked_ids(self.tokenizer, mark, text, ids)
            extra = len(ids) - own
        # A server that adds tokens to ids puts the BOS there itself.
        before, after = self.around if form.kind == "ids" and not form.overhead else ([], [])
        added = form.overhead + len(before) + len(after)
        planned = shared + extra + added if shared is not None and shared + extra > 0 else 0
        if form.kind == "chat":  # a template may trim the text or merge with it, so only the server can count
            return Request([{"role": "user", "content": mark + text}], None, output, planned, marked=bool(mark))
        prompt = [*before, *ids, *after] if form.kind == "ids" else mark + text
        return Request(prompt, len(ids) + added if self.tokenizer else None, output, planned, marked=bool(mark))


def recognise(row: Row, file: FileData) -> Callable[[Rows, OpenOptions], Workload] | None:
    return partial(open_prompts, file) if prompt_columns(row, file) else None


def open_prompts(file: FileData, rows: Rows, options: OpenOptions) -> Workload:
    file.refuse((*TRACE_OPTIONS, "max_think"), "prompts")
    _check_row_count(file, options.progress)
    context = min(options.context or ASSUMED_CONTEXT, MAX_TOKENS)
    counter = RowCounter(options.tokenizer, file.output, context)
    seen: set[PromptColumns] = set()
    records: list[bytes] = []
    units: list[bytes] = []
    inputs, outputs = array("i"), array("i")
    digest = hashlib.sha256((file.think.fingerprint() if file.think else "None").encode())
    digest.update(b"in order" if file.order == "file" else b"")
    room = marker_room(options.tokenizer)
    skipped: Counter[str] = Counter()
    is_chat, defaults, longest, has_schemas, images = options.chat, 0, 0, False, 0
    has_strict_tools = False
    for row in counter.count(_conversations(file, rows, options.chat, seen)):
        if isinstance(row, SkippedRow):
            skipped[str(row)] += 1
            continue
        if inputs and is_chat == isinstance(row.prompt, str):
            raise MixedRows
        turns = [(sent, length, min(output, file.max_output or output)) for sent, length, output in row.turns]
        added = len(counter.before) + len(counter.after) if isinstance(row.prompt, str) else 0
        lengths = [(counter.tokens(length) + added, output) for _, length, output in turns]
        if (needed := max(map(sum, lengths)) + room) > context:
            skipped[TOO_LONG] += 1
            continue
        is_chat = not isinstance(row.prompt, str)
        defaults += row.defaults
        fields = msgspec.json.encode(row.fields)  # MessagePack could not hold a schema's numbers beyond 64 bits
        record = msgspec.msgpack.encode((row.prompt, turns, fields) if row.fields else (row.prompt, turns))
        if row.fields:  # a server may write them out at greater length than our copy of the template does
            needed = min(needed + 2 * len(fields) // BYTES_PER_TOKEN + room, context)
        longest, has_schemas = max(longest, needed), has_schemas or has_schema(row.fields)
        has_strict_tools |= has_strict_tool(row.fields)
        images = max(images, 0 if isinstance(row.prompt, str) else count_images(row.prompt))
        digest.update(record)
        records.append(record)
        units.append(row.units)
        inputs.extend(length for length, _ in lengths)
        outputs.extend(output for _, output in lengths)
    if file.output_column and seen and not any(columns.outputs for columns in seen):
        raise WorkloadError(f"{file.path} has no column {normalize_name(file.output_column)!r} for output_column.")
    if not inputs:
        raise no_usable_row(file.path, skipped, context)
    tokenizer = options.tokenizer
    if file.order != "file":
        records, units = spread(records), spread(units)
    source = Prompts(
        records,
        units,
        index_prefixes(units),
        file.think or NO_PAUSE,
        tokenizer,
        (counter.before, counter.after),
        expected_overhead(tokenizer, "chat") if is_chat and tokenizer and chat_template(tokenizer) else None,
    )
    forms: tuple[PromptKind, ...] = ("ids", "text", "chat") if tokenizer else ("text", "chat")
    return Workload(
        digest=digest.hexdigest()[:16],
        source=source,
        longest=longest,
        has_schemas=has_schemas,
        has_strict_tools=has_strict_tools,
        images=images,
        mean_input=float(np.mean(inputs)),
        mean_output=float(np.mean(outputs)),
        mean_turns=len(inputs) / len(records),
        think_s=2 * (len(inputs) / len(records) - 1) * (file.think or NO_PAUSE).quantile(0.75),  # twice the mean
        forms=("chat",) if is_chat else forms,
        rows=len(records),
        seeded=False,
        skipped=dict(skipped),
        notes=tuple(_notes(file, seen, defaults, tokenizer)),
    )


def _check_row_count(file: FileData, progress: Callable[[int], None]) -> None:
    """Reads the file once more, which costs little beside tokenizing it."""
    with closing(read_rows(file)) as rows:
        filled = (line for line, row in itertools.islice(rows, file.rows) if row)
        for count, _ in enumerate(filled, 1):
            if count > MAX_ROWS:
                raise WorkloadError(f"{file.path} has more than {MAX_ROWS:,} prompts. Take the first N with rows=N.")
            if count % COUNTED_PROGRESS_ROWS == 0:
                progress(count)


def _conversations(
    file: FileData, rows: Rows, as_chat: bool, seen: set[PromptColumns]
) -> Iterator[Conversation | SkippedRow]:
    """Parses each row by its own columns, since rows of JSON may differ. `seen` collects the columns used."""
    names, columns = None, None
    only_numbers = not file.column
    for line, row in rows:
        filled = [name for name, value in row.items() if value is not None]
        if filled != names:
            names, columns = filled, prompt_columns(filled, file)
            seen.update([columns] if columns else [])
        try:
            if columns is None:
                raise SkippedRow("empty prompt" if row else EMPTY)
            only_numbers = only_numbers and str(row[columns.prompt]).strip().isdecimal()
            yield read_conversation(row, columns, file, as_chat)
        except SkippedRow as skip:
            yield skip
        except RowError as error:
            raise at_line(file.path, line, error) from None
    if only_numbers and seen:
        name = min(columns.prompt for columns in seen)
        raise WorkloadError(
            f"{file.path} has only numbers in column {name!r}. If they are lengths, add input_column={name} and "
            f"output_column=NAME; if they are prompts, add column={name}."
        )


def _notes(file: FileData, seen: set[PromptColumns], defaults: int, tokenizer: str | None) -> Iterator[str]:
    used = {
        name for columns in seen for name in (columns.system, columns.prompt, columns.context, columns.images) if name
    }
    yield f"prompts from {', '.join(map(repr, sorted(used)))}"
    if outputs := {name for columns in seen for name in columns.outputs}:
        yield f"output lengths from {', '.join(map(repr, sorted(outputs)))}"
    if defaults:
        length = min(file.output or DEFAULT_OUTPUT, file.max_output or MAX_TOKENS)
        yield f"{length} output tokens where the row gives no length ({defaults:,} of the requests)"
    if tokenizer is None:
        yield "no tokenizer, so lengths are estimates"
