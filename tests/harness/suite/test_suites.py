"""From a suite file and flags to a plan."""

import re

import pytest

from engines.launchers import launcher_for
from harness.backends import backend_for, local
from harness.backends.modal.placement import placement_of
from harness.errors import InputError, bad_input_errors
from harness.host import machine, model_size
from harness.plan import candidates, planner
from harness.suite.file import built_in_suites, read_suite
from harness.suite.flags import apply_flags
from harness.suite.loads import expand_steps, to_load
from harness.suite.spec import Suite
from reports.store.records import Gpu, Machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def suite_of(tmp_path, text, encoding="utf-8"):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return read_suite(str(tmp_path / "s.yaml"))


def planned(suite=None, settings=(), **flags):
    return planner.make_plan(apply_flags(suite or Suite(), {"models": MODEL} | flags, settings), "", dry_run=True)


def loads(suite=None, **flags):
    steps = expand_steps(apply_flags(suite or Suite(), flags), fast_engine=False)
    return [(s.rate_type, s.rate or s.concurrency, s.requests or s.duration) for s in steps]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data: in_out_8_8\nrepeets: 2", "line 2: unknown key 'repeets'. Did you mean 'repeats'?"),
        ("engines:\n- vllm\n- engine: vllm\n  lable: x", "line 4: unknown key 'lable'. Did you mean 'label'?"),
        ("loads:\n- rate-type: constant", "line 2: unknown key 'rate-type'. Did you mean 'rate_type'?"),
        ("settings:\n  eager: true\n  dtyp: auto", "line 3: unknown setting 'dtyp'. Did you mean 'dtype'?"),
        ("loads:\n- throughput\n- poison", "line 3: rate_type cannot be 'poison'. Did you mean 'poisson'?"),
        ("data:\n- in_out_8_8\n- {input: 8, ouput: 8}", "line 3: Data input=8:ouput=8: unknown option 'ouput'"),
        ("\nrate: [1, .nan]", "line 2: rate cannot be nan"),
        ("repeats: many", "line 1: repeats cannot be 'many'. Give a whole number"),
        ("requests: 1\nduration: 1", "line 2: give a number of requests or a duration, not both"),
        ("engines:\n- {label: x}", "line 2: give exactly one of"),
        ("seed: 1\nseed: 2", "line 2: 'seed' is given twice"),
        ("data: [a\nseed: 2", "line 2: not valid YAML"),
        ("seed: !!python/name:os.getcwd", "not valid YAML"),
        ("data: &a [*a]", "over a suite's limits"),
        ("# nothing", "holds no suite"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"),
    ],
)
def test_a_wrong_suite_is_refused_with_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(bad_input_errors(), match=re.escape(message)):
        suite_of(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "on: docker\nrate: 1e1\nsettings: {megakernel: off}\n"
    clean = suite_of(tmp_path, text)
    assert (clean.on, clean.rate, clean.settings) == ("docker", [10], {"megakernel": "off"})
    assert suite_of(tmp_path, text.replace("\n", "\r\n"), encoding) == clean


def test_data_is_found_beside_its_suite(tmp_path):
    (tmp_path / "p.txt").write_text("hello\n")
    [workload] = planned(suite_of(tmp_path, "data: p.txt:output=5"), engines="llmeng").models[MODEL].workloads
    assert (workload.name, workload.rows, workload.mean_output) == ("p.txt:output=5", 1, 5)


def test_flags_override_a_suite_and_keep_the_rest():
    quick = read_suite("quick")
    assert loads(quick, rate_type="constant", rate=[2, 3]) == [("constant", 2, 8), ("constant", 3, 8)]
    assert [extent for *_, extent in loads(quick, duration=5)] == [5, 5, 5]
    assert loads(read_suite("grid"), rate=2, requests=9)[1:] == [("throughput", None, 9), ("constant", 2, 9)]
    assert loads(read_suite("threaded"), rate_type="poisson", rate=4) == [("poisson", 4, 1000)]


def test_a_load_may_have_data_of_its_own_until_a_flag_overrides_it(tmp_path):
    suite = suite_of(tmp_path, "data: in_out_8_8\nloads:\n- synchronous\n- {rate: 2, data: [in_out_9_9, in_out_8_8]}")

    def cells(**flags):
        return [(data.name, step.rate) for data, _, step in planned(suite, engines="llmeng", **flags).jobs[0].tasks()]

    assert cells() == [("in_out_8_8", None), ("in_out_8_8", 2), ("in_out_9_9", 2)]
    assert cells(data="in_out_7_7") == [("in_out_7_7", None), ("in_out_7_7", 2)]


def test_flags_keep_what_a_suite_says_in_other_places(tmp_path):
    suite = suite_of(tmp_path, "engines: {engine: all, settings: {max_running: 3}}\nloads: {data: in_out_9_9, rate: 2}")
    for flags, settings in (({"engines": "llmeng"}, []), ({}, ["llmeng.eager=true"])):
        [job] = [j for j in planned(suite, settings, rate_type="throughput", **flags).jobs if j.engine.name == "llmeng"]
        assert (job.engine.settings["max_running"], [data.name for data in job.data]) == (3, ["in_out_9_9"])
    assert loads(suite_of(tmp_path, "rate: 5"), rate_type="synchronous") == [("synchronous", None, None)]


def test_a_variable_is_only_the_default_of_a_modal_key(monkeypatch):
    monkeypatch.setenv("GPU_TYPE", "l4")
    assert [placement_of(Suite(gpu_type=own)).gpu_type for own in (None, "h100")] == ["l4", "h100"]


def test_a_rate_or_a_concurrency_implies_its_load():
    assert loads() == [("synchronous", None, None)]
    assert loads(rate=2) == [("constant", 2, None)]
    assert loads(concurrency=4) == [("concurrency", 4, None)]
    both = [("throughput", None, None), ("concurrency", 4, None)]
    assert loads(rate_type=["throughput", "concurrency"], concurrency=4) == both
    with pytest.raises(InputError, match="does not apply"):
        loads(rate=2, concurrency=4)


@pytest.mark.parametrize(("fast_engine", "in_flight"), [(False, 8), (True, 256)])
def test_throughput_defaults(fast_engine, in_flight):
    [timed] = expand_steps(Suite(rate_type=["throughput"]), fast_engine)
    [counted] = expand_steps(Suite(rate_type=["throughput"], requests=500), fast_engine)
    assert (to_load(timed).duration_s, to_load(timed).concurrency) == (30, in_flight)
    assert (to_load(counted).duration_s, to_load(counted).concurrency) == (None, None)


def test_settings_given_twice_make_a_grid_with_one_server_each():
    settings = ["max_running=4", "max_running=8", "vllm.eager=true", "llmeng.max_running=2"]
    jobs = planned(settings=settings, engines=["llmeng", "vllm"], rate_type="all").jobs
    assert [(job.engine.label, job.engine.settings) for job in jobs] == [
        ("llmeng", {"max_running": 2}),
        ("vllm max_running=4", {"max_running": 4, "eager": True}),
        ("vllm max_running=8", {"max_running": 8, "eager": True}),
    ]


def test_under_all_an_engine_that_cannot_run_is_listed_even_with_settings_of_its_own():
    run = planned(settings=["llmeng.eager=true", "xllm.max_running=4"], engines="all")
    assert [job.engine.settings for job in run.jobs if job.engine.name == "llmeng"] == [{"eager": True}]
    assert "xllm" not in {job.engine.name for job in run.jobs}
    assert all(each.remedy for each in run.run.skipped) and "xllm" in {each.engine for each in run.run.skipped}


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        ({"engines": "vlm"}, [], "Did you mean 'vllm'"),
        ({"rate_type": "synchronous", "rate": 2}, [], "does not apply"),
        ({"rate_type": "concurrency"}, [], "--concurrency"),
        ({"rate_type": "capacity"}, [], "needs an SLO"),
        ({"rate_type": "replay"}, [], "no timestamps"),
        ({"slo": "ttft<1"}, [], "Cannot read the SLO"),
        ({"rate": "-1"}, [], "--rate: rate cannot be"),
        ({"data": "in_out_8192_8"}, [], "8,?192"),
        ({"data": "missing.jsonl"}, [], "missing.jsonl"),
        ({"models": "./missing"}, [], "no folder"),
        ({"rate": list(range(1, 1000)), "data": "all", "rate_type": ["constant", "poisson"]}, [], "limit is 10,000"),
        ({"on": "modal", "gpu_type": "h900"}, [], "h900"),
        ({}, ["vllm.eager=true"], "not in this run"),
        ({"n_gpu": 8}, [], "only with --on modal"),
        ({"gpus": [0, 1, 2], "price_per_hour": 2}, ["tensor_parallel=1", "tensor_parallel=3"], "one price"),
        ({"engines": ["llmeng", {"command": "x {port}"}]}, ["max_running=4"], "max_running"),
        ({}, ["eager"], "a setting and its value"),
        ({}, ["served_name=m"], "It is for --url"),
        ({"engines": "transformers"}, ["speculative=ngram"], "speculative"),
        ({"engines": [{"url": "http://a:1"}, {"url": "http://a:1/x"}]}, [], "Two engines are called"),
    ],
)
def test_bad_input_is_refused_while_planning(flags, settings, message):
    with pytest.raises(bad_input_errors(), match=message):
        planned(settings=settings, **{"engines": "llmeng"} | flags)


def test_a_label_with_a_full_stop_does_not_garble_a_refusal():
    engine = {"engine": "transformers", "label": "Dr. Fast", "settings": {"max_running": 4}}
    with pytest.raises(InputError, match=r"^Dr\. Fast cannot run: it cannot honour max_running=4\. Leave it out"):
        planned(engines=engine)


def test_weights_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr(local, "this_machine", lambda: Machine(gpus=[Gpu("small", 200 * 2**20)] * 2))
    with pytest.raises(InputError, match="tensor_parallel"):
        planned(engines="vllm", gpus=[0, 1])
    assert planned(settings=["tensor_parallel=2"], engines="vllm", gpus=[0, 1]).jobs[0].engine.gpu_ids == (0, 1)


def test_weights_beyond_a_cpus_memory_are_refused_except_in_a_dry_run(monkeypatch):
    monkeypatch.setattr(local, "this_machine", lambda: Machine(memory_bytes=400 * 2**20))
    made = planned(engines="llmeng", gpus=[])
    with pytest.raises(InputError, match="on a CPU"):
        backend_for(made.suite).check_fit(made.jobs[0].engine, made.models[MODEL].facts)
    made = planned(settings=["dtype=bfloat16"], engines="llmeng", gpus=[])
    backend_for(made.suite).check_fit(made.jobs[0].engine, made.models[MODEL].facts)


def test_a_dry_run_for_modal_ignores_what_is_installed_here():
    engine = planned(engines="llmeng").jobs[0].engine
    assert launcher_for(engine).preview(installed=False).startswith("python3 ")


def test_gpu_machines_get_their_own_defaults(monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: [2, 3])
    [candidate], _ = candidates.choose_engines(backend_for(apply_flags(Suite(), {"engines": "vllm"}), dry_run=True))
    assert (candidate.engine.model, candidate.engine.gpu_ids) == ("Qwen/Qwen3-0.6B", (2,))
    assert planned(engines="vllm").suite.repeats == 3
    assert machine.hardware_name(Machine(gpus=[Gpu("H100", 1)] * 4), (2, 3)) == "2 x H100"


@pytest.mark.parametrize("kind", ["LlamaConfig", "MistralConfig", "Qwen2Config", "Qwen3Config", "Qwen3MoeConfig"])
def test_model_sizes_match_transformers(kind):
    import torch
    import transformers

    config = getattr(transformers, kind)(num_hidden_layers=3, tie_word_embeddings=kind == "Qwen3Config")
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert model_size.model_facts(config.to_dict(), None).parameters == pytest.approx(real, rel=1e-3)


@pytest.mark.parametrize("kind", ["gemma3", "gemma3_text", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_a_family_that_the_formulas_do_not_describe_has_no_size(kind):
    import transformers

    facts = model_size.model_facts(transformers.AutoConfig.for_model(kind).to_dict(), None)
    assert (facts.parameters, facts.kv_values_per_token, facts.recurrent) == (None, None, "qwen" in kind)


def test_a_window_leaves_the_cost_of_attention_unknown():
    import transformers

    def facts(kind, **changes):
        return model_size.model_facts(transformers.AutoConfig.for_model(kind, **changes).to_dict(), None)

    assert (facts("mistral").kv_values_per_token, facts("mistral").attention_width) == (None, None)
    assert facts("mistral", sliding_window=None).kv_values_per_token == 2 * 32 * 8 * 128
    assert facts("qwen2").kv_values_per_token


def test_a_model_picks_the_entries_that_were_written_for_it():
    large = "meta-llama/Meta-Llama-3-70B-Instruct"
    entries = apply_flags(read_suite("vllm-nightly"), {"engines": "vllm", "models": [large, "other"]}).engines
    assert [(entry.models, entry.settings) for entry in entries] == [(["other"], {}), ([large], {"tensor_parallel": 4})]


@pytest.mark.parametrize("name", built_in_suites())
def test_built_in_suites_plan(name):
    assert planner.make_plan(apply_flags(read_suite(name), {"models": MODEL}), "", dry_run=True).jobs


def test_a_dry_run_prints_commands_and_a_digest_that_follows_the_seed(harness):
    def dry_run(seed):
        return harness.call("run", "--engine", "vllm", "--data", "in_out_64_8", "--seed", seed, "--dry-run")

    first, again, other = dry_run(1), dry_run(1), dry_run(2)
    assert "vllm serve" in first and "in_out_64_8, synchronous" in first
    digests = [re.search(r"^digest: ([0-9a-f]+)$", text, re.MULTILINE)[1] for text in (first, again, other)]
    assert digests[0] == digests[1] != digests[2]
    assert not list(harness.folder.iterdir())


def test_bad_input_exits_2_and_starts_nothing(harness):
    (harness.folder / "taken").write_text("mine")
    command = harness.sim_command("--log started")
    assert "Cannot write" in harness.run("--out taken/x --data in_out_8_8", "--command", command, status=2)
    assert "neither a file nor a shape" in harness.run("--data in_out_8", "--command", command, status=2)
    assert [path.name for path in harness.folder.iterdir()] == ["taken"]


@pytest.mark.parametrize("tag", ["", "a/b", "..", "-x", "two words", "a\n", "\x1b[2J", "x" * 65])
def test_a_tag_that_could_not_be_typed_as_a_runs_name_is_refused(tag):
    with pytest.raises(InputError, match="--tag: tag cannot be"):
        apply_flags(Suite(), {"tag": tag})
