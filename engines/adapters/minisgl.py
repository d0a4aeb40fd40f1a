"""mini-sglang. It has a chat route only, reports no usage, and has no published image."""

from engines.adapters.flags import Table, served_name, translate
from engines.settings import OPEN_ENDED_RUNNING, levelled
from engines.spec import Adapter, Dialect, Engine, Launch, Refusal, Site

FLAGS: Table = {
    "dtype": "--dtype",
    "tensor_parallel": "--tp-size",
    "max_context": "--max-seq-len-override",
    "max_running": "--max-running-requests",
    "max_batch_tokens": "--max-prefill-length",
    "memory_fraction": "--memory-ratio",
    "prefix_cache": {True: (), False: ("--cache-type", "naive")},
    "chunked_prefill": {True: ()},
    "eager": {True: ("--cuda-graph-max-bs", "0")},
    "dummy_weights": {True: ("--dummy-weight",)},
}


def launch(engine: Engine, site: Site) -> Launch:
    if engine.role != "server":
        raise Refusal(engine.label, "has no route /health, which the routers need", "Run it as one server.")
    values = levelled(engine)
    flags, effective = translate(values, FLAGS)
    if "eager" not in values:  # by default its graphs, one for every 8 requests, stop at 160 on most GPUs
        flags += ["--cuda-graph-max-bs", str(-(-min(values["max_running"], OPEN_ENDED_RUNNING) // 8) * 8)]
    command = (site.python, "-m", "minisgl", "--model-path", site.model, "--host", site.host, "--port", str(site.port))
    return Launch(commands=((*command, *flags),), served_name=served_name(engine), effective=effective)


ADAPTER = Adapter(
    name="minisgl",
    version="0.1.0",
    launch=launch,
    dialect=Dialect(forms=("chat",), metrics_path=None, owner="mini-sglang"),
    devices=("cuda",),
    packages=("minisgl",),
    remedy="Install it from its source and use --set minisgl.venv=DIR, or build its image and use minisgl.image=NAME.",
)
