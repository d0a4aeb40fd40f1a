"""What Slurm has given the job that this process is a part of."""

import os
import socket
import subprocess
from contextlib import suppress

from engines.spec import EngineError

# Given a count, srun ignores --whole. Under --exclusive, a step would then have fewer CPUs than the batch script.
_CPU_COUNTS = ("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU")


def step(*options: str) -> tuple[str, ...]:
    """The command that starts one task on each of some nodes, with all that the job has there."""
    unset = (word for name in _CPU_COUNTS for word in ("-u", name))
    srun = ("srun", "--overlap", "--whole", "--export=ALL", "--mpi=none", "--cpu-bind=none", "--unbuffered")
    return ("env", *unset, *srun, *options)


def on_nodes(names: list[str]) -> tuple[str, ...]:
    return f"--nodes={len(names)}", f"--ntasks={len(names)}", "--ntasks-per-node=1", f"--nodelist={','.join(names)}"


def this_node() -> str:
    return os.environ.get("SLURMD_NODENAME", "NODE")


def other_nodes() -> list[str]:
    names = _ask("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    return [name for name in names if name != this_node()]


def is_ending() -> bool:
    """Whether Slurm has begun to end this job, or to requeue it. False if it does not say."""
    with suppress(EngineError, KeyError):
        state = _ask("squeue", "--noheader", "--states=all", f"--jobs={os.environ['SLURM_JOB_ID']}", "--format=%T")
        return state.strip() not in ("RUNNING", "")
    return False


def address_of(node: str) -> str:
    """What Slurm reaches a node by, which need not be its name."""
    return next(iter(_ask("sinfo", "--all", "--noheader", "--Node", f"--nodes={node}", "--format=%o").split()), node)


def own_address(towards: str) -> str:
    """On the interface that leads to that host. A node's own name often resolves to its loopback."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((towards, 1))  # this only chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise EngineError(f"{this_node()} has no IPv4 route to {towards}: {error}. Use one node.") from error


def granted_numbers() -> list[int]:
    """The GPUs as Slurm numbers them. The driver is not asked."""
    return [int(name) for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.isdecimal()]


def _ask(*command: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SQUEUE_"))}
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", env=env)
    except OSError as error:
        raise EngineError(
            f"{command[0]} cannot be run on {this_node()}: {error.strerror}. Put it on the PATH."
        ) from None
    if done.returncode:
        raise EngineError(f"{command[0]} failed on {this_node()}: {done.stderr.strip()}")
    return done.stdout
