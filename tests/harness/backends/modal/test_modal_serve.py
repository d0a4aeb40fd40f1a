"""`harness serve --on modal`. The stand-in cannot run a cluster, so there each side is tested against a played one."""

import pickle
import re
import socket
import sys
import textwrap
import types
from contextlib import contextmanager

import msgspec
import pytest
import requests

from engines.launchers import launcher_for
from engines.launchers.nodes import Node, as_node
from engines.spec import Engine, EngineError
from harness.backends.modal import serve
from harness.backends.modal.image import ENVIRONMENT, PYTHON
from harness.backends.modal.node import CONFIG_VARIABLE, READY, NodeConfig
from harness.backends.modal.placement import check_placement
from harness.errors import StoppedError

pytestmark = pytest.mark.usefixtures("standin")
ONE_NODE = check_placement("l4", 1, 1, 0)
TWO_NODES = check_placement("h200", 8, 2, 1)


def engine_of(name, command=None, **settings):
    return Engine(name=name, label=name, model="org/m", device="cuda", command=command, settings=settings)


@pytest.mark.docker
def test_one_node_is_served_behind_a_key_until_it_is_interrupted(daemon, standin, port, monkeypatch):
    monkeypatch.setattr(serve, "INTERFACE", "127.0.0.1")  # the stand-in's containers share this network
    engine = engine_of("command", f"{PYTHON} -P -m engines.sim --port {{port}} --reply hello", image="e:1")
    said, replies = [], []

    def say(line):
        said.append(line)
        if line.startswith("Its key is "):
            body = {"model": "m", "prompt": "hi", "max_tokens": 2, "stream": True}
            for key in ("wrong", line.split()[-1]):
                headers = {"Authorization": f"Bearer {key}"}
                replies.append(requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, headers=headers))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        serve.serve(engine, ONE_NODE, port, say)
    assert f"at https://127.0.0.1:{port}/v1" in said[-2]
    assert [reply.status_code for reply in replies] == [401, 200]
    assert replies[1].text.count("hello") == 2
    [sandbox] = standin.sandboxes
    assert [(each.port, each.unencrypted) for each in sandbox.spec.open_ports.ports] == [(port, False)]
    assert not sandbox.running()


@pytest.mark.docker
def test_an_engine_that_dies_ends_the_service(daemon, standin, port):
    engine, said = engine_of("command", "sh -c 'echo no kernel image; exit 9' {port}", image="e:1"), []
    with pytest.raises(StoppedError, match="stopped on Modal with status 9"):
        serve.serve(engine, ONE_NODE, port, said.append)
    assert "no kernel image" in said
    assert not standin.sandboxes[0].running()


def test_a_cluster_is_asked_for_and_its_news_is_shown(standin, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("MY_KEY", "open-sesame")
    news = [("url", "https://somewhere.test"), ("line", "[node 1] loading"), ("line", READY)]
    standin.queued, standin.returned = [pickle.dumps(item) for item in news], 7
    engine = msgspec.structs.replace(engine_of("llmeng", tensor_parallel=16), api_key_env="MY_KEY", model=str(tmp_path))
    said = []
    with pytest.raises(StoppedError, match="status 7"):
        serve.serve(engine, TWO_NODES, 8000, said.append)

    assert said[1] == "[node 1] loading" and "https://somewhere.test/v1" in said[2]
    assert "open-sesame" not in "".join(said)
    [request] = standin.functions
    function = request.function
    assert (function.module_name, function.function_name) == ("harness.backends.modal.cluster", "run_node")
    assert (function._experimental_group_size, function.resources.rdma, function.timeout_secs) == (2, True, 86400)
    assert (function.resources.gpu_config.gpu_type, function.resources.gpu_config.count) == ("H200", 8)
    order = msgspec.json.decode(standin.secrets[function.secret_ids[-1]][CONFIG_VARIABLE], type=NodeConfig)
    assert (order.key, order.engine.gpu_ids) == ("open-sesame", tuple(range(8)))
    assert len(standin.calls) == 1


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_starts_its_part_of_the_engine(rank, monkeypatch, tmp_path, port):
    """The Function's body, here in this process, with a `vllm` that prints how it was called."""
    import modal

    from harness.backends.modal.cluster import run_node

    fake = tmp_path / "venv" / "bin" / "vllm"
    fake.parent.mkdir(parents=True)
    (fake.parent / "python").write_text(f"#!/bin/sh\necho {tmp_path}\n")  # asked where its packages are
    (tmp_path / "vllm-0.36.0.dist-info").mkdir()
    script = f"""\
        #!/bin/sh
        echo "called with $* at $VLLM_HOST_IP, ${{PYTHONPATH:-no path}}, ${{{CONFIG_VARIABLE}:-no order}}"
        case $PATH in *{ENVIRONMENT}*) exit 6;; *) exit 5;; esac
    """
    fake.write_text(textwrap.dedent(script))
    for program in fake.parent.iterdir():
        program.chmod(0o755)
    engine = engine_of("vllm", tensor_parallel=16, venv=str(tmp_path / "venv"), args="--mine")
    order = NodeConfig(engine, "key", "127.0.0.1", port, str(tmp_path))
    monkeypatch.setenv(CONFIG_VARIABLE, msgspec.json.encode(order).decode())
    monkeypatch.setenv("PATH", f"{ENVIRONMENT}/bin:/usr/bin:/bin")
    monkeypatch.setenv("PYTHONPATH", "/pkg")
    addresses = ["127.0.0.1", "192.0.2.1"] if rank == 0 else ["192.0.2.1", "127.0.0.1"]  # only printed
    cluster = types.SimpleNamespace(container_rank=lambda: rank, container_ips=lambda family: addresses)
    monkeypatch.setattr(modal, "Cluster", types.SimpleNamespace(from_context=lambda: cluster))
    monkeypatch.setattr(modal, "forward", contextmanager(lambda _: (yield types.SimpleNamespace(url="https://x"))))
    news = []

    code = run_node(
        [sys.executable, "-P", "-m", "harness.backends.modal"], port, types.SimpleNamespace(put=news.append)
    )

    assert code == 5
    assert (("url", "https://x") in news) == (rank == 0)
    master = f"--master-addr {addresses[0]} --master-port 19500"
    flags = f"--nnodes 2 --node-rank {rank} {master}{' --headless' * rank} --mine"
    # The path holds only the engine's scratch folder, whose hook keeps its ports on loopback.
    assert any(re.search(rf"{flags} at 127.0.0.1, [^:]*/harness-\w+, no order$", text) for _, text in news), news


@pytest.mark.parametrize(
    ("name", "flags", "variable"),
    [
        ("sglang", "--dist-init-addr 192.0.2.1:19500", "SGLANG_HOST_IP=192.0.2.2 "),
        ("llmeng", "--master-addr 192.0.2.1 --master-port 19500", ""),
    ],
)
def test_a_node_is_told_where_the_first_one_is(name, flags, variable, monkeypatch):
    interfaces = {"lo": "127.0.0.1", "eth1": "192.0.2.2"}
    known = {name: [types.SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in interfaces.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: known)
    node = Node(rank=1, count=2, address="192.0.2.2", first="192.0.2.1")
    command = launcher_for(as_node(engine_of(name, tensor_parallel=16), node)).preview()
    assert command.endswith(f"--nnodes 2 --node-rank 1 {flags}")
    assert "GLOO_SOCKET_IFNAME=eth1 " in command and variable in command


@pytest.mark.parametrize(
    ("engine", "placement", "remedy"),
    [
        (engine_of("lmdeploy"), TWO_NODES, "NNODES=1"),
        (engine_of("vllm", tensor_parallel=8), TWO_NODES, "tensor_parallel=16"),
        (engine_of("vllm", tensor_parallel=8), check_placement("h100", 4, 2, 0), "N_GPU=8"),
        (engine_of("vllm", tensor_parallel=2), ONE_NODE, "Raise N_GPU"),
        (engine_of("minisgl"), ONE_NODE, "minisgl.image=NAME"),
    ],
)
def test_what_cannot_be_served_is_refused_first(engine, placement, remedy):
    with pytest.raises(EngineError, match=remedy):
        serve.serve(engine, placement, 8000, pytest.fail)
