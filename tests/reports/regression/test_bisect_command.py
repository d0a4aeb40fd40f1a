"""The command that a red gate prints."""

import shlex

import pytest

from reports.regression.compare import compare
from reports.regression.nightly.job import add_night
from reports.regression.output import markdown
from reports.store.records import Source

COMMAND = "harness run nightly --engine llmeng,vllm --out=r --set vllm.eager=true --set dtype=float32 --repeats 5"


def run(make, speed, commit, label="llmeng", command=COMMAND, server=None):
    server = server or {"source": commit and Source(commit=commit * 40, repo="/my repo")}
    return make.results(make.paced(label, [speed, speed * 1.01, speed * 0.99], server=server), command=command)


def test_it_repeats_the_run_for_the_engine_that_regressed(make):
    comparison = compare(run(make, 1, "a"), run(make, 0.5, "b"), threshold=0.1)
    command = "harness bisect nightly --set dtype=float32 --engine llmeng --model m --repo '/my repo'"
    assert comparison.bisect[1] == f"{command} --good {'a' * 12} --bad {'b' * 12} --threshold 10"
    assert f"\n    {comparison.bisect[1]}\n" in markdown(comparison)


@pytest.mark.parametrize(("speed", "commit"), [(1, "b"), (0.5, "a"), (0.5, None)])
def test_there_is_none_without_a_regression_between_two_commits(make, speed, commit):
    assert compare(run(make, 1, "a"), run(make, speed, commit)).bisect == []


def test_a_development_version_names_its_commit(make):
    base, new = (
        run(make, speed, None, "vllm", f"{COMMAND} --on modal --n-gpu 2", {"version": version, "on": "modal"})
        for speed, version in ((1, "0.9.dev4+gabc1234"), (0.5, "0.9.dev9+gdef5678.d20260101"))
    )
    sentence, command = compare(base, new).bisect
    assert "--good abc1234 --bad def5678" in command and "venv={checkout}/.venv" in shlex.split(command)
    assert "modal" not in command and "--n-gpu" not in command
    assert all(text in sentence for text in ("DIR is", "same hardware", "not committed"))


def test_the_nightly_gate_goes_back_to_the_last_night_that_was_fast(make, tmp_path):
    for speed, commit in [(1, "a"), (1.01, "b"), (1, "c"), (0.5, "d"), (0.5, "e")]:
        judgement = add_night(tmp_path / "history", run(make, speed, commit))
    assert judgement.comparison.bisect[1].endswith(f"--good {'c' * 12} --bad {'e' * 12}")


def test_a_command_is_quoted_only_where_it_must_be(make):
    served = shlex.join(["{checkout}/serve", "{port}", "two words"])
    base, new = (
        run(make, speed, None, server={"source": Source(commit=commit * 40, repo="/repo", command=served)})
        for speed, commit in ((1, "a"), (0.5, "b"))
    )
    assert "{checkout}/serve {port} 'two words'" in shlex.split(compare(base, new).bisect[1])
