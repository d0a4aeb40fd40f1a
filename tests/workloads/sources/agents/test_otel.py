import json

import pytest

from workloads.arrivals import at_replay_speed
from workloads.catalog import open_workload
from workloads.errors import WorkloadError
from workloads.parse import parse_data
from workloads.request import Load

TOOL = {"type": "function", "name": "sh", "parameters": {"type": "object"}}


def user(text):
    return {"role": "user", "content": text}


def span(name, start, end, messages, trace="t", **attributes):
    attributes = {"operation.name": "chat", "usage.output_tokens": 9} | attributes
    attributes |= {"input.messages": json.dumps(messages)} if messages else {}
    times = {f"{side}_time": f"2026-01-01T00:00:{at:06.3f}Z" for side, at in (("start", start), ("end", end))}
    return {
        "trace_id": trace,
        "span_id": name,
        **times,
        "attributes": {f"gen_ai.{k}": v for k, v in attributes.items()},
    }


def collected(each):
    typed = [
        {"key": key, "value": {"stringValue" if isinstance(value, str) else "intValue": str(value)}}
        for key, value in each["attributes"].items()
    ]
    times = {
        f"{s}TimeUnixNano": str(1767225600 * 10**9 + int(float(each[f"{s}_time"][-7:-1]) * 1e9))
        for s in ("start", "end")
    }
    spans = [{"traceId": each["trace_id"], "spanId": each["span_id"], **times, "attributes": typed}]
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": spans}]}]}


HISTORY = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
SPANS = [
    span("1", 0, 2, HISTORY[:1]),
    span("2", 2.5, 4.5, [user("x")]),
    span("3", 3, 5, [user("y")]),
    span("4", 6, 9, HISTORY),
    span("5", 7.25, 8, [user("z")], trace="other"),
]


def test_spans_become_sessions_in_every_form_of_export(write, sent, tokenizer):
    paths = [
        write("sdk.json", json.dumps({"spans": SPANS}, indent=2)),
        write("lines.jsonl", SPANS),
        write("collector.jsonl", list(map(collected, SPANS[::-1]))),
    ]
    workloads = [open_workload(parse_data(path), tokenizer, None) for path in paths]
    assert len({each.digest for each in workloads}) == 1
    assert (list(workloads[2].arrival_s), workloads[2].width, workloads[2].has_schemas) == ([0, 7.25], 2, False)
    requests = sent(paths[2])
    assert [(r.after, r.think_s) for r in requests] == [((), 0), ((0,), 0.5), ((0,), 0.5), ((1, 2), 1), ((), 0)]
    assert requests[3].prompt == HISTORY and {r.output_tokens for r in requests} == {9}
    faster = at_replay_speed(lambda index: requests, Load(rate_type="replay", replay_speed=2))
    assert faster(0)[3].think_s == 0.5


def test_the_warm_up_leaves_a_replays_prompts_new(write, sent):
    warm, measured = sent(write("s.jsonl", SPANS[:1]), 2, warmup=1, first_marked_pass=1)
    assert measured.prompt == HISTORY[:1] != warm.prompt and measured.shared_tokens == 0


def test_parts_instructions_and_tools_are_spelled_as_chat(write, sent):
    messages = [
        {"role": "user", "parts": [{"type": "text", "content": "List"}]},
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "sh", "arguments": {"line": "ls"}}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c", "response": {"files": 2}}]},
    ]
    more = {"system_instructions": '[{"type": "text", "content": "Code."}]', "tool.definitions": json.dumps([TOOL])}
    (request,) = sent(write("s.jsonl", [span("1", 0, 1, messages, **more, **{"request.max_tokens": 100})]))
    call = {"id": "c", "type": "function", "function": {"name": "sh", "arguments": '{"line": "ls"}'}}
    assert request.prompt == [
        *({"role": "system", "content": "Code."}, user("List")),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": '{"files": 2}', "tool_call_id": "c"},
    ]
    assert request.tools == [{"type": "function", "function": {"name": "sh", "parameters": {"type": "object"}}}]
    assert request.output_tokens == 100


def test_other_spans_are_counted_and_a_conversation_joins_its_traces(write, tokenizer):
    spans = [
        span("agent", 0, 9, HISTORY, **{"operation.name": "invoke_agent", "conversation.id": "k"}),
        span("outer", 0, 2, HISTORY),
        span("inner", 0, 2, HISTORY) | {"parent_span_id": "outer"},
        span("cut", 3, 4, None, **{"input.messages": '[{"role": "us'}),
        span("failed", 3, 4, HISTORY) | {"status": {"code": 2}},
        span("bare", 3, 4, None, **{"usage.input_tokens": 50}),
        span("next", 5, 6, HISTORY, trace="u", **{"conversation.id": "k"}),
    ]
    workload = open_workload(parse_data(write("s.jsonl", spans)), tokenizer, None)
    assert (workload.rows, workload.mean_turns) == (1, 2)
    assert workload.skipped == {
        "not a model call": 1,
        "another span records the same call": 1,
        "gen_ai.input.messages is cut short, or not JSON": 1,
        "the call failed in the trace": 1,
        "no messages were recorded": 1,
    }


def test_spans_without_messages_are_replayed_by_their_lengths(write, sent):
    requests = sent(write("s.jsonl", [span(n, n, n + 0.5, None, **{"usage.input_tokens": 50 * n}) for n in (1, 2)]))
    assert [(len(r.prompt), r.output_tokens, r.think_s) for r in requests] == [(50, 9, 0), (100, 9, 0.5)]
    assert requests[0].prompt[:3] != requests[1].prompt[:3]


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"start_time": "noon"}, "start_time must be an ISO 8601 time"), ({"end_time": 1}, "the span ends before")],
)
def test_a_wrong_span_is_refused_with_its_line(write, tokenizer, change, cause):
    text = f'{{"spans": [\n{json.dumps(SPANS[0])},\n{json.dumps(SPANS[1] | change)}]}}'
    with pytest.raises(WorkloadError, match=f"line 3: {cause}"):
        open_workload(parse_data(write("s.json", text)), tokenizer, None)


def test_a_column_of_spans_does_not_make_prompts_a_trace(write, sent):
    assert sent(write("p.jsonl", [{"text": "a b", "spans": [{"start": 0}]}]), kind="text")[0].prompt == "a b"
