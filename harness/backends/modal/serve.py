"""`harness serve --on modal`: an engine on one node or several, at a public address that needs a key."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

import msgspec

from engines.deployment.layout import has_router
from engines.launchers import launcher_for
from engines.launchers.nodes import SPANNING
from engines.spec import Engine, EngineError
from harness.backends.modal.client import LONGEST_S, lines, running, sandbox
from harness.backends.modal.image import PYTHON
from harness.backends.modal.node import CONFIG_VARIABLE, READY, NodeConfig
from harness.backends.modal.placement import GPUS_IN_A_NODE, Placement
from harness.backends.modal.plan import check_engine, in_container, recipe_for
from harness.errors import StoppedError

INTERFACE = "0.0.0.0"  # Modal's tunnel comes in from outside the container


def serve(engine: Engine, placement: Placement, port: int, say: Callable[[str], None]) -> None:
    """Until it is interrupted. `port` is the container's: Modal chooses the public address."""
    check_engine(engine, placement)
    if placement.nnodes > 1:
        _check_cluster(engine, placement)
    key = os.environ.get(engine.api_key_env, "").strip() if engine.api_key_env else secrets.token_urlsafe(32)
    if not key:
        raise EngineError(f"{engine.api_key_env} is empty. Put the key in it, or drop --api-key-env to be given one.")

    gpu_ids = tuple(range(min(launcher_for(engine).gpus_needed(), placement.n_gpu))) if engine.device == "cuda" else ()
    inside = msgspec.structs.replace(in_container(engine), api_key_env=None, headers={}, gpu_ids=gpu_ids)
    env = {CONFIG_VARIABLE: msgspec.json.encode(NodeConfig(inside, key, INTERFACE, port, str(Path.cwd()))).decode()}
    command = (PYTHON, "-P", "-m", "harness.backends.modal")
    urls: list[str] = []  # a preempted cluster starts again, at a new one

    def on_line(line: str) -> None:
        if line != READY:
            say(line)
            return
        say(f"Serving {engine.label} at {urls[-1]}/v1 until Ctrl-C, for at most {LONGEST_S // 3600} hours.")
        say(f"Its key is the one in {engine.api_key_env}." if engine.api_key_env else f"Its key is {key}")

    say(f"Waiting for the image and {placement} on Modal.")
    if placement.nnodes > 1:
        from harness.backends.modal.cluster import run_on_cluster

        code = run_on_cluster(command, recipe_for(engine), placement, port, env, urls.append, on_line)
    else:
        with (
            running() as session,
            sandbox(session, recipe_for(engine), placement, LONGEST_S, env=env, ports=[port]) as node,
        ):
            urls.append(node.handle.tunnels()[port].url)
            process = node.start(*command, merge_output=True)
            for line in lines(process):
                on_line(line)
            code = process.wait()
    raise StoppedError(f"{engine.label} stopped on Modal with status {code}. Its output is above.")


def _check_cluster(engine: Engine, placement: Placement) -> None:
    if engine.name not in SPANNING:
        raise EngineError(f"Only these can be served on several nodes: {', '.join(SPANNING)}. Set NNODES=1.")
    if has_router(engine):
        raise EngineError("The servers behind a router must be on one node. Set NNODES=1.")
    if placement.n_gpu != GPUS_IN_A_NODE:
        raise EngineError(f"On Modal each node of a cluster takes all of its GPUs. Set N_GPU={GPUS_IN_A_NODE}.")
    gpus = placement.n_gpu * placement.nnodes
    if launcher_for(engine).gpus_needed() != gpus:
        raise EngineError(f"{engine.label} must use all {gpus} GPUs of {placement}. Add --set tensor_parallel={gpus}.")
