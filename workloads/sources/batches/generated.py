"""Batches of generated texts of chosen lengths."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from workloads.definition import MAX_TOKENS, BatchData
from workloads.errors import WorkloadError
from workloads.request import PromptForm, Request, Selection, Session
from workloads.tokenizer.vocabulary import Vocabulary, load_vocabulary
from workloads.workload import OpenOptions, Workload

QUERY_TOKENS = 16


def open_generated(lengths: BatchData, options: OpenOptions) -> Workload:
    if lengths.query and options.task != "rerank":
        raise WorkloadError("query is for --api rerank. Leave it out.")
    vocabulary = load_vocabulary(options.need_tokenizer())
    added = len(vocabulary.before) + len(vocabulary.after)
    if lengths.input.min <= added:
        raise WorkloadError(f"The tokenizer adds {added} tokens to a text, so input must be at least {added + 1}.")
    query = (lengths.query or QUERY_TOKENS) if options.task == "rerank" else 0
    beside = query and query + len(vocabulary.after)  # a separator follows the query
    longest = int(lengths.input.max) + beside
    if longest > (context := options.context or MAX_TOKENS):
        raise WorkloadError(f"The longest input has {longest:,} tokens, and the context holds {context:,}. Shorten it.")
    if longest * lengths.batch > MAX_TOKENS:
        raise WorkloadError(f"A batch may have {MAX_TOKENS:,} tokens. Choose a smaller one.")
    described = f"{options.task} {lengths.input.fingerprint()} {lengths.batch} {query}"
    digest = hashlib.sha256(described.encode()).hexdigest()[:16]
    return Workload(
        digest=digest,
        source=Generated(lengths, vocabulary, digest, added, query),
        longest=longest,
        mean_input=lengths.batch * (lengths.input.average() + beside),
        mean_output=0,
        forms=("text",),
        batch=lengths.batch,
    )


@dataclass(frozen=True)
class Generated:
    lengths: BatchData
    vocabulary: Vocabulary
    salt: str
    added: int  # the part of each input that the tokenizer puts around its text
    query: int  # 0 for embeddings

    def sessions(self, form: PromptForm, selection: Selection, warmup: int) -> Callable[[int], Session]:
        key, words_key = f"{selection.key}/{self.salt}", f"{selection.words_key}/{self.salt}"
        return lambda index: (self._request(form, key, words_key, index),)

    def _request(self, form: PromptForm, key: str, words_key: str, index: int) -> Request:
        serials = range(index * self.lengths.batch, (index + 1) * self.lengths.batch)
        counts = [int(self.lengths.input.sample(f"{key}/{serial}")) - self.added for serial in serials]
        texts = tuple(self._text(words_key, serial, count) for serial, count in zip(serials, counts, strict=True))
        if self.query:  # servers join a query and a document each in their own way, so only they can count
            return Request(self._text(f"{words_key}/query", index, self.query), None, 0, documents=texts)
        return Request("", sum(counts) + form.overhead * len(counts), 0, documents=texts)

    def _text(self, key: str, serial: int, count: int) -> str:
        return self.vocabulary.as_text(self.vocabulary.text_start(key, serial, count))
