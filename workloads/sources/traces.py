"""Traces: real lengths and times, filled with synthetic tokens."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workloads.definition import MAX_TOKENS, PROMPT_OPTIONS, FileData
from workloads.errors import RowError, WorkloadError, at_line
from workloads.readers.columns import TRACE_TIME_UNITS, TraceColumns, trace_columns
from workloads.readers.rows import Row, Rows
from workloads.readers.times import TimeColumn
from workloads.readers.values import is_missing, token_count
from workloads.request import PromptForm, Request, Selection, Session
from workloads.sources.trace_blocks import BlockReader, PrefixBlocks
from workloads.tokenizer.vocabulary import Vocabulary, load_vocabulary
from workloads.workload import EMPTY, NO_OUTPUT, TOO_LONG, OpenOptions, Workload, no_usable_row


@dataclass(frozen=True)
class Trace:
    vocabulary: Vocabulary
    salt: str  # gives two traces of one run different tokens
    inputs: NDArray[np.int32]
    outputs: NDArray[np.int32]
    blocks: PrefixBlocks | None

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        """The warm-up borrows the first rows' lengths, so that the measured sessions are the whole trace."""
        key = f"{selection.words_key}/{self.salt}"
        added = self.vocabulary.added(form)
        inputs, outputs = self.inputs, self.outputs

        def session(index: int) -> Session:
            lap, row = divmod(index if index < warmup else index - warmup, len(inputs))
            own = max(int(inputs[row]) - added, 1)
            if self.blocks is None or index < warmup:
                indices, shared = self.vocabulary.text_start(key, index, own), 0
            else:
                indices = self.blocks.tokens(self.vocabulary, key, warmup, lap, row, own)
                shared = min(self.blocks.shared_tokens(row), own)
            prompt = self.vocabulary.prompt(indices, form)
            return (Request(prompt, own + added, int(outputs[row]), shared and shared + added),)

        return session


def recognise(row: Row, file: FileData) -> Callable[[Rows, OpenOptions], Workload] | None:
    columns = trace_columns(row, file)
    return partial(open_trace, file, columns) if columns else None


def open_trace(file: FileData, columns: TraceColumns, rows: Rows, options: OpenOptions) -> Workload:
    file.refuse((*PROMPT_OPTIONS, "max_think"), "a trace")
    vocabulary = load_vocabulary(options.need_tokenizer())
    skipped: Counter[str] = Counter()
    inputs, outputs, times, block_reader = _scan(file, rows, columns, skipped)
    outputs = np.minimum(outputs, file.max_output or MAX_TOKENS + 1)
    faults = {
        "outside the time range": _outside(file, times, len(inputs)),
        "empty prompt": inputs == 0,
        NO_OUTPUT: outputs == 0,
        TOO_LONG: inputs + outputs > min(options.context or MAX_TOKENS, MAX_TOKENS),
    }
    usable = np.ones(len(inputs), bool)
    for reason, faulty in faults.items():
        skipped[reason] += int((faulty & usable).sum())
        usable &= ~faulty
    if not usable.any():
        raise no_usable_row(file.path, +skipped, options.context)
    order = np.flatnonzero(usable)
    seconds = None
    if times is not None:
        order = order[np.argsort(times[order], kind="stable")]
        seconds = (times[order] - times[order[0]]) / 1e6
    inputs, outputs = inputs[order], outputs[order]
    blocks = block_reader.finish(file, order, inputs)
    digest = hashlib.sha256(blocks.digest if blocks else b"")
    for values in (inputs, outputs, seconds):
        digest.update(b"" if values is None else values.data)
    salt = digest.hexdigest()[:16]
    notes = [f"times from column {columns.time!r}" if columns.time else "no times, so it cannot be replayed"]
    return Workload(
        digest=salt,
        source=Trace(vocabulary, salt, inputs, outputs, blocks),
        longest=int((inputs + outputs).max()),
        mean_input=float(inputs.mean()),
        mean_output=float(outputs.mean()),
        skipped=dict(+skipped),
        notes=(*notes, f"prefixes shared in blocks of {blocks.size} tokens") if blocks else tuple(notes),
        arrival_s=seconds,
    )


def _scan(
    file: FileData, rows: Rows, columns: TraceColumns, skipped: Counter[str]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int64] | None, BlockReader]:
    inputs, outputs = array("i"), array("i")
    unit = file.time_unit or TRACE_TIME_UNITS.get(columns.time or "") or TRACE_TIME_UNITS.get(columns.input)
    time_column = TimeColumn(file.path, unit, file.date_order)
    blocks = BlockReader()
    for line, row in rows:
        if not row:
            skipped[EMPTY] += 1
            continue
        try:
            prompt, output = _length(row, columns.input), _length(row, columns.output)
            if prompt is None or output is None or (columns.time and is_missing(row.get(columns.time))):
                skipped["a length or the time is missing"] += 1
                continue
            if columns.time:
                time_column.add(row[columns.time], line)
            blocks.add(row.get("hashids"), line)
        except RowError as error:
            raise at_line(file.path, line, error) from None
        inputs.append(prompt)
        outputs.append(output)
    times = time_column.microseconds() if columns.time and inputs else None
    return np.frombuffer(inputs, np.int32), np.frombuffer(outputs, np.int32), times, blocks


def _length(row: Row, column: str) -> int | None:
    count = token_count(row.get(column))
    if count is None or 0 <= count <= MAX_TOKENS:
        return count
    if count < 0:
        raise RowError(f"the length in column {column!r} is negative.")
    return MAX_TOKENS + 1


def _outside(file: FileData, times: NDArray[Any] | None, count: int) -> NDArray[np.bool_]:
    if times is not None:
        return np.asarray((times < round((file.start or 0) * 1e6)) | (times >= round((file.end or 4e12) * 1e6)))
    if count and (file.start is not None or file.end is not None):
        raise WorkloadError(f"{file.path} has no times for start and end to select. Name them with time_column=NAME.")
    return np.zeros(count, bool)
