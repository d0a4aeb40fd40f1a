"""The embeddings and rerank APIs, on bytes."""

import base64
import json
from array import array
from pathlib import Path

import pytest

from harness.loadgen.protocols import PROTOCOLS
from workloads.request import Request

WIRE = Path(__file__).parent / "wire"


def read(api, *pieces):
    reader = PROTOCOLS[api].reader(2)
    for time, piece in enumerate(pieces):
        if not reader.done:
            reader.feed(piece, time)
    reader.end("disconnected: closed")
    return reader


def reply(document):
    body = document if isinstance(document, bytes) else json.dumps(document).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)


def embedded(*vectors, indices=(0, 1)):
    return reply({"data": [{"index": index, "embedding": each} for index, each in zip(indices, vectors, strict=False)]})


@pytest.mark.parametrize("path", sorted([*WIRE.glob("*/embeddings.http"), *WIRE.glob("*/rerank.http")]), ids=str)
def test_real_replies_however_they_are_split(path):
    data, api = path.read_bytes(), path.stem
    whole, slow = read(api, data), read(api, *(data[place : place + 1] for place in range(len(data))))
    assert (whole.error, whole.input_tokens, whole.output_tokens) == (None, 25 if api == "rerank" else 15, 0)
    assert (slow.error, slow.vectors(), list(slow.times)) == (None, whole.vectors(), [len(data) - 1])
    bananas, paris = whole.vectors()
    assert paris > bananas if api == "rerank" else len(paris) == len(bananas) == 384
    assert all(read(api, data[:place]).error.startswith("disconnected") for place in range(0, len(data) - 8, 37))


def test_embeddings_come_in_any_order_as_numbers_or_base64():
    packed = base64.b64encode(array("f", [0.5, -1]).tobytes()).decode()
    assert read("embeddings", embedded(packed, [-1, 2], indices=(1, 0))).vectors() == [[-1, 2], [0.5, -1]]


@pytest.mark.parametrize(
    ("api", "data", "error"),
    [
        ("embeddings", embedded([1.0]), "incomplete: 1 results came for 2"),
        ("embeddings", embedded([1.0], [1.0], indices=(1, 1)), "incomplete"),
        ("embeddings", embedded([1.0], []), "incomplete"),
        ("embeddings", embedded([1.0], [None]), "incomplete"),
        ("embeddings", reply({"error": {"message": "Busy"}}), "Busy"),
        ("embeddings", reply(b"Busy"), "server_error: Busy"),
        ("embeddings", reply(b'{"data": ['), "protocol"),
        ("rerank", reply({"results": [{"index": 1, "relevance_score": 1}]}), "incomplete"),
        ("rerank", reply([{"index": 0, "score": 1}, {"index": 1, "score": None}]), "incomplete"),
    ],
)
def test_a_reply_without_a_result_for_each_input_fails(api, data, error):
    assert error in read(api, data).error


def test_bodies():
    two, one = (Request("q", None, 0, documents=texts) for texts in (("a", "b"), ("a",)))
    assert [PROTOCOLS["embeddings"].body(each) for each in (two, one)] == [{"input": ("a", "b")}, {"input": "a"}]
    assert PROTOCOLS["rerank"].body(one) == {"query": "q", "documents": ("a",)}
