"""SGLang."""

import os

from engines.adapters import axes
from engines.adapters.flags import (
    Table,
    at_least,
    check_experts,
    cpu_threads,
    forced_guesses,
    is_half_of_a_split,
    lacks_nixl,
    loopback_only,
    nixl_on_loopback,
    outlasting_a_router,
    own_flags,
    refuse,
    served_name,
    speculating,
    translate,
    usual_speculation,
)
from engines.adapters.parsers import parser_flags
from engines.settings import BOOTSTRAP_PORT_OFFSET, Speculation, cpu_cache_tokens, levelled
from engines.spec import Adapter, Availability, Dialect, Engine, Installation, Launch, Setting, Site

VERSION = "1.0.1"
RESERVED_TOKENS = 8  # of its context length, the last few are not for requests
OWN = {
    "tokenizer_worker_num": Setting(int),
    "stream_interval": Setting(int),
    "schedule_conservativeness": Setting(float),
    "enable_mixed_chunk": Setting(bool),
    "cuda_graph_max_bs_decode": Setting(int),
    "attention_backend": Setting(str),
}
FLAGS: Table = {
    "dtype": "--dtype",
    "tensor_parallel": "--tp-size",
    "data_parallel": "--dp-size",
    "pipeline_parallel": "--pp-size",
    "expert_parallel": "--ep-size",
    "max_running": "--max-running-requests",
    "max_batch_tokens": "--max-prefill-tokens",
    "memory_fraction": "--mem-fraction-static",
    "prefix_cache": {True: (), False: ("--disable-radix-cache",)},
    "chunked_prefill": {True: (), False: ("--chunked-prefill-size", "-1")},
    "quantization": "--quantization",
    "kv_cache": "--kv-cache-dtype",
    "eager": {True: ("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph")},
    "dummy_weights": {True: ("--load-format", "dummy")},
    "trust_remote_code": {True: ("--trust-remote-code",)},
    **own_flags(OWN),
}
ALGORITHMS = {"ngram": "NGRAM", "draft": "STANDALONE", "eagle": "EAGLE", "eagle3": "EAGLE3", "mtp": "NEXTN"}
NGRAM = "NGRAM: a tree of guesses from a trie of all requests' tokens, up to 18 deep"


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine, own_running=0 if "speculative" in levelled(engine) else 2048)
    if engine.device == "cpu":
        values.pop("memory_fraction", None)
    check_experts(engine, values, values.get("tensor_parallel", 1))
    if engine.pools and "bert" in (engine.model_type or ""):  # it leaves these on, though an encoder cannot use them
        values = {"prefix_cache": False, "chunked_prefill": False} | values
    flags, effective = translate(values, FLAGS)
    if values.get("chunked_prefill") is False and (engine.pools or engine.device == "cpu"):
        # It would then set 24 GB aside for activations, and not start in less.
        flags += [] if "memory_fraction" in values else ["--mem-fraction-static", "0.7"]
    if engine.api == "embeddings" or (engine.pools and not (engine.model_type or "").startswith("qwen3")):
        flags += ["--is-embedding"]  # Qwen3's reranker generates a yes or a no instead
    flags += parser_flags(engine, "sglang")
    effective |= {key: values[key] for key in ("max_context", "metrics") if key in values}
    if values.get("quantization") in ("awq", "gptq"):
        # Naming either forces its slow kernel. Left out, the method is read from the checkpoint and runs on Marlin.
        at = flags.index("--quantization")
        del flags[at : at + 2]
        if engine.model_quantization not in (None, values["quantization"]):
            refuse(engine, f"quantization={values['quantization']}", "Choose a model that was quantized in that way.")
    if values.get("kv_cache") == "fp8":  # what the other engines mean by it
        flags[flags.index("--kv-cache-dtype") + 1] = "fp8_e4m3"
    if "max_batch_tokens" in values and values.get("chunked_prefill", True):
        flags += ["--chunked-prefill-size", str(values["max_batch_tokens"])]
    if "speculative" in values:
        asked = usual_speculation(engine)
        effective |= speculating(values, NGRAM if asked.method == "ngram" else ALGORITHMS[asked.method])
        flags += _speculative_flags(asked)
    if values.get("metrics", True):
        flags += ["--enable-metrics"]
    flags += ["--sampling-defaults", "openai"]

    # By default its /health generates a token.
    env = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **loopback_only(site, "SGLANG_HOST_IP")}
    env |= outlasting_a_router(engine, "SGLANG_TIMEOUT_KEEP_ALIVE")
    if values.get("tokenizer_worker_num", 1) > 1:
        # By default a worker that is still importing after 10 s is killed and started again, without end.
        env["SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT"] = "600"
    if (forced := forced_guesses(engine, effective)) is not None:  # By default it would write one fixed token.
        env |= {"SGLANG_SIMULATE_ACC_LEN": f"{1 + forced:g}", "SGLANG_SIMULATE_ACC_TOKEN_MODE": "real-draft-token"}
    if context := values.get("max_context") or engine.model_context:
        # Where the longest request is not known, as in an evaluation, it may fill the context.
        if (engine.context or context) + RESERVED_TOKENS > context:
            flags += ["--context-length", str(context + RESERVED_TOKENS)]
            env["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
        elif "max_context" in values:
            flags += ["--context-length", str(context)]
    if is_half_of_a_split(engine):
        if engine.device == "cpu":
            refuse(engine, "prefill and decode on a CPU", "It needs CUDA to hand over its KV cache. Use replicas.")
        effective["kv_transfer"] = transfer = values.get("kv_transfer", "nixl")
        flags += ["--disaggregation-mode", engine.role, "--disaggregation-transfer-backend", transfer]
        flags += ["--disaggregation-bootstrap-port", str(site.port + BOOTSTRAP_PORT_OFFSET)]
        env |= nixl_on_loopback(site)
    if engine.device == "cpu":
        flags += _cpu_flags(engine)
        env |= {"OMP_NUM_THREADS": cpu_threads(engine), "TORCHDYNAMO_DISABLE": "1"}

    name = served_name(engine)
    program = (site.program("sglang"), "serve")
    command = (
        *(program if at_least(site.version, "1.0") else (site.python, "-m", "sglang.launch_server")),
        *("--model-path", site.model, "--served-model-name", name, "--host", site.host, "--port", str(site.port)),
        *(*flags, "--random-seed", "0", "--enable-cache-report", "--log-level-http", "warning"),
    )
    return Launch(commands=(command,), served_name=name, env=env, effective=effective)


def _cpu_flags(engine: Engine) -> list[str]:
    # An idle scheduler would spin on a core that the load generator needs.
    flags = ["--device", "cpu", "--max-total-tokens", str(cpu_cache_tokens(engine)), "--sleep-on-idle"]
    if not _has_cpu_engine(engine):
        flags += [] if "attention_backend" in engine.settings else ["--attention-backend", "torch_native"]
        flags += ["--sampling-backend", "pytorch"]
    return [*flags, "--disable-overlap-schedule"]


def _has_cpu_engine(engine: Engine) -> bool:
    """Whether the user has switched on the kernels of its CPU build."""
    return bool({**os.environ, **engine.settings.get("env", {})}.get("SGLANG_USE_CPU_ENGINE") == "1")


def lacks_cpu_kernels(engine: Engine, found: Installation) -> Availability | None:
    if engine.device == "cuda" or "vllm" in found.packages or _has_cpu_engine(engine):
        return None
    return Availability(
        version=found.version,
        reason="on a CPU it imports vLLM, which its environment lacks",
        remedy="Run on a GPU, or add vLLM to that environment with pip's --no-deps.",
    )


def obstacle(engine: Engine, found: Installation) -> Availability | None:
    uses_nixl = engine.settings.get("kv_transfer", "nixl") == "nixl"
    return lacks_cpu_kernels(engine, found) or (lacks_nixl(engine, found) if uses_nixl else None)


def _speculative_flags(asked: Speculation) -> list[str]:
    flags = [
        "--speculative-algorithm",
        ALGORITHMS[asked.method],
        "--speculative-num-draft-tokens",
        str(asked.tokens + 1),
    ]
    if asked.method != "ngram":  # one chain of guesses, as in the other engines
        flags += ["--speculative-num-steps", str(asked.tokens), "--speculative-eagle-topk", "1"]
    return flags + (["--speculative-draft-model-path", asked.source] if asked.source else [])


ADAPTER = Adapter(
    name="sglang",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        unforced_apis=("responses",),
        withheld_tokens={"responses": 2},
        health="/health",
        metrics={
            "running": "sglang:num_running_reqs",
            "waiting": "sglang:num_queue_reqs",
            "kv_usage": "sglang:token_usage",
            "preemptions": "sglang:num_retracted_requests_total",
            "prefix_hit_tokens": "sglang:cached_tokens_total",
            "requests": "sglang:num_requests_total",
            "output_tokens": "sglang:generation_tokens_total",
        },
        late_counters=("preemptions", "prefix_hit_tokens", "requests", "output_tokens"),
        reserved_tokens=RESERVED_TOKENS,
        flush="/flush_cache",
        info="/server_info",
        owner="sglang",
    ),
    image=f"lmsysorg/sglang:v{VERSION}",
    settings={"metrics": Setting(bool), "kv_transfer": Setting(str, ("nixl", "mooncake")), **OWN},
    apis=("responses", "messages", "embeddings", "rerank"),
    takes_images=True,
    axes=axes.sglang,
    program="sglang",
    packages=("sglang",),
    requirements=(f"sglang=={VERSION}",),
    prereleases=True,
    also_needs="It needs a driver for CUDA 13, and a C++ compiler for the kernels that it builds on first use.",
    size_gb=10,
    cpu_remedy="On a GPU, run `harness engines install sglang`. Here, name a CPU set-up with --set sglang.venv=DIR.",
    disaggregates=True,
    obstacle=obstacle,
)
