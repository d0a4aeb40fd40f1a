import json
import random

import pytest

from workloads.catalog import open_workload
from workloads.describe import describe
from workloads.errors import WorkloadError
from workloads.parse import parse_data
from workloads.request import PromptForm, Selection
from workloads.sources import prompt_tokens
from workloads.sources.prompt_tokens import RowCounter
from workloads.tokenizer.overhead import expected_overhead
from workloads.workload import session_source

ROWS = [("Why is the sky blue?", 20), ('Say "café", then; stop.\nNow.', 1200)]
RECORDS = [{"prompt": prompt, "max_tokens": count} for prompt, count in ROWS]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def sharegpt(*texts, first=0):
    return {"conversations": [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts, first)]}


def test_prompts_are_counted_as_the_server_will(any_tokenizer, write, sent, server_ids):
    path = write("p.jsonl", [*RECORDS, {"prompt": " a <s> and <|im_end|> inside\n"}])
    as_ids, as_text = (sent(path, kind=kind, tokenizer=any_tokenizer) for kind in ("ids", "text"))
    assert [r.prompt for r in as_ids] == [server_ids(any_tokenizer, r.prompt) for r in as_text]
    assert [r.input_tokens for r in as_ids] == [r.input_tokens for r in as_text] == [len(r.prompt) for r in as_ids]
    turns = sent(write("c.jsonl", [sharegpt("Hi ", "\nHello.", "Why?", "So.", "Bye")]), tokenizer=any_tokenizer)
    assert [r.input_tokens for r in turns] == [len(server_ids(any_tokenizer, r.prompt)) for r in turns]


def test_the_output_length_comes_from_the_row_then_from_the_option(write, sent, tokenizer, server_ids):
    reply = "a reference reply"
    rows = [{"prompt": "a", "max_tokens": 9, "answer": reply}, {"prompt": "b", "answer": reply}, {"prompt": "c"}]
    path, length = write("p.jsonl", rows), len(server_ids(tokenizer, reply))
    assert [r.output_tokens for r in sent(path)] == [9, length, 256]
    assert [r.output_tokens for r in sent(f"{path}:output=3")] == [9, length, 3]
    assert [r.output_tokens for r in sent(f"{path}:max_output=2")] == [2, 2, 2]


def test_columns_can_be_named(write, sent):
    path = write("p.csv", "Ticket Body,text,Words\nHelp me,other,5\nMore,other,6\n")
    requests = sent(f"{path}:column=ticket body:output_column=words:rows=1", kind="text")
    assert [(request.prompt, request.output_tokens) for request in requests] == [("Help me", 5)]


def test_an_instruction_keeps_its_input_and_a_prompt_its_system_message(write, sent):
    alpaca = write("a.jsonl", [{"instruction": "Sum up.", "input": "Text."}, {"instruction": "Go.", "input": ""}])
    assert [request.prompt for request in sent(alpaca, kind="text")] == ["Sum up.\n\nText.", "Go."]
    requests = sent(write("s.csv", "system,question\n,One?\nBe brief.,Two?\n"))
    assert [r.prompt for r in requests] == [[user("One?")], [{"role": "system", "content": "Be brief."}, user("Two?")]]
    assert all(request.input_tokens for request in requests)


def test_messages_are_one_request_and_a_conversation_is_sent_turn_by_turn(write, sent):
    history = [user("a"), assistant("b"), user("c")]
    messages = write("m.jsonl", [{"messages": [*history, assistant("???")]}])
    assert [(r.prompt, r.output_tokens) for r in sent(messages)] == [(history, 3)]
    conversation = write("c.jsonl", [sharegpt("a", "b", "c", "???")])
    assert [(r.prompt, r.output_tokens, r.think_s) for r in sent(f"{conversation}:think=2")] == [
        (history[:1], 1, 0),
        (history, 3, 2),
    ]
    assert sent(f"{messages}:turns=9") == sent(conversation)
    assert len(sent(f"{conversation}:turns=1")) == 1


def test_unusable_rows_are_counted_by_reason(write, tokenizer):
    rows = [
        sharegpt("fine", "ok"),
        {},
        sharegpt(),
        sharegpt(" ", "ok"),
        sharegpt("I start", "ok", first=1),
        sharegpt("?" * 500, "ok"),
        sharegpt("half \ud83d", "ok"),
        {"conversations": [user("a"), user("b")]},
        {"conversations": [{"from": "narrator", "value": "a"}]},
        {"messages": [user([{"type": "input_audio", "input_audio": {"data": ""}}])]},
        {"url": "/v1/embeddings", "body": {"input": "a"}},
        {"messages": [user("a")], "tools": [{"type": "function"}]},
        {"messages": [user("a")], "max_tokens": 0},
    ]
    workload = open_workload(parse_data(write("p.jsonl", rows)), tokenizer, 400)
    assert workload.rows == 1
    assert workload.skipped == {
        "empty": 1,
        "no turns": 1,
        "empty prompt": 1,
        "the first turn is not the user's": 1,
        "longer than the context": 1,
        "not valid Unicode text": 1,
        "turns do not alternate": 1,
        "a message has an unknown role": 1,
        "not a text prompt": 2,
        "a tool is not a named function": 1,
        "no output tokens": 1,
    }
    assert "skipped 2: not a text prompt" in describe(workload, Selection(1, "a"), 1)


def test_messages_that_the_template_refuses_are_skipped(write, tokenizer_files):
    path = write("p.csv", "system,prompt\nBe brief.,One\n,Two\n")
    assert open_workload(parse_data(path), tokenizer_files["llama_2"], None).skipped == {
        "refused by the chat template": 1
    }


@pytest.mark.parametrize("first_row", [0, 137, 299])
def test_planned_hits_are_those_of_a_cache_that_starts_cold(first_row, write, sent, cache_hits):
    generator = random.Random(0)
    openings = ["", "? ! " * 30, "? ! " * 30 + "# " * 700]
    rows = [
        generator.choice(openings) + "".join(generator.choices("123", k=generator.randint(1, 6))) for _ in range(300)
    ]
    requests = sent(write("p.txt", "\n".join(rows)) + ":order=spread", 620, first_row=first_row, first_marked_pass=1)
    assert [request.shared_tokens for request in requests] == cache_hits(request.prompt for request in requests)


def test_conversations_plan_their_history_and_what_rows_share(write, sent, cache_hits, server_ids, tokenizer):
    rows = [sharegpt("Hi", "Hello", "1?", "x"), sharegpt("Hi", "Hello", "2?", "y"), sharegpt("Other", "z", "3?", "z")]
    requests = sent(write("c.jsonl", rows), 8, first_marked_pass=1)
    hits = cache_hits(server_ids(tokenizer, r.prompt) for r in requests)
    template = hits[6]  # a later pass opens with no hit but the template's own first tokens
    assert template <= expected_overhead(tokenizer, "chat")
    assert [r.shared_tokens or template for r in requests[1:]] == hits[1:]


def test_without_a_tokenizer_prompts_go_as_text_and_the_server_counts(write, sent):
    path = write("p.jsonl", RECORDS)
    assert [(r.prompt, r.output_tokens, r.input_tokens) for r in sent(path, tokenizer=None)] == [
        (*row, None) for row in ROWS
    ]
    assert sent(write("c.jsonl", [sharegpt("a", "b")]), tokenizer=None)[0].input_tokens is None
    with pytest.raises(WorkloadError, match="cannot be sent as ids"):
        session_source(open_workload(parse_data(path), None, None), PromptForm("ids"), Selection(1, "a"))


def test_reading_a_large_file_reports_progress(write, tokenizer):
    path = write("p.txt", "".join(f"{number} {'long ' * 100}\n" for number in range(1000)))
    progress = []
    workload = open_workload(parse_data(path), tokenizer, None, progress=progress.append)
    assert progress == [1000]
    assert session_source(workload, PromptForm("text"), Selection(1, "a"))(0)[0].prompt.startswith("0 long")


@pytest.mark.parametrize("count", [1, 2, 16, 100, 210, 1001])
def test_any_few_requests_represent_a_sorted_file_and_a_pass_sends_every_row(count, write):
    workload = open_workload(parse_data(write("p.txt", "".join(f"r{row}\n" for row in range(count)))), None, None)
    source = session_source(workload, PromptForm("text"), Selection(1, "a"))
    rows = [int(source(index)[0].prompt[1:]) for index in range(count)]
    assert sorted(rows) == list(range(count))
    for start in range(count - 9):
        assert sum(rows[start : start + 10]) / 10 == pytest.approx((count - 1) / 2, abs=0.1 * count)


def test_a_text_far_beyond_the_context_is_not_tokenized_whole(write, tokenizer, monkeypatch):
    huge, finish = "one two " * 100_000, RowCounter._finish

    def only_short_texts(counter, batch, texts):
        assert max(map(len, texts)) < 1000
        return finish(counter, batch, texts)

    monkeypatch.setattr(RowCounter, "_finish", only_short_texts)
    path = write("p.jsonl", [{"prompt": huge}, sharegpt("a", huge, "b"), {"prompt": "a", "answer": huge}])
    workload = open_workload(parse_data(f"{path}:max_output=7"), tokenizer, 400)
    assert (workload.rows, workload.mean_output, workload.skipped) == (1, 7, {"longer than the context": 2})


def test_a_huge_row_is_skipped_even_if_no_context_is_known(write):
    path = write("huge.txt", "Why is the sky blue?\n" + "one two " * 2**20)
    workload = open_workload(parse_data(str(path)), None, None)
    assert (workload.rows, workload.skipped) == (1, {"longer than the context": 1})


def test_a_long_conversation_is_counted_by_what_each_turn_adds(write, sent, monkeypatch):
    turns = [{"role": ("user", "assistant")[n % 2], "content": f" word {n}" * (n % 5 + 1)} for n in range(60)]
    path = write("long.jsonl", [{"conversations": [{"role": "system", "content": "Be brief."}, *turns]}])
    rendered = []
    render = prompt_tokens.chat_template
    monkeypatch.setattr(
        prompt_tokens,
        "chat_template",
        lambda name: lambda messages: rendered.extend(messages) or render(name)(messages),
    )
    by_steps, steps_cost = sent(path), len(rendered)
    monkeypatch.setattr(prompt_tokens, "WHOLE_TURNS", 100)
    assert by_steps == sent(path) and by_steps[-1].input_tokens
    assert steps_cost < 5 * len(turns) < (len(rendered) - steps_cost) / 3


def test_tools_schemas_calls_and_results_are_sent_as_the_row_has_them(write, sent):
    tools = [{"type": "function", "function": {"name": "sh", "strict": True, "parameters": {"type": "object"}}}]
    call = {"id": "c", "type": "function", "function": {"name": "sh", "arguments": "{}"}}
    step = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        user("ok") | {"role": "tool", "tool_call_id": "c"},
    ]
    fields = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "sh"}}}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    rows = [
        {"messages": [user("a"), *step * 10], **fields, "max_tokens": 7},
        {"prompt": "b", "response_format": json.dumps(schema), "answer": "42"},
        {"prompt": "c", "response_format": "markdown", "tool_choice": "auto"},
    ]
    path = write("p.jsonl", rows)
    agent, structured, plain = sent(path)
    assert (agent.prompt, agent.chat_fields, agent.output_tokens) == (rows[0]["messages"], fields, 7)
    assert (structured.prompt, structured.chat_fields) == ([user("b")], {"response_format": schema})
    assert (structured.output_tokens, structured.input_tokens, plain.chat_fields) == (256, None, {})
    assert [len(r.prompt) for r in sent(f"{path}:turns=20:rows=1")] == list(range(1, 22, 2))


def test_a_choice_of_none_and_a_schemas_large_numbers_are_kept(write, sent):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"maximum": 10**30}}}]
    (request,) = sent(write("p.jsonl", [{"prompt": "a", "tools": json.dumps(tools), "tool_choice": "none"}]))
    assert request.chat_fields == {"tools": tools, "tool_choice": "none"}
    with pytest.raises(WorkloadError, match="line 1: tools is nested deeper"):
        sent(write("p.jsonl", [{"prompt": "a", "tools": "[" * 500 + "]" * 500}]))


def test_prompts_with_the_columns_of_an_agents_log_stay_prompts(write, sent):
    row = {"text": "a b", "conversation_id": 1, "role": "user", "attributes": {}, "start_time": 0}
    assert sent(write("p.jsonl", [row]), kind="text")[0].prompt == "a b"


def test_a_history_with_calls_is_an_agents_even_without_tools(write, sent):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": {"a": "b" * 2000}}}
    calling = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    messages = [user("a"), calling, {"role": "tool", "tool_call_id": "c", "content": "1"}, calling]
    (request,) = sent(write("p.jsonl", [{"messages": messages}]))
    recorded = request.prompt[1]
    assert (recorded["content"], recorded["reasoning_content"], "reasoning" in recorded) == (None, "Hm.", False)
    assert json.loads(recorded["tool_calls"][0]["function"]["arguments"]) == call["function"]["arguments"]
    assert request.output_tokens > 256  # from the last call, not the default
