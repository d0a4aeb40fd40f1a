"""What a batch script runs: one job, whole, on the first node of its allocation.

python -P -m harness.backends.slurm SUBMISSION_FOLDER
"""

import os
import signal
import sys
import time
from pathlib import Path

from msgspec import structs

from engines.launchers.slurm import allocation
from harness.backends.slurm.submission import Submission, take_job
from harness.errors import InputError
from harness.host.machine import check_gpus, devices, visible_gpus
from harness.interrupts import interruptible, sent_again_if_lost
from harness.job.execute import run_job
from harness.job.failures import store_failure
from harness.job.spec import FAILURE_STORED, Event, Job

SUSPENSION_S = 5.0  # by then it has been stopped: Slurm warns 2 s before


class Suspended(KeyboardInterrupt):
    pass


def main() -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a time limit, a preemption or scancel
    submission = Submission(Path(sys.argv[1]))
    job, folder = take_job(), submission.run_folder
    try:
        with interruptible():
            finished = run_unpaused(on_granted_gpus(job), submission)
    except InputError as error:
        submission.report(store_failure(folder, job.engine.label, job.engine.model, job.repeats[0], error))
        finished = False
    except KeyboardInterrupt:
        submission.mark_signalled()
        return 128 + signal.SIGTERM
    submission.mark_done()
    return 0 if finished else FAILURE_STORED


def run_unpaused(job: Job, submission: Submission) -> bool:
    """A trial that Slurm suspends is dropped, as the pause would be in its times. The job then starts afresh."""

    def suspend(*_: object) -> None:
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
        raise Suspended

    def arm() -> None:
        signal.signal(signal.SIGTSTP, suspend)

    with sent_again_if_lost(signal.SIGTSTP, Suspended, arm):
        while True:
            try:
                arm()
                return run_job(job, submission.run_folder, submission.report)
            except Suspended:
                time.sleep(SUSPENSION_S)
                submission.report(Event(kind="notice", text="It was suspended, so its trial in progress begins again."))


def on_granted_gpus(job: Job) -> Job:
    engine, node = job.engine, allocation.this_node()
    needed = len(engine.gpu_ids) // engine.nodes
    if not needed:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # any that it could see are another job's
        return job
    granted = (visible_gpus() if devices() else allocation.granted_numbers())[:needed]
    if len(granted) < needed or "CUDA_VISIBLE_DEVICES" not in os.environ:
        listed = os.environ.get("CUDA_VISIBLE_DEVICES") or "not set"
        raise InputError(f"It needs {needed} GPUs on {node}, where CUDA_VISIBLE_DEVICES is {listed}. Check --slurm.")
    if not devices() and job.launcher.known_engine:
        raise InputError(f"{node} has no NVIDIA GPU. Choose another partition, or measure its CPUs with --n-gpu 0.")
    check_gpus(granted)
    return structs.replace(job, engine=structs.replace(engine, gpu_ids=tuple(granted)))


if __name__ == "__main__":
    sys.exit(main())
