"""The Responses and Messages APIs, and tool calls in all three that have them: bodies, and replies on bytes."""

import json
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from harness.loadgen.protocols import PROTOCOLS
from harness.loadgen.protocols.base import KeptReply, ToolCall
from workloads.request import Request

WIRE = Path(__file__).parent / "wire"
HEAD = b"HTTP/1.1 200 OK\r\n\r\n"
SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}
CALLS = [{"id": key, "type": "function", "function": {"name": "find", "arguments": '{"q": "é"}'}} for key in "12"]
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
AGENT = Request(
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Look."}, PICTURE]},
        {"role": "assistant", "content": None, "tool_calls": CALLS},
        *({"role": "tool", "tool_call_id": key, "content": "found"} for key in "12"),
    ],
    None,
    9,
    tools=[{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}],
    tool_choice={"type": "function", "function": {"name": "find"}},
    response_format={"type": "json_schema", "json_schema": {"name": "r", "schema": SCHEMA}},
)


def stream(*events):
    named = ((b"event: %b\n" % each["type"].encode() if "type" in each else b"", each) for each in events)
    return HEAD + b"".join(
        b"%bdata: %b\n\n" % (name, json.dumps(each, ensure_ascii=False).encode()) for name, each in named
    )


def read(api, *pieces, asked=8):
    reader = PROTOCOLS[api].reader(asked)
    reader.kept = KeptReply()
    for piece in pieces:
        if not reader.done:
            reader.feed(piece, 1.0)
    reader.end("disconnected: closed")
    return reader


def summary(reader):
    counts = reader.input_tokens, reader.output_tokens, reader.cached_tokens, len(reader.times)
    return reader.error, reader.kept.text, reader.kept.tool_calls, counts, reader.model


def block(index, *deltas, **start):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": index}


def message_ending(reason):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 6}}


def response_ending(status, **fields):
    usage = {"input_tokens": 15, "input_tokens_details": {"cached_tokens": 8}, "output_tokens": 6}
    return {"type": f"response.{status}", "response": {"model": "m", "status": status, "usage": usage, **fields}}


def chunk(**delta):
    return {"model": "m", "choices": [{"delta": delta}]}


START = {"input_tokens": 3, "cache_read_input_tokens": 8, "cache_creation_input_tokens": 4, "output_tokens": 1}
EVENTS = {
    "messages": [
        {"type": "message_start", "message": {"model": "m", "usage": START}},
        {"type": "ping"},
        *block(0, {"thinking": "Hm"}, {"signature": "abc"}, type="thinking", thinking=""),
        *block(1, {"text": "Sí"}, type="text", text=""),
        *block(2, *({"partial_json": part} for part in ("", '{"q":', "1}")), type="tool_use", name="find", input={}),
        *block(3, type="tool_use", name="stop", input={}),
        {"type": "a_future_event"},
        message_ending("tool_use"),
        {"type": "message_stop"},
    ],
    "responses": [
        {"type": "response.created", "response": {"model": "alias", "status": "in_progress"}},
        {"type": "response.reasoning_text.delta", "delta": "Hm"},
        {"type": "response.reasoning_summary_text.delta", "delta": "It thought."},
        {"type": "response.output_text.delta", "output_index": 1, "delta": "Sí"},
        {"type": "response.output_text.done", "text": "Sí"},
        {"type": "response.output_item.added", "output_index": 2, "item": {"name": "find", "arguments": ""}},
        *({"type": "response.function_call_arguments.delta", "delta": part} for part in ('{"q":', "1}")),
        {"type": "response.output_item.done", "item": {"name": "find", "arguments": '{"q":1}'}},
        {"type": "response.output_item.added", "output_index": 3, "item": {"name": "stop", "arguments": ""}},
        {"type": "response.output_item.done", "output_index": 3, "item": {"name": "stop", "arguments": "{}"}},
        response_ending("completed"),
    ],
    "chat": [
        chunk(reasoning_content="Hm"),
        chunk(content="Sí"),
        chunk(tool_calls=[{"id": "1", "function": {"name": "find"}}]),
        *(chunk(tool_calls=[{"function": {"arguments": part}}]) for part in ('{"q":', "1}")),
        chunk(tool_calls=[{"id": "2", "function": {"name": "stop", "arguments": "{}"}}]),
        {"choices": [{"finish_reason": "tool_calls"}]},
        {"usage": {"prompt_tokens": 15, "completion_tokens": 6, "prompt_tokens_details": {"cached_tokens": 8}}},
    ],
}


@pytest.mark.parametrize("api", EVENTS)
def test_any_split_of_a_stream_gives_the_same_reply(api):
    data = stream(*EVENTS[api])
    expected = None, "Sí", [ToolCall("find", '{"q":1}'), ToolCall("stop", "{}")], (15, 6, 8, 6), "m"
    for place in range(len(data)):
        assert summary(read(api, data[:place], data[place:])) == expected
    assert summary(read(api, *(bytes([byte]) for byte in data.replace(b"}\n\n", b"}\r\n\r\n")))) == expected
    assert (read(api, data).reasoning_bytes, read(api, data).kept.cut_off) == (2, False)
    assert read(api, data, asked=6).kept.cut_off


@pytest.mark.parametrize(("api", "endings"), [("messages", 2), ("responses", 1)])
def test_a_stream_that_is_cut_or_fails_is_no_success(api, endings):
    unended = EVENTS[api][:-endings]
    whole = stream(*EVENTS[api][: len(unended) + 1])
    assert all(read(api, whole[:place]).error for place in range(0, len(whole) - 2, 5))
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    assert read(api, stream(*unended, error)).error == "server_error: Overloaded"
    filtered = response_ending("incomplete", incomplete_details={"reason": "content_filter"})
    assert read(api, stream(*unended, filtered, message_ending("refusal"))).error.startswith("aborted")
    assert read(api, stream(*EVENTS[api][-endings:])).error.startswith("empty")


def test_a_failed_response_gives_its_message():
    assert read("responses", stream(response_ending("failed", error={"message": "No."}))).error == "server_error: No."


@pytest.mark.parametrize("path", sorted([*WIRE.glob("*/messages.http"), *WIRE.glob("*/responses.http")]), ids=str)
def test_real_replies_whole_and_byte_by_byte(path):
    data = path.read_bytes()
    whole = read(path.stem, data, asked=4)
    tokens = 2 if path.match("sglang-*/responses.http") else 4  # it withholds two
    assert (whole.error, whole.output_tokens, len(whole.times), whole.kept.cut_off) == (None, tokens, tokens, True)
    assert whole.kept.text.split() == ["The", "capital", "of", "France"][:tokens]
    assert whole.input_tokens == (15 if path.match("transformers-*/*") else 37)
    assert summary(read(path.stem, *(bytes([byte]) for byte in data), asked=4)) == summary(whole)


@pytest.mark.parametrize("api", EVENTS)
def test_a_real_call_whole_and_byte_by_byte(api):
    data = (WIRE / "sglang-0.5.23" / f"{api}_call.http").read_bytes()
    whole = read(api, data, asked=40)
    [call] = whole.kept.tool_calls
    assert (whole.error, whole.kept.text, whole.kept.cut_off, call.name) == (None, "", True, "weather")
    assert call.arguments.startswith('[{"name": "Tornat", "description": "')
    assert summary(read(api, *(bytes([byte]) for byte in data), asked=40)) == summary(whole)


def test_a_real_call_that_is_complete():
    reader = read("messages", (WIRE / "vllm-0.30.0" / "messages_call.http").read_bytes(), asked=40)
    assert summary(reader)[:3] == (None, "", [ToolCall("weather", '{ "city": "Oslo" }')]) and not reader.kept.cut_off


def test_a_chat_request_in_the_responses_api():
    assert PROTOCOLS["responses"].body(AGENT) == {
        "input": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "Look."},
                    {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"},
                ],
            },
            *({"type": "function_call", "call_id": key, "name": "find", "arguments": '{"q": "é"}'} for key in "12"),
            *({"type": "function_call_output", "call_id": key, "output": "found"} for key in "12"),
        ],
        "tools": [{"type": "function", "name": "find", "parameters": SCHEMA, "strict": False}],
        "tool_choice": {"type": "function", "name": "find"},
        "text": {"format": {"type": "json_schema", "name": "r", "schema": SCHEMA}},
        "max_output_tokens": 9,
        "stream": True,
    }


def test_a_chat_request_in_the_messages_api():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert PROTOCOLS["messages"].body(AGENT) == {
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Look."}, image]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": key, "name": "find", "input": {"q": "é"}} for key in "12"],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": key, "content": "found"} for key in "12"],
            },
        ],
        "tools": [{"name": "find", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "find"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 9,
        "stream": True,
    }


def test_retry_after_in_seconds_milliseconds_or_as_a_date():
    def wait(*headers):
        return read("chat", "\r\n".join(["HTTP/1.1 429 No", *headers, "", ""]).encode()).retry_after_s

    assert wait("Retry-After: 2") == 2
    assert wait("retry-after-ms: 1500", "Retry-After: 2") == wait("Retry-After: 2", "Retry-After-Ms: 1500") == 1.5
    assert 50 < wait(f"Retry-After: {formatdate(time.time() + 60, usegmt=True)}") <= 60
    assert {wait(), *(wait(f"Retry-After: {odd}") for odd in ("soon", "-1", "nan", "inf", ""))} == {None}
