"""A cell's `reproduce` command, given to the real command line, plans that same cell."""

import random
import shlex

import pytest
from msgspec import structs
from typer.testing import CliRunner

from harness.cli import app
from harness.host import hub
from harness.job.execute import cell_of
from harness.job.spec import workload_of
from harness.plan.planner import make_plan
from harness.run import dry_run
from harness.suite.loads import to_load
from harness.suite.validate import to_suite
from reports.analysis.reproduce import reproduce
from reports.store.identity import cell_id
from reports.store.records import Client, Server, Trial

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STARTED = [
    {"engine": "llmeng"},
    {"engine": "llmeng", "label": "mine, it's", "settings": {"policy": ["fifo", "spf"], "max_running": 8}},
    {"engine": "vllm", "settings": {"eager": [True, False], "env": {"OMP_NUM_THREADS": "2"}}},
]
ADDRESSED = [
    {"url": "http://localhost:1", "settings": {"served_name": "theirs"}},
    {"url": "localhost:2", "label": "a/b"},
    {"url": "localhost:3", "label": "prod", "settings": {"api_key_env": "PROD_KEY"}},
    {"command": "serve --port {port}", "label": "own"},
]
DATA = [
    "in_out_16_8",
    "in_out_64_8:turns=2:think=1",
    {"name": "ranged", "input": {"min": 8, "max": 32}, "output": 4},
    {"mix": [{"data": "in_out_16_8", "weight": 3}, "in_out_32_4"], "name": "mixed"},
]
LOADS = [
    {"rate_type": "synchronous"},
    {"rate_type": "throughput"},
    {"rate_type": "concurrency", "concurrency": [2, 5]},
    {"rate_type": "constant", "rate": 0.25},
    {"rate_type": "poisson", "rate": 3, "burstiness": 0.5},
]
PLACES = [{}, {"gpus": "none"}, {"on": "modal", "gpu_type": "h100", "n_gpu": 2, "nnodes": 1, "rdma": 0}]
OPTIONS = {"ignore_eos": False, "timeout": 7, "restart": "cell", "api": "chat", "slo": "ttft.p99<1s", "repeats": 2}


def random_suite(rng):
    place = rng.choice(PLACES)
    sizes, warmups = [{}, {"requests": 9}, {"duration": 1.5}], [{}, {"warmup": 0}, {"warmup": 3}]
    tree = {
        "models": MODEL,
        "engines": rng.sample(STARTED[:2] + (STARTED[2:] if "on" in place else ADDRESSED), 2),
        "data": rng.sample(DATA, 2),
        "loads": [load | rng.choice(sizes) | rng.choice(warmups) for load in rng.sample(LOADS, 2)],
    }
    return to_suite(tree | place | dict(rng.sample(sorted(OPTIONS.items()), 3)), str)


def trials(plan):
    """Each planned cell as a trial, with all that decides its hardware and requests."""
    for job in plan.jobs:
        for data, _, step in job.tasks():
            workload = workload_of(data, hub.find_tokenizer(job.tokenizer, job.engine.model), job.context, job.data_api)
            load = to_load(step, workload)
            cell = cell_of(job, job.engine.model, workload, step, load, None)
            facts = {"server": Server(start_id="", on="", hardware=""), "client": Client(clock="kernel", workers=1)}
            trial = Trial(cell=cell, repeat=0, started_at="", planned_warmup=to_load(step).warmup, **facts)
            suite = {key: getattr(job.suite, key) for key in (*OPTIONS, "gpus", *PLACES[2])}
            engine = [getattr(job.engine, key) for key in ("url", "command", "device", "gpu_ids", "api_key_env")]
            yield trial, (cell_id(cell), cell, load, data.parts, data.weights, suite, engine)


@pytest.mark.parametrize("seed", range(16))
def test_a_cells_command_plans_the_same_cell(seed, monkeypatch):
    rng, planned = random.Random(seed), []
    monkeypatch.setattr(dry_run, "print_plan", lambda console, plan: planned.append(plan))
    plan = make_plan(random_suite(rng), "", dry_run=True)
    trial, expected = rng.choice(list(trials(plan)))
    command, note = reproduce(trial, plan.run, plan.suite.repeats)
    assert CliRunner().invoke(app, [*shlex.split(command)[1:], "--dry-run"], catch_exceptions=False).exit_code == 0
    assert note is None and all(again == expected for _, again in trials(planned[0])), command

    probe = structs.replace(trial, cell=structs.replace(trial.cell, search="sweep"))
    assert "another id" in reproduce(probe, plan.run, 1)[1]


def test_a_masked_secret_is_named_and_what_flags_cannot_say_is_null():
    def reproduced(**keys):
        plan = make_plan(to_suite({"models": MODEL, "engines": "llmeng"} | keys, str), "", dry_run=True)
        return reproduce(next(trials(plan))[0], plan.run, 1)

    command, note = reproduced(settings={"env": {"DB_PWD": "hunter2hunter2"}})
    assert "hunter2" not in command and "masked" in note
    assert reproduced(data=[{"name": "a,b", "input": 8, "output": 8}])[0] is None
