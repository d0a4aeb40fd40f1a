"""The real routers, in front of simulated members."""

import json

import psutil
import pytest
import requests

from engines.deployment.choice import SGLANG_CHAT_FIELDS
from engines.launchers import launcher_for
from engines.server.flush import flush_cache
from engines.server.health import wait_healthy
from engines.server.metrics import read_metrics
from engines.spec import Engine, EngineError
from harness.job.members import check_routable, prove_members
from harness.job.probe import Route
from harness.loadgen.spec import Target
from workloads.request import PromptForm

ROUTERS = ("vllm-router", "sglang-router")
ADDED = {"echo": False, "no_stop_trim": False, "skip_special_tokens": True, "return_hidden_states": False}


def test_a_router_changes_no_work_and_cache_aware_finds_the_prefixes(harness):
    def entry(label, **settings):
        command = harness.sim_command(f"--prefix-cache --ttft-ms 1 --itl-ms 1 --log {label}.jsonl")
        return {"label": label, "command": command, "settings": settings}

    engines = [
        entry("turns", replicas=2),
        entry("aware", replicas=2, router="cache_aware", router_program="sglang-router"),
    ]
    load = "--data in_out_144_4:prefix=128:groups=3 --rate-type synchronous --requests 12 --warmup 0"
    harness.run(load, harness.suite(engines=engines, models="simulated"))
    turns, aware = (next(c for c in harness.cells if c["label"] == label) for label in ("turns", "aware"))
    assert turns["valid"] and aware["valid"]
    assert [cell["repeats"][0]["server"]["form"] for cell in (turns, aware)] == ["ids", "text"]
    in_effect = aware["repeats"][0]["server"]["effective_settings"]
    assert (in_effect["router"], in_effect["router_program"]) == ("cache_aware", "sglang-router")
    assert (turns["tokens"]["input"], turns["tokens"]["output"]) == (12 * 144, 12 * 4)
    assert (aware["tokens"]["input"], aware["tokens"]["output"]) == (12 * 144, 12 * 4)
    assert turns["repeats"][0]["members"] == [
        {"role": "replica", "requests": 6, "output_tokens": 24, "cached_tokens": 3 * 128}
    ] * 2  # fmt: skip
    assert sum(member["cached_tokens"] for member in aware["repeats"][0]["members"]) == 9 * 128
    for label in ("turns", "aware"):
        body = harness.bodies(f"{label}.jsonl")[-1]
        sent = {"model", "prompt", "max_tokens", "stream", "stream_options", "temperature", "ignore_eos"}
        assert {key: value for key, value in body.items() if key not in sent} == ADDED
        assert (body["temperature"], body["ignore_eos"]) == (0, True)
    assert "Each member" in (harness.folder / "results/results.html").read_text()


@pytest.mark.slow
def test_a_strict_tool_and_the_users_own_field_reach_the_members(harness):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": {"type": "object"}}}
    row = {"messages": [{"role": "user", "content": "Call it."}], "tools": [tool], "max_tokens": 4}
    (harness.folder / "rows.jsonl").write_text(json.dumps(row))
    load = "--data rows.jsonl --rate-type synchronous --requests 2 --warmup 0 --set replicas=2 --set body=priority=1"
    command = ("--command", harness.sim_command("--ttft-ms 1 --itl-ms 1 --log log.jsonl"))
    harness.run(load, *command)
    body = harness.bodies("log.jsonl")[-1]
    assert (body["tools"], body["priority"]) == ([tool], 1)

    refusal = " ".join(harness.run(f"{load} --set router=cache_aware", *command, status=2).split())
    assert "sglang-router drops priority" in refusal and "vllm-router drops strict" in refusal

    keyed = load.replace("--set body=priority=1", "--api-key-env KEY")  # unread, it would arrive without its key
    command = ("--command", harness.sim_command("--ttft-ms 1 --itl-ms 1 --api-key-env KEY --log keyed.jsonl"))
    harness.run(keyed, *command, env={"KEY": "k3y-of-the-test"})
    assert harness.bodies("keyed.jsonl")[-1]["tools"] == [tool]


def test_sglangs_router_passes_on_the_chat_fields_that_are_listed_for_it(harness):
    numbers = "temperature top_p top_k min_p seed frequency_penalty presence_penalty repetition_penalty n top_logprobs"
    fields = dict.fromkeys([*numbers.split(), "min_tokens"], 1)
    fields |= dict.fromkeys(("logprobs", "ignore_eos", "parallel_tool_calls"), True)
    fields |= {"logit_bias": {"1": 2}, "stop": ["x"], "stop_token_ids": [3], "regex": "a", "lora_path": "a"}
    fields |= {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"a": 1}, "reasoning_effort": "low"}
    fields |= {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}, "strict": True}}]}
    fields |= {"tool_choice": "auto", "response_format": {"type": "text"}}
    assert fields.keys() == SGLANG_CHAT_FIELDS
    command, settings = harness.sim_command(f"--log {harness.folder}/log.jsonl"), {"router": "round_robin"}
    settings |= {"router_program": "sglang-router"}
    engine = Engine(name="command", label="one", model="", command=command, settings=settings)
    with launcher_for(engine).start(harness.folder / "engine.log") as running:
        wait_healthy(running, 60)
        body = {"model": "m", "messages": [{"role": "user", "content": "a"}], "stream": True, "max_tokens": 2}
        reply = requests.post(f"{running.url}/v1/chat/completions", json=body | fields | {"priority": 1})
    assert reply.ok, reply.text
    [arrived] = harness.bodies("log.jsonl")
    assert {key: arrived.get(key) for key in fields} == fields and "priority" not in arrived


def test_one_member_can_be_routed_by_load(harness):
    settings = {"router": "least_loaded", "router_program": "vllm-router"}
    engine = Engine(name="command", label="one", model="", command=harness.sim_command(), settings=settings)
    with launcher_for(engine).start(harness.folder / "engine.log") as running:
        wait_healthy(running, 60)
        assert requests.post(f"{running.url}/v1/completions", json={"model": "m", "prompt": "a", "max_tokens": 1}).ok


def test_each_members_cache_is_flushed(harness):
    command = harness.sim_command("--prefix-cache --ttft-ms 1")
    engine = Engine(name="command", label="pair", model="", command=command, settings={"replicas": 2})
    with launcher_for(engine).start(harness.folder / "engine.log") as running:
        wait_healthy(running, 60)

        def cached():
            body = {"prompt": list(range(33)), "max_tokens": 1}
            replies = (requests.post(f"{member.url}/v1/completions", json=body) for member in running.members)
            return [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

        assert [cached(), cached(), flush_cache(running), cached()] == [[0, 0], [32, 32], True, [0, 0]]


def test_a_member_that_dies_invalidates_the_cell(harness):
    load = "--data in_out_16_4 --rate-type synchronous --requests 60 --set replicas=2"
    output = harness.run(load, "--command", harness.sim_command("--exit-after 20 --ttft-ms 1 --itl-ms 1"), status=1)
    [problem] = [each for each in harness.cells[0]["problems"] if each["code"] == "engine_died"]
    assert "Its replica" in problem["message"] and "status 3" in problem["message"]
    assert "exits after 20 requests" in output


def test_nothing_outlives_a_killed_run(harness):
    load = "--data in_out_16_64 --rate-type synchronous --duration 60 --set replicas=2"
    with harness.start(load, "--command", harness.sim_command()) as run:
        descendants = lambda: psutil.Process(run.pid).children(recursive=True)  # noqa: E731
        harness.wait_for(lambda: any("router" in each.name() for each in descendants()))
        started = descendants()
        run.kill()
    harness.wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))


@pytest.mark.parametrize("router", ROUTERS)
def test_a_router_tries_once_stays_on_loopback_and_passes_the_key_on(harness, router, monkeypatch):
    monkeypatch.setenv("KEY", "k3y-of-the-test")
    command = harness.sim_command(f"--api-key-env KEY --fault http-500 --log {harness.folder}/log.jsonl")
    settings = {"replicas": 2, "router_program": router, "router": "cache_aware"}
    headers = {"Authorization": "Bearer ${KEY}"}
    engine = Engine(name="command", label="pair", model="", command=command, settings=settings, headers=headers)
    with launcher_for(engine).start(harness.folder / "engine.log") as running:
        wait_healthy(running, 60)
        sockets = [each for pid in running.pids() for each in psutil.Process(pid).net_connections("tcp")]
        listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
        assert listening == ["127.0.0.1"] * 4

        body, key = {"model": "simulated", "prompt": "a b"}, {"Authorization": "Bearer k3y-of-the-test"}
        statuses = [
            requests.post(f"{running.url}/v1/completions", json=body, headers=key).status_code for _ in range(30)
        ]
        assert statuses == [500] * 30 and len(harness.bodies("log.jsonl")) == 30
        assert read_metrics(running)["running"] == 0

        route = Route(Target(url=running.url, model="simulated", headers=headers), PromptForm("text", 0), True)
        with pytest.raises(EngineError, match=r"pair \(replica 1\) generated nothing"):
            prove_members(running, route, None, lambda: False)
        if router == "vllm-router":
            with pytest.raises(EngineError, match="matches prefixes only in token ids"):
                check_routable(running, route)
