"""`harness tune` from end to end, on the simulated engine."""

import json
import signal
import subprocess

import pytest

from harness.suite.file import read_suite

LOAD = ["--requests", "3", "--warmup", "0", "--repeats", "2"]


def words(harness, flags, *more):
    command = harness.sim_command(f"--ttft-ms 5 {flags}")
    return ["tune", "--tokenizer", harness.tokenizer, "--command", command, "--label", "sim", *LOAD, *more]


def logs(harness):
    return set(harness.folder.glob("results/runs/*/**/logs/*.log"))


@pytest.mark.slow
def test_a_tuning_that_is_killed_resumes_and_confirms_its_gain(harness):
    tune = words(
        harness, "--itl-ms {itl}", "--space", "itl=20,broken-s3cr3t,1", "--tag", "best", "--data", "in_out_16_24"
    )
    tune = [*tune, "--baseline", "sim-tuned"]
    process = subprocess.Popen(harness.argv(*tune), cwd=harness.folder, stdout=subprocess.DEVNULL)
    harness.wait_for(lambda: any(harness.folder.glob("results/runs/*/steps/0002/attempts/*.finished")))
    process.send_signal(signal.SIGKILL)
    process.wait()
    finished = {path for path in logs(harness) if path.parts[-3] != "0003"}
    assert "has not finished its search" in harness.call("report", status=2) and "--resume" in harness.call("runs")
    assert "budget was 12 and is now 2" in harness.call(*tune, "--resume", "--budget", "2", status=2)
    (harness.folder / "results/tuned.yaml").write_text("mine: true\n")
    output = harness.call(*tune, "--resume")

    assert {path for path in logs(harness) if path.parts[-3] in ("0001", "0002")} == finished
    results = harness.results
    [tuning] = results["tuning"]
    outcomes = {each["settings"]["itl"]: each["outcome"] for each in tuning["tried"]}
    assert outcomes == {20: "measured", "***": "did_not_start", 1: "measured"}
    assert (tuning["best"], tuning["objective"], tuning["confirmed"]) == ({"itl": 1}, "e2e_ms.p50", True)
    assert 1 < tuning["gain"]["low"] < tuning["gain"]["ratio"] < tuning["gain"]["high"]
    assert "Confirmed: itl=1" in output and "--itl-ms 1" in tuning["command"]
    assert [(cell["label"], len(cell["repeats"])) for cell in results["cells"]] == [("sim", 2), ("sim-tuned", 2)]
    assert results["standings"][0]["baseline"] == "sim-tuned"
    [step] = harness.folder.glob("results/runs/*/steps/0001/run.json")
    assert json.loads(step.read_text())["seed"] != results["run"]["seed"] and results["run"]["tag"] == "best"

    [entry] = read_suite(str(harness.folder / "results/tuned.yaml")).engines
    assert entry.command.endswith("--itl-ms 1") and entry.label == "sim-tuned"
    assert [path.read_text() for path in harness.folder.glob("results/tuned.*.yaml")] == ["mine: true\n"]
    files = [path for path in harness.folder.glob("results/**/*") if path.is_file()]
    assert "s3cr3t" not in output and not [path for path in files if b"s3cr3t" in path.read_bytes()]


@pytest.mark.slow
def test_a_setting_that_plainly_loses_is_ended_early(harness):
    load = ["--data", "in_out_16_200", "--repeats", "1"]
    harness.call(*words(harness, "--itl-ms {itl}", "--space", "itl=1,20", *load))
    [tuning] = harness.results["tuning"]
    assert [each["ended_early"] for each in tuning["tried"]] == [False, True]
    assert (tuning["best"], tuning["gain"], tuning["confirmed"]) == ({}, None, False)
    assert [cell["label"] for cell in harness.cells] == ["sim"]
