"""Runs one job in a process of its own, and prints one Event per line.

    python -P -m harness.job JOB.json RUN_FOLDER

With `-` for the file, it reads the job from the first line of its input, and stops when that closes.
"""

import os
import signal
import sys
import threading
from pathlib import Path

import msgspec

from harness.interrupts import interruptible
from harness.job.execute import run_job
from harness.job.spec import FAILURE_STORED, Job


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    source, folder = sys.argv[1:]
    job = msgspec.json.decode(sys.stdin.readline() if source == "-" else Path(source).read_bytes(), type=Job)
    if source == "-":
        threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        with interruptible():
            finished = run_job(job, Path(folder), lambda event: print(msgspec.json.encode(event).decode(), flush=True))
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(0 if finished else FAILURE_STORED)


def stop_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
