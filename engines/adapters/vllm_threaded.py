"""Several vLLM engines in one process, a thread each: engines/threaded, run in vLLM's environment."""

import os
from dataclasses import replace
from pathlib import Path

import msgspec

from engines import PROJECT_VERSION
from engines.adapters import vllm
from engines.adapters.flags import cpu_threads, refuse
from engines.settings import GPU_FACTORS
from engines.spec import Adapter, Dialect, Engine, Launch, Setting, Site

OWN = {"admit_per_step": Setting(int), "gpus": Setting(int)}
SCRIPT = Path(__file__).parents[1] / "threaded" / "__main__.py"
NOT_PASSED_ON = (*GPU_FACTORS, "expert_parallel", "speculative", "forced_acceptance")


def launch(engine: Engine, site: Site) -> Launch:
    engines = engine.settings.get("data_parallel", 2)
    gpus = min(engines, engine.settings.get("gpus", engines))
    admit = engine.settings.get("admit_per_step", 8)
    # vLLM's CUDA graphs share one pool and one capture stream in a process, so its engines must run eagerly.
    if engine.settings.get("eager") is False:
        refuse(engine, "eager=false", "Its threads cannot use CUDA graphs, so set that for other engines only.")
    values = {key: value for key, value in engine.settings.items() if key not in NOT_PASSED_ON} | {"eager": True}
    if engine.device == "cuda" and gpus < engines:
        values.setdefault("memory_fraction", round(0.8 / -(-engines // gpus), 2))
    options = vllm.engine_options(msgspec.structs.replace(engine, settings=values), site)
    command = (
        *((site.python, "-P", "-m", "engines.threaded") if engine.on == "docker" else (site.python, str(SCRIPT))),
        *("--model", site.model, "--served-model-name", options.served_name, "--host", site.host),
        *("--port", str(site.port), "--engines", str(engines), "--gpus", str(gpus), "--admit-per-step", str(admit)),
        *options.commands[0],
    )
    effective = {**options.effective, "data_parallel": engines, "gpus": gpus, "admit_per_step": admit}
    env = dict(options.env)
    if engine.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:  # each engine's thread starts that many
        env["OMP_NUM_THREADS"] = str(max(1, int(cpu_threads(engine)) // engines))
    return replace(options, commands=(command,), env=env, effective=effective)


ADAPTER = Adapter(
    name="vllm-threaded",
    version=vllm.VERSION,
    launch=launch,
    dialect=Dialect(
        health="/health",
        metrics=vllm.metric_names("vllm_threaded"),
        flush="/reset_prefix_cache",
        info="/version",
        owner="vllm-threaded",
    ),
    image=f"engine-harness-threaded:{PROJECT_VERSION}",
    settings=OWN,
    packages=("vllm",),
    in_tree=True,
    requirements=vllm.ADAPTER.requirements,
    size_gb=vllm.ADAPTER.size_gb,
    cpu_remedy=vllm.cpu_remedy("vllm-threaded"),
    key_env="VLLM_API_KEY",
    consolidated_weights=True,
    obstacle=vllm.lacks_cpu_kernels,
)
