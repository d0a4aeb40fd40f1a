"""llama.cpp's server."""

from pathlib import Path

from engines.adapters import axes
from engines.adapters.flags import (
    Table,
    cpu_threads,
    forced_guesses,
    own_flags,
    refuse,
    served_name,
    speculating,
    translate,
)
from engines.settings import cpu_cache_tokens, levelled, speculation, wanted_cache_tokens
from engines.spec import (
    Adapter,
    Availability,
    Dialect,
    Engine,
    EngineError,
    Installation,
    Launch,
    Refusal,
    Setting,
    Site,
)

VERSION = "0.9.0"
MOST_SLOTS = 256  # it does not start with more
GPU_CACHE_TOKENS = 131072
POOLING_BATCH = 512  # its own default
CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
GGUF_REMEDY = "Name one with --set llamacpp.gguf=FILE.gguf, or a hub repository's with llamacpp.gguf=REPO:QUANT."
OWN = {"ubatch_size": Setting(int), "flash_attn": Setting(str, ("auto", "on", "off"))}
FLAGS: Table = {
    "dtype": {"auto": ()},  # the file's own
    "prefix_cache": {True: (), False: ("--no-cache-prompt",)},
    "chunked_prefill": {True: ()},
    "max_batch_tokens": "--batch-size",
    "kv_cache": {kind: ("--cache-type-k", kind, "--cache-type-v", kind) for kind in CACHE_TYPES},
    "eager": {True: ()},
    **own_flags(OWN),
}


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine)
    flags, effective = translate(values, FLAGS)
    # It divides its cache among a fixed number of slots, four by default. Here it gets as many as the cache holds.
    context = values.get("max_context") or ((engine.context or 4095) // 256 + 1) * 256
    cache = cpu_cache_tokens(engine) if engine.device == "cpu" else GPU_CACHE_TOKENS
    cache = max(cache, wanted_cache_tokens(engine, context))
    slots = engine.settings.get("max_running") or min(MOST_SLOTS, max(8, cache // context))
    if slots > MOST_SLOTS:
        refuse(engine, f"max_running={slots}", f"It has at most {MOST_SLOTS} slots.")
    effective |= {"max_context": context, "max_running": slots}
    if slots == MOST_SLOTS or (slots < engine.peak and engine.cache_room and "max_running" not in engine.settings):
        effective["max_running_bound"] = "its most slots" if slots == MOST_SLOTS else "memory"
    flags += ["--parallel", str(slots), "--ctx-size", str(slots * context)]
    if engine.device == "cpu":
        flags += ["--gpu-layers", "0", "--threads", cpu_threads(engine)]
    else:
        flags += ["--gpu-layers", "999"]  # by default, what does not fit moves to the CPU without a word
        if "tensor_parallel" in values:
            effective["tensor_parallel"] = values["tensor_parallel"]
            flags += ["--split-mode", "tensor"]
        elif "pipeline_parallel" in values:  # it cannot do both
            effective["pipeline_parallel"] = values["pipeline_parallel"]
            flags += ["--split-mode", "layer"]
    if "speculative" in values:
        asked = speculation(values["speculative"])
        if asked.method != "mtp":
            refuse(engine, f"speculative={asked.method}", "It takes mtp; choose its other kinds with args.")
        effective |= speculating(values, "draft-mtp")
        flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", str(asked.tokens)]
    if (forced := forced_guesses(engine, effective)) is not None:
        flags += ["--spec-synth-len", f"{1 + forced:g}"]

    if engine.pools:
        # An input must fit in one physical batch, and it shrinks the logical one to that size.
        size = str(values.get("max_batch_tokens", max(context, POOLING_BATCH)))
        flags += ["--embeddings" if engine.api == "embeddings" else "--reranking"]
        flags += [] if "max_batch_tokens" in values else ["--batch-size", size]
        flags += [] if "ubatch_size" in values else ["--ubatch-size", size]

    weights, reads = _weights(engine, site)
    if "mmproj" in engine.settings:
        reads += (_file(engine, "mmproj"),)
        flags += ["--mmproj", reads[-1]]
    elif engine.images and weights[0] == "--model":  # from a repository, it fetches that file itself
        raise Refusal(
            engine.label, "needs the model's projector for images", "Name it with --set llamacpp.mmproj=FILE."
        )
    name = served_name(engine)
    command = (
        "/app/llama-server" if engine.on == "docker" else site.program("llama-server"),
        *(*weights, "--alias", name, "--host", site.host, "--port", str(site.port), *flags),
        *("--top-k", "0", "--top-p", "1", "--min-p", "0", "--seed", "0", "--metrics"),
        *("--cache-ram", "0", "--slot-save-path", site.scratch),  # both are needed to empty its prompt cache
    )
    env = {"GGML_CUDA_DISABLE_GRAPHS": "1"} if "eager" in values else {}
    return Launch(commands=(command,), served_name=name, env=env, effective=effective, reads=reads)


def _weights(engine: Engine, site: Site) -> tuple[tuple[str, str], tuple[str, ...]]:
    if not _names_gguf(engine):
        raise Refusal(engine.label, "needs the model as a GGUF file", GGUF_REMEDY)
    gguf = engine.settings.get("gguf")
    if not (gguf or site.model).lower().endswith(".gguf"):
        return ("--hf-repo", gguf or site.model), ()
    if gguf is None:
        return ("--model", site.model), ()
    return ("--model", path := _file(engine, "gguf")), (path,)


def _file(engine: Engine, key: str) -> str:
    if not (path := Path(engine.settings[key]).expanduser().absolute()).is_file():
        raise EngineError(f"The {key} of {engine.label}, {engine.settings[key]}, is not a file.")
    return str(path)


def _names_gguf(engine: Engine) -> bool:
    return "gguf" in engine.settings or "gguf" in engine.model.lower()


def lacks_gguf(engine: Engine, found: Installation) -> Availability | None:
    if _names_gguf(engine):
        return None
    return Availability(version=found.version, reason="it needs the model as a GGUF file", remedy=GGUF_REMEDY)


ADAPTER = Adapter(
    name="llamacpp",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        body={"top_k": 0, "top_p": 1, "min_p": 0},
        spellings={"repetition_penalty": "repeat_penalty"},
        health="/health",
        metrics={
            "running": "llamacpp:requests_processing",
            "waiting": "llamacpp:requests_deferred",
            "prefix_hit_tokens": "llamacpp:prompt_tokens_cached_total",
            "output_tokens": "llamacpp:tokens_predicted_total",
        },
        flush="/slots/{slot}?action=erase",
        info="/props",
        owner="llamacpp",
    ),
    image=f"ghcr.io/ggml-org/llama.cpp:server-cuda-v{VERSION}",
    settings={"gguf": Setting(str), "mmproj": Setting(str), **OWN},
    apis=("responses", "messages", "embeddings", "rerank"),
    takes_images=True,
    axes=axes.llamacpp,
    program="llama-server",
    version_flag="--version",
    remedy="Put llama-server on the PATH, or name its folder with --set llamacpp.venv=DIR.",
    key_env="LLAMA_API_KEY",
    obstacle=lacks_gguf,
)
