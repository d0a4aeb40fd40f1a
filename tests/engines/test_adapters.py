import importlib
import json
import shlex

import pytest

from engines import catalog
from engines.adapters.parsers import formats_of
from engines.launchers import launcher_for
from engines.launchers.docker.container import Mount, plan_container
from engines.spec import EngineError, Site

NAMES = list(catalog.built_in())


@pytest.fixture
def plan(engine):
    def make(name, settings=None, version=None, **fields):
        weights = {"gguf": "org/model-GGUF"} if name == "llamacpp" else {}
        asked = engine(name, weights | (settings or {}), **{"device": "cuda"} | fields)
        adapter = catalog.adapter_for(asked)
        site = Site(host="127.0.0.1", port=9000, scratch="/s", model=asked.model, version=version or adapter.version)
        return adapter.launch(asked, site)

    return make


def line(launch):
    return " ".join(launch.commands[0])


@pytest.mark.parametrize("name", NAMES)
def test_an_engine_listens_where_it_is_told_without_telemetry(plan, name):
    launch = plan(name, {"args": "--extra 'a b'", "env": {"A": 1}})
    assert {"127.0.0.1", "9000"} <= set(launch.commands[0])
    assert launch.commands[0][-2:] == ("--extra", "a b")
    assert (launch.env["A"], launch.env["DO_NOT_TRACK"]) == ("1", "1")
    assert launch.effective["prefix_cache"] is True


@pytest.mark.parametrize("name", NAMES)
def test_args_cannot_override_a_setting_by_the_adapters_own_flag(plan, name):
    table = importlib.import_module(f"engines.adapters.{name.removesuffix('-threaded')}").FLAGS
    values = {"dtype": "float16", "memory_fraction": 0.5, "kv_cache": "fp8", "quantization": "awq"}
    values |= dict.fromkeys(("max_context", "max_running", "max_batch_tokens"), 7)
    flags = {key: table[key] for key in values if isinstance(table.get(key), str)}
    assert flags
    for key, flag in flags.items():
        with pytest.raises(EngineError, match=f"Use the setting {key}"):
            plan(name, {key: values[key], "args": [flag, "1"]})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_setting_changes_the_launch_or_is_refused(plan, name, device):
    asked = {
        "dtype": "float16",
        "tensor_parallel": 2,
        "data_parallel": 3,
        "max_context": 777,
        "max_running": 7,
        "max_batch_tokens": 999,
        "memory_fraction": 0.5,
        "prefix_cache": False,
        "chunked_prefill": False,
        "kv_cache": "fp8",
        "quantization": "fp8" if name == "sglang" else "awq",  # it reads awq from the checkpoint
        "eager": True,
        "speculative": "eagle3:2:/models/draft",
        "dummy_weights": True,
        "trust_remote_code": True,
    }
    plain = plan(name, device=device)
    for key, value in asked.items():
        try:
            launch = plan(name, {key: value}, device=device)
        except EngineError as error:
            assert f"cannot honour {key}" in str(error)
        else:
            changed = (launch.commands, launch.env, launch.files) != (plain.commands, plain.env, plain.files)
            assert changed or plain.effective[key] == value, key
            assert launch.effective[key] == value


@pytest.mark.parametrize("name", NAMES)
def test_settings_that_ask_for_nothing_suit_every_engine(plan, name):
    neutral = {"tensor_parallel": 1, "eager": False, "dummy_weights": False, "kv_cache": "auto", "speculative": "none"}
    if name == "vllm-threaded":  # it is always eager, so false asks for something
        del neutral["eager"]
    assert plan(name, neutral).commands == plan(name).commands


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("vllm", ["--generation-config vllm", "--max-num-seqs 256", "--enable-prompt-tokens-details"]),
        ("sglang", ["--sampling-defaults openai", "--max-running-requests 256", "--enable-cache-report"]),
        ("lmdeploy", ["--enable-prefix-caching", "--generation-config lmdeploy"]),
        ("xllm", ["--max_concurrent_requests 16384", "--enable_graph=true", "--enable_schedule_overlap=true"]),
        ("llamacpp", ["--parallel 102 --ctx-size 130560", "--top-k 0", "--cache-ram 0"]),
        ("minisgl", ["--cuda-graph-max-bs 256"]),
        ("transformers", ["--continuous-batching"]),
    ],
)
def test_defaults_that_would_skew_a_comparison_are_levelled(plan, name, flags):
    for flag in flags:
        assert flag in line(plan(name, context=1152))


@pytest.mark.parametrize("name", ["llmeng", "vllm", "sglang", "transformers"])
def test_a_cpu_gets_float32(plan, name):
    assert "--dtype float32" in line(plan(name, device="cpu"))


@pytest.mark.parametrize(
    ("name", "method", "spelling"),
    [
        ("llmeng", "draft", "--forced-acceptance 0.6"),
        ("vllm", "draft", '"rejection_sample_method":"synthetic","synthetic_acceptance_length":3.4'),
        ("sglang", "draft", "SGLANG_SIMULATE_ACC_LEN=3.4"),
        ("trtllm", "eagle3", "TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS=2.4"),
        ("llamacpp", "mtp", "--spec-synth-len 3.4"),
    ],
)
def test_forced_acceptance_means_the_same_in_each_engine(plan, name, method, spelling):
    launch = plan(name, {"speculative": f"{method}:4:/models/draft", "forced_acceptance": 0.6})
    assert spelling in " ".join([*launch.commands[0], *map("=".join, launch.env.items())])
    assert launch.effective["forced_acceptance"] == 0.6
    with pytest.raises(EngineError, match="guesses in every step"):
        plan(name, {"forced_acceptance": 0.6})


@pytest.mark.parametrize("name", NAMES)
def test_only_llmeng_takes_ssd_and_its_draft_counts_as_a_gpu(plan, name):
    if name == "llmeng":
        assert plan(name, {"speculative": "ssd:3:/models/draft"}).effective["gpus"] == 2
        return
    with pytest.raises(EngineError, match="cannot honour speculative=ssd"):
        plan(name, {"speculative": "ssd:3:/models/draft"})


def test_llmeng_splits_and_speculates(plan):
    assert "--tensor-parallel 2" in line(plan("llmeng", {"tensor_parallel": 2}))
    drafting = plan("llmeng", {"speculative": "draft:4:/models/small"})
    assert "--speculative draft:4:/models/small" in line(drafting)
    assert drafting.reads == ("/models/small",)


def test_llmengs_ranks_on_one_gpu_ask_for_one_and_carry_a_caveat(plan):
    apart = plan("llmeng", {"tensor_parallel": 2, "all_reduce": "peer", "share_gpu": False})
    shared = plan("llmeng", {"tensor_parallel": 2, "share_gpu": True})
    assert "--all-reduce peer" in line(apart) and "--share-gpu" in line(shared) and "--share-gpu" not in line(apart)
    assert (apart.caveat, apart.effective.get("gpus")) == (None, None)
    assert "took turns" in shared.caveat and shared.effective["gpus"] == 1


def test_flags_follow_the_installed_version(plan):
    assert "sglang.launch_server" in line(plan("sglang", version="0.5.16"))
    assert line(plan("vllm", version="0.26.0")).startswith("python3 -m vllm.entrypoints.cli.main serve")
    new = line(plan("sglang", {"eager": True}, "1.0.1"))
    assert new.startswith("sglang serve") and "--disable-decode-cuda-graph" in new


def test_only_vllm_on_stand_in_kernels_carries_a_caveat(plan):
    assert "says nothing" in plan("vllm", version="0.30.0", device="cpu").caveat
    real = plan("vllm", version="0.30.0+cpu", device="cpu")
    assert real.caveat is None and "--enforce-eager" not in line(real)
    assert plan("vllm").caveat is None


def test_sglang_has_room_for_a_request_that_fills_max_context(plan):
    assert "--context-length 4096" in line(plan("sglang", {"max_context": 4096}, context=1152))
    assert "--context-length 4104" in line(plan("sglang", {"max_context": 4096}, context=4096))
    assert "--context-length" not in line(plan("sglang", context=1152, model_context=4096))
    assert "--context-length 4104" in line(plan("sglang", context=4096, model_context=4096))
    assert "--context-length 4104" in line(plan("sglang", model_context=4096))  # an evaluation, which may fill it


def test_sglangs_tokenizer_workers_get_time_to_import(plan):
    assert int(plan("sglang", {"tokenizer_worker_num": 4}).env["SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT"]) >= 300


def test_xllm_gets_a_process_and_a_port_for_each_device(plan):
    commands = plan("xllm", {"tensor_parallel": 2, "data_parallel": 2}).commands
    assert [command[command.index("--port") + 1] for command in commands] == ["9000", "9001", "9002", "9003"]
    assert all("--nnodes 4 --master_node_addr 127.0.0.1:9004" in " ".join(command) for command in commands)


def test_trtllm_gets_its_options_in_a_file(plan):
    launch = plan("trtllm", {"prefix_cache": False})
    options = json.loads(launch.files["options.yaml"])
    assert options["enable_chunked_prefill"] and options["kv_cache_config"] == {"enable_block_reuse": False}
    assert options["cuda_graph_config"] == {"enable_padding": True, "max_batch_size": 256}
    assert "/s/options.yaml" in launch.commands[0]


def test_llamacpp_serves_a_gguf_under_the_models_name(plan, tmp_path):
    (gguf := tmp_path / "a b.gguf").touch()
    launch = plan("llamacpp", {"gguf": str(gguf)})
    assert (launch.served_name, launch.reads, launch.commands[0][2]) == ("org/model", (str(gguf),), str(gguf))
    assert "--hf-repo org/model-GGUF:Q8_0" in line(plan("llamacpp", {"gguf": "org/model-GGUF:Q8_0"}))
    with pytest.raises(EngineError, match="is not a file"):
        plan("llamacpp", {"gguf": "missing.gguf"})


def test_threaded_engines_that_share_a_gpu_share_its_memory(plan, engine):
    assert "--gpu-memory-utilization 0.4" in line(plan("vllm-threaded", {"gpus": 1}))
    assert launcher_for(engine("vllm-threaded", {"gpus": 1})).gpus_needed() == 1
    assert launcher_for(engine("vllm-threaded")).gpus_needed() == 2
    assert launcher_for(engine("vllm", {"tensor_parallel": 2, "data_parallel": 3})).gpus_needed() == 6


def test_an_odd_path_stays_one_word_and_out_of_the_served_name(engine, tmp_path, nothing_installed):
    (model := tmp_path / "my $(model), é; v2").mkdir()
    words = shlex.split(launcher_for(engine("vllm", model=str(model))).preview())
    assert words[words.index("serve") + 1] == str(model)
    assert words[words.index("--served-model-name") + 1] == "my-model-v2"


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("llamacpp", "transformers")])
def test_the_levelled_batch_is_as_large_as_the_load(plan, name):
    assert plan(name, peak=8).effective["max_running"] == 256
    assert plan(name, peak=600).effective["max_running"] == 600
    assert plan(name, peak=1024).effective["max_running"] == {"sglang": 2048, "trtllm": 2048}.get(name, 1024)
    assert plan(name, {"max_running": 16}, peak=600).effective["max_running"] == 16


@pytest.mark.parametrize(("name", "device"), [("vllm", "cuda"), ("llmeng", "cpu"), ("llmeng", "cuda")])
def test_a_step_has_a_token_for_every_request_of_the_batch(plan, name, device):
    assert "max_batch_tokens" not in plan(name, peak=1024, device=device).effective
    assert plan(name, peak=9000, device=device).effective["max_batch_tokens"] == 18000
    assert plan(name, {"max_batch_tokens": 128}, peak=600, device=device).effective["max_running"] == 128


def test_a_cache_that_we_size_holds_the_load_as_far_as_there_is_room(plan):
    def slots(**fields):
        return plan("llamacpp", context=1152, **fields).effective["max_running"]

    assert [slots(peak=200, cache_room=room) for room in (None, 150 * 1280, 10**6)] == [102, 150, 200]
    assert slots(peak=1000, cache_room=10**7) == 256
    with pytest.raises(EngineError, match="at most 256 slots"):
        plan("llamacpp", {"max_running": 257})
    assert "--max-total-tokens 65536" in line(plan("sglang", device="cpu", context=896, peak=64, cache_room=10**6))
    assert "--max-total-tokens 20480" in line(plan("sglang", device="cpu", context=896, peak=64, cache_room=20000))


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_sglang_is_left_to_choose_the_kernel_for_a_checkpoints_quantization(plan, method):
    launch = plan("sglang", {"quantization": method}, model_quantization=method)
    assert "--quantization" not in line(launch) and launch.effective["quantization"] == method
    with pytest.raises(EngineError, match=f"cannot honour quantization={method}"):
        plan("sglang", {"quantization": method}, model_quantization="none")
    assert "--quantization fp8" in line(plan("sglang", {"quantization": "fp8"}, model_quantization="none"))


def test_metrics_that_are_off_by_default_can_stay_off(plan):
    assert "--enable-metrics" in line(plan("sglang"))
    assert "--enable-metrics" not in line(plan("sglang", {"metrics": False}))
    options = json.loads(plan("trtllm", {"metrics": False}).files["options.yaml"])
    assert not options["return_perf_metrics"] and not options["enable_iter_perf_stats"]


def test_lmdeploy_decodes_greedily_and_gets_the_back_end_and_method_that_start(plan):
    assert catalog.built_in()["lmdeploy"].dialect.greedy == {"top_k": 1}
    assert "--backend pytorch" in line(plan("lmdeploy", {"kv_cache": "fp8"}))
    assert "--backend" not in line(plan("lmdeploy", {"kv_cache": "int8"}))
    for kind, method in (("deepseek_v3", "deepseek_mtp"), ("qwen3_5_moe", "qwen3_5_mtp")):
        assert f"--speculative-algorithm {method}" in line(plan("lmdeploy", {"speculative": "mtp"}, model_type=kind))


def test_llamacpp_splits_by_tensor_and_not_by_its_deprecated_rows(plan):
    assert "--split-mode tensor" in line(plan("llamacpp", {"tensor_parallel": 2}))


def test_each_engine_says_what_it_runs_as_ngram(plan):
    launches = {name: plan(name, {"speculative": "ngram"}) for name in ("llmeng", "vllm", "sglang", "xllm", "trtllm")}
    said = {name: launch.effective["speculation"] for name, launch in launches.items()}
    assert said["llmeng"] == said["vllm"] and len(set(said.values())) == 4
    assert '"prompt_lookup_min":2,"prompt_lookup_max":4' in line(launches["vllm"])


@pytest.mark.parametrize("asked", ["mtp", "eagle3:2:org/draft"])
def test_xllm_needs_its_draft_in_a_folder(plan, asked):
    with pytest.raises(EngineError, match="in a folder"):
        plan("xllm", {"speculative": asked})


@pytest.mark.parametrize("name", ["llmeng", "vllm", "sglang", "lmdeploy", "trtllm", "xllm"])
def test_a_drafts_folder_is_mounted_in_docker(engine, name, tmp_path, monkeypatch):
    (draft := tmp_path / "draft").mkdir()
    monkeypatch.chdir(tmp_path)
    asked = engine(name, {"speculative": f"{'draft' if name == 'llmeng' else 'eagle3'}:2:draft"}, on="docker")
    container = plan_container(asked, catalog.adapter_for(asked), "image", 9000)
    assert Mount(str(draft), str(draft)) in container.mounts
    assert str(draft) in " ".join([*container.command, *container.member.launch.files.values()])


@pytest.mark.parametrize(
    ("template", "formats"),
    [
        ("{{ messages }}", ("hermes", None)),
        ("<think> <tool_call> {% if add_generation_prompt %}assistant", ("hermes", None)),
        ("<tool_call> {% if add_generation_prompt %}{% if enable_thinking is false %}<think>", ("hermes", "qwen3")),
        ("<tool_call> {% if add_generation_prompt %}<think>", ("hermes", "always")),
        ("<tool_call>\n<function=f>\n<parameter=p>", ("qwen3-coder", None)),
        ("<|start_header_id|>ipython", ("llama-3", None)),
        ("<available_tools> <tool_call><arg_key>", ("laguna", "laguna")),
        ("<tools> <tool_call><arg_key>", ("glm-4.5", "glm-4.5")),
        ("enable_thinking <think> <\uff5cDSML\uff5c calls>", ("deepseek-v4.1", "deepseek-v4.1")),
    ],
)
def test_a_models_parsers_follow_from_its_chat_template(template, formats):
    assert formats_of("qwen3_moe", template) == formats


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("vllm", "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"),
        ("llmeng", "--tool-call-parser hermes --reasoning-parser qwen3"),
        ("sglang", "--tool-call-parser qwen25 --reasoning-parser qwen3"),
        ("lmdeploy", "--tool-call-parser qwen --reasoning-parser default"),
        ("trtllm", "--tool_parser qwen3 --reasoning_parser qwen3"),
        ("xllm", "--tool_call_parser qwen25 --reasoning_parser qwen3"),
    ],
)
def test_parsers_are_started_only_for_data_with_tools_and_yield_to_the_users(plan, name, flags):
    formats = {"tool_format": "hermes", "reasoning_format": "qwen3"}
    assert "parser" not in line(plan(name)) and flags in line(plan(name, **formats))
    own = flags.split()[-2]
    assert f"{own} qwen3" not in line(plan(name, {"args": [f"{own}=mine"]}, **formats)).replace("default", "qwen3")


@pytest.mark.parametrize(
    ("name", "fields", "present", "absent"),
    [
        ("vllm", {"api": "embeddings"}, "--runner pooling", "prefix-caching"),
        ("sglang", {"api": "rerank", "model_type": "bert"}, "--disable-radix-cache --chunked-prefill-size -1", "lora"),
        ("sglang", {"api": "embeddings", "model_type": "bert"}, "--mem-fraction-static 0.7", "lora"),
        ("sglang", {"api": "embeddings", "model_type": "qwen3"}, "--is-embedding", "--disable-radix-cache"),
        ("llamacpp", {"api": "rerank", "context": 600}, "--reranking --batch-size 768 --ubatch-size 768", "--embed"),
        ("xllm", {"api": "embeddings"}, "--task embed", "overlap"),
        ("xllm", {"api": "rerank", "model_type": "qwen3"}, "--enable_qwen3_reranker=true", "--task"),
        ("xllm", {"images": 12}, "--backend vlm --limit_image_per_prompt 12", "--task"),
    ],
)
def test_an_engine_starts_in_the_mode_that_the_requests_need(plan, name, fields, present, absent):
    assert present in line(plan(name, **fields)) and absent not in line(plan(name, **fields))


def test_an_engine_refuses_requests_that_it_cannot_serve(plan):
    for name, fields in [
        ("llmeng", {"api": "rerank"}),
        ("llmeng", {"images": 1}),
        ("xllm", {"api": "embeddings", "batch": 2}),
    ]:
        with pytest.raises(EngineError, match=r"rerank API|no images|batch=1"):
            plan(name, **fields)
