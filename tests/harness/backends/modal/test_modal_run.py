"""`harness run --on modal`: the real client against the stand-in, with the simulated server as the engine."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from harness.backends.modal import gpu_tests
from harness.backends.modal.image import PYTHON
from harness.backends.modal.jobs import run_jobs
from harness.backends.modal.placement import check_placement
from harness.backends.modal.plan import preview
from harness.plan.planner import make_plan
from harness.suite.spec import Entry, Suite
from reports.store import run_folder
from reports.store.trial_file import read_trial
from workloads.parse import parse_data

pytestmark = pytest.mark.docker
SIM = f"{PYTHON} -P -m engines.sim --port {{port}} --model m --tokenizer words --ttft-ms 5 --itl-ms 1"
ONE_NODE = check_placement("h100!", 1, 1, 0)


@pytest.fixture(autouse=True)
def users_folder(daemon, standin, tmp_path, monkeypatch):
    prompts = [f"{number} tell me about the number {number * 7919} and more" for number in range(100)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [*prompts, Path(__file__).read_text()]
    tokenizer.train_from_iterator(text, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    (tmp_path / "words").mkdir()
    tokenizer.save(str(tmp_path / "words" / "tokenizer.json"))
    rows = [json.dumps({"prompt": prompt, "output_tokens": 4}) for prompt in prompts]
    (tmp_path / "my prompts.jsonl").write_text("\n".join(rows))
    monkeypatch.chdir(tmp_path)


def planned(tmp_path, commands, **options):
    engines = [
        Entry(command=text, label=label, settings={"image": "team/engine:1"}) for label, text in commands.items()
    ]
    data = [parse_data("my prompts.jsonl")]
    shared = {"models": ["m"], "tokenizer": "words", "data": data, "repeats": 1, "warmup": 0}
    plan = make_plan(Suite(engines=engines, on="modal", **shared | options), "harness run")
    folder = run_folder.create_run(tmp_path / "out", plan.run)
    run_folder.begin_attempt(folder)
    return plan.jobs, folder


def test_a_preempted_job_keeps_its_finished_cells_and_a_resumed_one_skips_them(standin, tmp_path):
    jobs, folder = planned(tmp_path, {"sim": SIM}, rate=[20, 30], requests=4)
    endless = [replace(job, steps=[job.steps[0], replace(job.steps[1], rate=0.01)]) for job in jobs]
    standin.named_secrets["huggingface-secret"] = {"HF_TOKEN": "token-of-the-hub"}

    def preempt(job, event):
        if event.kind == "trial":
            assert (folder / event.file).exists()
            standin.sandboxes[-1].kill()

    run_jobs(endless, folder, ONE_NODE, parallel=1, emit=preempt)
    [first], [failure] = run_folder.trial_paths(folder), run_folder.read_failures(folder)
    assert "preempted" in failure.message and failure.label == "sim"
    trial, records = read_trial(first)
    assert (trial.server.on, trial.cell.data, trial.cell.rate) == ("modal", "my prompts.jsonl", 20)
    assert trial.server.hardware == "1 x unknown GPU"  # what the container saw, not what was asked for
    assert set(records.output_tokens) == {4}
    [sandbox] = standin.sandboxes
    assert sandbox.image.commands[0] == "FROM team/engine:1"
    assert (sandbox.spec.resources.gpu_config.gpu_type, sandbox.spec.resources.gpu_config.count) == ("H100!", 1)
    assert f": {-(-sandbox.spec.timeout_secs // 60)} min" in preview(endless, ONE_NODE)
    assert {"HF_TOKEN=token-of-the-hub", "HF_HOME=/mnt/models"} <= set(sandbox.container.attrs["Config"]["Env"])

    run_folder.begin_attempt(folder)
    events = []
    for _ in range(2):  # the second time there is nothing left, and no container is started
        run_jobs(jobs, folder, ONE_NODE, parallel=1, emit=lambda job, event: events.append(event))
    assert [event.result.rate for event in events if event.kind == "trial"] == [30]
    assert len(run_folder.trial_paths(folder)) == 2 and run_folder.read_failures(folder) == []
    assert [sandbox.running() for sandbox in standin.sandboxes] == [False, False]


@pytest.mark.slow
def test_failing_jobs_leave_the_others_alone(standin, harness, tmp_path):
    commands = {
        "sound": SIM,
        "engine dies": "sh -c 'echo no kernel image; exit 9' {port}",
        "job dies": "sh -c 'read _ _ _ job _ < /proc/$PPID/stat; kill -9 $job' {port}",
    }
    engines = [{"command": text, "label": label} for label, text in commands.items()]
    suite = {"engines": engines, "models": ["m"], "tokenizer": "words/tokenizer.json", "settings": {"image": "e:1"}}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite | {"data": ["in_out_16_4"], "requests": 4, "repeats": 1}))
    process = harness("run", "suite.yaml", "--on", "modal", "--parallel", 2, GPU_TYPE="l4", N_GPU="2")
    output, _ = process.communicate()

    assert process.returncode == 1, output
    [cell] = json.loads((tmp_path / "results" / "results.json").read_text())["cells"]
    assert (cell["label"], cell["requests"]["succeeded"], cell["tokens"]["input"]) == ("sound", 4, 64)
    folder = run_folder.latest_run(tmp_path / "results")
    failures = {failure.label: failure for failure in run_folder.read_failures(folder)}
    assert {label: failure.exit_code for label, failure in failures.items()} == {"engine dies": 9, "job dies": 137}
    assert "no kernel image" in (folder / failures["engine dies"].log).read_text()
    assert standin.most_at_once == 2
    assert {(each.spec.resources.gpu_config.gpu_type, each.running()) for each in standin.sandboxes} == {("L4", False)}


def test_a_container_ends_at_its_deadline(standin, tmp_path, monkeypatch):
    jobs, folder = planned(tmp_path, {"hangs": "sh -c 'sleep 600' {port}"})
    monkeypatch.setattr("harness.backends.modal.jobs.deadline_s", lambda job: 2)
    run_jobs(jobs, folder, ONE_NODE, parallel=1, emit=lambda job, event: None)
    assert ["deadline" in failure.message for failure in run_folder.read_failures(folder)] == [True]
    assert not standin.sandboxes[0].running()


def test_a_refused_container_is_a_failure_of_the_job(standin, tmp_path):
    from grpclib import Status

    jobs, folder = planned(tmp_path, {"sim": SIM})
    standin.refusals["SandboxCreate"] = Status.PERMISSION_DENIED
    run_jobs(jobs, folder, ONE_NODE, parallel=1, emit=lambda job, event: None)
    assert ["SandboxCreate was refused" in failure.message for failure in run_folder.read_failures(folder)] == [True]


def test_an_interrupt_stops_the_containers_and_is_no_failure(standin, tmp_path, eventually):
    jobs, folder = planned(tmp_path, {"hangs": "sh -c 'sleep 600' {port}"})

    def interrupt(job, event):
        if event.text == "starting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_jobs(jobs, folder, ONE_NODE, parallel=1, emit=interrupt)
    assert not standin.sandboxes[0].running()
    assert run_folder.read_failures(folder) == []


def test_the_gpu_tests_run_there_with_a_target_and_arguments(standin, tmp_path, monkeypatch, capsys):
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\nmarkers = ['gpu']\n")
    (tmp_path / "tests").mkdir()
    # A third party's adapter, installed here, has to be found there too.
    (tmp_path / "their_engine.py").write_text("ADAPTER = 'theirs'")
    (metadata := tmp_path / "their_engine-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: their-engine\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[harness.engines]\ntheirs = their_engine:ADAPTER\n")
    (metadata / "RECORD").write_text(f"{metadata.name}/METADATA,,\n{metadata.name}/entry_points.txt,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = "import importlib.metadata as m; assert m.entry_points(group='harness.engines')['theirs'].load()"
    tests = {"test_passes": found, "test_fails": "assert False", "test_left_out": "pass"}
    source = "".join(f"@pytest.mark.gpu\ndef {name}():\n    {body}\n" for name, body in tests.items())
    (tmp_path / "tests" / "test_it.py").write_text(f"import pytest\n{source}def test_on_a_cpu():\n    pass\n")
    (tmp_path / "tests" / "test_other.py").write_text("raise SystemExit")
    monkeypatch.setenv("GPU_TYPE", "b200")
    assert gpu_tests.main(["tests/test_it.py", "-k", "not left_out", "--disable-plugin-autoload"]) == 1
    assert "1 failed, 1 passed, 2 deselected" in capsys.readouterr().out
    [sandbox] = standin.sandboxes
    assert (sandbox.spec.resources.gpu_config.gpu_type, sandbox.running()) == ("B200", False)
    assert "torch" in sandbox.image.commands[-1]
