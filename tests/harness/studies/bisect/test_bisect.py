"""`harness bisect` from end to end, on the simulated engine."""

import json
import shlex
import subprocess
import sys

import pytest

from harness.plan.planner import make_plan
from harness.suite.spec import Entry, Suite


def script(flags):
    return f'exec {shlex.quote(sys.executable)} -P -m engines.sim --port "$1" {flags}\n'


@pytest.mark.slow
def test_a_bisection_that_is_killed_resumes_and_names_the_commit(harness, new_repo):
    repo = new_repo()
    repo.commit("fast", serve=script("--ttft-ms 5"))
    repo.git("tag", "v1")
    culprit = repo.commit("slow", serve=script("--ttft-ms 150"))
    repo.commit("does not build", broken="")
    (repo.folder / "broken").unlink()
    repo.commit("mended")
    repo.commit("last")
    before, out = repo.snapshot(), harness.folder / "my results"
    words = ["bisect", "--repo", repo.folder, "--good", "v1", "--bad", "HEAD", "--out", out, "--metric", "e2e_ms.p50"]
    words += ["--build", "test ! -e broken && cp serve {checkout}/built.sh"]
    words += ["--command", "sh {checkout}/built.sh {port}", "--requests", "3", "--warmup", "0"]
    harness.folder.joinpath("prompts.txt").write_text("one\ntwo\nthree\n")
    words += ["--data", "prompts.txt:output=2"]

    process = subprocess.Popen(harness.argv(*words), cwd=harness.folder, stdout=subprocess.DEVNULL)
    harness.wait_for(lambda: any(out.glob("runs/*/steps/0003/attempts/1.json")))
    process.kill()
    process.wait()
    output = harness.call(*words, "--resume")

    assert [len([*out.glob(f"runs/*/steps/000{step}/logs/*")]) for step in (1, 2)] == [1, 1]
    answer = json.loads((out / "bisect.json").read_text())
    assert answer["first_bad"] == culprit and f"first bad commit is {culprit[:10]} slow" in output
    change = answer["change"]
    assert change["low"] < change["ratio"] < change["high"] < 1 and change["before"] < change["after"]
    steps = [(step["stage"], step["verdict"]) for step in answer["steps"]]
    assert steps == [("ends", "bad"), ("search", "skipped"), ("search", "bad"), ("confirmation", "bad")]
    seeds = [json.loads(path.read_text())["seed"] for path in sorted(out.glob("runs/*/steps/*/run.json"))]
    assert seeds[0] == seeds[1] != seeds[2]
    assert repo.snapshot() == before and not [*out.glob("runs/*/checkouts")]


def test_a_run_records_the_commit_of_its_command(new_repo):
    repo = new_repo()
    commit = repo.commit("first", **{"serve.sh": ""})
    (repo.folder / "untracked.sh").touch()

    def source(name):
        command = f"sh {shlex.quote(str(repo.folder / name))} --port {{port}}"
        return make_plan(Suite(engines=[Entry(command=command)]), "", dry_run=True).jobs[0].source

    found = source("serve.sh")
    assert (found.commit, found.repo, found.modified) == (commit, str(repo.folder), False)
    assert shlex.split(found.command) == ["sh", "{checkout}/serve.sh", "--port", "{port}"]
    (repo.folder / "serve.sh").write_text("edited")
    assert source("serve.sh").modified and source("untracked.sh") is None
