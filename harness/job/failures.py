"""An engine's log, and the record of a job that could not start or go on."""

import re
import secrets
from pathlib import Path

from engines.redact import redact
from engines.spec import EngineError
from harness.errors import InputError
from harness.job.served_model import ModelChoiceError
from harness.job.spec import Event
from reports.store import run_folder
from reports.store.records import Failure
from workloads.errors import WorkloadError

LOG_TAIL_BYTES = 4000
JOB_ERRORS = (EngineError, InputError, WorkloadError)
"""These end one job, and leave the others alone."""


class EngineDied(EngineError):
    def __init__(self, message: str, exit_code: int | None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class CutShort(EngineError):
    """The place where a job ran has ended it, as at a time limit. That says nothing of the engine."""


def store_failure(
    folder: Path, label: str, model: str, repeat: int, error: Exception, log: Path | None = None, output: str = ""
) -> Event:
    """Stores it without secrets, with the end of `output` or else of the log. Returns the event that reports it."""
    log = log if log and log.exists() else None
    failure = Failure(
        label=label,
        model=model,
        repeat=repeat,
        message=redact(str(error)),
        exit_code=error.exit_code if isinstance(error, EngineDied) else None,
        cut_short=isinstance(error, CutShort),
        bad_input=isinstance(error, ModelChoiceError),
        log=log.relative_to(folder).as_posix() if log else None,
        log_tail=redact(output[-2 * LOG_TAIL_BYTES :] or (tail(log) if log else ""))[-LOG_TAIL_BYTES:],
    )
    file = run_folder.write_failure(folder, failure).relative_to(folder).as_posix()
    return Event(kind="failure", text=failure.message, file=file, log=failure.log)


def new_log(folder: Path, label: str, repeat: int) -> Path:
    """Named at random: jobs in other containers cannot see which names are taken."""
    name = re.sub(r"[^\w.=-]+", "_", label, flags=re.ASCII).strip("._")[:80]
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    return folder / "logs" / f"{name}.repeat-{repeat + 1}.{secrets.token_hex(3)}.log"


def tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - LOG_TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
