import json
import signal
import socket

import pytest

from harness.loadgen import checker
from harness.loadgen.checker import Checker, check_json, check_tool_calls
from harness.loadgen.parent.replies import ReplyChecks
from harness.loadgen.protocols import PROTOCOLS
from harness.loadgen.protocols.base import KeptReply
from workloads.request import Request

SUM = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/n"}},
    "required": ["a"],
    "$defs": {"n": {"type": "integer"}},
}
TOOLS = [{"type": "function", "function": {"name": "sum", "parameters": SUM}}, {"function": {"name": "now"}}]
NOW = {"type": "function", "function": {"name": "now"}}


def reply(*calls, text="", cut_off=False):
    kept = KeptReply([text], cut_off=cut_off)
    for index, (name, arguments) in enumerate(calls):
        for piece in arguments or [""]:
            kept.add_to_call(index, name, piece)
    return kept


@pytest.fixture
def verdict(monkeypatch):
    monkeypatch.setattr(checker, "LONGEST_CHECK_S", 0.2)
    handler, own = signal.getsignal(signal.SIGPROF), Checker()
    yield lambda *given: (found := own.verdict(*given)) and (found.is_valid, found.reason)
    signal.signal(signal.SIGPROF, handler)


@pytest.mark.parametrize(
    ("choice", "kept", "expected"),
    [
        ("auto", reply(("sum", '{"a": 1}'), ("now", "")), (True, "")),
        ("auto", reply(text="Hello"), None),
        ("required", reply(text="Hello"), (False, "no tool was called")),
        ("auto", reply(("sum", '{"a": 1}'), ("rm", "{}")), (False, "an unknown tool was called")),
        (NOW, reply(("sum", '{"a": 1}')), (False, "another tool than the chosen one was called")),
        ("auto", reply(("sum", '{"a": "1"}')), (False, "the arguments break their schema")),
        ("auto", reply(("sum", '{"a": NaN}')), (False, "the arguments are not JSON")),
        ("auto", reply(("now", "[]")), (False, "the arguments are not an object")),
        ("auto", reply(("sum", '{"a"'), cut_off=True), (False, "cut off at the length limit")),
    ],
)
def test_a_reply_is_valid_if_all_its_calls_are(verdict, choice, kept, expected):
    assert verdict(check_tool_calls, {"tools": TOOLS, "tool_choice": choice}, kept) == expected


def against(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        (against(SUM), ' {"a": 1}\n', (True, "")),
        (against(SUM), "{}", (False, "the reply breaks its schema")),
        (against(SUM), '```json\n{"a": 1}```', (False, "the reply is not JSON")),
        (against({"items": [{"type": "string"}]}), "[1]", (False, "the reply breaks its schema")),
        ({"response_format": {"type": "json_object"}}, "1", (False, "the reply breaks its schema")),
        ({"response_format": {"type": "text"}}, "1", None),
        (against({"type": "dict"}), "{}", (None, "the schema is not valid JSON Schema")),
        (against({"items": {"pattern": r"\p{L}"}}), "[", (None, "Python cannot read a pattern of the schema")),
        (against({"items": {"$ref": "other.json"}}), "[", (None, "a $ref leads outside the schema")),
        (against({"$defs": {"n": {"$id": "n.json", "const": 1}}, "$ref": "n.json"}), "1", (True, "")),
        (against({"$schema": ["a list"]}), "1", (None, "the schema is not valid JSON Schema")),
        (against({"items": {"multipleOf": 0.01}}), '[19.99, 3, "a"]', (True, "")),
        (against({"multipleOf": 0.01}), "19.995", (False, "the reply breaks its schema")),
        (against({"pattern": "^(a+)+$"}), json.dumps("a" * 60 + "!"), (None, "the check took too long")),
        (against({"$ref": "#"}), "1", (None, "the schema or the reply is nested too deeply")),
        (against({}), "[" * 100_000, (False, "the reply is not JSON")),
    ],
    ids=range(16),
)
def test_a_json_reply_meets_its_schema_and_no_schema_hangs_the_check(verdict, fields, text, expected):
    assert verdict(check_json, fields, reply(text=text)) == expected


@pytest.mark.parametrize("kept", [reply(("f", "{}")), reply(("f", "{")), reply(("g", "{}")), reply(text="Hello")])
def test_a_tool_whose_schema_can_pass_no_reply_fails_none(verdict, kept):
    fields = {"tools": [{"function": {"name": "f", "parameters": {"type": "dict"}}}], "tool_choice": "required"}
    assert verdict(check_tool_calls, fields, kept) == (None, "the schema is not valid JSON Schema")


def test_a_pattern_cannot_take_the_machines_memory():
    checks = ReplyChecks()
    checks.plan(0, Request([], None, 1, **against({"pattern": "(?:){300000000}"})))
    checks.keep(0, reply(text='"a"'))
    checks.run([False])
    assert checks.unchecked in ({"the check took too much memory": 1}, {"the check took too long": 1})


def test_no_reference_is_fetched(verdict, tmp_path):
    (tmp_path / "s.json").write_text('{"type": "integer"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/s.json", (tmp_path / "s.json").as_uri()):
            fields = against({"$schema": address, "$ref": address})
            assert verdict(check_json, fields, reply(text="1")) == (None, "a $ref leads outside the schema")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_measured_replies_are_checked_in_a_process_and_counted_by_reason():
    checks = ReplyChecks()
    for row, arguments in enumerate(["{", '{"a": 1}', "{}", "{}"]):
        checks.plan(row, Request([], None, 1, tools=TOOLS))
        checks.keep(row, reply(("sum", arguments)))
    checked = checks.run([True, False, False, False])
    assert {row: each.tool_call.is_valid for row, each in checked.items()} == {1: True, 2: False, 3: False}
    assert (checks.faults, checks.unchecked) == ({"the arguments break their schema": 2}, {})


def test_a_call_that_a_parser_held_until_its_limit_is_an_invalid_reply_and_no_failed_request(verdict):
    reader = PROTOCOLS["chat"].reader(20)
    reader.kept = KeptReply()
    end = {"choices": [{"delta": {}, "finish_reason": "length"}], "usage": {"completion_tokens": 20}}
    reader.feed(f"HTTP/1.1 200 OK\r\n\r\ndata: {json.dumps(end)}\n\ndata: [DONE]\n\n".encode(), 1.0)
    assert (reader.done, reader.error, list(reader.times)) == (True, None, [1.0])
    fields = {"tools": TOOLS, "tool_choice": "required"}
    assert verdict(check_tool_calls, fields, reader.kept) == (False, "cut off at the length limit")
