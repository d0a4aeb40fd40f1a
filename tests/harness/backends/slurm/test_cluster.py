"""`--on slurm` on a real cluster, which .ci/check-slurm starts."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(not os.environ.get("HARNESS_TEST_SLURM"), reason="needs a Slurm cluster: run .ci/check-slurm"),
]

QUICK = "--on slurm --data in_out_16_4 --requests 3 --warmup 0"
TWO_CELLS = "--on slurm --data in_out_16_4,in_out_16_400 --requests 3 --warmup 0"  # the second takes 6 s
ALIVE = ("PENDING", "RUNNING", "COMPLETING")
# The job's first SIGTSTP lands in a finalizer, and its first SIGTERM does not arrive at all.
LOSES_SIGNALS = """
import signal, sys, weakref
install, lost = signal.signal, set()
def lossy(number, handler):
    def handle(*args):
        if number in lost:
            return handler(*args)
        lost.add(number)
        with open("lost", "a") as file:
            print(number.name, file=file)
        if number == signal.SIGTSTP:
            weakref.finalize(set(), handler, *args)
    return install(number, handle if callable(handler) else handler)
if "harness.backends.slurm" in sys.orig_argv:
    signal.signal = lossy
"""


def slurm(*words):
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout.strip()


def occupy(*flags):
    return slurm("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 300", *flags)


@pytest.fixture
def jobs(harness):
    """The state of each job that was submitted since the test began."""

    def states():
        return dict(map(str.split, slurm("squeue", "-h", "--states=all", "--sort=i", "-o", "%i %T").splitlines()))

    before = states()

    def new():
        return {job: state for job, state in states().items() if job not in before}

    yield new
    if left := [job for job, state in new().items() if state in ALIVE]:
        slurm("scancel", *left)
    harness.wait_for(lambda: not set(new().values()) & set(ALIVE))


def finish(process, status=0):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status and "Traceback" not in output, output
    return output


def wrapped(harness, name, script):
    """The environment in which this script runs before one of Slurm's commands."""
    program = harness.folder / "bin" / name
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\n{script}\nexec {shutil.which(name)} "$@"\n')
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def holding_secrets(harness):
    return [path for path in harness.folder.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


def engines(marker):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if marker in (each.info["cmdline"] or ())[:4]]


def test_jobs_queue_at_once_say_why_they_wait_and_use_the_gpus_that_they_are_granted(harness, jobs):
    others = [occupy("--nodelist=node1", "--gres=gpu:3"), occupy("--nodelist=node2", "--gres=gpu:4")]
    harness.wait_for(lambda: [*jobs().values()] == ["RUNNING"] * 2)
    odd = "it's $(touch owned) 100%j"
    harness.folder /= odd
    harness.folder.mkdir()
    script = "printenv SLURMD_NODENAME CUDA_VISIBLE_DEVICES OTHER HARNESS_SLURM_JOB | cut -c1-7 >> seen"
    script += f"; exec {harness.sim_command('--api-key-env KEY')}"
    more = ["--command", shlex.join(["sh", "-c", script]), "--label", odd, "--slurm", shlex.join(["--comment", odd])]
    more += ["--api-key-env", "KEY", "--set", "env=OTHER=an0ther-s3cr3t"]
    output = harness.run(f"{QUICK} --repeats 2", *more, env={"KEY": "the-s3cr3t-key", "SQUEUE_PARTITION": "urgent"})

    assert output.index("(repeat 2): Submitted") < output.index("[1/2]") and "is waiting for Resources" in output
    assert (harness.folder / "seen").read_text().split() == ["node1", "3", "an0ther"] * 2
    [cell] = harness.cells
    assert (cell["label"], cell["gpus"], cell["valid"]) == (odd, 1, True)
    assert [repeat["server"]["on"] for repeat in cell["repeats"]] == ["slurm"] * 2
    assert [jobs()[job] for job in others] == ["RUNNING"] * 2 and not [*harness.folder.parent.rglob("owned")]
    assert not holding_secrets(harness)


def test_replicas_share_out_the_granted_gpus(harness, jobs):
    occupy("--nodelist=node1", "--gres=gpu:1")
    harness.wait_for(lambda: [*jobs().values()] == ["RUNNING"])
    command = shlex.join(["sh", "-c", f"printenv CUDA_VISIBLE_DEVICES >> seen; exec {harness.sim_command()}"])
    harness.run(f"{QUICK} --n-gpu 2 --nnodes 2 --slurm '-w node1 -c 2' --set replicas=2", "--command", command)
    assert sorted((harness.folder / "seen").read_text().split()) == ["1", "2"] and harness.cells[0]["gpus"] == 2


def test_a_refusal_is_shown_as_slurm_gave_it(harness, jobs):
    output = harness.run(f"{QUICK} --slurm=--partition=none", "--command", harness.sim_command(), status=2)
    assert "sbatch: error: invalid partition specified: none" in output and not jobs()


def test_a_limit_on_the_users_queue_only_delays_a_job(harness, jobs):
    """Such a limit needs an accounting database, so a script plays it."""
    env = wrapped(harness, "sbatch", '[ -z "$(squeue -h -t PD,R)" ] || { echo QOSMaxSubmitJobPerUserLimit; exit 1; }')
    output = harness.run(f"{QUICK} --repeats 2", "--command", harness.sim_command(), env=env)
    assert "QOSMaxSubmitJobPerUserLimit" in output and len(harness.cells[0]["repeats"]) == 2


def test_ctrl_c_twice_cancels_our_jobs_and_spares_the_others(harness, jobs, monkeypatch):
    monkeypatch.setenv(*wrapped(harness, "squeue", "[ -e pressed ] && kill -INT $PPID").popitem())
    other = occupy("--job-name=harness-command", "--nodelist=node2", "--gres=gpu:4")
    more = ["--command", harness.sim_command("--itl-ms 30"), "--set", "env=OTHER=an0ther-s3cr3t"]
    process = harness.start(f"{TWO_CELLS} --repeats 2", *more)
    harness.wait_for(harness.trials)
    assert sorted(jobs().values()) == ["PENDING", "RUNNING", "RUNNING"]
    assert not [job for job in jobs() if "s3cr3t" in slurm("scontrol", "write", "batch_script", job, "-")]
    assert not holding_secrets(harness) and "s3cr3t" not in slurm("scontrol", "show", "job")

    (harness.folder / "pressed").touch()  # once as it follows the jobs, and again as it looks for those to cancel
    assert "Cancelled in Slurm" in finish(process, 130)
    harness.wait_for(lambda: sorted(jobs().values()) == ["CANCELLED", "CANCELLED", "RUNNING"])
    assert jobs()[other] == "RUNNING" and len(harness.trials()) == 1
    harness.wait_for(lambda: not engines("engines.sim"))


@pytest.mark.parametrize("ending", [[signal.SIGKILL], [signal.SIGTERM, signal.SIGHUP]], ids=["killed", "logged out"])
def test_a_resume_picks_up_the_jobs_of_a_lost_login(harness, jobs, ending):
    flags, command = f"{TWO_CELLS} --repeats 2", ("--command", harness.sim_command())
    holder = occupy("--nodelist=node2", "--gres=gpu:4")  # so that the second job waits
    process = harness.start(flags, *command)
    harness.wait_for(lambda: len(jobs()) == 3 and harness.trials())
    for number in ending:
        process.send_signal(number)
    process.communicate()
    if signal.SIGHUP in ending:  # and one that ends meanwhile is not submitted again either
        harness.wait_for(lambda: "COMPLETED" in jobs().values())
    output = harness.run(f"{flags} --resume", *command)

    assert "Picked up" in output and "Submitted" not in output and len(jobs().keys() - {holder}) == 2
    assert harness.results["complete"] and [len(cell["repeats"]) for cell in harness.cells] == [2, 2]


def test_a_time_limit_costs_only_the_trial_in_progress(harness, jobs):
    speed = harness.folder / "itl"
    speed.write_text("60")
    command = ("--command", shlex.join(["sh", "-c", f"exec {harness.sim_command('--itl-ms $(cat itl)')}"]))
    process = harness.start(f"{TWO_CELLS} --slurm=--time=5", *command)
    harness.wait_for(harness.trials)
    slurm("scontrol", "update", f"JobId={min(jobs())}", "EndTime=now+1")
    assert "(TIMEOUT) reached its time limit" in finish(process, 1)
    [first] = harness.trials()
    stored = first.stat().st_mtime_ns

    speed.write_text("1")
    harness.run(f"{TWO_CELLS} --slurm=--time=10 --resume", *command)
    assert [cell["valid"] for cell in harness.cells] == [True, True] and first.stat().st_mtime_ns == stored


def test_a_job_that_is_suspended_and_then_requeued_stores_no_spoilt_trial(harness, jobs, monkeypatch):
    (harness.folder / "sitecustomize.py").write_text(LOSES_SIGNALS)
    monkeypatch.setenv("PYTHONPATH", str(harness.folder))
    process = harness.start(f"{TWO_CELLS} --data in_out_16_401", "--command", harness.sim_command())
    harness.wait_for(harness.trials)
    [job] = jobs()
    slurm("scontrol", "suspend", job)
    time.sleep(4)
    slurm("scontrol", "resume", job)
    harness.wait_for(lambda: len(harness.trials()) == 2)
    slurm("scontrol", "requeue", job)
    harness.wait_for(lambda: jobs()[job] == "PENDING")
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")

    assert "It was suspended" in finish(process) and len(jobs()) == 1
    assert (harness.folder / "lost").read_text().split() == ["SIGTSTP", "SIGTERM"]
    assert len({cell["repeats"][0]["server"]["start_id"] for cell in harness.cells}) == 3
    assert max(cell["metrics"]["e2e_ms"]["p99"] for cell in harness.cells) < 5000


@pytest.fixture
def tiny_model(tmp_path, tokenizer):
    (folder := tmp_path / "tiny").mkdir()
    sizes = {"vocab_size": 49152, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    config = {"model_type": "qwen3", "num_attention_heads": 2, "max_position_embeddings": 2048, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config | sizes | {"num_key_value_heads": 2}))
    shutil.copy(tokenizer, folder)
    return f"--engine llmeng --model {folder} --set dummy_weights=true"


def test_llmeng_spans_two_nodes_and_outlasts_a_preemption(harness, jobs, tiny_model):
    loads = "--data in_out_16_4,in_out_16_5 --rate-type constant --rate 1 --duration 12 --warmup 1"
    process = harness.start(f"--on slurm --nnodes 2 --n-gpu 0 {tiny_model} --set tensor_parallel=2 {loads}")
    harness.wait_for(lambda: harness.trials() or process.poll() is not None, 200)
    assert harness.trials(), finish(process)
    ranks = [each for engine in engines("engines.llmeng") for each in (engine, *engine.children(recursive=True))]
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks} == {"node1", "node2"}
    for node, address in (("node1", "10.77.0.11"), ("node2", "10.77.0.12")):
        sockets = slurm("ip", "netns", "exec", node, "ss", "-Hltnp").splitlines()
        listening = {line.split()[3].rpartition(":")[0] for line in sockets if "python" in line}
        assert listening - {"127.0.0.1"} == {address}

    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert "ended as PREEMPTED, and is submitted again" in finish(process)
    assert [(cell["valid"], cell["repeats"][0]["server"]["details"]["nodes"]) for cell in harness.cells] == [
        (True, 2)
    ] * 2
    assert not harness.results["failures"] and not engines("engines.llmeng")


def test_each_node_of_an_engine_takes_the_gpus_that_it_is_granted(harness, jobs):
    """Without a real GPU no job would start it, so the launcher is called, on a `vllm` that says what it was given."""
    occupy("--nodelist=node1", "--gres=gpu:2")
    occupy("--nodelist=node2", "--gres=gpu:1")
    harness.wait_for(lambda: [*jobs().values()] == ["RUNNING"] * 2)
    (venv := harness.folder / "venv/bin").mkdir(parents=True)
    (harness.folder / "vllm-0.36.0.dist-info").mkdir()
    (venv / "python").write_text(f"#!/bin/sh\necho {harness.folder}\n")  # asked where its packages are
    (venv / "vllm").write_text('#!/bin/sh\necho "$VLLM_HOST_IP has $CUDA_VISIBLE_DEVICES"; sleep 300\n')
    for program in venv.iterdir():
        program.chmod(0o755)
    (harness.folder / "start.py").write_text(f"""
import pathlib, time
from engines.launchers import launcher_for
from engines.spec import Engine
settings = {{"tensor_parallel": 4, "venv": "{venv.parent}"}}
place = {{"on": "slurm", "device": "cuda", "gpu_ids": (2, 3), "nodes": 2}}
engine = Engine(name="vllm", label="v", model="m", settings=settings, **place)
with launcher_for(engine).start(log := pathlib.Path("log").absolute()) as running:
    while log.read_text().count(" has ") < 2 and not running.exited():
        time.sleep(0.1)
""")
    slurm("sbatch", "--wait", "-N2", "--gpus-per-node=2", f"-D{harness.folder}", f"--wrap={sys.executable} start.py")
    lines = [line for line in (harness.folder / "log").read_text().splitlines() if " has " in line]
    assert sorted(lines) == ["10.77.0.11 has 2,3", "[node2] 10.77.0.12 has 1,2"]


def test_an_engine_that_needs_a_gpu_is_not_measured_on_a_node_without_one(harness, jobs, tiny_model):
    assert "has no NVIDIA GPU" in harness.run(f"{QUICK} {tiny_model}", status=1)


def test_a_tuning_takes_a_start_again_that_was_cancelled_or_given_other_hardware(harness, jobs):
    words = ["tune", *QUICK.split(), "--tokenizer", harness.tokenizer, "--repeats", "2", "--space", "ttft=200,5"]
    words += ["--n-gpu", "0", "--command", harness.sim_command("--ttft-ms {ttft}")]
    process = subprocess.Popen(harness.argv(*words), cwd=harness.folder, stdout=-1, stderr=-2, text=True)
    harness.wait_for(lambda: len(jobs()) == 2)
    slurm("scancel", [*jobs()][1])
    assert "was cancelled" in finish(process, 1)
    (harness.folder / "sitecustomize.py").write_text("import os\nos.sched_getaffinity = lambda _: range(999)")
    output = harness.call(*words, "--resume", env={"PYTHONPATH": str(harness.folder)}, status=1)
    assert "(999 cores), and the earlier starts ran on CPU" in output
    harness.call(*words, "--resume")
    [tuning] = harness.results["tuning"]
    assert [each["outcome"] for each in tuning["tried"]] == ["measured"] * 2 and tuning["best"] == {"ttft": 5}


@pytest.mark.skipif(not shutil.which("apptainer"), reason="needs Apptainer")
def test_an_engine_runs_on_two_nodes_from_an_image_through_apptainer(harness, jobs, tiny_model):
    """The image is built here, with little more than a `python3`. It borrows the rest from this machine."""
    image = harness.folder / "image"
    borrowed = {"/usr", sys.base_prefix, *(path for path in sys.path if Path(path).is_dir() and "pytest" not in path)}
    borrowed |= {sys.prefix, str(Path(__file__).parents[4])}
    for folder in ("etc", "tmp", "proc", "sys", "dev", "root", "opt/bin", ".singularity.d/env"):
        (image / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    (image / ".singularity.d/env/10-image.sh").write_text("export PATH=/opt/bin:/usr/bin WHOSE=image\n")
    for name in ("99-base.sh", "99-runtimevars.sh"):  # every image has them, and they let APPTAINERENV_ win
        (image / ".singularity.d/env" / name).touch()
    python = image / "opt/bin/python3"
    python.write_text(f'#!/bin/sh\necho "in $APPTAINER_NAME with $WHOSE" >&2\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)

    subprocess.run(["apptainer", "-q", "build", "engine.sif", image], cwd=harness.folder, check=True)
    shutil.rmtree(image)

    more = ["--set", "image=engine.sif", "--set", "env=WHOSE=1 OTHER=an0ther-s3cr3t", "--set", "tensor_parallel=2"]
    env = {"APPTAINER_BIND": ",".join(sorted(filter(None, borrowed))), "APPTAINER_NO_PRIVS": "1"}  # as a user's would
    harness.run(f"{QUICK} --gpus none --nnodes 2 {tiny_model}", *more, env=env)
    [log] = harness.folder.glob("results/runs/*/logs/*.log")
    assert {"in engine.sif with 1", "[node2] in engine.sif with 1"} <= {*log.read_text().splitlines()}
    assert harness.cells[0]["valid"] and not engines("engines.llmeng") and not holding_secrets(harness)


def test_an_engine_runs_as_a_step_of_its_own_as_under_pyxis(harness, jobs):
    """Pyxis itself needs enroot. This srun takes its flags and drops them, which leaves the step."""
    env = wrapped(
        harness,
        "srun",
        '[ "$1" = --help ] && exec echo --container-image\n'
        'for w; do shift; case $w in --*container-*) echo "$w" >> flags;; *) set -- "$@" "$w";; esac; done',
    )
    command = shlex.join(["sh", "-c", f"printenv SLURM_CPUS_ON_NODE > cpus; exec {harness.sim_command()}"])
    harness.run(f"{QUICK} --slurm=--exclusive --set image=registry.invalid/engine:1", "--command", command, env=env)
    assert "--container-image=registry.invalid#engine:1" in (harness.folder / "flags").read_text().split()
    assert harness.cells[0]["valid"] and (harness.folder / "cpus").read_text() == "8\n"
    harness.wait_for(lambda: not engines("engines.sim"))
