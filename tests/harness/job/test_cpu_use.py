import subprocess
import sys
import time

import pytest

from harness.job.cpu_use import CpuUse
from harness.job.monitor import SERVER_PERIOD

WORKER = """
import sys, threading, time
def spin():
    while time.thread_time() < 0.2: pass
    print(flush=True)
    sys.stdin.read()
print(flush=True)
sys.stdin.readline()
threading.Thread(target=spin).start()
"""


def test_the_working_process_and_thread_are_named_and_an_ended_one_keeps_its_count(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    command = [sys.executable, "-S", "-m", "worker", "--api-key", "secret"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "cwd": tmp_path}
    with subprocess.Popen(command, **pipes) as busy, subprocess.Popen(command, **pipes) as idle:
        busy.stdout.readline(), idle.stdout.readline()
        origin, cpu = time.monotonic(), CpuUse([idle.pid, busy.pid])
        assert cpu.read()["cpu_seconds"] == pytest.approx(0, abs=0.02)
        busy.stdin.write(b"\n")
        busy.stdout.readline()
        total = cpu.read()
        busy.kill(), idle.kill()
    assert cpu.read() == total == {"cpu_seconds": pytest.approx(0.2, abs=0.05)}
    (process,) = cpu.processes(origin)
    assert process.name == "worker"
    assert process.thread != "main"
    assert process.thread_seconds.values == pytest.approx([0, 0.2], abs=0.05)


def test_a_server_without_processes_here_has_no_samples():
    assert CpuUse([]).read() == {}


def test_a_costly_metrics_page_is_read_less_often():
    assert [SERVER_PERIOD.after(cost) for cost in (0.002, 0.01, 0.1)] == [0.25, 0.5, 1.0]
