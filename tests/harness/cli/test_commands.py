"""The commands around `run`, and running on GPUs that are played by stand-ins."""

import importlib.metadata
import socket
import subprocess

import pytest
import requests
from typer.testing import CliRunner

from engines import catalog
from engines.spec import Engine
from harness import cli
from harness.errors import InputError
from harness.job import monitor, trial
from harness.job.execute import run_job
from harness.plan import planner
from harness.suite.flags import apply_flags
from harness.suite.spec import Suite
from reports.store import run_folder


def planned(harness, engines, **flags):
    keys = {
        "engines": engines,
        "models": "simulated",
        "tokenizer": harness.tokenizer,
        "data": "in_out_16_4",
        "repeats": 1,
    }
    made = planner.make_plan(apply_flags(Suite(), keys | flags), "", dry_run=True)  # which takes the GPUs on trust
    return made, run_folder.create_run(harness.folder / "results", made.run)


def test_the_command_and_the_in_tree_engine_have_the_packages_version():
    version = importlib.metadata.version("engine-harness")
    assert CliRunner().invoke(cli.app, ["--version"]).output == f"harness {version}\n"
    assert catalog.adapters()["llmeng"].version == version


def test_parallel_jobs_get_disjoint_gpus(harness):
    # Each engine starts only once a second one has, which a run in turn would never get past.
    log = harness.folder / "gpus"
    meet = f"echo $CUDA_VISIBLE_DEVICES >> {log}; until [ $(wc -l < {log}) -ge 2 ]; do sleep 0.05; done"
    command = f"sh -c '{meet}; exec \"$@\"' sh {harness.sim_command()}"
    engines = [
        {"label": label, "command": command, "settings": {"tensor_parallel": gpus}}
        for label, gpus in (("a", 1), ("b", 2), ("c", 3))
    ]
    made, folder = planned(harness, engines, gpus=[4, 5, 6], parallel=3, requests=2)
    cells = []
    made.backend.run(made.jobs, folder, lambda job, event: cells.append(event.result))
    *together, last = log.read_text().split()
    assert (sorted(together), last) == (["4", "5,6"], "4,5,6")
    assert {(cell.label, cell.gpus) for cell in cells if cell and cell.valid} == {("a", 1), ("b", 2), ("c", 3)}


def test_a_stranger_on_the_gpu_is_a_warning_and_energy_is_recorded(harness, monkeypatch):
    joules = iter(range(0, 10**6, 50))
    monkeypatch.setattr(trial, "gpu_processes", lambda gpu_ids: {4242424})
    monkeypatch.setattr(trial, "read_gpus", lambda gpu_ids: {"gpu_joules": next(joules)})
    made, folder = planned(harness, {"command": harness.sim_command()}, gpus=[0], duration=0.6)
    events = []
    assert run_job(made.jobs[0], folder, events.append)
    [cell] = [event.result for event in events if event.result]
    assert "4242424" in next(each.message for each in cell.warnings if each.code == "gpu_shared")
    assert cell.metrics.joules_per_output_token > 0
    assert monitor.read_gpus([]) == {}


@pytest.mark.parametrize(
    ("fields", "taken_s", "warned"),
    [({}, 1e6, True), ({}, 0.2, False), ({"device": "cuda"}, 1e6, False), ({"on": "docker"}, 1e6, False)],
)
def test_other_work_on_an_engines_cpu_is_a_warning(monkeypatch, fields, taken_s, warned):
    monkeypatch.setattr(trial, "cpu_seconds_of_others", iter([7, 7 + taken_s]).__next__)
    warnings = trial.watch_cpu(Engine(name="llmeng", label="llmeng", model="m", **fields))
    assert [each.code for each in warnings()] == ["cpu_shared"] * warned


def test_servers_that_name_one_model_differently_are_told_how_to_be_ranked(harness, sim, caplog):
    urls = [sim("--model org/m"), sim("--model alias --log sent")]
    label = urls[1].removeprefix("http://")
    keys = {"engines": [{"url": urls[0]}, {"url": label}], "tokenizer": harness.tokenizer, "data": "in_out_16_1"}
    keys |= {"requests": 1, "warmup": 0, "repeats": 1}
    planner.make_plan(apply_flags(Suite(), keys), "")
    assert caplog.messages[-1].endswith(f"add: --model org/m --set {label}.served_name=alias")
    with pytest.raises(InputError, match=f"add: --set {label}.served_name=alias"):
        planner.make_plan(apply_flags(Suite(), keys | {"models": "org/m"}), "")

    caplog.clear()
    made = planner.make_plan(apply_flags(Suite(), keys | {"models": "org/m"}, [f"{label}.served_name=alias"]), "")
    events = []
    assert run_job(made.jobs[1], run_folder.create_run(harness.folder, made.run), events.append)
    assert not caplog.messages and events[-1].result.model == "org/m"
    assert "unlisted_model" not in {each.code for each in events[-1].result.warnings}
    assert {body["model"] for body in harness.bodies("sent")} == {"alias"}


def test_serve_keeps_the_in_tree_engine_up_until_it_is_stopped(harness):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert str(port) in harness.call("serve", "--port", port, status=2)
    argv = harness.argv("serve", "--engine", "llmeng", "--gpus", "none", "--port", port, "--set", "max_context=64")
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process, requests.Session() as session:
        try:
            assert any("Ctrl-C stops it" in line for line in process.stdout)
            session.trust_env = False
            body = {"prompt": "The capital of France is", "max_tokens": 1, "temperature": 0}
            reply = session.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60)
        finally:
            process.terminate()
    assert reply.json()["choices"][0]["text"] == " Paris"
    assert process.returncode == 130
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.slow
def test_a_release_that_answers_garbage_fails_the_gate_in_both_forms(harness, sim):
    old, new = sim("--reply 'Paris four oxygen Wednesday'"), sim("--reply garbage")
    flags = "--data in_out_16_4 --requests 2 --warmup 0"
    harness.run(f"--url old={old} --url new={new} {flags} --out both")
    harness.run(f"--url {old} {flags} --out alone")
    harness.run(f"--url {new} {flags} --out garbage")
    for words in ("both --base old --new new", "alone garbage"):
        assert "garbage garbage" in harness.call("compare", *words.split(), status=1)
    assert "'old', 'new'" in harness.call("compare", "both", "--base", "old", status=2)


@pytest.mark.slow
def test_the_gate_commands_exit_1_on_a_slowdown_and_on_a_broken_night(harness, sim):
    flags = "--data in_out_16_4 --requests 3 --warmup 0 --repeats 3"
    harness.run(f"--url e={sim('--ttft-ms 20')} {flags} --out fast")
    harness.run(f"--url e={sim('--ttft-ms 200')} {flags} --out slow")
    harness.call("compare", "fast", "slow", "--markdown", "pr.md", status=1)
    assert "worse" in (harness.folder / "pr.md").read_text()
    harness.call("compare", "slow", "fast", "--metric", "ttft_ms.p50")

    harness.call("history", "--out", "fast")
    harness.run(f"--url e={sim('--quirk disobeys-ignore-eos')} {flags} --out fast", status=1)
    harness.call("history", "--out", "fast", status=1)
    assert "invalid" in (harness.folder / "fast/summary.md").read_text()
