"""The table of protocols, and that an entry in it is all that a new one needs."""

import json

import msgspec
import pytest

from harness.loadgen.generate import send_one
from harness.loadgen.protocols import PROTOCOLS, ApiName, forms_of, protocol_for
from harness.loadgen.protocols.base import Protocol, ReplyReader
from workloads.request import Request


def test_the_table_names_the_apis_and_their_prompt_forms():
    assert [forms_of(api) for api in (None, "completions", "chat")] == [
        ("ids", "text", "chat"),
        ("ids", "text"),
        ("chat",),
    ]
    assert [protocol_for(None, form).name for form in forms_of(None)] == ["completions", "completions", "chat"]
    assert msgspec.convert("chat", ApiName) == "chat"
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert("chats", ApiName)


def test_each_request_of_a_load_has_its_own_protocol(sim, send, tmp_path):
    session = tuple(Request(prompt, None, 2) for prompt in ([1, 2], [{"role": "user", "content": "a"}], "a"))
    observed = send(sim("--log", tmp_path / "log").target(), source=lambda _: session, requests=1)
    paths = [json.loads(line)["path"] for line in (tmp_path / "log").read_text().splitlines()]
    assert observed.errors == [] and paths == ["/v1/completions", "/v1/chat/completions", "/v1/completions"]


class DocumentReader(ReplyReader):
    def end_body(self, error_if_incomplete):
        self.times.append(self.arrived)
        self.note_usage(json.loads(self.body)["tokens"], 0, None)
        self.finish(None)


def test_a_protocol_with_its_own_route_key_header_and_unstreamed_reply(raw_server, monkeypatch):
    seen = []

    def handle(connection, number):
        seen.append(connection.recv(65536))
        connection.sendall(b'HTTP/1.1 200 OK\r\ncontent-length: 13\r\n\r\n{"tokens": 7}')

    protocol = Protocol(
        name="count",
        forms=("text",),
        route="/count",
        headers=lambda key: {"X-Key": key},
        body=lambda request: {"input": request.prompt},
        reader=DocumentReader,
    )
    monkeypatch.setitem(PROTOCOLS, "count", protocol)
    monkeypatch.setenv("KEY", "secret")
    reply = send_one(msgspec.structs.replace(raw_server(handle), api="count", api_key_env="KEY"), "a b", 1)
    head, _, body = seen[0].partition(b"\r\n\r\n")
    assert head.startswith(b"POST /v1/count ") and b"\r\nX-Key: secret\r\n" in head and b"Bearer" not in head
    assert json.loads(body) == {"model": "m", "input": "a b"}
    assert (reply.error, reply.input_tokens) == (None, 7)
