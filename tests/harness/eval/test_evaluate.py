"""`harness eval` with the real lm-eval: on llmeng and real weights, and on the simulator for what can go wrong."""

import functools
import io
import json
import shlex
import shutil
import socket
import sys
from pathlib import Path

import pytest
from rich.console import Console

from harness.errors import InputError
from harness.eval.runner import evaluate
from harness.host.hub import tokenizer_file
from harness.plan.grid import CPU_MODEL
from harness.run import runner
from harness.suite.spec import Entry, Suite
from reports.analysis.verdicts import run_failed
from reports.loading import load_results
from workloads.parse import parse_data

lm_eval = pytest.importorskip("lm_eval")

OUT = Path("results")
TASKS = ["choice.yaml", "reply.yaml", "prose.yaml"]


@pytest.fixture(autouse=True)
def in_a_folder_of_tasks(tmp_path, monkeypatch):
    import datasets

    shutil.copytree(Path(__file__).with_name("tasks"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


def quiet():
    return Console(file=io.StringIO())


def score(suite, tasks, limit=None):
    return evaluate(suite, tasks, limit, "harness eval", OUT, quiet())


def sim(label, flags=""):
    words = [sys.executable, "-P", "-m", "engines.sim", "--tokenizer", tokenizer_file(CPU_MODEL)]
    return Entry(label=label, command=f"{shlex.join(words)} --port {{port}} {flags}")


def simulated(*engines, **more):
    return Suite(engines=list(engines), tokenizer=CPU_MODEL, gpus=[], **more)


def lines(*paths):
    return [json.loads(line) for path in sorted(paths) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_llmeng_scores_as_the_transformers_back_end_does(monkeypatch, request):
    torch = pytest.importorskip("torch")
    from lm_eval.tasks import TaskManager

    # On a busy machine, threads that spin for each other take several times as long as one.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)

    suite = Suite(engines=[Entry(engine="llmeng")], settings={"dtype": "float32"}, gpus=[])
    results = score(suite, TASKS)
    reference = lm_eval.simple_evaluate(
        model="hf",
        model_args={"pretrained": CPU_MODEL, "dtype": "float32"},
        device="cpu",
        tasks=TASKS,
        task_manager=TaskManager(include_defaults=False),
    )
    assert not run_failed(results)
    assert [(each.task, each.metric, each.n, each.shots) for each in results.scores] == [
        ("choice", "acc", 6, 0),
        ("choice", "acc_norm", 6, 0),
        ("reply", "exact_match", 6, 1),
        ("prose", "word_perplexity", 6, 0),
    ]
    for each in results.scores:
        figures = reference["results"][each.task]
        assert 0 < each.value == pytest.approx(figures[f"{each.metric},none"], rel=1e-4)
        assert (each.stderr or "N/A") == figures[f"{each.metric}_stderr,none"]
    samples = lines(*OUT.glob("runs/*/scores/*.jsonl"))
    assert len(samples) == 18
    for sample in samples:
        theirs = reference["samples"][sample["task"]][sample["doc_id"]]["filtered_resps"]
        for ours, expected in zip(sample["responses"], theirs, strict=True):
            assert ours == pytest.approx(expected, abs=1e-3)


def test_a_failure_costs_only_its_own_task_or_engine(monkeypatch):
    key = "a-key-that-no-file-may-hold"
    monkeypatch.setenv("THE_KEY", key)
    engines = [
        Entry(label="broken", command=shlex.join([sys.executable, "-c", "exit(7)", "{port}"])),
        sim("one", "--api-key-env THE_KEY --log one.jsonl --reply Paris"),
        sim("two", "--log two.jsonl"),
    ]
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        results = score(simulated(*engines, api_key_env="THE_KEY"), TASKS[:2], limit=3)

    assert run_failed(results)
    assert [(each.label, each.exit_code) for each in results.failures] == [("broken", 7), ("one", None), ("two", None)]
    assert "choice.yaml" in results.failures[1].message and "prompt logprobs" in results.failures[1].message
    assert [(each.label, each.task, each.n) for each in results.scores] == [("one", "reply", 3), ("two", "reply", 3)]
    assert results.scores[0].warnings[0].code == "simulated"
    one, two = (
        sorted(line["body"]["prompt"] for line in lines(Path(log)) if "stop" in line["body"])
        for log in ("one.jsonl", "two.jsonl")
    )
    assert len(one) == 3 and one == two
    assert not any(key.encode() in path.read_bytes() for path in OUT.rglob("*") if path.is_file())


def test_scores_stand_beside_a_run_which_can_still_be_resumed():
    suite = simulated(sim("sim"), data=[parse_data("in_out_16_4")], requests=2)
    measured = runner.run(suite, "harness run", OUT, quiet(), resume=False)
    [scored] = score(simulated(sim("sim")), ["reply.yaml"]).scores
    assert scored.speed.output_tokens_per_s == measured.cells[0].metrics.output_tokens_per_s
    assert load_results(OUT / "results.json").scores == [scored]
    resumed = runner.run(suite, "harness run", OUT, quiet(), resume=True)
    assert (resumed.cells, resumed.scores) == (measured.cells, [scored])


def test_prompts_are_cut_to_the_context_and_the_score_says_so():
    [scored] = score(simulated(sim("sim", "--context 56 --log log.jsonl")), [long_prompts()], limit=2).scores
    assert [len(line["body"]["prompt"]) for line in lines(Path("log.jsonl")) if "stop" in line["body"]] == [52, 52]
    assert any(each.code == "truncated" and each.message.startswith("2 prompts") for each in scored.warnings)


@pytest.mark.slow
def test_a_score_says_which_settings_it_did_not_test(tmp_path):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=49152, **sizes)).save_pretrained("tiny")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(Path(tokenizer_file(CPU_MODEL)).with_name(name), tmp_path / "tiny" / name)
    engines = [
        Entry(engine="llmeng", label="packed", settings={"kv_cache": "int2"}),
        Entry(engine="llmeng", label="guessing", settings={"speculative": "ngram"}),
    ]
    settings = {"max_context": 128, "env": {"OMP_NUM_THREADS": "1"}}
    Path("essay.yaml").write_text("include: prose.yaml\ntask: essay\ndoc_to_target: '{{question * 20}}'")
    suite = Suite(engines=engines, models=["./tiny"], settings=settings, gpus=[])
    scores = score(suite, ["reply.yaml", "essay.yaml"], limit=2).scores
    assert [{each.code for each in scored.warnings} for scored in scores] == [
        {"cache_untested"},
        {"windowed"},
        set(),
        {"decoding_untested", "windowed"},
    ]


def long_prompts():
    Path("long.yaml").write_text("include: reply.yaml\ntask: long\nnum_fewshot: 4\n")
    return "long.yaml"


def test_a_group_stands_for_its_members(monkeypatch):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("harness.eval.tasks.TaskManager", lambda include_path, **_: own_only(include_path))

    def own_only(include_path):
        return TaskManager(include_path=include_path, include_defaults=False)

    long_prompts()
    metrics = "aggregate_metric_list: [{metric: exact_match, filter_list: trim, weight_by_size: true}]"
    Path("group.yaml").write_text(f"group: both\ntask: [reply, long]\n{metrics}\n")
    Path("reply.yaml").write_text(
        Path("reply.yaml").read_text() + "filter_list: [{name: trim, filter: [{function: take_first}]}]\n"
    )
    [scored] = score(simulated(sim("sim")), ["group.yaml"], limit=2).scores
    assert (scored.task, scored.metric, scored.n) == ("both", "exact_match,trim", 4)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "There is no task file"),
        ("task: [", "Cannot load the task"),
        ("", "Cannot load the task"),
        ("include: choice.yaml\ntask: bad\ndoc_to_text: '{{absent}}'", "absent"),
        ("include: choice.yaml\ntask: bad\ndataset_kwargs: {data_files: {test: gone.jsonl}}", "gone.jsonl"),
        ("include: choice.yaml\ntask: bad\nunsafe_code: true", "runs the model's code"),
        ("include: choice.yaml\ntask: bad\ndoc_to_target: '{{answer + 1}}'", "Question 2 of bad has the answer 2"),
        ("include: choice.yaml\ntask: bad\ndoc_to_target: question", "none of its 2 choices"),
        ("include: choice.yaml", "both hold a task 'choice'"),
    ],
)
def test_a_bad_task_is_refused_before_anything_starts(content, complaint):
    if content is not None:
        Path("bad.yaml").write_text(content)
    with pytest.raises(InputError, match=complaint):
        score(simulated(sim("sim")), ["choice.yaml", "bad.yaml"])
    assert not OUT.exists()


def test_an_unknown_name_is_refused(monkeypatch):
    from lm_eval.tasks import TaskManager

    arc = Path(lm_eval.__file__).parent / "tasks/arc"  # indexing every task takes ten seconds
    few = TaskManager(include_path=arc, include_defaults=False)
    monkeypatch.setattr("harness.eval.tasks.TaskManager", lambda **_: few)
    with pytest.raises(InputError, match="Did you mean 'arc_easy'"):
        score(simulated(sim("sim")), ["arc_esy"])


def test_dummy_weights_and_a_missing_extra_are_refused(monkeypatch):
    pytest.importorskip("torch")
    with pytest.raises(InputError, match="Random weights"):
        score(Suite(engines=[Entry(engine="llmeng")], settings={"dummy_weights": True}), TASKS)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(InputError, match="extra `eval`"):
        score(simulated(sim("sim")), TASKS)
    assert not OUT.exists()
