"""What to ask Slurm for: the user's flags, each job's share of the hardware, and its batch script."""

import math
import os
import re
import shlex
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from engines.deployment.layout import has_router
from engines.launchers import launcher_for
from engines.launchers.nodes import SPANNING
from engines.spec import Engine, Refusal
from harness.errors import InputError
from harness.suite.spec import Suite

MOST_GPUS, MOST_NODES = 64, 256
OUTPUT = "slurm.out"
_OWN = "The harness sets that itself. Leave it out."
_REFUSED = {
    ("--nodes", "-N"): "Use --nnodes.",
    (
        "--ntasks",
        "-n",
        "--ntasks-per-node",
        "--ntasks-per-gpu",
    ): "A job has one task on each node. Use --cpus-per-task.",
    ("--clusters", "--cluster", "-M"): "Set SLURM_CLUSTERS instead, so that squeue and scancel follow.",
    ("--container-image", "--container"): "Give the engine its image with --set image=IMAGE.",
    ("--export", "--export-file"): "A job inherits the environment, and needs to. Set variables there.",
    ("--array", "-a", "--wrap", "--wait", "-W", "--test-only"): "Each job must be submitted once, and waited for here.",
    ("--chdir", "-D", "--output", "-o", "--error", "-e", "--quiet", "-Q", "--help", "-h", "--version", "-V"): _OWN,
}


@dataclass(frozen=True)
class Request:
    flags: tuple[str, ...]  # the user's
    n_gpu: int  # on each node, at the most
    nnodes: int  # at the most

    def given(self, *names: str) -> list[str]:
        """The values of these flags, in any of their spellings. A switch has the word after it as its value."""
        values = []
        for word, following in pairwise((*self.flags, "")):
            name, equals, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
            values += [value if equals else following] if name in names else []
        return values

    @property
    def own_gpus(self) -> int | None:
        """How many GPUs the user's flags ask for on each node, if they do."""
        gres = [
            each for value in self.given("--gres") for each in value.split(",") if re.match(r"(gres[:/])?gpu", each)
        ]
        for values, nodes in (
            (gres or self.given("--gpus-per-node", "--gpus-per-task"), 1),
            (self.given("--gpus", "-G"), self.nnodes),
        ):
            if values:
                count = values[-1].rpartition(":")[2]
                return (int(count) if count.isdecimal() else 1) // nodes
        return None

    def nodes_for(self, engine: Engine) -> int:
        """As few as hold its GPUs. On CPUs it is spread over all, and a command of unknown size is given all."""
        launcher = launcher_for(engine)
        if self.nnodes == 1 or launcher.takes_all_gpus:
            return self.nnodes
        ranks = launcher.gpus_needed()
        nodes = math.ceil(ranks / self.n_gpu) if self.n_gpu else min(self.nnodes, ranks)
        if nodes > 1 and has_router(engine):
            raise Refusal(engine.label, "has a router, whose servers must be on one node", "Use --nnodes 1.")
        if nodes > 1 and launcher.known_engine and engine.name not in SPANNING:
            raise Refusal(engine.label, "cannot span nodes", f"Only these can: {', '.join(SPANNING)}.")
        if ranks % nodes:
            remedy = f"Set tensor_parallel to a multiple of {nodes}."
            raise Refusal(engine.label, f"cannot share its {ranks} ranks equally among {nodes} nodes", remedy)
        return nodes

    def script(self, engine: Engine, most_cpus: int | None = None) -> str:
        """It holds nothing of the engine but its size. Flags and SBATCH_ variables override its #SBATCH lines."""
        options, gpus = [f"--nodes={engine.nodes}", "--ntasks-per-node=1"], len(engine.gpu_ids) // engine.nodes
        if gpus and self.own_gpus is None:
            options.append(f"--gpus-per-node={gpus}")
        if not self.given("--cpus-per-task", "-c", "--cpus-per-gpu"):  # unasked, Slurm gives one
            options.append(f"--cpus-per-task={min(4 + 2 * gpus, most_cpus or sys.maxsize)}")
        run = shlex.join([sys.executable, "-P", "-m", "harness.backends.slurm"])
        lines = ["#!/bin/sh", *(f"#SBATCH {option}" for option in options)]
        return "\n".join(
            [*lines, "submission=$PWD", f'cd {shlex.quote(str(Path.cwd()))} && exec {run} "$submission"', ""]
        )

    def sbatch(self, label: str, folder: Path) -> list[str]:
        """The script goes on its standard input. Users' text goes only here, where no shell reads it."""
        name = re.sub(r"[^\w.=-]+", "_", label, flags=re.ASCII)[:40]
        output = str(folder / OUTPUT).replace("%", "%%")
        fixed = ["--parsable", "--export=ALL", f"--chdir={folder}", f"--output={output}", "--open-mode=append"]
        return ["sbatch", f"--job-name=harness-{name}", *self.flags, *fixed]

    def __str__(self) -> str:
        gpus = {0: "no GPU", 1: "1 GPU"}.get(self.n_gpu, f"up to {self.n_gpu} GPUs")
        return f"one node with {gpus}" if self.nnodes == 1 else f"up to {self.nnodes} nodes with {gpus} each"


def request_of(suite: Suite) -> Request:
    """The counts come from their own flags, or else from those for sbatch, or else from N_GPU and NNODES."""
    try:
        flags = tuple(shlex.split(suite.slurm or ""))
    except ValueError as error:
        raise InputError(f"--slurm cannot be split into words: {error}. Check its quotes.") from None
    nnodes = _count("--nnodes", os.environ.get("NNODES") or 1 if suite.nnodes is None else suite.nnodes, 1, MOST_NODES)
    request = Request(flags, 0, nnodes)
    _check_flags(request)
    if suite.gpus:
        raise InputError("Slurm chooses the GPUs. Ask for a number of them with --n-gpu.")
    own, asked = request.own_gpus, 0 if suite.gpus == [] else suite.n_gpu
    default = os.environ.get("N_GPU") or 1 if own is None else own
    n_gpu = _count("--n-gpu", default if asked is None else asked, 0, MOST_GPUS)
    if own is not None and own < n_gpu:
        raise InputError(f"--n-gpu is {n_gpu}, but --slurm asks for {own} on each node. Leave one of them out.")
    return Request(flags, n_gpu, nnodes)


def _check_flags(request: Request) -> None:
    words = request.flags
    if "\0" in "".join(words) or "--" in words or ":" in words:
        raise InputError("--slurm takes only the flags of one job, as in --slurm '--partition=gpu --time=60'.")
    for before, word in pairwise(("=", *words)):
        if not word.startswith("-") and ("=" in before or not before.startswith("-")):
            raise InputError(f"--slurm has {word!r}, which is no flag. Write as in --slurm '--partition=gpu'.")
    for names, remedy in _REFUSED.items():
        for name in filter(request.given, names):
            raise InputError(f"--slurm cannot take {name}. {remedy}")


def _count(flag: str, value: int | str, least: int, most: int) -> int:
    if str(value) not in map(str, range(least, most + 1)):
        raise InputError(f"{flag} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
