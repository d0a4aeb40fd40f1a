"""What is settled before anything is rented."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from engines.spec import Engine, EngineError
from harness.backends.modal import client, gpu_tests
from harness.backends.modal.image import PLAIN_BASE, requirements
from harness.backends.modal.placement import GPU_TYPES, check_placement
from harness.backends.modal.plan import check_jobs, deadline_s, files_of, preview, recipe_for
from harness.job.spec import Job
from harness.plan.planner import make_plan
from harness.suite.loads import Step
from harness.suite.spec import Entry, Suite
from reports.store.records import Machine, Run
from workloads.parse import parse_data

pytestmark = pytest.mark.usefixtures("standin")
VLLM = Engine(name="vllm", label="vllm", model="org/m", device="cuda")
RUN = Run(id="1", started_at="", command="", harness_version="", seed=1, machine=Machine())
JOB = Job(
    engine=VLLM,
    gpus=1,
    tokenizer=None,
    context=None,
    data=[parse_data("in_out_16_4")],
    steps=[Step(rate_type="synchronous", data=("in_out_16_4",), duration=60)],
    repeats=[0],
    total_repeats=1,
    run=RUN,
)


@pytest.mark.parametrize("gpu_type", GPU_TYPES)
def test_every_gpu_type_is_spelled_as_modal_does(gpu_type):
    assert check_placement(gpu_type.title(), "4", "4", "1").gpu == f"{gpu_type.upper()}:4"


def test_a_node_has_at_most_four_a10s():
    assert check_placement("t4", 8, 1, 0).n_gpu == 8
    with pytest.raises(EngineError, match="from 1 to 4"):
        check_placement("a10", 8, 1, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gpu_type", text) for text in ("v100", "", "h100:2")]
    + [("n_gpu", text) for text in (0, 9, "two", "1.0", "-1", "", "²", True)]
    + [("nnodes", 0), ("nnodes", "5"), ("rdma", 2), ("rdma", "yes"), ("rdma", 1)],
)
def test_bad_hardware_is_refused_by_name(name, value):
    with pytest.raises(EngineError, match=name.upper()):
        check_placement(**{"gpu_type": "a100", "n_gpu": 1, "nnodes": 1, "rdma": 0} | {name: value})


def test_a_run_is_refused_on_several_nodes_or_for_a_url():
    with pytest.raises(EngineError, match="harness serve"):
        check_jobs([JOB], check_placement("h100", 8, 2, 0))
    running = Engine(name="url", label="u", model="", url="http://127.0.0.1:1")
    with pytest.raises(EngineError, match="already running"):
        check_jobs([replace(JOB, engine=running)], check_placement("h100", 1, 1, 0))


@pytest.mark.parametrize(
    ("changes", "minutes"),
    [
        ({}, 60 + 16),
        ({"repeats": [0, 1], "data": [parse_data("in_out_16_4"), parse_data("in_out_8_4")]}, 60 + 4 * 16),
        ({"repeats": [0, 1], "suite": Suite(restart="cell")}, 90 + 2 * 16),
        ({"steps": [Step(rate_type="throughput", requests=10)]}, 60 + 75),
        ({"steps": [Step(rate_type="constant", rate=1, requests=7200, warmup=0)]}, 60 + 135),
        ({"steps": [Step(rate_type="capacity", duration=60)]}, 60 + 17 * 16),
        ({"steps": [Step(rate_type="synchronous", duration=200_000)]}, 24 * 60),
    ],
)
def test_a_deadline_covers_every_cell_that_the_job_can_come_to(changes, minutes):
    job = replace(JOB, **changes)
    steps = [replace(step, data=tuple(data.name for data in job.data)) for step in job.steps]
    assert deadline_s(replace(job, steps=steps)) == minutes * 60


def test_the_most_gpu_time_is_the_sum_of_the_deadlines(tmp_path):
    job = replace(JOB, engine=replace(VLLM, model=str(tmp_path)))  # a model whose config cannot be had
    text = preview([job] * 3, check_placement("h100", 4, 1, 0))
    assert "3 containers of 4 x h100. At most 15.2 GPU-hours" in text  # 3 x 76 min x 4


def test_our_own_engines_are_put_together_from_public_images():
    llmeng, threaded = (recipe_for(replace(VLLM, name=name)) for name in ("llmeng", "vllm-threaded"))
    assert (llmeng.base, llmeng.extras) == (PLAIN_BASE, ("llmeng",))
    assert (threaded.base, threaded.extras) == (recipe_for(VLLM).base, ())


def test_the_harness_gets_the_versions_that_are_installed_here():
    import numpy

    assert f"numpy=={numpy.__version__}" in requirements([])
    assert not any(line.startswith("torch") for line in requirements([]))
    assert any(re.fullmatch(r"torch[>=]=[\d.]+", line) for line in requirements(["llmeng"]))  # never a +cpu build


def test_a_users_files_go_along_under_their_own_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("model/tokenizer.json", "a.jsonl", "home/b.csv", "m.gguf", "unrelated.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    engine = replace(VLLM, name="llamacpp", model="./model", settings={"gguf": "m.gguf"})
    data = ["in_out_16_4", {"mix": [{"file": "a.jsonl"}, {"file": "~/b.csv"}]}, "hf://datasets/o/n/f.jsonl"]
    files = recipe_for(engine, files_of(replace(JOB, engine=engine, data=list(map(parse_data, data))))).files
    assert set(files) == {f"{tmp_path}/model", f"{tmp_path}/a.jsonl", f"{tmp_path}/m.gguf", "/root/b.csv"}


def test_a_draft_models_folder_goes_along(tmp_path):
    assert recipe_for(replace(VLLM, settings={"speculative": f"draft:3:{tmp_path}"})).files == {str(tmp_path): tmp_path}
    assert recipe_for(replace(VLLM, settings={"speculative": "draft:3:org/draft"})).files == {}


def test_the_image_builder_is_pinned_unless_the_user_has_chosen_one(standin, monkeypatch):
    from modal.config import config

    for chosen, used in (("", client.IMAGE_BUILDER), ("2026.10", "2026.10")):
        monkeypatch.setenv("MODAL_IMAGE_BUILDER_VERSION", chosen)
        with client.running():
            assert config["image_builder_version"] == used


def test_a_missing_token_is_found_before_the_run_begins(monkeypatch):
    monkeypatch.delenv("MODAL_TOKEN_ID")
    command = Entry(command="serve {port}", settings={"image": "e:1"})
    suite = Suite(engines=[command], on="modal", tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")
    plan = make_plan(suite, "", dry_run=True)
    assert "GPU-hours" in plan.backend.preview(plan.jobs)
    with pytest.raises(EngineError, match="modal setup"):
        make_plan(suite, "")


@pytest.mark.parametrize("dry_run", [False, True])
def test_weights_that_may_not_fit_are_refused(tmp_path, dry_run):
    shape = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
    shape |= {"model_type": "qwen3", "head_dim": 128, "intermediate_size": 25600, "vocab_size": 151936}
    (tmp_path / "config.json").write_text(json.dumps(shape))

    def check(gpu_type, **settings):
        keys = {"models": [str(tmp_path)], "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "settings": settings}
        make_plan(
            Suite(engines=[Entry(engine="vllm")], on="modal", gpu_type=gpu_type, n_gpu=2, **keys), "", dry_run=dry_run
        )

    check("a100-80gb")
    check("a100", tensor_parallel=2)
    for settings in ({}, {"data_parallel": 2}):
        with pytest.raises(EngineError, match="61 GiB, and 1 x a100 is sure of only 40"):
            check("a100", **settings)


def test_a_target_that_does_not_exist_is_refused(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[4])
    with pytest.raises(EngineError, match="does not exist"):
        gpu_tests.main(["tests/nothing.py::test_it"])
