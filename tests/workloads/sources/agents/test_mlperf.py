import json
from pathlib import Path

import pytest

from workloads.catalog import open_workload
from workloads.errors import WorkloadError
from workloads.parse import parse_data
from workloads.sources.agents import token_rates

TOOLS = [{"type": "function", "function": {"name": "sh", "description": "Runs", "parameters": {"type": "object"}}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "sh", "arguments": '{"line": "ls"}'}}


def conversation(name, rounds=1, result="a b c"):
    rows = [{"role": "user", "content": f"Fix {name}", "system": "You code.", "tools": TOOLS, "delay_seconds": 9}]
    for _ in range(rounds):
        rows.append({"role": "assistant", "reasoning_content": "Look.", "tool_calls": [CALL]})
        rows.append({"role": "tool", "tool_results": [{"tool_call_id": "c1", "content": result}], "delay_seconds": 1.5})
    rows.append({"role": "assistant", "content": "Done."})
    return [{"conversation_id": name, "turn": turn, **row} for turn, row in enumerate(rows, 1)]


def opened(spec, tokenizer, context=None):
    return open_workload(parse_data(spec), tokenizer, context)


def test_each_reply_is_a_request_with_the_recorded_history(write, sent):
    path = write("log.jsonl", conversation("x"))
    first, second = sent(path)
    assert second.prompt == [
        {"role": "system", "content": "You code."},
        {"role": "user", "content": "Fix x"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Look."},
        {"role": "tool", "content": "a b c", "tool_call_id": "c1"},
    ]
    assert first.prompt == second.prompt[:2] and first.tools == second.tools == TOOLS
    assert [(r.after, r.think_s, r.output_tokens) for r in (first, second)] == [((), 0, 256), ((0,), 1.5, 256)]
    assert first.shared_tokens == 0 and second.shared_tokens == first.likely_tokens
    assert [(r.think_s, r.output_tokens) for r in sent(f"{path}:max_think=0.25:max_output=9")] == [(0, 9), (0.25, 9)]


def test_sessions_share_their_tools_and_system_prompt_only_within_a_pass(write, sent):
    requests = sent(write("log.jsonl", conversation("x", 0) + conversation("y", 0)), 3, first_marked_pass=1)
    assert [r.marked for r in requests] == [False, False, True] and requests[2].tools == TOOLS
    assert requests[0].shared_tokens == requests[2].shared_tokens == 0
    assert 0.9 < requests[1].shared_tokens / requests[1].likely_tokens < 1
    assert requests[2].prompt[0]["content"].endswith("\nYou code.")


def test_tools_that_a_template_puts_first_take_the_marker(write, sent, tokenizer):
    own = write("tokenizer.json", Path(tokenizer).read_bytes())
    write("chat_template.jinja", "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}")
    row = {"messages": [{"role": "user", "content": "a"}], "tools": TOOLS}
    for path in (write("log.jsonl", conversation("x", 0)), write("rows.jsonl", [row])):
        plain, marked = sent(path, 2, tokenizer=own, first_marked_pass=1)
        mark = marked.prompt[0]["content"].partition("\n")[0]
        assert plain.tools == TOOLS and marked.tools[0]["function"]["description"] == f"{mark}\nRuns"


def test_the_order_of_the_rows_and_the_files_form_change_nothing(write, tokenizer):
    x, y = conversation("x"), conversation("y")
    mixed = [row for pair in zip(x[::-1], y, strict=True) for row in pair]
    paths = write("a.jsonl", x + y), write("b.json", json.dumps(mixed, indent=2).encode("utf-16"))
    assert len({opened(path, tokenizer).digest for path in paths}) == 1


def test_calls_that_cannot_be_sent_are_counted(write, tokenizer):
    image = conversation("i", 2)
    image[2]["tool_results"][0]["content"] = [{"type": "image_url", "image_url": {"url": "x"}}]
    rows = [*conversation("long", 2, "word " * 2000), *image, *conversation("open")[:-1], *conversation("late")[1:]]
    workload = opened(write("log.jsonl", rows), tokenizer, 1000)
    assert workload.longest <= 1000 and workload.skipped == {
        "longer than the context": 2,
        "not a text prompt": 2,
        "no reply follows": 1,
        "a reply to no message": 1,
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"turn": 2}, "turn 2 of this conversation is on line 2 too"),
        ({"turn": None}, "the row has no turn"),
        ({"delay_seconds": "soon"}, "delay_seconds must be a number"),
        ({"tool_results": ["ok"]}, "tool_results must list objects"),
    ],
)
def test_a_wrong_row_is_refused_with_its_line(write, tokenizer, change, cause):
    rows = conversation("x")
    rows[2] |= change
    with pytest.raises(WorkloadError, match=f"line 3: {cause}"):
        opened(write("log.jsonl", rows), tokenizer)


def test_a_large_log_is_sized_from_a_sample_and_stored_once(write, tokenizer, monkeypatch):
    path = write("log.jsonl", conversation("x", 300, "the quick brown fox " * 20))
    whole = opened(path, tokenizer)
    monkeypatch.setattr(token_rates, "SAMPLED_BYTES", 16_000)
    assert whole.mean_input != opened(path, tokenizer).mean_input == pytest.approx(whole.mean_input, rel=0.05)
    assert sum(len(part) for _, part in whole.source.log.parts) < Path(path).stat().st_size
