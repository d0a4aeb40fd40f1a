"""Real engines with real weights, found as users' are: see docs/engines.md. Each test skips if its engine is absent."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import requests

from engines.launchers import launcher_for
from engines.server.facts import server_facts
from engines.server.flush import flush_cache
from engines.server.health import wait_healthy
from engines.server.metrics import read_metrics
from engines.spec import Engine

pytestmark = [pytest.mark.peer, pytest.mark.timeout(1500)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "<|im_start|>user\nWhat is the capital of France? Answer in one word.<|im_end|>\n<|im_start|>assistant\n"
QUESTION_TOKENS = 21


def require(name, **settings):
    engine = Engine(name=name, label=name, model=MODEL, settings=settings, context=256)
    found = launcher_for(engine).availability()
    if found.reason:
        pytest.skip(f"{name}: {found.reason}. {found.remedy}")
    return engine


@contextmanager
def serving(engine, folder):
    with launcher_for(engine).start(folder / f"{engine.name}.log") as running:
        wait_healthy(running, 600)
        yield running


def complete(running, prompt, tokens, extra):
    """The text and the usage of one greedy, streamed reply."""
    body = {"model": running.served_name, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "stream": True}
    with requests.Session() as session:
        session.trust_env = False
        body |= {"stream_options": {"include_usage": True}, **extra}
        reply = session.post(f"{running.url}/v1/completions", json=body, timeout=300)
    assert reply.status_code == 200, reply.text
    events = [json.loads(line[5:]) for line in reply.content.splitlines() if line.startswith(b"data: {")]
    return "".join(choice["text"] for event in events for choice in event["choices"]), events[-1]["usage"]


@pytest.mark.parametrize("name", ["transformers", "llamacpp", "vllm", "sglang"])
@pytest.mark.slow
def test_a_real_engine_answers_and_can_be_held_to_a_length(name, tmp_path):
    gguf = os.environ.get("HARNESS_TEST_GGUF")  # MODEL, converted
    engine = require(name, **({"gguf": gguf} if name == "llamacpp" and gguf else {}))
    dialect = launcher_for(engine).dialect
    with serving(engine, tmp_path) as running:
        text, natural = complete(running, QUESTION, 24, dialect.body)
        _, forced = complete(running, QUESTION, 24, {**dialect.body, **dialect.ignore_eos})
        assert "Paris" in text
        assert natural["completion_tokens"] < 24
        assert (forced["prompt_tokens"], forced["completion_tokens"]) == (QUESTION_TOKENS, 24)
        assert flush_cache(running) == (dialect.flush is not None)
        assert ("running" in read_metrics(running)) == bool(dialect.metrics)


def test_threaded_engines_give_a_single_vllms_greedy_tokens(tmp_path, eventually):
    threaded, single = require("vllm-threaded", admit_per_step=2), require("vllm")
    topics = ("Rivers", "The moon", "Bread", "Chess", "Bees", "Glass", "Trains", "Salt")
    prompts = [f"{topic}: a short history. " * (1 + index) for index, topic in enumerate(topics)]

    def answers(running):
        with ThreadPoolExecutor(len(prompts)) as clients:
            replies = clients.map(lambda prompt: complete(running, prompt, 24, {"ignore_eos": True}), prompts)
            return [(text, usage["prompt_tokens"], usage["completion_tokens"]) for text, usage in replies]

    with serving(threaded, tmp_path) as running:
        together = answers(running)
        devices = server_facts(running).details["devices"]
        with requests.Session() as session:
            session.trust_env = False
            url = f"{running.url}/v1/completions"
            assert session.post(url, json={"prompt": [10**7]}).status_code == 400
            session.post(
                url, json={"prompt": "Go", "max_tokens": 5000, "ignore_eos": True, "stream": True}, stream=True
            ).close()
        eventually(lambda: flush_cache(running))  # which it refuses until that request is dropped
    assert all(device["requests"] > 0 for device in devices)
    assert sum(device["output_tokens"] for device in devices) == 24 * len(prompts)
    with serving(single, tmp_path) as running:
        assert together == answers(running)
