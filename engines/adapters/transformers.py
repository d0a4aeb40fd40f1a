"""`transformers serve`, with continuous batching."""

from engines.adapters.flags import Table, choice, translate
from engines.settings import cpu_cache_tokens, levelled
from engines.spec import Adapter, Dialect, Engine, Launch, Site

VERSION = "5.27.1"
CPU_BLOCK_TOKENS = 32
FLAGS: Table = {
    "dtype": "--dtype",
    "max_context": "--max-model-len",
    "max_batch_tokens": "--cb-max-batch-tokens",
    "memory_fraction": "--cb-max-memory-percent",
    "prefix_cache": {True: ()},
    "chunked_prefill": {True: ()},
    "quantization": choice("--quantization", "bnb-4bit", "bnb-8bit"),
    "eager": {True: ("--no-cb-use-cuda-graph",)},
    "trust_remote_code": {True: ("--trust-remote-code",)},
}


def launch(engine: Engine, site: Site) -> Launch:
    values = levelled(engine)
    cache: tuple[str, ...] = ()
    if engine.device == "cpu":
        values.pop("memory_fraction", None)
        values.setdefault("max_batch_tokens", 512)  # it sizes a dense attention mask by this
        blocks = cpu_cache_tokens(engine) // CPU_BLOCK_TOKENS
        cache = ("--cb-block-size", str(CPU_BLOCK_TOKENS), "--cb-num-blocks", str(blocks))
    flags, effective = translate(values, FLAGS)
    command = (
        *(site.program("transformers"), "serve", site.model, "--host", site.host, "--port", str(site.port)),
        *("--device", "cpu" if engine.device == "cpu" else "cuda:0", "--continuous-batching", *flags, *cache),
    )
    return Launch(commands=(command,), served_name=site.model, effective=effective)  # it answers to no other name


ADAPTER = Adapter(
    name="transformers",
    version=VERSION,
    launch=launch,
    dialect=Dialect(
        forms=("text", "chat"),
        ignore_eos={"generation_config": '{"eos_token_id": -1}'},  # it refuses ignore_eos; no token has this id
        health="/health",
        metrics_path=None,
    ),
    apis=("responses",),
    takes_images=True,
    program="transformers",
    packages=("transformers", "torch", "accelerate", "fastapi", "uvicorn", "openai"),
    requirements=(f"transformers[serving,vision]=={VERSION}",),
    size_gb=6,
)
