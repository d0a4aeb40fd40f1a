"""The server as users meet it: a process, and HTTP on loopback."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import openai
import psutil
import pytest
import requests
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

KEY = "a-key"
CONTEXT = 100_000
ENDLESS = {"prompt": "a", "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}
ENVIRONMENT = {
    **os.environ,
    "LLMENG_API_KEY": KEY,
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OMP_NUM_THREADS": "1",
}


def command(*flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return port, [
        sys.executable,
        "-P",
        "-m",
        "engines.llmeng",
        "--device",
        "cpu",
        "--port",
        str(port),
        *map(str, flags),
    ]


def eventually(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def serving(*flags, stderr=None):
    port, line = command("--served-name", "m", *flags)
    url, http = f"http://127.0.0.1:{port}", requests.Session()
    http.headers["Authorization"] = f"Bearer {KEY}"

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    def metrics():
        families = text_string_to_metric_families(requests.get(url + "/metrics").text)
        return {sample.name.removeprefix("llmeng:"): sample.value for family in families for sample in family.samples}

    def post(body, path="/v1/completions"):
        return http.post(url + path, json=body, stream=bool(body.get("stream")))

    with subprocess.Popen(line, env=ENVIRONMENT, stderr=stderr) as process, http:
        try:
            eventually(listening)
            (loop,) = psutil.Process(process.pid).children()
            client = openai.OpenAI(base_url=url + "/v1", api_key=KEY, max_retries=0)
            yield SimpleNamespace(
                url=url, port=port, http=http, post=post, metrics=metrics, client=client, process=process, loop=loop
            )
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("tiny")
    sizes = {"vocab_size": 257, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = {"model_type": "qwen3", "num_attention_heads": 2, "max_position_embeddings": CONTEXT, "eos_token_id": 256}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"num_key_value_heads": 2}))
    byte_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    with serving("--model", tiny_folder, "--dummy-weights", "--max-running", 32) as server:
        yield server


@pytest.fixture(scope="module")
def real(smollm2):
    with serving("--model", smollm2, "--max-context", 256) as server:
        yield server


def complete(server, **options):
    return server.client.completions.create(
        **{"model": "m", "prompt": "The capital of France is", "temperature": 0} | options
    )


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


def events(response):
    return [line.removeprefix(b"data: ") for line in response.iter_lines() if line]


def test_completion_and_stop_strings(real):
    reply = complete(real, max_tokens=8)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" Paris. Paris is the largest city in", "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (5, 8, 13)
    stopped = complete(real, stop=["is the", "never"])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (" Paris. Paris ", "stop")
    assert stopped.usage.completion_tokens == 5
    assert complete(real, stop="Paris", extra_body={"min_tokens": 1}).choices[0].text == " Paris. "


def test_chat_ends_by_itself_unless_told_otherwise(real):
    def chat(**options):
        messages = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
        return real.client.chat.completions.create(model="m", messages=messages, temperature=0, **options)

    whole = chat(logprobs=True, top_logprobs=2)
    (choice,), count = whole.choices, whole.usage.completion_tokens
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * count

    *tokens, last = chat(
        stream=True, stream_options={"include_usage": True}, max_tokens=count + 2, extra_body={"ignore_eos": True}
    )
    texts = [each.choices[0].delta.content for each in tokens]
    assert (len(texts), texts[count - 1], "".join(texts[:count])) == (count + 2, "", choice.message.content)
    assert (tokens[0].choices[0].delta.role, tokens[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.usage.completion_tokens, last.usage.prompt_tokens_details.cached_tokens) == (count + 2, 32)

    longer = chat(max_completion_tokens=count, logprobs=True, extra_body={"min_tokens": count}).choices[0]
    assert (longer.finish_reason, choice.logprobs.content[-1].token) == ("length", "<|im_end|>")
    assert longer.logprobs.content[-1].token != "<|im_end|>"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_a_batch_of_prompts(real, max_tokens):
    plain = complete(real, max_tokens=2, logprobs=1).choices[0].logprobs
    prompts = [[504, 3575, 282, 4649, 314, 7042, 30], [504]]
    reply = complete(real, prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens)
    first, second = (choice.logprobs for choice in reply.choices)
    assert reply.choices[0].text == "".join(first.tokens) == "The capital of France is Paris." + " Paris" * max_tokens
    assert first.token_logprobs[5:7] == pytest.approx(plain.token_logprobs, abs=1e-3)
    assert (first.token_logprobs[0], first.top_logprobs[0], first.text_offset[:3]) == (None, None, [0, 3, 11])
    assert (len(second.tokens), reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        1 + max_tokens,
        8,
        2 * max_tokens,
    )


def test_one_event_for_each_token(tiny):
    body = {"prompt": [1, 2], "max_tokens": 60, "seed": 1, "ignore_eos": True}
    *tokens, usage, done = events(tiny.post(body | {"stream": True, "stream_options": {"include_usage": True}}))
    texts = [json.loads(each)["choices"][0]["text"] for each in tokens]
    assert (len(texts), json.loads(usage)["usage"]["completion_tokens"], done) == (60, 60, b"[DONE]")
    assert "" in texts
    assert "".join(texts) == tiny.post(body).json()["choices"][0]["text"]


def test_sampling_settings(tiny):
    def texts(**options):
        reply = complete(tiny, **{"temperature": 1, "extra_body": {"ignore_eos": True}} | options)
        return [choice.text for choice in reply.choices]

    assert texts(seed=1) == texts(seed=1, n=2)[:1] != texts(seed=2)
    assert len({*texts(n=2, seed=1), *texts(), *texts()}) == 4
    assert texts(temperature=0) == texts(top_p=1e-9) == texts(extra_body={"top_k": 1, "ignore_eos": True})


def test_prefix_cache_its_metrics_and_its_reset(tiny):
    def cached():
        return complete(tiny, prompt=[7] * 40, max_tokens=1).usage.prompt_tokens_details.cached_tokens

    before = tiny.metrics()
    assert [cached(), cached()] == [0, 32]
    assert tiny.post({}, "/reset_prefix_cache").json() == {"success": True}
    assert cached() == 0
    grown = {name: value - before[name] for name, value in tiny.metrics().items() if name.endswith("_total")}
    cache = {"num_preemptions_total": 0, "prefix_cache_hits_total": 32, "prefix_cache_queries_total": 120}
    assert grown == cache | {"request_success_total": 3, "generation_tokens_total": 3}


def test_facts_and_the_key(tiny):
    (model,) = tiny.client.models.list()
    assert (model.id, model.max_model_len) == ("m", CONTEXT)
    settings = tiny.http.get(tiny.url + "/version").json()["settings"]
    assert (
        settings.items()
        >= {"dtype": "float32", "max_running": 32, "max_batch_tokens": 1024, "host": "127.0.0.1"}.items()
    )
    assert requests.get(tiny.url + "/health").status_code == 200
    for headers in ({}, {"Authorization": "Bearer é"}):
        for path in ("/v1/completions", "/reset_prefix_cache"):
            assert requests.post(tiny.url + path, headers=headers).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "invalid request"),
        (b"[" * 100_000, 400, "invalid request"),
        (b'{"prompt": "\\ud800"}', 400, "invalid request"),
        (b'{"prompt": "\xff"}', 400, "invalid request"),
        (b" " * (17 * 2**20), 413, "size"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": []}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt must be"),
        ({"prompt": [257]}, 400, "from 0 to 256"),
        ({"prompt": [-1]}, 400, "from 0 to 256"),
        ({"prompt": "a", "stop_token_ids": [2**40]}, 400, "from 0 to 256"),
        ({"prompt": "a", "max_tokens": CONTEXT}, 400, "maximum context length"),
        ({"prompt": "a" * CONTEXT}, 400, "maximum context length"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "max_tokens": 2, "min_tokens": 3}, 400, "min_tokens"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ({"prompt": "a", "presence_penalty": 3}, 400, "presence_penalty"),
        ({"prompt": "a", "logit_bias": {"257": 1}}, 400, "from 0 to 256"),
        ({"prompt": "a", "response_format": {"type": "json_schema"}}, 400, "needs json_schema.schema"),
        ({"prompt": "a", "response_format": with_schema({"type": "nothing"})}, 400, "enforced: Invalid type"),
        ({"prompt": "a", "response_format": with_schema({"type": "string", "pattern": "(?=a)"})}, 400, "look-ahead"),
        ({"prompt": "a", "response_format": with_schema({"$ref": "#"})}, 400, "no JSON fits it"),
        ({"prompt": "a", "response_format": with_schema({"$ref": "#/absent"})}, 400, "cannot be enforced"),
        ({"prompt": "a", "response_format": with_schema({"enum": ["a" * 2**17]})}, 400, "at most 131,072"),
        ({"prompt": "a", "max_token": 1}, 400, "unknown field"),
        ({"prompt": "a", "model": "other"}, 404, "not served"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(tiny, body, status, words):
    response = tiny.http.post(tiny.url + "/v1/completions", data=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert words in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", lambda: {"messages": [{"role": ""}] * 1_000_000}, "at most 200,000 strings"),
        ("chat/completions", lambda: {"messages": [{"role": ""}] * 10_001}, "length <= 10000"),
        ("completions", lambda: {"prompt": [[]] * 4_000_000}, "at most 200,000 strings"),
        ("completions", lambda: {"prompt": [1] * 2_600_000}, "2,500,000 values"),
        ("completions", lambda: {"prompt": [1] * 20_000, "n": 128}, "at most 2,097,152 tokens"),
        ("completions", lambda: {"prompt": [1] * 1000, "n": 128, "echo": True, "logprobs": 20}, "logprobs to echo"),
        ("completions", lambda: {"prompt": [1] * 14_000, "echo": True, "logprobs": 20, "stream": True}, "262,144"),
        (
            "completions",
            lambda: {"prompt": ["a"] * 2000, "response_format": with_schema({"title": "a" * 20_000})},
            "times its choices",
        ),
        ("completions", lambda: {"prompt": '\\"[{' * 250_000}, "maximum context length"),  # Text is not structure.
    ],
)
def test_a_huge_request_is_refused_by_its_limit(tiny, path, body, words):
    response = tiny.post(body(), f"/v1/{path}")
    assert response.status_code == 400
    assert words in response.json()["error"]["message"]


def test_only_requests_with_the_same_salt_share_a_prefix(tiny):
    def cached(**salt):
        usage = tiny.post({"prompt": "salted " * 5, "max_tokens": 1, **salt}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(cache_salt="a"), cached(cache_salt="b")] == [0, 0, 0]
    assert [cached(), cached(cache_salt="a")] == [32, 32]


def test_random_weights_still_write_what_a_schema_allows(tiny):
    sizes = {"type": "array", "items": {"type": "integer", "minimum": 1, "maximum": 9}, "minItems": 2, "maxItems": 3}
    properties = {"colour": {"enum": ["red", "grün"]}, "sizes": sizes}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    options = {"response_format": with_schema(schema), "ignore_eos": True, "min_tokens": 70}
    choices = complete(tiny, temperature=1, n=40, max_tokens=80, extra_body=options).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    replies = [json.loads(choice.text) for choice in choices]
    assert {reply["colour"] for reply in replies} == {"red", "grün"}
    assert all(2 <= len(reply["sizes"]) <= 3 and set(reply["sizes"]) <= set(range(1, 10)) for reply in replies)


def test_a_schemas_text_is_not_taken_for_the_end_token(real):
    (choice,) = complete(real, extra_body={"response_format": with_schema({"const": "<|im_end|>"})}).choices
    assert (choice.text, choice.finish_reason) == ('"<|im_end|>"', "stop")


def test_a_tool_choice_forces_a_call_that_fits_the_tool(real):
    unit = {"$defs": {"unit": {"enum": ["C", "F"]}}, "properties": {"unit": {"$ref": "#/$defs/unit"}}}
    parameters = {"type": "object", **unit, "required": ["unit"], "additionalProperties": False}
    functions = [{"name": "weather", "parameters": parameters}, {"name": "time"}]
    tools = [{"type": "function", "function": each} for each in functions]
    ask = partial(real.client.chat.completions.create, model="m", messages=[{"role": "user", "content": "Hot?"}])

    (choice,) = ask(tools=tools, tool_choice={"type": "function", "function": {"name": "weather"}}).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})
    (cut,) = ask(tools=tools[:1], tool_choice="required", stop="unit").choices
    assert (cut.finish_reason, cut.message.tool_calls[0].function.arguments) == ("stop", '{"')

    state, chunks = (
        ChatCompletionStreamState(),
        list(ask(tools=tools[:1], tool_choice="required", stream=True, temperature=0)),
    )
    for chunk in chunks:
        state.handle_chunk(chunk)
    (call, *_) = state.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments).keys()) == ("weather", {"unit"})
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 2
    assert ask(tools=tools, tool_choice="none", max_tokens=2).choices[0].message.content
    for choice, words in [("auto", "cannot read this model's own"), (tools[0], "among the request's tools")]:
        with pytest.raises(openai.BadRequestError, match=words):
            ask(tools=tools[1:], tool_choice=choice)


def test_reasoning_has_its_own_field_and_tools_and_schemas_follow_it(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text((tiny_folder / "config.json").read_text().replace("257", "258"))
    (folder / "chat_template.jinja").write_text("<think>{{ '</think>' if enable_thinking is false }}")
    with serving(
        "--model", folder, "--dummy-weights", "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"
    ) as server:
        options = {"messages": [{"role": "user"}], "seed": 1, "max_tokens": 400, "logit_bias": {257: 2}}
        ask = partial(server.client.chat.completions.create, model="m", **options)
        shaped = partial(ask, response_format=with_schema({"enum": ["a", "b"]}))

        reply = shaped()
        message = reply.choices[0].message
        assert message.content in ('"a"', '"b"')
        assert 0 < len(message.reasoning) < reply.usage.completion_tokens_details.reasoning_tokens
        deltas = [chunk.choices[0].delta for chunk in shaped(stream=True)]
        assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
        assert "".join(delta.content for delta in deltas) == message.content

        hidden, unreasoned = shaped(extra_body={"include_reasoning": False}), shaped(reasoning_effort="none")
        assert hidden.choices[0].message.to_dict() == {"role": "assistant", "content": message.content}
        assert (hidden.usage, unreasoned.usage.completion_tokens) == (reply.usage, 4)

        tool = {"type": "function", "function": {"name": "time"}}
        called = ask(tools=[tool], tool_choice=tool).choices[0].message
        assert (called.reasoning, called.tool_calls[0].function.arguments) == (message.reasoning, "{}")
        either = shaped(tools=[tool], logit_bias={257: 100, 27: -100})  # It may not write "<".
        assert either.choices[0].message.content in ('"a"', '"b"')


def test_neutral_values_pass_and_chat_needs_a_template(tiny):
    assert tiny.post({"prompt": "a", "presence_penalty": 0.0, "stop": None, "top_k": -1, "best_of": 1}).ok
    assert "no chat template" in tiny.post({"messages": [{"role": "user"}]}, "/v1/chat/completions").text


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_blocks(tiny, stream):
    body = json.dumps(ENDLESS | {"prompt": ["a"] * 16, "n": 128, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    clients = [socket.create_connection(("127.0.0.1", tiny.port)) for _ in range(8)]
    for client in clients:
        client.sendall(f"{head}\r\n\r\n{body}".encode())
    eventually(lambda: tiny.metrics()["num_requests_waiting"] == 8 * 2048 - 32)
    assert tiny.metrics()["kv_cache_usage_perc"] > 0
    assert tiny.post({"prompt": "a", "stream": stream}).status_code == 429
    assert tiny.post({}, "/reset_prefix_cache").json() == {"success": False}
    for client in clients:
        client.close()
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    eventually(lambda: not any(map(tiny.metrics().get, gauges)))


def test_many_connections_at_once_and_then_rest(tiny):
    async def burst():
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=dict(tiny.http.headers)
        ) as http:

            async def one():
                async with http.post(tiny.url + "/v1/completions", json=ENDLESS | {"max_tokens": 3}) as response:
                    return (await response.text()).count("data: ")

            return await asyncio.gather(*(one() for _ in range(700)))

    assert asyncio.run(burst()) == [4] * 700
    processes = (psutil.Process(tiny.process.pid), tiny.loop)
    eventually(lambda: all(process.cpu_percent(interval=0.3) == 0 for process in processes))


def test_sigterm_ends_streams_saves_the_trace_and_leaves_no_child(tiny_folder, tmp_path):
    with serving("--model", tiny_folder, "--dummy-weights", "--profile", tmp_path / "trace.json") as server:
        assert server.post({"prompt": "abc", "max_tokens": 2}).ok
        stream = server.post(ENDLESS)
        server.process.send_signal(signal.SIGTERM)
        assert b"the engine has stopped" in events(stream)[-1]
        assert server.process.wait() == 0
        assert not server.loop.is_running()
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert {"step: 1 sequences, 3 tokens", "aten::linear"} <= names


def test_a_separate_draft_changes_no_output_and_its_death_is_named(tiny, tiny_folder):
    flags = "--model", tiny_folder, "--dummy-weights", "--max-context", 64, "--speculative", f"ssd:3:{tiny_folder}"
    with serving(*flags, stderr=subprocess.PIPE) as server:
        for options in ({}, {"temperature": 1, "seed": 3}):
            assert (
                complete(server, max_tokens=30, **options).choices == complete(tiny, max_tokens=30, **options).choices
            )
        assert server.metrics()["ssd_queries_total"] > server.metrics()["ssd_hits_total"] > 3
        (draft,) = server.loop.children()
        draft.kill()
        assert server.process.wait() == 1
        assert b"the draft model's process was ended by signal 9" in server.process.stderr.read()


def test_a_dead_step_loop_fails_requests_and_the_server(tiny_folder):
    with serving("--model", tiny_folder, "--dummy-weights") as server, ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.post, ENDLESS | {"stream": False})
        eventually(lambda: server.metrics()["num_requests_running"])
        server.loop.kill()
        assert (waiting.result().status_code, server.process.wait()) == (503, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--policy", "lifo"], "invalid choice"),
        (["--max-running", "0"], "above 0"),
        (["--memory-fraction", "nan"], "--memory-fraction"),
        (["--model", "./missing"], "not a folder"),
        (["--model", "{gpt2}"], "'gpt2' is not supported"),
        (["--port", "{busy}"], "cannot listen"),
        ([], "--dummy-weights"),
    ],
)
def test_a_bad_start_is_one_line_and_status_2(tiny_folder, tmp_path, flags, words):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with socket.create_server(("127.0.0.1", 0)) as busy:
        _, line = command(
            "--model", tiny_folder, *(flag.format(gpt2=tmp_path, busy=busy.getsockname()[1]) for flag in flags)
        )
        result = subprocess.run(line, env=ENVIRONMENT, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr
