"""TensorRT-LLM. All that its older command line lacks goes through the options file, which every release reads."""

import json
from pathlib import PurePath
from typing import Any

from engines.adapters.flags import (
    Table,
    check_experts,
    forced_guesses,
    refuse,
    speculating,
    translate,
    usual_speculation,
)
from engines.adapters.parsers import parser_flags
from engines.settings import OPEN_ENDED_RUNNING, levelled
from engines.spec import Adapter, Dialect, Engine, Launch, Setting, Site

VERSION = "1.2.1"
OPTIONS_FILE = "options.yaml"
FLAGS: Table = {
    "tensor_parallel": "--tp_size",
    "pipeline_parallel": "--pp_size",
    "expert_parallel": "--ep_size",
    "max_context": "--max_seq_len",
    "max_running": "--max_batch_size",
    "max_batch_tokens": "--max_num_tokens",
    "trust_remote_code": {True: ("--trust_remote_code",)},
}
CACHE_OPTIONS = {
    "prefix_cache": "enable_block_reuse",
    "memory_fraction": "free_gpu_memory_fraction",
    "kv_cache": "dtype",
}
IN_FILE = (*CACHE_OPTIONS, "dtype", "chunked_prefill", "eager", "dummy_weights", "metrics")


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine, own_running=2048, own_batch_tokens=8192)
    check_experts(engine, values, values.get("tensor_parallel", 1))
    flags, effective = translate(values, FLAGS)
    flags += parser_flags(engine, "trtllm")
    effective |= {key: values[key] for key in IN_FILE if key in values}
    options = {
        "dtype": values["dtype"],
        "enable_chunked_prefill": values["chunked_prefill"],
        "kv_cache_config": {option: values[key] for key, option in CACHE_OPTIONS.items() if key in values},
        "return_perf_metrics": values.get("metrics", True),
        "enable_iter_perf_stats": values.get("metrics", True),
        # By default only a batch of exactly a graph's size uses one, and the sizes stop at 128.
        "cuda_graph_config": {
            "enable_padding": True,
            "max_batch_size": min(values["max_running"], max(OPEN_ENDED_RUNNING, engine.peak)),
        },
    }
    if "eager" in values:
        options["cuda_graph_config"] = None
    if "dummy_weights" in values:
        options["load_format"] = "dummy"
    if "speculative" in values:
        options["speculative_config"] = config = _speculative_config(engine)
        effective |= speculating(values, config["decoding_type"])
    env = {"TRTLLM_NO_USAGE_STATS": "1"}
    if (forced := forced_guesses(engine, effective)) is not None:
        if forced % 1 and values["speculative"].startswith("draft"):  # It would fall back to real acceptance.
            remedy = "With a draft model it forces only a whole number of guesses: choose such a share."
            refuse(engine, f"forced_acceptance={values['forced_acceptance']}", remedy)
        env["TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS"] = f"{forced:g}"
    command = (
        *(site.program("trtllm-serve"), site.model, "--host", site.host, "--port", str(site.port), *flags),
        *("--extra_llm_api_options", f"{site.scratch}/{OPTIONS_FILE}"),
    )
    return Launch(
        commands=(command,),
        served_name=PurePath(site.model).name if site.model.startswith("/") else site.model,
        env=env,
        files={OPTIONS_FILE: json.dumps(options, indent=2)},  # JSON is YAML
        effective=effective,
    )


def _speculative_config(engine: Engine) -> dict[str, Any]:
    asked = usual_speculation(engine)
    if asked.method == "mtp":
        return {"decoding_type": "MTP", "num_nextn_predict_layers": asked.tokens}
    if asked.method == "eagle":
        refuse(engine, "speculative=eagle", "It takes ngram, draft, eagle3 and mtp.")
    kind = {"ngram": "NGram", "draft": "DraftTarget", "eagle3": "Eagle"}[asked.method]
    model = {"speculative_model_dir": asked.source} if asked.source else {}
    return {"decoding_type": kind, "max_draft_len": asked.tokens, **model}


ADAPTER = Adapter(
    name="trtllm",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        health="/health",
        metrics_path="/prometheus/metrics",  # reading its /metrics would drain it
        metrics={
            "running": "trtllm_num_requests_running",
            "waiting": "trtllm_num_requests_waiting",
            "kv_usage": "trtllm_kv_cache_utilization",
            "prefix_hit_tokens": "trtllm_prompt_cached_tokens_total",
        },
        info="/version",
        owner="tensorrt_llm",
    ),
    image=f"nvcr.io/nvidia/tensorrt-llm/release:{VERSION}",
    settings={"metrics": Setting(bool)},
    apis=("responses",),
    takes_images=True,
    devices=("cuda",),
    program="trtllm-serve",
    packages=("tensorrt-llm",),
    remedy="Use --on docker, or install it by NVIDIA's guide and name the environment with --set trtllm.venv=DIR.",
)
