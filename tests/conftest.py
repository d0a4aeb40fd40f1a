"""Tests reach no Docker daemon but that of .ci/with-docker, and never pull an image."""

import os
import signal
import socket
import time
from contextlib import closing

import pytest

# A shell starts background jobs with SIGINT ignored, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # likewise under nohup; a handler is not inherited
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture(autouse=True)
def no_other_daemon(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", os.environ.get("HARNESS_TEST_DOCKER_HOST") or "unix:///dev/null/none.sock")
    for name in ("DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def secrets_of_its_own(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))
    monkeypatch.setattr("engines.redact._known", set())


@pytest.fixture
def daemon(monkeypatch):
    if not os.environ.get("HARNESS_TEST_DOCKER_HOST"):
        pytest.skip("needs a Docker daemon of the tests' own: run them under .ci/with-docker")
    sdk = pytest.importorskip("docker.client")
    monkeypatch.setattr(sdk.APIClient, "pull", lambda _, image, **options: pytest.fail(f"pulled {image}"))
    with closing(sdk.from_env(timeout=600)) as client:
        yield client


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def eventually():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)
        return value

    return wait
