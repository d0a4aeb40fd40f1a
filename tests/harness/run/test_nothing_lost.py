"""Interruptions, crashes and secrets, on whole runs."""

import errno
import os
import signal
import time
import zipfile

import psutil
import pytest

from harness import HarnessError, load_results, run_suite
from harness.interrupts import interruptible

THREE_CELLS = "--model simulated --data in_out_16_4,in_out_17_4,in_out_18_4 --duration 0.7 --warmup 0"


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_signal_costs_one_cell_and_leaves_no_process(harness, number):
    command = ["--command", harness.sim_command("--orphan orphan.pid" if number == signal.SIGKILL else "")]
    with harness.start(THREE_CELLS, *command) as process:
        harness.wait_for(lambda: len(harness.trials()) == 2)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        output = process.communicate()[0]
    assert "Traceback" not in output
    assert len(family) >= 2
    harness.wait_for(lambda: not any(map(alive, family)), 30)
    if number == signal.SIGKILL:
        harness.call("report")
    else:
        assert process.returncode == 130
    assert (len(harness.cells), harness.results["complete"]) == (2, False)

    kept = {path: path.read_bytes() for path in harness.trials()}
    output = harness.run(f"{THREE_CELLS} --resume", *command)
    assert "after the 2 trials" in output and "[1/1]" in output
    assert (len(harness.cells), harness.results["complete"]) == (3, True)
    assert all(path.read_bytes() == content for path, content in kept.items())


def test_an_interrupt_that_lands_in_a_finalizer_is_not_lost():
    class Garbage:
        def __del__(self):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), interruptible():
        Garbage()
        time.sleep(10)


@pytest.mark.slow
def test_resume_refuses_a_run_that_has_changed(harness, sim):
    url = sim("--version 1")
    flags = "--data in_out_16_4 --requests 2"
    assert "no run to resume" in harness.run(f"--url {url} {flags} --resume", status=2)
    harness.run(f"--url a={url} {flags}")
    assert "model was simulated and is now other" in harness.run(
        f"--url a={sim('--version 1 --model other')} {flags} --resume", status=2
    )
    assert "version was 1 and is now 2" in harness.run(f"--url a={sim('--version 2')} {flags} --resume", status=2)
    assert "requests was 2 and is now 3" in harness.run(f"--url a={url} {flags} --requests 3 --resume", status=2)


def test_a_resume_does_not_start_a_command_only_to_learn_its_model(harness):
    run = ["run", "--command", harness.sim_command(""), "--tokenizer", harness.tokenizer, "--data", "in_out_16_4"]
    harness.call(*run, "--requests", "2")
    harness.call(*run, "--requests", "2", "--resume")
    assert len([*harness.folder.glob("results/runs/*/logs/*.log")]) == 1


def test_a_crash_costs_its_cell_and_an_engine_that_cannot_start_costs_only_its_own(harness):
    engines = [
        {"label": "absent", "command": "sh -c 'echo no such kernel; exit 7' {port}"},
        {"label": "crashes", "command": harness.sim_command("--exit-after 17 --exit-code 9")},
    ]
    suite = harness.suite(engines=engines, models="simulated")
    output = harness.run(f"{suite} --data in_out_16_4,in_out_17_4,in_out_18_4 --requests 6 --warmup 0", status=1)
    assert "no such kernel" in output
    failures = {failure["label"]: failure for failure in harness.results["failures"]}
    assert {label: failure["exit_code"] for label, failure in failures.items()} == {"absent": 7, "crashes": 9}
    assert "no such kernel" in failures["absent"]["log_tail"]
    assert "no such kernel" not in failures["absent"]["message"]
    first, second, third = sorted(harness.cells, key=lambda cell: cell["data"])
    assert first["valid"] and third["valid"]
    assert "engine_died" in harness.codes(second)
    assert "restarted" in harness.codes(third, "warnings")


def test_restart_cell_serves_an_engine_that_wears_out(harness):
    flags = "--data in_out_16_4,in_out_17_4 --requests 6 --warmup 0 --restart cell"
    harness.run(flags, "--command", harness.sim_command("--exit-after 16"))
    assert [cell["requests"]["succeeded"] for cell in harness.cells] == [6, 6]


def test_a_full_disk_keeps_the_finished_cells(harness, sim, monkeypatch):
    data = ["in_out_16_4", "in_out_17_4"]
    suite = {"engines": {"url": sim()}, "tokenizer": harness.tokenizer, "data": data, "requests": 2, "repeats": 1}
    out, fsync = harness.folder / "results", os.fsync

    def fills_up(descriptor):
        if harness.trials():
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        with pytest.raises(HarnessError, match=r"No space.*--resume"):
            run_suite(suite, out=out)
    assert list(load_results(out)["data"]) == data[:1]
    assert sorted(run_suite(suite, out=out, resume=True)["data"]) == data


def test_two_runs_share_a_folder(harness, sim):
    flags = f"--url {sim()} --data in_out_16_4 --duration 1"
    processes = [harness.start(flags), harness.start(flags)]
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    assert len({path.parent for path in harness.trials()}) == 2
    assert harness.results["run"]["id"] in (harness.folder / "results/results.html").read_text()


@pytest.mark.slow
def test_keys_reach_no_log_result_or_report(harness, sim):
    right, wrong, other = "right-0123456789", "wrong-0123456789", "other-0123456789"
    url = sim("--api-key-env K", env={"K": right})
    flags = "--data in_out_16_4 --requests 2 --api-key-env K"
    seen = harness.run(f"--url {url} {flags}", env={"K": wrong}, status=2)
    assert not (harness.folder / "results").exists()
    seen += harness.run(f"--url {url} {flags}", env={"K": right})
    command = f"sh -c 'echo $K $MY_TOKEN; exec \"$@\"' sh {harness.sim_command('--api-key-env K')}"
    seen += harness.run(f"{flags} --set env=MY_TOKEN=x&{other}", "--command", command, env={"K": right})
    assert harness.cells[0]["valid"]

    for path in filter(os.path.isfile, (harness.folder / "results").rglob("*")):
        content = zipfile.ZipFile(path).read("trial.json") if path.suffix == ".npz" else path.read_bytes()
        seen += content.decode()
    assert [key for key in (right, wrong, other) if key in seen] == []
