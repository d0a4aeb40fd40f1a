"""Slurm's own commands. Only their oldest output formats are read: their JSON changes from release to release."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.errors import InputError

TIMEOUT_S = 120
ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE"),
    *("OUT_OF_MEMORY", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
}
# These would hide our jobs, change what is printed, or pass the allocation that this process runs in to a new job.
_DROPPED = re.compile(
    r"(SQUEUE|SCANCEL|SINFO)_.*|SLURM_(?!CONF|CLUSTERS|JWT).*|SBATCH_(WAIT|ARRAY_INX|ERROR)|CUDA_VISIBLE_DEVICES"
)


class SlurmError(Exception):
    """In Slurm's own words."""


class Listed(NamedTuple):
    id: str
    state: str
    start: str  # when it began, or is expected to
    nodes: str
    reason: str = ""


def require_commands() -> None:
    for name in ("sbatch", "squeue", "scancel"):
        if not shutil.which(name):
            raise InputError(f"{name} is not on the PATH. Run this on a login node of the cluster, or load its module.")


def submit(command: Sequence[str], script: str, env: Mapping[str, str]) -> tuple[str, str]:
    """The job's id, and anything else that sbatch said."""
    output, said = _run(command, script, env)
    if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", output, re.MULTILINE)):
        raise SlurmError(f"{output}{said}".strip() or "sbatch gave no job id.")
    return ids[-1], said.strip()


def queue() -> dict[str, Listed]:
    """This user's jobs, those that ended a moment ago included, by the name of the folder that each began in."""
    options = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%S|%N|%r|%Z")
    return parse_queue(_run(["squeue", *options])[0])


def parse_queue(output: str) -> dict[str, Listed]:
    rows = (line.split("|", 5) for line in output.splitlines())
    # A federation keeps revoked copies of a job on the clusters that did not start it.
    return {row[5].rpartition("/")[2]: Listed(*row[:5]) for row in rows if len(row) == 6 and row[1] != "REVOKED"}


def cancel(ids: Sequence[str]) -> None:
    if ids:
        _run(["scancel", "--quiet", *ids])


def most_cpus() -> int | None:
    """Of any node."""
    with suppress(SlurmError):
        return max(
            map(int, re.findall(r"^\d+", _run(["sinfo", "-h", "-e", "-o", "%c"])[0], re.MULTILINE)), default=None
        )
    return None


def _run(command: Sequence[str], stdin: str = "", more: Mapping[str, str] = {}) -> tuple[str, str]:
    """Ctrl-C does not cut a command short, or a job could be submitted and not be known."""
    env = {name: value for name, value in os.environ.items() if not _DROPPED.fullmatch(name)} | dict(more)
    try:
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, start_new_session=True)
    except OSError as error:
        raise SlurmError(f"{command[0]}: {error.strerror}") from None
    with process:
        try:
            output, said = (
                text.decode(errors="replace") for text in process.communicate(os.fsencode(stdin), TIMEOUT_S)
            )
        except subprocess.TimeoutExpired:
            process.kill()
            raise SlurmError(f"{command[0]} did not answer in {TIMEOUT_S} s.") from None
        except KeyboardInterrupt:
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_S)
            raise
    if process.returncode:
        raise SlurmError(said.strip() or output.strip() or f"{command[0]} exited with status {process.returncode}.")
    return output, said
