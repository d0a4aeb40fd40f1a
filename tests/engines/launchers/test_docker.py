"""Against a real daemon. Run under both modes of .ci/with-docker: only `netns` has a bridge and published ports."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import psutil
import pytest
import requests

from engines.launchers import launcher_for
from engines.launchers.docker import reaper
from engines.launchers.docker.launcher import DockerLauncher
from engines.launchers.spec import Exit
from engines.server.health import wait_healthy
from engines.spec import Adapter, Dialect, Engine, EngineError, Launch

pytestmark = pytest.mark.docker
IMAGE = "test-base:1"


@pytest.fixture(autouse=True)
def hub_cache(daemon, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_TOKEN", "token-of-the-hub")
    return tmp_path / "hub"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "logs" / "engine.log"


def containers_of(daemon, pid=None):
    owned = {"label": f"{reaper.OWNER_LABEL}={pid or os.getpid()}"}
    return daemon.containers.list(all=True, filters=owned, ignore_removed=True)


def engine_of(command, **fields):
    settings = {"image": IMAGE} | fields.pop("settings", {})
    return Engine(name="command", label="it", model="m", on="docker", command=command, settings=settings, **fields)


def python(source, **fields):
    return engine_of(shlex.join(["python3", "-c", textwrap.dedent(source), "{port}"]), **fields)


def adapter_of(make_launch, image=IMAGE):
    return Adapter(name="mine", version="1.0", launch=make_launch, image=image, dialect=Dialect(health="/"))


def web_server(engine, site):
    command = ("python3", "-m", "http.server", "--bind", site.host, "--directory", site.scratch, str(site.port))
    return Launch(commands=(command,), served_name="m", files={"config.yaml": "size: é"})


def test_an_engine_is_served_on_loopback_only_and_leaves_nothing_behind(daemon, log, port):
    engine = engine_of("unused {port}", settings={"image": None})
    with DockerLauncher(engine, adapter_of(web_server)).start(log, port=port) as running:
        wait_healthy(running, 120)
        assert requests.get(f"{running.url}/config.yaml").content.decode() == "size: é"
        listening = [each.laddr for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        assert {address.ip for address in listening if address.port == port} == {"127.0.0.1"}
        assert [psutil.Process(pid).cmdline()[:3] for pid in running.pids()] == [["python3", "-m", "http.server"]]
        assert running.exited() is None
        assert (running.version, running.details["image_digest"]) == ("1.0", daemon.images.get(IMAGE).id)
    assert "GET /config.yaml" in log.read_text()
    assert containers_of(daemon) == []
    socket.create_server(("127.0.0.1", port)).close()


def test_replicas_are_containers_behind_a_local_router(daemon, log):
    source = """
        import http.server, os, sys
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.rfile.read(int(self.headers.get("content-length", 0)))
                self.send_response(200), self.end_headers(), self.wfile.write(sys.argv[1].encode())
            do_POST = do_GET
        http.server.ThreadingHTTPServer((os.environ["BIND"], int(sys.argv[1])), Handler).serve_forever()
    """
    bridged = any(network.name == "bridge" for network in daemon.networks.list())
    engine = python(source, settings={"replicas": 2, "env": {"BIND": "0.0.0.0" if bridged else "127.0.0.1"}})
    with launcher_for(engine).start(log) as running:
        wait_healthy(running, 120)
        ports = {requests.post(f"{running.url}/v1/completions", json={"prompt": "a"}).text for _ in range(2)}
        assert ports == {member.url.rpartition(":")[2] for member in running.members}
        assert len(ports) == len(containers_of(daemon)) == 2
    assert containers_of(daemon) == []


def test_the_exit_code_and_the_log_are_kept_without_secrets(log):
    source = "import os, sys; print('key', os.environ['MY_KEY'], os.environ['HF_TOKEN']); sys.exit('no such kernel')"
    engine = python(source, settings={"env": {"MY_KEY": "open-sesame"}})
    with launcher_for(engine).start(log) as running, pytest.raises(EngineError, match="status 1 "):
        wait_healthy(running, 120)
    assert running.exited() == Exit(1)
    assert {"key *** ***", "no such kernel"} <= set(log.read_text().splitlines())
    assert "open-sesame" not in running.command and "token-of-the-hub" not in running.command


def test_running_out_of_memory_is_told_from_other_deaths(daemon, log, hub_cache, eventually):
    source = """
        import os, time
        while not os.path.exists("/hub/go"):
            time.sleep(0.05)
        hoard = b"x" * 2**28
    """
    with launcher_for(python(source)).start(log) as running:
        containers_of(daemon)[0].update(mem_limit="48m", memswap_limit="48m")
        (hub_cache / "go").touch()
        assert eventually(running.exited) == Exit(137, out_of_memory=True)


def test_shared_memory_limits_and_the_model_cache(log, hub_cache, eventually):
    source = """
        import os, resource, shutil
        facts = shutil.disk_usage("/dev/shm").total, resource.getrlimit(resource.RLIMIT_STACK)[0]
        print(*facts, file=open(os.environ["HF_HUB_CACHE"] + "/facts", "w"), flush=True)
    """
    with launcher_for(python(source)).start(log) as running:
        assert eventually(running.exited) == Exit(0)
    shared_memory, stack = map(int, (hub_cache / "facts").read_text().split())
    assert shared_memory == pytest.approx(psutil.virtual_memory().total / 2, rel=0.01)
    assert stack == running.details["ulimits"]["stack"] == 64 << 20


@pytest.mark.parametrize("linked", [False, True])
def test_a_model_folder_is_there_read_only(log, tmp_path, eventually, linked):
    model = tmp_path / "my model: 1"
    model.mkdir()
    (tmp_path / "blob").write_text("weights")
    (model / "file").symlink_to("../blob") if linked else (model / "file").write_text("weights")

    def reader(engine, site):
        return Launch(commands=(("sh", "-c", 'cat "$0/file"; echo x > "$0/file"', site.model),), served_name="m")

    engine = Engine(name="mine", label="mine", model=str(model), on="docker")
    with DockerLauncher(engine, adapter_of(reader)).start(log) as running:
        eventually(running.exited)
    assert "weights" in log.read_text() and "Read-only file system" in log.read_text()


def test_an_engine_of_several_processes_ends_with_the_first_to_end(log, eventually):
    def two(engine, site):
        return Launch(commands=(("sleep", "600"), ("sh", "-c", "echo '$(it) fell'; exit 3")), served_name="m")

    with DockerLauncher(engine_of(""), adapter_of(two)).start(log) as running:
        assert eventually(running.exited) == Exit(3)
    assert log.read_text() == "$(it) fell\n"


def test_an_images_own_entrypoint_and_command_are_replaced(daemon, log, eventually):
    container = daemon.containers.create(IMAGE, ["true"])
    image = container.commit(changes='ENTRYPOINT ["echo", "entrypoint"]\nCMD ["command"]')
    container.remove()
    with launcher_for(engine_of("sh -c 'echo ours $0' {port}", settings={"image": image.id})).start(log) as running:
        eventually(running.exited)
    with launcher_for(engine_of("PORT={port} echo", settings={"image": image.id})).start(log) as alone:
        eventually(alone.exited)
    image.remove()
    assert log.read_text() == f"ours {running.url.rpartition(':')[2]}\n\n"
    assert running.version is None


def test_a_container_that_cannot_start_is_explained_and_removed(daemon, log):
    with pytest.raises(EngineError, match="NVIDIA Container Toolkit"):
        launcher_for(python("", device="cuda", gpu_ids=(0,))).start(log).__enter__()
    assert containers_of(daemon) == []


def test_a_missing_program_is_named(log):
    engine = engine_of("no-such-server {port}")
    with launcher_for(engine).start(log) as running, pytest.raises(EngineError, match="status 127"):
        wait_healthy(running, 120)
    assert "no-such-server" in log.read_text()


def test_a_taken_port_is_refused(daemon, log, port):
    with socket.create_server(("127.0.0.1", port)), pytest.raises(EngineError, match="is taken"):
        launcher_for(python("")).start(log, port=port).__enter__()
    assert containers_of(daemon) == []


def test_a_server_on_the_containers_own_loopback_is_not_waited_for(daemon, log):
    if not daemon.networks.list(names=["bridge"]):
        pytest.skip("needs a daemon with a bridge: .ci/with-docker DIR netns")
    engine = engine_of("python3 -m http.server --bind 127.0.0.1 {port}")
    with launcher_for(engine).start(log) as running, pytest.raises(EngineError, match=r"listen on 0\.0\.0\.0"):
        wait_healthy(running, 120)


def test_a_container_that_someone_removes_counts_as_ended(daemon, log, eventually):
    with launcher_for(python("import time; time.sleep(600)")).start(log) as running:
        containers_of(daemon)[0].remove(force=True)
        assert eventually(running.exited) == Exit(None)


def test_our_own_image_is_never_pulled(log):
    engine = Engine(name="llmeng", label="llmeng", model="m", on="docker", settings={"image": "engine-harness:0"})
    assert "docker build -f docker/harness.Dockerfile" in launcher_for(engine).availability().remedy
    with pytest.raises(EngineError, match="has not been built"):
        launcher_for(engine).start(log).__enter__()
    assert launcher_for(python("")).availability().reason is None


@pytest.mark.parametrize("reaper_dies_too", [False, True])
def test_a_killed_harness_leaves_no_container(daemon, log, eventually, reaper_dies_too):
    source = """
        import pathlib, sys, time, msgspec
        from engines.launchers import launcher_for
        from engines.spec import Engine
        with launcher_for(msgspec.json.decode(sys.argv[1], type=Engine)).start(pathlib.Path(sys.argv[2])):
            print("up", flush=True)
            time.sleep(600)
    """
    sleeper = python("import time; time.sleep(600)")
    command = [sys.executable, "-c", textwrap.dedent(source), msgspec.json.encode(sleeper), log]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as harness:
        try:
            assert harness.stdout.readline() == b"up\n"
            with launcher_for(sleeper).start(log):
                assert len(containers_of(daemon, harness.pid)) == 1, "a living harness's container was removed"
            if reaper_dies_too:
                psutil.Process(harness.pid).children()[0].kill()
        finally:
            os.killpg(harness.pid, signal.SIGKILL)
    if reaper_dies_too:
        assert len(containers_of(daemon, harness.pid)) == 1
        with launcher_for(sleeper).start(log):
            pass
    eventually(lambda: not containers_of(daemon, harness.pid))


def test_the_threaded_image_holds_its_server(daemon):
    """On the small base image, so without vLLM: this shows only that the file builds and that the module is found."""
    root = Path(__file__).parents[3]
    image, _ = daemon.images.build(
        path=str(root), dockerfile="docker/threaded.Dockerfile", buildargs={"BASE": IMAGE}, forcerm=True
    )
    source = "import importlib.util; print(importlib.util.find_spec('engines.threaded.__main__').origin)"
    found = daemon.containers.run(image.id, ["-P", "-c", source], entrypoint="python3", remove=True)
    image.remove(force=True)
    assert found == b"/opt/engine-harness/engines/threaded/__main__.py\n"


def test_on_the_hosts_network_an_engines_python_is_kept_on_loopback(log):
    def launch(engine, site):
        code = "import sys; print('hooked', type(sys.meta_path[0]).__name__ == '_WhenImported')"
        return Launch(commands=(("python3", "-c", code),), served_name="m")

    engine = Engine(name="mine", label="it", model="org/m", on="docker")
    with DockerLauncher(engine, adapter_of(launch)).start(log) as running, pytest.raises(EngineError, match="exited"):
        wait_healthy(running, 60)
    assert f"hooked {'--network host' in running.command}" in log.read_text()
