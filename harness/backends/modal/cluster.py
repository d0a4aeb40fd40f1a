"""One command on every node of a cluster. Sandboxes cannot be clustered, so this takes a Function."""

import os
import queue
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import modal

from engines.launchers.docker.container import in_image
from harness.backends.modal.client import (
    APP,
    LONGEST_S,
    container_options,
    explained,
    require_client,
    running,
)
from harness.backends.modal.image import ENVIRONMENT, Recipe, define_image
from harness.backends.modal.placement import Placement


def run_on_cluster(
    command: Sequence[str],
    recipe: Recipe,
    placement: Placement,
    port: int,
    env: Mapping[str, str],
    on_url: Callable[[str], None],
    on_line: Callable[[str], None],
) -> int:
    """Run `command RANK ADDRESS...` (every node's, by rank) until it ends on the first node, whose `port` is public."""
    require_client()
    app = modal.App(APP, include_source=False)
    with explained():
        node = app.function(
            image=define_image(recipe, for_function=True), timeout=LONGEST_S, **container_options(placement, env)
        )(modal.clustered(size=placement.nnodes, rdma=placement.rdma)(run_node))
    with running(app), modal.Queue.ephemeral() as news:
        call = node.spawn(list(command), port, news)
        code = None
        while True:
            try:
                batch = news.get_many(1000, timeout=1)
            except queue.Empty:
                if code is not None:  # and its last lines have been read
                    return code
                code = _result(call)
                continue
            for kind, text in batch:
                (on_url if kind == "url" else on_line)(text)


def run_node(command: list[str], port: int, news: modal.Queue) -> int:
    """What each node runs. Modal returns only the first one's result, so they all report through a queue."""
    cluster = modal.Cluster.from_context()
    rank = cluster.container_rank()
    command = [*command, str(rank), *cluster.container_ips("ipv4")]
    # The Function's runtime needed our Python and Modal's libraries first on these paths; the engine must not.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["PATH"] = env["PATH"].removeprefix(f"{ENVIRONMENT}/bin:")
    with ExitStack() as stack:
        if rank == 0:
            news.put(("url", stack.enter_context(modal.forward(port)).url))
        process = stack.enter_context(
            subprocess.Popen(in_image(command, merge_output=True), env=env, stdout=subprocess.PIPE)
        )
        stack.callback(process.terminate)
        for line in process.stdout or ():
            text = line.decode(errors="replace").rstrip("\n")
            news.put(("line", f"[node {rank}] {text}" if rank else text))
        return process.wait()


def _result(call: "modal.FunctionCall[int]") -> int | None:
    try:
        return call.get(timeout=0)
    except TimeoutError:
        return None
