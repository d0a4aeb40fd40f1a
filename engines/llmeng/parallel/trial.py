"""Runs what may end or hang a process in a child of each rank. The children have a process group of their own."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from engines.llmeng.parallel.group import reach_store
from engines.llmeng.parallel.peers import leave
from engines.llmeng.parallel.shards import least
from engines.llmeng.settings import StartError

LIMIT_S = 120
PR_SET_PDEATHSIG = 1

Result = TypeVar("Result")


def in_trial(work: Callable[[], Result], device: str, name: str) -> Result:
    """Every rank calls it. If any child fails, all raise the first failure. Children write to their rank's log."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    least(0, device)  # The time limit starts when all are here. Until it ends, they leave their GPUs idle.
    shared: Any = distributed.distributed_c10d._get_default_store()
    while isinstance(shared, PrefixStore):
        shared = shared.underlying_store
    prefix = f"trial {shared.add(f'trials of {rank}', 1)}"
    store, gpu = PrefixStore(prefix, shared), torch.cuda.current_device() if device == "cuda" else None
    place = os.getpid(), gpu, shared.host, shared.port, prefix, distributed.get_backend(), rank, ranks
    outcome = _run_child(pickle.dumps((place, work)), lambda: store.check(["failure"]))
    if outcome.failure:
        store.compare_set("failure", "", f"a trial of {name} failed at rank {rank}: {outcome.failure}")
    store.set(f"ended {rank}", "")
    store.wait([f"ended {each}" for each in range(ranks)])
    failure = store.get("failure").decode() if store.check(["failure"]) else ""
    least(0, device)  # The store would go with rank 0.
    if failure:
        raise StartError(failure)
    result: Result = outcome.result
    return result


class _Outcome(NamedTuple):
    result: Any = None
    failure: str = ""


def _run_child(order: bytes, given_up: Callable[[], bool]) -> _Outcome:
    with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as answer:
        asked.write(order)
        asked.seek(0)
        command = [sys.executable, "-P", "-m", __name__, str(answer.fileno())]
        child, deadline = subprocess.Popen(command, stdin=asked, pass_fds=[answer.fileno()]), time.monotonic() + LIMIT_S
        while child.poll() is None and time.monotonic() < deadline and not given_up():
            time.sleep(0.05)
        if child.returncode is None:
            child.kill()
            with suppress(subprocess.TimeoutExpired):  # It may be stuck in a driver.
                child.wait(10)
            return _Outcome(failure=f"it did not end in {LIMIT_S} s")
        if child.returncode:
            return _Outcome(failure=f"it ended with status {child.returncode}")
        answer.seek(0)
        written = answer.read()
        return _Outcome(*pickle.loads(written)) if written else _Outcome(failure="it ended without an answer")


def _be_child(answer: int) -> None:
    (parent, gpu, host, port, prefix, backend, rank, ranks), work = pickle.load(sys.stdin.buffer)
    if sys.platform == "linux":  # A thread could not watch the parent while a hung call holds the interpreter.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        leave("")
    if gpu is not None:
        torch.cuda.set_device(gpu)
    store = PrefixStore(prefix, reach_store(host, port))
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    try:
        outcome = work(), ""
        least(0, "cpu" if gpu is None else "cuda")  # None leaves while another may be writing to its memory.
    except StartError as error:
        outcome = None, str(error)
    with os.fdopen(answer, "wb") as file:
        pickle.dump(outcome, file)
    os._exit(0)


if __name__ == "__main__":
    try:
        _be_child(int(sys.argv[1]))
    except Exception:  # An orderly exit could wait for a collective.
        leave(traceback.format_exc())
