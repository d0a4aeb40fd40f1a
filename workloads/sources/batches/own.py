"""A user's own texts to embed, or queries with their documents to rank."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from workloads.definition import MAX_BATCH, FileData
from workloads.errors import RowError, WorkloadError, at_line
from workloads.readers.columns import DOCUMENTS, QUERY, TEXTS, listed, normalize_name
from workloads.readers.formats import check_size, read_rows
from workloads.readers.rows import Row
from workloads.readers.values import nested_json
from workloads.request import PromptForm, Request, Selection, Session
from workloads.sources.messages import NOT_TEXT, NOT_UNICODE, SkippedRow
from workloads.sources.prompt_marker import marker, marker_room
from workloads.sources.prompt_overlap import spread
from workloads.sources.prompt_tokens import BYTES_PER_TOKEN
from workloads.tokenizer.tokens import added_around, load_tokenizer
from workloads.workload import EMPTY, TOO_LONG, OpenOptions, Workload, no_usable_row

OPTIONS = ("file", "rows", "batch", "column", "order")
LIST = re.compile(r"""\s*\[[\s{]*["']""")  # how a table's cell starts one
MAX_TEXTS = 2_000_000
ASSUMED_CONTEXT = 2**17
LONGEST_TOKEN = 64  # characters; a text with more than this for each token of the context is not tokenized
COUNTED_AT_ONCE = 1_000


class Entry(NamedTuple):
    query: str  # empty for embeddings
    texts: tuple[str, ...]
    tokens: int = 0  # of the texts alone


@dataclass(frozen=True)
class Own:
    entries: list[Entry]
    together: int  # entries in a request
    counted: bool  # by the model's tokenizer

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        return lambda index: (self._request(form, selection, index),)

    def _request(self, form: PromptForm, selection: Selection, index: int) -> Request:
        query, texts, tokens, marked = "", list[str](), 0, False
        for place in range(index * self.together, (index + 1) * self.together):
            entry = self.entries[(selection.first_row * self.together + place) % len(self.entries)]
            lap = place // len(self.entries)
            is_marked = selection.first_marked_pass is not None and lap >= selection.first_marked_pass
            mark = marker(f"{selection.words_key}/{place}") if is_marked else ""
            query = entry.query and mark + entry.query
            texts += entry.texts if query else (mark + text for text in entry.texts)
            tokens, marked = tokens + entry.tokens, marked or is_marked
        known = self.counted and not (query or marked)
        return Request(
            query, tokens + form.overhead * len(texts) if known else None, 0, marked=marked, documents=tuple(texts)
        )


def open_own(file: FileData, options: OpenOptions) -> Workload:
    file.refuse([name for name in FileData.__struct_fields__ if name not in OPTIONS], "texts for a batch")
    check_size(file)
    context, room = options.context or ASSUMED_CONTEXT, marker_room(options.tokenizer)
    added = sum(map(len, added_around(load_tokenizer(options.tokenizer)))) if options.tokenizer else 0
    skipped: Counter[str] = Counter()
    entries: list[Entry] = []
    digest = hashlib.sha256(f"{options.task} {file.batch} {file.order}".encode())
    longest = total = 0
    with closing(_entries(file, options, context, skipped)) as unread:
        while some := list(itertools.islice(unread, COUNTED_AT_ONCE)):
            counts = iter(_count([text for each in some for text in (each.query, *each.texts)], options.tokenizer))
            for entry in some:
                query, *lengths = itertools.islice(counts, 1 + len(entry.texts))
                beside = added + (query and query + 1)  # a separator follows the query
                if max(lengths) + beside + room > context:
                    skipped[TOO_LONG] += 1
                    continue
                entries.append(entry._replace(tokens=sum(lengths)))
                digest.update(msgspec.msgpack.encode(entry))
                longest, total = (
                    max(longest, max(lengths) + beside + room),
                    total + sum(lengths) + beside * len(lengths),
                )
    if not entries:
        raise no_usable_row(file.path, skipped, context)
    together = file.batch if file.batch and options.task == "embeddings" else 1
    return Workload(
        digest=digest.hexdigest()[:16],
        source=Own(entries if file.order == "file" else spread(entries), together, bool(options.tokenizer)),
        longest=longest,
        mean_input=total / len(entries) * together,
        mean_output=0,
        forms=("text",),
        rows=len(entries),
        seeded=False,
        skipped=dict(skipped),
        notes=() if options.tokenizer else ("no tokenizer, so lengths are estimates",),
        batch=together * max(len(entry.texts) for entry in entries),
    )


def _count(texts: list[str], tokenizer: str | None) -> list[int]:
    if tokenizer is None:
        return [-(-len(text.encode()) // BYTES_PER_TOKEN) for text in texts]
    return list(map(len, load_tokenizer(tokenizer).encode_batch_fast(texts, add_special_tokens=False)))


def _entries(file: FileData, options: OpenOptions, context: int, skipped: Counter[str]) -> Generator[Entry]:
    """With `batch`, texts to embed come one by one, and a query keeps its first documents."""
    texts, unread = 0, None
    with closing(read_rows(file)) as rows:
        for count, (line, row) in enumerate(itertools.islice(rows, file.rows), 1):
            if count % COUNTED_AT_ONCE == 0:
                options.progress(count)
            try:
                entry = _entry(row.get("body") or row if row.get("prompt") is False else row, file, options)
                if max(map(len, (entry.query, *entry.texts))) > LONGEST_TOKEN * context:
                    raise SkippedRow(TOO_LONG)
            except SkippedRow as skip:
                skipped[str(skip)] += 1
                continue
            except KeyError as missing:
                unread = unread or at_line(file.path, line, f"{missing.args[0]} among {listed(row)}.{_how(options)}")
                skipped[missing.args[0]] += 1
                continue
            except RowError as error:
                raise at_line(file.path, line, error) from None
            if (texts := texts + len(entry.texts)) > MAX_TEXTS:
                raise WorkloadError(f"{file.path} has more than {MAX_TEXTS:,} texts. Take the first rows with rows=N.")
            yield from (Entry("", (text,)) for text in entry.texts) if file.batch and not entry.query else [entry]
    if unread and not texts:
        raise unread


def _how(options: OpenOptions) -> str:
    return " A row needs a query and its documents." if options.task == "rerank" else " Name it with column=NAME."


def _entry(row: Row, file: FileData, options: OpenOptions) -> Entry:
    """Raises KeyError, with the reason, for a row without the columns."""
    if not row:
        raise SkippedRow(EMPTY)
    ranks = options.task == "rerank"
    names = (normalize_name(file.column),) if file.column else DOCUMENTS if ranks else TEXTS
    value = _cell(row, names, "no column of documents" if ranks else "no column of texts")
    if isinstance(value, dict):
        value = value.get("passage_text", value)  # as in MS MARCO
    if isinstance(value, str) and LIST.match(value) and isinstance(value := nested_json(value), str) and ranks:
        raise RowError("the documents are not valid JSON. From pandas, write them with json.dumps, or save as JSONL.")
    texts = tuple(map(_text, value if isinstance(value, list) else [value]))[: file.batch if ranks else None]
    if not texts:
        raise SkippedRow("empty text")
    if len(texts) > MAX_BATCH and not file.batch:
        raise SkippedRow(f"more than {MAX_BATCH:,} texts")
    return Entry(_text(_cell(row, QUERY, "no query")) if ranks else "", texts)


def _cell(row: Row, names: tuple[str, ...], otherwise: str) -> Any:
    if not (present := [row[name] for name in names if name in row]):
        raise KeyError(otherwise)
    return next((value for value in present if value is not None), "")


def _text(value: Any) -> str:
    text = value.get("text") if isinstance(value, dict) else value
    if not isinstance(text, str):
        raise SkippedRow(NOT_TEXT)
    if not text.strip():
        raise SkippedRow("empty text")
    try:
        text.encode()
    except UnicodeError:
        raise SkippedRow(NOT_UNICODE) from None
    return text
