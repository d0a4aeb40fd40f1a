"""The in-tree engine."""

from engines import PROJECT_VERSION
from engines.adapters import axes
from engines.adapters.flags import (
    Table,
    choice,
    forced_guesses,
    refuse,
    served_name,
    speculating,
    translate,
)
from engines.adapters.parsers import parser_flags
from engines.adapters.vllm import metric_names
from engines.settings import levelled, speculation
from engines.spec import Adapter, Dialect, Engine, Launch, Setting, Site

OWN = {
    "policy": Setting(str, ("fifo", "spf", "ljf", "random")),
    "attention": Setting(str, ("auto", "triton", "sdpa")),
    "megakernel": Setting(str, ("auto", "on", "off")),
    "profile": Setting(str),
    "all_reduce": Setting(str, ("auto", "nccl", "peer")),
    "share_gpu": Setting(bool),
}
SHARED_GPU = "The ranks took turns on one GPU, which checks their results and says nothing about their speed."
ALGORITHMS = {
    "ngram": "prompt lookup, matching 2 to 4 tokens",
    "draft": "draft model",
    "ssd": "draft model on a device of its own, drafting while the model verifies",
}
WITHOUT_PREFIX_CACHE = ("int4", "int2")
FLAGS: Table = {
    "dtype": "--dtype",
    "tensor_parallel": "--tensor-parallel",
    "max_context": "--max-context",
    "max_running": "--max-running",
    "max_batch_tokens": "--max-batch-tokens",
    "memory_fraction": "--memory-fraction",
    "prefix_cache": {True: (), False: ("--no-prefix-cache",)},
    "chunked_prefill": {True: (), False: ("--no-chunked-prefill",)},
    "eager": {True: ("--eager",)},
    "dummy_weights": {True: ("--dummy-weights",)},
    "speculative": "--speculative",
    "quantization": choice("--quantization", "fp8", "awq"),
    "kv_cache": choice("--kv-cache", "fp8", *WITHOUT_PREFIX_CACHE),
    **{key: f"--{key.replace('_', '-')}" for key in OWN},
    "share_gpu": {True: ("--share-gpu",), False: ()},
}
METRICS = metric_names("llmeng") | {key: f"llmeng:{key}_total" for key in ("draft_tokens", "accepted_tokens")}


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine, own_batch_tokens=1024 if engine.device == "cpu" else 8192)
    if values.get("kv_cache") in WITHOUT_PREFIX_CACHE:  # The catalog refuses a user who asks for both.
        values["prefix_cache"] = False
    flags, effective = translate(values, FLAGS)
    reads: tuple[str, ...] = ()
    if asked := effective.get("speculative"):
        how = speculation(asked)
        if how.method not in ALGORITHMS or (how.method == "ngram" and how.model):
            refuse(engine, f"speculative={asked}", "Use ngram[:TOKENS], draft:TOKENS:MODEL or ssd:TOKENS:MODEL.")
        effective |= speculating(values, ALGORITHMS[how.method])
        if how.method == "ssd" and engine.device == "cuda":
            effective["gpus"] = values.get("tensor_parallel", 1) + 1
        if how.folder:
            reads = (how.folder,)
            flags[flags.index("--speculative") + 1] = f"{how.method}:{how.tokens}:{reads[0]}"
    if forced_guesses(engine, effective) is not None:
        flags += ["--forced-acceptance", str(values["forced_acceptance"])]
    flags += parser_flags(engine, "llmeng")
    name = served_name(engine)
    words = (
        *("--model", site.model, "--served-name", name),
        *("--host", site.host, "--port", str(site.port), "--device", engine.device, *flags),
    )
    command, check = ((site.python, "-P", "-m", each, *words) for each in ("engines.llmeng", "engines.llmeng.check"))
    check += ("--needs-prefix-cache",) if engine.settings.get("prefix_cache") else ()
    caveat = SHARED_GPU if effective.get("share_gpu") else None
    effective |= {"gpus": 1} if caveat else {}
    return Launch(commands=(command,), served_name=name, effective=effective, reads=reads, check=check, caveat=caveat)


ADAPTER = Adapter(
    name="llmeng",
    version=PROJECT_VERSION,
    launch=launch,
    dialect=Dialect(health="/health", metrics=METRICS, flush="/reset_prefix_cache", info="/version", owner="llmeng"),
    image=f"engine-harness:{PROJECT_VERSION}",
    settings=OWN,
    axes=axes.llmeng,
    packages=("torch", "safetensors"),
    in_tree=True,
    remedy="Install the harness with its llmeng extra: in its checkout, run `pip install '.[llmeng]'`.",
    key_env="LLMENG_API_KEY",
)
