"""The rerank API of Cohere and Jina, which the engines follow: a query and documents, and a score for each."""

from typing import Any

import msgspec
from msgspec import Struct

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import Protocol
from harness.loadgen.protocols.document import DocumentReader, Usage


class _Result(Struct, gc=False):
    index: int = 0
    relevance_score: float | None = None
    score: float | None = None  # SGLang
    meta_info: Usage | None = None  # likewise

    @property
    def value(self) -> float | None:
        return self.score if self.relevance_score is None else self.relevance_score


class _Document(Struct, gc=False):
    results: list[_Result]
    model: Any = None
    usage: Usage | None = None


_decode = msgspec.json.Decoder(_Document | list[_Result]).decode


class RerankReader(DocumentReader):
    __slots__ = ()

    def _document(self) -> _Document:
        """SGLang sends the bare list, with a count of tokens in each entry."""
        document = _decode(self.body)
        if isinstance(document, _Document):
            return document
        counts = [(each.meta_info or Usage()).tokens or 0 for each in document]
        return _Document(document, usage=Usage(sum(counts)) if all(counts) else None)

    def read_document(self) -> list[int]:
        document = self._document()
        self.note_model(document.model)
        self.note_usage((document.usage or Usage()).tokens, None, None)
        return [each.index for each in document.results if each.value is not None]

    def vectors(self) -> list[list[float]]:
        return [[each.value or 0.0] for each in sorted(self._document().results, key=lambda each: each.index)]


PROTOCOL = Protocol(
    name="rerank",
    forms=("text",),
    route="/rerank",
    headers=openai.headers,
    body=lambda request: {"query": request.prompt, "documents": request.documents},
    optional_fields={"return_documents": False},
    task="rerank",
    reader=RerankReader,
)
