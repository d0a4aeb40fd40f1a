import shlex
from itertools import pairwise

import pytest

from engines.launchers import launcher_for
from engines.launchers.spec import Running
from engines.server.metrics import metrics_of_members
from engines.spec import EngineError

SIM = "serve --port {port}"


@pytest.fixture
def launcher(engine, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def make(name, settings, gpus=8, **fields):
        where = {"device": "cuda", "gpu_ids": tuple(range(10, 10 + gpus))} if gpus else {}
        return launcher_for(engine(name, settings, **where | fields))

    return make


def lines(launcher):
    return [" ".join(word for command in member.launch.commands for word in command) for member in launcher.planned()]


def test_replicas_are_whole_servers_on_disjoint_gpus(launcher):
    four = launcher("vllm", {"replicas": 4, "tensor_parallel": 2, "args": "--mine"})
    *members, router = four.planned()
    assert four.gpus_needed() == 8
    assert [member.engine.gpu_ids for member in members] == [(10, 11), (12, 13), (14, 15), (16, 17)]
    assert len({member.port for member in (*members, router)}) == 5
    assert all(f"http://127.0.0.1:{member.port}" in router.launch.commands[0] for member in members)
    assert ["--mine" in line for line in lines(four)] == [True] * 4 + [False]
    assert "CUDA_VISIBLE_DEVICES=16,17 " in four.preview(installed=False)


def test_one_server_has_a_router_only_if_a_policy_is_named(launcher):
    assert len(launcher("vllm", {"replicas": 1, "prefill": 0, "decode": 0, "router_venv": "x"}).planned()) == 1
    assert len(launcher("vllm", {"router": "round_robin"}).planned()) == 2


def test_members_divide_what_they_share(launcher, monkeypatch):
    shared = launcher("vllm", {"replicas": 2, "colocate": True}, gpus=1)
    assert shared.gpus_needed() == 1
    assert [(m.engine.gpu_ids, m.launch.effective["memory_fraction"]) for m in shared.planned()[:2]] == [
        ((10,), 0.4)
    ] * 2
    of_what_is_free = launcher("sglang", {"replicas": 2, "colocate": True}, gpus=1).planned()[:2]
    assert [member.launch.effective["memory_fraction"] for member in of_what_is_free] == [0.4, 0.667]
    monkeypatch.setattr("engines.deployment.layout.cpu_threads", lambda engine: "8")
    assert "--threads 2 " in lines(launcher("llamacpp", {"replicas": 3, "gguf": "org/m"}, gpus=0))[0]


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_a_member_keeps_the_routers_idle_connections(launcher, name):
    alone, member = (launcher(name, {"replicas": count}).planned()[0].launch.env for count in (1, 2))
    assert [value for key, value in member.items() if "KEEP_ALIVE" in key and key not in alone] == ["3600"]


def test_each_replica_gets_a_container_and_the_router_none(launcher):
    preview = launcher("vllm", {"replicas": 2}, gpus=2, on="docker").preview(installed=False)
    first, second, router = preview.split(" &\n  ")
    assert "device=10" in first and "device=11" in second and "docker" not in router


@pytest.mark.parametrize(
    ("name", "settings", "fields", "router"),
    [
        ("vllm", {"router": "cache_aware"}, {"prompt_form": "text"}, "vllm_router"),
        ("llmeng", {"router": "cache_aware"}, {}, "vllm_router"),
        ("llmeng", {"router": "cache_aware"}, {"prompt_form": "text"}, "sglang_router"),
        ("sglang", {}, {}, "sglang_router"),
        ("sglang", {"router_program": "vllm-router"}, {}, "vllm_router"),
        ("sglang", {"body": {"priority": 1}}, {"prompt_form": "text"}, "sglang_router"),
        ("sglang", {"body": {"priority": 1}}, {"prompt_form": "chat"}, "vllm_router"),
        ("sglang", {}, {"api": "responses"}, "vllm_router"),
        ("sglang", {"headers": {"X-Priority": "1"}}, {}, "vllm_router"),
        ("sglang", {}, {"api_key_env": "KEY"}, "sglang_router"),
        ("vllm", {}, {"api_key_env": "KEY", "prompt_form": "chat", "has_strict_tools": True}, "sglang_router"),
        ("vllm", {"router": "cache_aware"}, {"prompt_form": "chat", "has_strict_tools": True}, "sglang_router"),
    ],
)
def test_the_router_is_the_engines_own_unless_that_would_change_the_work(launcher, name, settings, fields, router):
    assert f"-m {router}.launch_router" in lines(launcher(name, {"replicas": 2} | settings, **fields))[-1]


@pytest.mark.parametrize(
    ("name", "settings", "fields", "reason"),
    [
        ("llmeng", {"prefill": 1}, {}, "cannot split prefill from decode"),
        ("command", {"decode": 2}, {"command": SIM}, "cannot split prefill from decode"),
        ("sglang", {"prefill": 1}, {"gpus": 0}, "needs CUDA"),
        ("vllm", {"prefill": 1, "replicas": 2}, {}, "replicas as well as"),
        ("vllm", {"prefill": 1, "decode": 0}, {}, "only one of"),
        ("vllm", {"prefill": 1}, {"on": "docker"}, "one container to another"),
        ("vllm", {"prefill": 1, "router_program": "sglang-router"}, {}, "need vllm-router"),
        ("xllm", {"prefill": 1, "router": "cache_aware"}, {}, "takes round_robin"),
        ("vllm", {"replicas": 10**9}, {}, "the limit is 64"),
        ("vllm", {"replicas": 0}, {}, "at least 1"),
        ("vllm", {"replicas": 2, "router_venv": "/no/such"}, {}, "is not a folder"),
        ("minisgl", {"replicas": 2}, {}, "no route /health"),
        ("transformers", {"replicas": 2, "router": "cache_aware"}, {}, "fields that transformers rejects"),
        ("vllm", {"prefill": 1}, {"has_strict_tools": True}, "drops strict"),
        ("vllm", {"replicas": 2}, {"api": "messages", "api_key_env": "KEY"}, "drops the key"),
        ("sglang", {"prefill": 1, "headers": {"X-Priority": "1"}}, {}, "drops the header X-Priority"),
        ("sglang", {"prefill": 1, "body": {"priority": 1}}, {"prompt_form": "chat"}, "drops priority"),
        ("llamacpp", {"router": "cache_aware", "gguf": "org/m"}, {"prompt_form": "chat"}, "rejects top_k=0"),
        ("vllm", {"expert_parallel": 2, "tensor_parallel": 4}, {}, "must equal"),
        ("sglang", {"expert_parallel": 3, "tensor_parallel": 4}, {}, "must divide"),
        ("sglang", {"expert_parallel": 2}, {"model_is_dense": True}, "has no experts"),
        ("llmeng", {"pipeline_parallel": 2}, {}, "cannot honour pipeline_parallel=2"),
        ("vllm", {"args": "-pp 2"}, {}, "vllm.pipeline_parallel="),
    ],
)
def test_a_layout_that_cannot_work_is_refused(launcher, name, settings, fields, reason):
    with pytest.raises(EngineError, match=reason):
        launcher(name, settings, **fields).check()


@pytest.mark.parametrize(
    ("name", "settings", "gpus", "flags"),
    [
        ("vllm", {"expert_parallel": 4}, 4, "--tensor-parallel-size 4,--enable-expert-parallel"),
        ("vllm", {"expert_parallel": 4, "data_parallel": 4}, 4, "--tensor-parallel-size 1,--enable-expert-parallel"),
        ("vllm", {"pipeline_parallel": 2, "tensor_parallel": 2}, 4, "--pipeline-parallel-size 2"),
        ("sglang", {"expert_parallel": 2, "tensor_parallel": 4, "pipeline_parallel": 2}, 8, "--pp-size 2 --ep-size 2"),
        ("trtllm", {"expert_parallel": 2, "pipeline_parallel": 3}, 6, "--tp_size 2 --pp_size 3 --ep_size 2"),
        ("lmdeploy", {"expert_parallel": 8}, 8, "--tp 8 --ep 8"),
        ("xllm", {"expert_parallel": 2}, 2, "--nnodes 2,--ep_size 2"),
        ("llamacpp", {"pipeline_parallel": 2, "gguf": "org/m"}, 2, "--split-mode layer"),
    ],
)
def test_expert_and_pipeline_parallelism(launcher, name, settings, gpus, flags):
    one = launcher(name, settings)
    assert one.gpus_needed() == gpus
    assert all(part in lines(one)[0] for part in flags.split(","))


def test_vllms_halves_meet_through_nixl(launcher):
    split = launcher("vllm", {"prefill": 1, "decode": 2}, gpus=3)
    *members, _ = split.planned()
    assert ["kv_producer" in line for line in lines(split)[:3]] == [True, False, False]
    assert len({member.launch.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] for member in members}) == 3
    router = lines(split)[-1]
    assert router.count("--decode http") == 2 and f"--prefill http://127.0.0.1:{members[0].port}" in router


def test_sglangs_router_is_told_each_bootstrap_port(launcher):
    split = launcher("sglang", {"prefill": 2}, gpus=3)
    for member in split.planned()[:2]:
        words = member.launch.commands[0]
        bootstrap = words[words.index("--disaggregation-bootstrap-port") + 1]
        assert f"--prefill http://127.0.0.1:{member.port} {bootstrap}" in lines(split)[-1]


def test_xllms_halves_find_their_service_through_etcd(launcher):
    split = launcher("xllm", {"prefill": 1, "tensor_parallel": 8}, gpus=16)
    etcd, prefill, decode, service = lines(split)
    address = etcd.split("--listen-client-urls http://")[1].split()[0]
    assert all(f"--etcd_addr {address}" in line for line in (prefill, decode, service))
    words = shlex.split(f"{prefill} {decode}")
    ports = [value for flag, value in pairwise(words) if flag in ("--port", "--transfer_listen_port")]
    assert len(set(ports)) == 32


def test_a_splits_totals_count_each_request_once(engine):
    members = tuple(Running(engine=engine(role=role), url="", served_name="") for role in ("prefill", "decode"))
    split = Running(engine=engine(), url="", served_name="", members=members)
    prefill = {
        "requests": 7,
        "output_tokens": 7,
        "prefix_hit_tokens": 128,
        "running": 1,
        "kv_usage": 0.25,
        "waiting": 3,
    }
    decode = {"requests": 7, "output_tokens": 56, "prefix_hit_tokens": 2100, "running": 2, "kv_usage": 0.75}
    totals = {"requests": 7, "output_tokens": 56, "prefix_hit_tokens": 128, "running": 3, "kv_usage": 0.5}
    assert metrics_of_members(split, [prefill, decode]) == totals
