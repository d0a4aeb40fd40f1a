"""A socket on every interface is opened only in a network namespace of the test's own."""

import os
import shutil
import subprocess
import sys

import pytest

from engines import catalog
from engines.launchers import launcher_for, loopback
from engines.launchers.docker.container import plan_container
from engines.spec import EngineError

# Starts an engine that opens a port as argv[1] says, and prints what the launcher makes of it.
HARNESS = """
import fcntl, socket, struct, sys
from pathlib import Path
from engines.server.health import wait_healthy
from engines.launchers.process.launcher import ProcessLauncher
from engines.spec import Adapter, Dialect, Engine, EngineError, Launch

with socket.socket() as control:
    fcntl.ioctl(control, 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # brings loopback up

def launch(engine, site):
    code = f"{sys.argv[1]}\\nimport http.server as h\\n"
    code += f"h.HTTPServer(('127.0.0.1', {site.port}), h.SimpleHTTPRequestHandler).serve_forever()"
    return Launch(commands=((site.python, "-c", code),), served_name="m")

adapter = Adapter(name="e", version="1", launch=launch, dialect=Dialect(health="/"), packages=("pytest",))
engine = Engine(name="e", label="e", model="m", settings={"venv": sys.argv[2]})
with ProcessLauncher(engine, adapter).start(Path("log")) as running:
    try:
        wait_healthy(running, 120)
        print("ready")
    except EngineError as error:
        print(error, Path("log").read_text())
"""
STORES = """
from torch.distributed import TCPStore, rendezvous
first = next(rendezvous("tcp://127.0.0.1:29500", 0, 1))[0]
shared = next(rendezvous("tcp://127.0.0.1:29500", 0, 1))[0]
any_port = TCPStore("localhost", 0, 1, True, use_libuv=False)
first.set("a", "1")
assert shared.get("a") == TCPStore("127.0.0.1", 29500).get("a") == b"1" and any_port.port
"""
EVERYWHERE = "import socket; held = socket.create_server(('0.0.0.0', 29500))"


@pytest.fixture
def start(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made here")
    (tmp_path / "bin").mkdir()
    # As in some packaged environments, its python is a script that replaces PYTHONPATH.
    (tmp_path / "bin" / "python").write_text(f"#!/bin/sh\nPYTHONPATH=/nowhere exec '{sys.executable}' \"$@\"\n")
    (tmp_path / "bin" / "python").chmod(0o755)

    def run(code, **env):
        command = [*isolated, sys.executable, "-c", HARNESS, code, str(tmp_path)]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    return run


def test_pytorchs_rendezvous_stores_stay_on_loopback(start):
    pytest.importorskip("torch")
    assert start(STORES) == "ready"


def test_an_engine_that_other_machines_could_reach_is_stopped(start):
    said = start(EVERYWHERE)
    assert "port 29500 of 0.0.0.0" in said and "--on docker" in said
    assert start(EVERYWHERE, HARNESS_OPEN_PORTS="1") == "ready"


def test_xllm_is_refused_on_this_machines_network(engine, monkeypatch):
    xllm = engine("xllm", device="cuda")
    assert launcher_for(xllm).availability().reason == loopback.EVERYWHERE
    with pytest.raises(EngineError, match="every interface"):
        plan_container(xllm, catalog.adapter_for(xllm), "image", 9000, published=False)
    assert not plan_container(xllm, catalog.adapter_for(xllm), "image", 9000).confined
    monkeypatch.setenv("HARNESS_OPEN_PORTS", "1")
    assert launcher_for(xllm).availability().reason != loopback.EVERYWHERE
