import os
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from engines.launchers import launcher_for
from engines.launchers.resources import is_free
from engines.server.health import wait_healthy
from engines.spec import EngineError

# Leaves an orphan in a session of its own that ignores SIGTERM, and writes both ids to the file in argv[1].
ESCAPE = """
import os, signal, sys, time
first = os.getpid()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open(sys.argv[1], "w").write(f"{first} {os.getpid()}")
        time.sleep(120)
    os._exit(0)
time.sleep(120)
"""
HARNESS = """
import os, sys, time
from pathlib import Path
from engines.launchers import launcher_for
from engines.spec import Engine
with launcher_for(Engine(name="command", label="c", model="", command=sys.argv[1])).start(Path(sys.argv[2])):
    time.sleep(120)
"""


def python(code, *args):
    return f"{shlex.join([sys.executable, '-c', code, *map(str, args)])} {{port}}"


@pytest.fixture
def escaped(tmp_path, eventually):
    """A command that tries to outlive its launcher, and a function that waits for its process ids."""
    file = tmp_path / "pids"

    def pids():
        eventually(lambda: file.exists() and file.read_text())
        return [int(pid) for pid in file.read_text().split()]

    return python(ESCAPE, file), pids


def test_nothing_outlives_the_launch(engine, escaped, alive, tmp_path):
    command, wait_for_pids = escaped
    with launcher_for(engine("command", command=command)).start(tmp_path / "log") as running:
        pids = wait_for_pids()
        assert set(pids) <= running.pids()
        assert running.exited() is None
    assert not any(map(alive, pids))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_harness(kill, escaped, alive, eventually, tmp_path):
    command, wait_for_pids = escaped
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", HARNESS, command, tmp_path / "log"], process_group=0, env=env
    ) as harness:
        try:
            pids = wait_for_pids()
        finally:
            kill(harness.pid, signal.SIGKILL)
    eventually(lambda: not any(map(alive, pids)))
    eventually(lambda: not list(tmp_path.glob("harness-*")))


def test_nothing_outlives_a_killed_guard(engine, escaped, alive, eventually, tmp_path):
    command, wait_for_pids = escaped
    with launcher_for(engine("command", command=command)).start(tmp_path / "log") as running:
        pids = wait_for_pids()
        running.pids()
        psutil.Process(pids[0]).parent().kill()
        eventually(running.exited)
    assert not any(map(alive, pids))


def test_an_early_exit_is_reported_with_its_status_and_cause(engine, tmp_path):
    asked = engine("command", command=python("print('CUDA out of memory'); raise SystemExit(7)"))
    with (
        launcher_for(asked).start(tmp_path / "log") as running,
        pytest.raises(EngineError, match=r"status 7.*ran out of memory"),
    ):
        wait_healthy(running, 60)
    assert (running.exited().code, running.exited().out_of_memory) == (7, True)


def test_a_missing_program_is_named(engine, tmp_path):
    with pytest.raises(EngineError, match="no-such-program: No such file"), ExitStack() as stack:
        stack.enter_context(launcher_for(engine("command", command="no-such-program {port}")).start(tmp_path / "log"))


def test_a_taken_port_is_refused_and_its_owner_left_alone(engine, tmp_path):
    asked = engine("command", command=python("import time; time.sleep(120)"))
    with socket.create_server(("127.0.0.1", 0)) as stranger, ExitStack() as stack:
        with pytest.raises(EngineError, match="is taken"):
            stack.enter_context(launcher_for(asked).start(tmp_path / "log", port=stranger.getsockname()[1]))
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


def test_a_stranger_that_takes_the_port_during_the_start_gets_no_request(engine, tmp_path):
    asked = engine("command", command=python("import time; time.sleep(120)"))
    with launcher_for(asked).start(tmp_path / "log") as running:
        port = int(running.url.rsplit(":", 1)[1])
        with socket.create_server(("127.0.0.1", port)) as stranger:
            with pytest.raises(EngineError, match=f"Process {os.getpid()}, which is not"):
                wait_healthy(running, 60)
            with stranger.accept()[0] as connection:
                assert connection.recv(1) == b""


def test_engines_started_from_threads_outlive_them_and_free_their_ports(engine, tmp_path):
    asked = engine("command", command=f"{shlex.quote(sys.executable)} -P -m engines.sim --port {{port}}")
    with ExitStack() as stack:
        with ThreadPoolExecutor(2) as threads:
            both = list(threads.map(lambda name: stack.enter_context(launcher_for(asked).start(tmp_path / name)), "ab"))
        for running in both:
            wait_healthy(running, 60)
    ports = {int(running.url.rsplit(":", 1)[1]) for running in both}
    assert len(ports) == 2 and all(map(is_free, ports))


def test_the_engine_gets_its_gpus_and_secrets_but_the_log_and_the_command_do_not(
    engine, eventually, tmp_path, monkeypatch
):
    monkeypatch.setenv("ODD_NAME", "swordfish-1")
    monkeypatch.setenv("HF_TOKEN", "swordfish-2")
    code = """
import os, sys, time
print(sys.argv, *(os.environ[name] for name in ("ODD_NAME", "HF_TOKEN", "MY_PASSWORD")))
print(os.environ["CUDA_DEVICE_ORDER"], os.environ["CUDA_VISIBLE_DEVICES"], "sword", end="")
time.sleep(0.2)
print("fish-1")
"""
    (script := tmp_path / "script.py").write_text(code)
    settings = {"env": {"MY_PASSWORD": "swordfish-3"}, "args": ["--api-key", "swordfish-4", "$(date)"]}
    command = f"{shlex.join([sys.executable, str(script)])} '~/a.txt' {{port}}"
    asked = engine("command", settings, command=command, api_key_env="ODD_NAME", device="cuda", gpu_ids=(62, 60))
    with launcher_for(asked).start(tmp_path / "log") as running:
        eventually(running.exited)
    log = (tmp_path / "log").read_text()
    assert "sword" not in log + running.command
    assert "'~/a.txt'" in log and "*** *** ***" in log and "PCI_BUS_ID 62,60 ***" in log
