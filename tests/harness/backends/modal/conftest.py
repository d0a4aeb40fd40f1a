"""These tests reach only a stand-in for Modal, on loopback."""

import os
import socket
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def modal_service(tmp_path_factory):
    """One for the session, because the client connects once in a process."""
    state = tmp_path_factory.mktemp("modal")
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("MODAL_")]:
            patch.delenv(name)
        for name in ("MODAL_SERVER_URL", "MODAL_STREAMS_URL"):
            patch.setenv(name, f"http://127.0.0.1:{listener.getsockname()[1]}")
        patch.setenv("MODAL_CONFIG_PATH", str(state / "missing.toml"))
        patch.setenv("MODAL_TOKEN_ID", "stand-in")
        patch.setenv("MODAL_TOKEN_SECRET", "stand-in")
        pytest.importorskip("modal")
        pytest.importorskip("docker.client")
        from tests.harness.backends.modal.modal_standin import serving

        with serving(state, listener) as standin:
            yield standin


@pytest.fixture
def standin(modal_service, monkeypatch):
    for name in ("GPU_TYPE", "N_GPU", "NNODES", "RDMA"):
        monkeypatch.delenv(name, raising=False)
    yield modal_service
    modal_service.reset()


@pytest.fixture
def harness(tmp_path):
    """Starts the command line in the test's folder."""
    started = []

    def start(*arguments, python=sys.executable, **env):
        command = [python, "-P", "-m", "harness", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"COLUMNS": "300"} | env, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
