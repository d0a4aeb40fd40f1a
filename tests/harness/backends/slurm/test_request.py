"""What is asked of Slurm, and how its answers are read. Nothing here needs a cluster."""

import re
import shlex
import subprocess

import pytest

from engines.launchers.slurm import images
from engines.spec import Engine, EngineError, Refusal
from harness.backends.slurm import states
from harness.backends.slurm.commands import parse_queue
from harness.backends.slurm.request import request_of
from harness.backends.slurm.submission import Submission
from harness.errors import InputError
from harness.job.spec import Event
from harness.plan.planner import make_plan
from harness.suite.spec import Entry, Suite


@pytest.fixture(autouse=True)
def away_from_a_cluster(monkeypatch):
    monkeypatch.setattr(images, "has_pyxis", lambda: None)
    for name in ("N_GPU", "NNODES"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("keys", "n_gpu", "asks"),
    [
        ({}, 1, "--gpus-per-node=1"),
        ({"n_gpu": "4", "slurm": "-p gpu --gres=tmp:100"}, 4, "--gpus-per-node=4"),
        ({"gpus": []}, 0, None),
        ({"slurm": "--gres gpu:h100:2,tmp:1"}, 2, None),
        ({"slurm": "--gres=gpu"}, 1, None),
        ({"slurm": "-G8", "nnodes": 2}, 4, None),
    ],
)
def test_gpus_are_asked_for_once(keys, n_gpu, asks):
    request = request_of(Suite(**keys))
    assert request.n_gpu == n_gpu
    script = request.script(Engine(name="vllm", label="v", model="m", gpu_ids=tuple(range(n_gpu))))
    assert [word for word in script.split() if word.startswith("--gpus")] == ([asks] if asks else [])


def test_a_layout_asks_for_no_more_gpus_than_it_uses():
    entries = [Entry(command="s {port}", label=f"of{n}", settings={"tensor_parallel": n}) for n in (1, 4, 12)]
    plan = make_plan(Suite(on="slurm", engines=entries, n_gpu=8, nnodes=2), "", dry_run=True)
    asked = re.findall(r"--nodes=(\d+)\n.*\n.*--gpus-per-node=(\d+)", plan.backend.preview(plan.jobs))
    assert asked == [("1", "1"), ("1", "4"), ("2", "6")]


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"slurm": "-N2"}, "--nnodes"),
        ({"slurm": "--array=1-4"}, "submitted once"),
        ({"slurm": "--time=5 other.sh"}, "no flag"),
        ({"slurm": "--comment 'open"}, "quotes"),
        ({"slurm": "--export=ALL,HF_TOKEN=x"}, "environment"),
        ({"slurm": "--export NONE"}, "environment"),
        ({"slurm": "--gres=gpu:1", "n_gpu": 2}, "Leave one"),
        ({"gpus": [2]}, "--n-gpu"),
        ({"nnodes": 0}, "from 1"),
    ],
)
def test_flags_that_cannot_work_are_refused(keys, remedy):
    with pytest.raises(InputError, match=remedy):
        request_of(Suite(**keys))


def test_an_engine_gets_as_few_nodes_as_hold_it():
    def nodes(ranks, name="vllm"):
        engine = Engine(name=name, label=name, model="m", device="cuda", settings={"tensor_parallel": ranks})
        return request_of(Suite(n_gpu=4, nnodes=4)).nodes_for(engine)

    assert [nodes(ranks) for ranks in (1, 4, 6, 8, 16)] == [1, 1, 2, 2, 4]
    with pytest.raises(Refusal, match="equally"):
        nodes(7)
    with pytest.raises(Refusal, match="cannot span"):
        nodes(8, "lmdeploy")


def test_a_command_gets_every_node_only_if_its_size_is_unknown():
    def nodes(**settings):
        engine = Engine(name="command", label="c", model="", command="s {port}", device="cuda", settings=settings)
        return request_of(Suite(n_gpu=2, nnodes=3)).nodes_for(engine)

    assert [nodes(), nodes(tensor_parallel=1), nodes(tensor_parallel=4), nodes(replicas=2)] == [3, 1, 2, 1]
    with pytest.raises(Refusal, match="router"):
        nodes(replicas=4)


def test_in_a_dry_run_users_text_stays_text(tmp_path, monkeypatch):
    odd = "it's $(touch owned);\n#SBATCH --x `y`"
    (tmp_path / "it's $(touch owned)").mkdir()
    monkeypatch.chdir(tmp_path / "it's $(touch owned)")
    entry = Entry(command="server --port {port} --api-key s3cr3t-s3cr3t", label=odd)
    plan = make_plan(Suite(on="slurm", engines=[entry], slurm=shlex.join(["--comment", odd])), "", dry_run=True)
    printed = plan.backend.preview(plan.jobs).partition("\n")[2]
    shown = subprocess.check_output(["sh", "-c", f'sbatch() {{ printf "%s\\0" "$@"; cat; }}\n{printed}'], text=True)
    *words, script = shown.split("\0")
    assert words[words.index("--comment") + 1] == odd and "s3cr3t" not in printed
    assert script.startswith("#!/bin/sh\n#SBATCH --nodes=1\n") and "--x" not in script
    assert subprocess.check_output(["sh", "-c", script.replace("exec", "pwd #")], text=True) == f"{tmp_path.cwd()}\n"
    assert not [*tmp_path.rglob("owned")]


def test_the_queue_is_read_by_folder():
    queue = parse_queue(
        "CLUSTER: main\n"
        "7|PENDING|2026-01-02T03:04:05||ReqNodeNotAvail, UnavailableNodes:n[1-2]|/a|b c/slurm/one\n"
        "8|RUNNING|2026-01-02T03:00:00|n[3-4]|None|/slurm/two\n"
        "8|REVOKED|N/A||None|/slurm/two\n"
    )
    assert [*map(states.describe, queue.values())] == [
        "Slurm job 7 is waiting for ReqNodeNotAvail, UnavailableNodes:n[1-2]; Slurm expects to start it at "
        "2026-01-02T03:04:05.",
        "Slurm job 8 is running on n[3-4].",
    ]
    assert [*queue] == ["one", "two"]


def test_half_an_event_waits_for_its_end_and_spoils_no_other(tmp_path):
    submission = Submission(tmp_path)
    (tmp_path / "events").write_text('{"kind":"status"}\n{"kind":"sta')
    assert submission.new_events() == [Event(kind="status")]
    submission.report(Event(kind="progress"))
    assert submission.new_events() == [Event(kind="progress")]


@pytest.mark.parametrize(
    ("image", "pyxis", "word"),
    [
        ("vllm/vllm-openai:v1", True, "--container-image=vllm/vllm-openai:v1"),
        ("docker://example.org/a/b:1", True, "--container-image=example.org#a/b:1"),
        ("/images/a.b/c.sqsh", True, "--container-image=/images/a.b/c.sqsh"),
        ("/images/c.sif", True, "/images/c.sif"),
        ("example.org#a/b:1", False, "docker://example.org/a/b:1"),
    ],
)
def test_an_image_goes_to_the_runtime_that_takes_it(image, pyxis, word, monkeypatch):
    monkeypatch.setattr(images, "has_pyxis", lambda: pyxis)
    words = images.container(image, ["/my models"], ["A"], gpus=True)
    assert word in words and ("--nv" in words) != ("--container-mounts=/my models:/my models" in words)
    with pytest.raises(EngineError, match="comma"):
        images.container(image, ["/a,/etc"])
