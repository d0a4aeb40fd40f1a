"""The folder through which the login node and one submitted job talk. Only its owner can read it.

out/runs/<id>/slurm/<job>-<random>/events      one line for each, as the job reports it
                                   done        written last, if the job ran to its end
                                   signalled   or this, if Slurm told it to end
                                   slurm.out   what Slurm and the job printed

The job begins in this folder, and so is found in the queue by its name, even if its id never reached us.
The job itself travels in the environment, because its settings may hold secrets.
"""

import base64
import hashlib
import os
import secrets
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from engines.launchers.nodes import new_lines
from harness.backends.slurm.request import OUTPUT
from harness.job.failures import tail
from harness.job.spec import Event, Job

JOB_VARIABLE = "HARNESS_SLURM_JOB"


@dataclass
class Submission:
    folder: Path
    read_to: int = 0

    @property
    def run_folder(self) -> Path:
        return self.folder.parents[1]

    def report(self, event: Event) -> None:
        with (self.folder / "events").open("ab") as file:  # closing it is what makes NFS pass it on
            file.write(b"\n" + msgspec.json.encode(event) + b"\n")  # a job that was killed may have left half a line

    def new_events(self) -> list[Event]:
        events = []
        with suppress(OSError), (self.folder / "events").open("rb") as file:
            file.seek(self.read_to)
            for line in new_lines(file):
                with suppress(msgspec.DecodeError):
                    events.append(msgspec.json.decode(line, type=Event))
            self.read_to = file.tell()
        return events

    def mark_done(self) -> None:
        (self.folder / "done").touch()

    def is_done(self) -> bool:
        return is_visible(self.folder / "done")

    def mark_signalled(self) -> None:
        with suppress(OSError):  # Ctrl-C on the login node has removed the folder
            (self.folder / "signalled").touch()

    def was_signalled(self) -> bool:
        return is_visible(self.folder / "signalled")

    def output(self) -> str:
        return tail(self.folder / OUTPUT) if is_visible(self.folder / OUTPUT) else ""

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()


def new_submission(run_folder: Path, job: Job) -> Submission:
    folder = run_folder.absolute() / "slurm" / f"{_name(job)}-{secrets.token_hex(8)}"
    folder.mkdir(0o700, parents=True)
    return Submission(folder)


def environment_of(job: Job) -> dict[str, str]:
    """Compressed, as a variable holds at most 128 KiB."""
    return {JOB_VARIABLE: base64.b64encode(zlib.compress(msgspec.json.encode(job))).decode()}


def take_job() -> Job:
    """Out of this process's environment, which the engine inherits."""
    return msgspec.json.decode(zlib.decompress(base64.b64decode(os.environ.pop(JOB_VARIABLE))), type=Job)


def earlier_submissions(run_folder: Path, job: Job) -> list[Submission]:
    return [Submission(folder) for folder in run_folder.absolute().glob(f"slurm/{_name(job)}-*")]


def is_visible(path: Path) -> bool:
    """By listing its folder: NFS remembers for a while that a name which was asked for did not exist."""
    try:
        return any(entry.name == path.name for entry in path.parent.iterdir())
    except OSError:
        return False


def _name(job: Job) -> str:
    return hashlib.sha256(repr((job.engine.label, job.engine.model, job.repeats)).encode()).hexdigest()[:12]
