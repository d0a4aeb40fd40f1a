"""vLLM."""

import json
from dataclasses import replace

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
    served_name,
    speculating,
    translate,
    usual_speculation,
)
from engines.adapters.parsers import parser_flags
from engines.settings import BOOTSTRAP_PORT_OFFSET, Speculation, cpu_cache_tokens, levelled
from engines.spec import Adapter, Availability, Dialect, Engine, Installation, Launch, Setting, Site

VERSION = "0.36.0"
CPU_BLOCK_TOKENS = 128
FLAGS: Table = {
    "dtype": "--dtype",
    "tensor_parallel": "--tensor-parallel-size",
    "data_parallel": "--data-parallel-size",
    "pipeline_parallel": "--pipeline-parallel-size",
    "max_context": "--max-model-len",
    "max_running": "--max-num-seqs",
    "max_batch_tokens": "--max-num-batched-tokens",
    "memory_fraction": "--gpu-memory-utilization",
    "prefix_cache": {True: ("--enable-prefix-caching",), False: ("--no-enable-prefix-caching",)},
    "chunked_prefill": {True: ("--enable-chunked-prefill",), False: ("--no-enable-chunked-prefill",)},
    "kv_cache": "--kv-cache-dtype",
    "quantization": "--quantization",
    "eager": {True: ("--enforce-eager",)},
    "dummy_weights": {True: ("--load-format", "dummy")},
    "trust_remote_code": {True: ("--trust-remote-code",)},
}
OWN = {
    "api_server_count": Setting(int),
    "stream_interval": Setting(int),
    "performance_mode": Setting(str, ("balanced", "interactivity", "throughput")),
    "attention_backend": Setting(str),
}
ALGORITHMS = {"ngram": "prompt lookup, matching 2 to 4 tokens", "draft": "draft model"}
SPECULATION_METRICS = {key: f"vllm:spec_decode_num_{key}_total" for key in ("draft_tokens", "accepted_tokens")}
STAND_IN = "This is vLLM's CUDA build on a CPU, with kernels from a plug-in: its speed says nothing about vLLM's."


def metric_names(prefix: str) -> dict[str, str]:
    return {
        "running": f"{prefix}:num_requests_running",
        "waiting": f"{prefix}:num_requests_waiting",
        "kv_usage": f"{prefix}:kv_cache_usage_perc",
        "preemptions": f"{prefix}:num_preemptions_total",
        "prefix_hit_tokens": f"{prefix}:prefix_cache_hits_total",
        "requests": f"{prefix}:request_success_total",
        "output_tokens": f"{prefix}:generation_tokens_total",
    }


def engine_options(engine: Engine, site: Site) -> Launch:
    """The flags of the engine proper, as one command without a program. vllm-threaded takes the same ones."""
    values = levelled(engine, own_batch_tokens=2048)  # on its smallest GPUs
    env = {"VLLM_NO_USAGE_STATS": "1", **loopback_only(site, "VLLM_HOST_IP")}
    env |= outlasting_a_router(engine, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE")
    extra = ["--generation-config", "vllm"]  # or else the model's own sampling defaults apply
    caveat = None
    if engine.device == "cpu":
        values.pop("memory_fraction", None)
        env |= {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_KVCACHE_SPACE": "1",  # only skips its claim on the memory: the count of blocks sets the size
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": cpu_threads(engine),
        }
        blocks = cpu_cache_tokens(engine) // CPU_BLOCK_TOKENS + 1  # it keeps one for itself
        extra += ["--block-size", str(CPU_BLOCK_TOKENS), "--num-gpu-blocks-override", str(blocks)]
        if "max_context" not in values:
            extra += ["--max-model-len", "-1"]  # the model's own, or else as much as the cache holds
        if "cpu" not in site.version:
            values["eager"] = True
            env |= {"TORCHDYNAMO_DISABLE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
            extra += ["--compilation-config", '{"custom_ops":["none"]}']
            caveat = STAND_IN
    flags, effective = translate(values, FLAGS)
    forced = forced_guesses(engine, effective)
    if "expert_parallel" in values:
        check_experts(engine, values, values.get("tensor_parallel", 1) * values.get("data_parallel", 1), on_all=True)
        flags += ["--enable-expert-parallel"]
        effective["expert_parallel"] = values["expert_parallel"]
    if is_half_of_a_split(engine):
        role = "kv_producer" if engine.role == "prefill" else "kv_consumer"
        flags += ["--kv-transfer-config", f'{{"kv_connector":"NixlConnector","kv_role":"{role}"}}']
        env |= nixl_on_loopback(site) | {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": site.host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(site.port + BOOTSTRAP_PORT_OFFSET),
        }
    if "speculative" in values:
        asked = usual_speculation(engine)
        effective |= speculating(values, ALGORITHMS.get(asked.method, asked.method))
        flags += ["--speculative-config", _speculative_config(asked, forced)]
    return Launch(
        commands=((*flags, *extra),), served_name=served_name(engine), env=env, effective=effective, caveat=caveat
    )


def _speculative_config(asked: Speculation, forced: float | None) -> str:
    config: dict[str, str | float] = {
        "method": {"draft": "draft_model"}.get(asked.method, asked.method),
        "num_speculative_tokens": asked.tokens,
    }
    if asked.method == "ngram":  # by default it guesses only after a match of 5 tokens, so far less often than llmeng
        config |= {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
    if forced is not None:
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1 + forced}
    return json.dumps(config | ({"model": asked.source} if asked.source else {}), separators=(",", ":"))


def launch(engine: Engine, site: Site) -> Launch:
    options = engine_options(engine, site)
    own, effective = translate(engine.settings, own_flags(OWN))
    own += parser_flags(engine, "vllm")
    # Older releases always open a rendezvous store. Only through `python` is a launcher sure to keep it on loopback.
    old = (site.python, "-m", "vllm.entrypoints.cli.main")
    command = (
        *((site.program("vllm"),) if at_least(site.version, "0.30") else old),
        *("serve", site.model, "--served-model-name", options.served_name),
        *("--host", site.host, "--port", str(site.port), *options.commands[0], *own),
        *(("--runner", "pooling") if engine.pools else ()),
        *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
    )
    # The cache reset comes only with other routes that no key guards, so a server with a key goes without.
    reset = {} if engine.api_key_env else {"VLLM_SERVER_DEV_MODE": "1"}
    return replace(
        options, commands=(command,), env={**options.env, **reset}, effective={**options.effective, **effective}
    )


def cpu_remedy(name: str) -> str:
    return f"On a GPU, run `harness engines install vllm`. Here, name vLLM's CPU build with --set {name}.venv=DIR."


def lacks_cpu_kernels(engine: Engine, found: Installation) -> Availability | None:
    plug_in = any(name.startswith("vllm-cpu") for name in found.packages)
    if engine.device == "cuda" or "cpu" in found.version or plug_in:
        return None
    return Availability(
        version=found.version,
        reason="this build of vLLM has no CPU kernels",
        remedy=cpu_remedy(engine.name),
    )


ADAPTER = Adapter(
    name="vllm",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        health="/health",
        metrics=metric_names("vllm") | SPECULATION_METRICS,
        flush="/reset_prefix_cache",
        info="/version",
        owner="vllm",
    ),
    image=f"vllm/vllm-openai:v{VERSION}",
    settings=OWN,
    apis=("responses", "messages", "embeddings", "rerank"),
    takes_images=True,
    axes=axes.vllm,
    program="vllm",
    packages=("vllm",),
    requirements=(f"vllm=={VERSION}",),
    size_gb=9,
    cpu_remedy=cpu_remedy("vllm"),
    key_env="VLLM_API_KEY",
    consolidated_weights=True,
    disaggregates=True,
    obstacle=lambda engine, found: lacks_cpu_kernels(engine, found) or lacks_nixl(engine, found),
)
