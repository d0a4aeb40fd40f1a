"""LMDeploy."""

from engines.adapters import axes
from engines.adapters.flags import Table, check_experts, choice, refuse, served_name, speculating, translate
from engines.adapters.parsers import parser_flags
from engines.settings import levelled, speculation
from engines.spec import Adapter, Dialect, Engine, Launch, Setting, Site

VERSION = "0.18.0"
FLAGS: Table = {
    "dtype": choice("--dtype", "auto", "float16", "bfloat16"),
    "tensor_parallel": "--tp",
    "expert_parallel": "--ep",
    "max_context": "--session-len",
    "max_running": "--max-batch-size",
    "max_batch_tokens": "--max-prefill-token-num",
    "memory_fraction": "--cache-max-entry-count",
    "prefix_cache": {True: ("--enable-prefix-caching",), False: ()},
    "chunked_prefill": {True: ()},
    "kv_cache": choice("--quant-policy", "int4", "int8", "fp8", "fp8_e5m2"),
    "quantization": choice("--model-format", "awq", "gptq", "compressed-tensors", "fp8", "mxfp4"),
    "eager": {True: ("--eager-mode",)},
    "trust_remote_code": {True: ("--trust-remote-code",)},
    "backend": "--backend",
}
ALGORITHMS = {"eagle": "eagle", "eagle3": "eagle3", "mtp": "deepseek_mtp"}
# The model types whose multi-token prediction goes by another name. With the wrong one it fails an assertion.
OTHER_MTP = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "intern_s2_preview"), "qwen3_5_mtp") | {"hy_v3": "hy3_mtp"}


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine)
    check_experts(engine, values, values.get("tensor_parallel", 1), on_all=True)
    flags, effective = translate(values, FLAGS)
    flags += parser_flags(engine, "lmdeploy")
    if "speculative" in values:
        asked = speculation(values["speculative"])
        if asked.method not in ALGORITHMS:
            refuse(engine, f"speculative={asked.method}", f"It takes {', '.join(ALGORITHMS)}.")
        algorithm = ALGORITHMS[asked.method]
        if asked.method == "mtp":
            algorithm = OTHER_MTP.get(engine.model_type or "", algorithm)
        effective |= speculating(values, algorithm)
        flags += ["--speculative-algorithm", algorithm, "--speculative-num-draft-tokens", str(asked.tokens)]
        flags += ["--speculative-draft-model", asked.source] if asked.source else []
    # Its other back end, TurboMind, would ignore the first two and stop at the third.
    if "eager" in values or "speculative" in values or values.get("kv_cache", "").startswith("fp8"):
        if values.get("backend") == "turbomind":
            refuse(engine, "backend=turbomind", "It has no eager mode, speculation or FP8 cache.")
        flags += [] if "backend" in values else ["--backend", "pytorch"]
    flags += ["--generation-config", "lmdeploy"]
    name = served_name(engine)
    command = (
        *(site.program("lmdeploy"), "serve", "api_server", site.model, "--model-name", name),
        *("--server-name", site.host, "--server-port", str(site.port), *flags),
    )
    return Launch(commands=(command,), served_name=name, effective=effective)


ADAPTER = Adapter(
    name="lmdeploy",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        forms=("text", "chat"),  # to it a list is several prompts
        greedy={"top_k": 1},  # TurboMind takes its greedy path only with this, whatever the temperature
        health="/health",
        metrics={
            "running": "lmdeploy:num_requests_running",
            "waiting": "lmdeploy:num_requests_waiting",
            "kv_usage": "lmdeploy:gpu_cache_usage_perc",
            "prefix_hit_tokens": "lmdeploy:cached_tokens_total",
            "requests": "lmdeploy:request_success_total",
            "output_tokens": "lmdeploy:generation_tokens_total",
        },
        owner="lmdeploy",
    ),
    image=f"openmmlab/lmdeploy:v{VERSION}-cu12.8",
    settings={"backend": Setting(str, ("turbomind", "pytorch"))},
    axes=axes.lmdeploy,
    apis=("responses", "messages"),
    takes_images=True,
    devices=("cuda",),
    program="lmdeploy",
    packages=("lmdeploy",),
    requirements=(f"lmdeploy=={VERSION}",),
    size_gb=8,
)
