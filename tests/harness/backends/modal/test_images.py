"""Real builds, and runs in what they make. They take minutes, and need the package index and the hub."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from msgspec.structs import replace

from engines import catalog
from harness.plan.planner import make_plan
from harness.suite.spec import Entry, Suite
from reports.store import run_folder
from reports.store.trial_file import read_header
from workloads.parse import parse_data

pytestmark = [
    pytest.mark.docker,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not os.environ.get("HARNESS_TEST_IMAGES"), reason="builds images: set HARNESS_TEST_IMAGES=1"),
]
ROOT = Path(__file__).parents[4]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_RUN = ("--data", "in_out_32_8", "--requests", 4, "--warmup", 1, "--repeats", 1)


@pytest.fixture
def pip_settings():
    """If pip finds wheels in a folder here, such as PyTorch's CPU build, the build is served that folder."""
    settings = {name: os.environ[name] for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL") if name in os.environ}
    folder = os.environ.get("PIP_FIND_LINKS", "")
    if not (folder and Path(folder).is_dir()):
        yield settings | {"PIP_FIND_LINKS": folder}
        return
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield settings | {"PIP_FIND_LINKS": f"http://127.0.0.1:{server.server_port}/"}
        server.shutdown()


def only_cell(process, folder):
    output, _ = process.communicate()
    [cell] = json.loads((folder / "results" / "results.json").read_text())["cells"] or pytest.fail(output)
    assert (cell["requests"]["succeeded"], cell["tokens"]) == (4, cell["tokens"] | {"input": 128, "output": 32}), output
    [path] = run_folder.trial_paths(run_folder.latest_run(folder / "results"))
    return read_header(path)


def test_llmeng_runs_in_our_own_image(daemon, pip_settings, harness, tmp_path):
    import docker

    tag = catalog.adapters()["llmeng"].image
    options = {"buildargs": pip_settings | {"BASE": "test-base:1"}, "network_mode": "host", "forcerm": True}
    try:
        image, _ = daemon.images.build(path=str(ROOT), dockerfile="docker/harness.Dockerfile", tag=tag, **options)
    except docker.errors.BuildError as error:
        pytest.fail("".join(entry.get("stream", "") for entry in error.build_log))
    try:
        assert b"llmeng" in daemon.containers.run(image.id, ["engines"], remove=True)
        trial = only_cell(
            harness("run", "--engine", "llmeng", "--on", "docker", "--model", MODEL, *SMALL_RUN), tmp_path
        )
    finally:
        daemon.images.remove(tag, force=True)
    assert (trial.server.on, trial.server.details["image_digest"]) == ("docker", image.id)


def test_a_wheel_install_builds_its_modal_image_and_runs_a_job_in_it(daemon, standin, tmp_path, harness):
    """The image's steps are really run, on the small base image; the harness's source comes from the wheel alone."""
    from huggingface_hub import hf_hub_download

    from harness.backends.modal.image import PYTHON

    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin" / "pip", "install", "--quiet", "--no-deps", ROOT], check=True)
    [packages] = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(hf_hub_download(MODEL, "tokenizer.json"), tmp_path)

    standin.builds = True
    command = f"{PYTHON} -P -m engines.sim --port {{port}} --model m --tokenizer tokenizer.json"
    arguments = ("--command", command, "--model", "m", "--tokenizer", "tokenizer.json", "--set", "image=team/engine:1")
    process = harness("run", "--on", "modal", *arguments, *SMALL_RUN, python=environment / "bin" / "python")
    assert only_cell(process, tmp_path).server.on == "modal"


def test_a_model_that_jobs_share_is_fetched_once_without_a_gpu(daemon, standin):
    from harness.backends.modal.client import running
    from harness.backends.modal.jobs import download_shared_weights

    hub_settings = {name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_DIS", "HF_ENDPOINT"))}
    standin.named_secrets["huggingface-secret"] = hub_settings
    plan = make_plan(Suite(engines=[Entry(engine="sglang")], models=[MODEL], on="modal", repeats=2), "harness run")
    with running() as session:
        for jobs in (plan.jobs[:1], plan.jobs):
            download_shared_weights(session, jobs, plan.backend.placement, lambda *_: None)
    assert [each.spec.resources.gpu_config.count for each in standin.sandboxes] == [0]
    assert list(standin.state.glob("vo-engine-harness-models/hub/models--*/snapshots/*/model.safetensors"))


def test_llmeng_runs_in_a_sandbox_with_its_model_in_the_volume(daemon, standin, tmp_path):
    """On the CPU, with the tests' own libraries lent to the container."""
    from harness.backends.modal.jobs import run_jobs
    from harness.backends.modal.placement import check_placement

    hub_settings = {name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_DIS", "HF_ENDPOINT"))}
    standin.named_secrets["huggingface-secret"] = hub_settings
    load = {"data": [parse_data("in_out_32_8")], "requests": 4, "warmup": 1, "repeats": 1}
    plan = make_plan(Suite(engines=[Entry(engine="llmeng")], models=[MODEL], on="modal", **load), "harness run")
    jobs = [replace(job, engine=replace(job.engine, device="cpu", gpu_ids=()), gpus=0) for job in plan.jobs]
    folder, events = run_folder.create_run(tmp_path, plan.run), []
    run_jobs(jobs, folder, check_placement("l4", 1, 1, 0), parallel=1, emit=lambda _, e: events.append(e))
    assert run_folder.read_failures(folder) == []
    assert [event.result.tokens.output for event in events if event.kind == "trial"] == [32]
    assert list(standin.state.glob("vo-engine-harness-models/hub/models--*/snapshots/*/model.safetensors"))
