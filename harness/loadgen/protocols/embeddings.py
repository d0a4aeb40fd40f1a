"""OpenAI's Embeddings API: a batch of texts, and a vector for each."""

import base64
from array import array
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from harness.loadgen.protocols import openai
from harness.loadgen.protocols.base import Protocol
from harness.loadgen.protocols.document import DocumentReader, Usage

if TYPE_CHECKING:
    from workloads.request import Request


def body(request: "Request") -> dict[str, Any]:
    """One text goes without a list, which not every server takes."""
    return {"input": request.documents if len(request.documents) > 1 else request.documents[0]}


class _Embedding(Struct, gc=False):
    embedding: Raw  # making numbers of it would hold up the timed loop
    index: int = 0


class _Document(Struct, gc=False):
    data: list[_Embedding]
    model: Any = None
    usage: Usage | None = None


_decode = msgspec.json.Decoder(_Document).decode


class EmbeddingsReader(DocumentReader):
    __slots__ = ()

    def read_document(self) -> list[int]:
        document = _decode(bytes(self.body))
        self.note_model(document.model)
        self.note_usage((document.usage or Usage()).tokens, None, None)
        indices = [each.index for each in document.data]
        places = indices if any(indices) else range(len(indices))  # some servers do not number them
        return [place for place, each in zip(places, document.data, strict=True) if _is_vector(each.embedding)]

    def vectors(self) -> list[list[float]]:
        ordered = sorted(_decode(bytes(self.body)).data, key=lambda each: each.index)
        values = (msgspec.json.decode(each.embedding, type=list[float] | str) for each in ordered)
        return [array("f", base64.b64decode(each)).tolist() if isinstance(each, str) else each for each in values]


def _is_vector(raw: Raw) -> bool:
    """By its start. A server writes NaN as null."""
    start = bytes(memoryview(raw)[:64])
    return (start[:1] == b'"' and len(start) > 2) or start[1:].lstrip().lstrip(b"-")[:1].isdigit()


PROTOCOL = Protocol(
    name="embeddings",
    forms=("text",),
    route="/embeddings",
    headers=openai.headers,
    body=body,
    task="embeddings",
    reader=EmbeddingsReader,
)
