"""Runs each job whole in one container, and its files come home as it stores them."""

import os
import queue
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from engines.headers import variables_in
from engines.spec import EngineError
from harness.backends.modal.client import Sandbox, Session, StoppedByModal, lines, running, sandbox
from harness.backends.modal.image import PLAIN_BASE, PYTHON, Recipe
from harness.backends.modal.placement import Placement
from harness.backends.modal.plan import DOWNLOAD_S, deadline_s, files_of, in_container, recipe_for
from harness.job.execute import unfinished_repeat
from harness.job.failures import CutShort, EngineDied, store_failure
from harness.job.spec import FAILURE_STORED, Emit, Event, Job
from harness.job.weights import hub_weights
from reports.errors import ReportError
from reports.store import run_folder
from reports.store.files import write_file
from reports.store.trial_file import read_header

_UPLOADS = "/opt/harness/job"
_COPY = "/tmp/harness-job"  # mounted files need not be writable
_START = (
    f'cp -R {_UPLOADS} {_COPY} && mkdir -p "$1" && cd "$1" && exec {PYTHON} -P -m harness.job {_COPY}/job.json {_COPY}'
)
_FETCH = "import sys; from harness.host import hub; hub.fetch_weights(sys.argv[1], sys.argv[2] == 'True')"
_RUN_FILE = re.compile(r"(?:trials|failures|logs)/[^/.][^/]*")


def run_jobs(
    jobs: Sequence[Job], folder: Path, placement: Placement, *, parallel: int, emit: Callable[[Job, Event], None]
) -> None:
    """`emit` is called from this thread. A job that fails is recorded and leaves the others alone."""
    waiting = [job for job in jobs if unfinished_repeat(_as_run_there(job), folder) is not None]
    if not waiting:
        return
    events: queue.SimpleQueue[tuple[Job, Event] | Exception | None] = queue.SimpleQueue()
    abandoned = threading.Event()

    def work(session: Session, job: Job) -> None:
        try:
            RemoteJob(job, folder, lambda event: events.put((job, event)), abandoned).run(session, placement)
            events.put(None)
        except Exception as error:
            events.put(error)

    with running() as session:
        try:
            if parallel > 1:
                download_shared_weights(session, waiting, placement, emit)
            active = 0
            while waiting or active:
                while waiting and active < parallel:
                    # A daemon, because nothing can interrupt a wait for an image or for GPUs.
                    threading.Thread(target=work, args=(session, waiting.pop(0)), daemon=True).start()
                    active += 1
                match events.get():
                    case None:
                        active -= 1
                    case Exception() as error:
                        raise error
                    case (job, event):
                        emit(job, event)
        finally:
            abandoned.set()


def download_shared_weights(
    session: Session, jobs: Sequence[Job], placement: Placement, emit: Callable[[Job, Event], None]
) -> None:
    """Does it once, without a GPU. Jobs that start together would each download their model, on rented GPUs."""
    uses = Counter(weights for job in jobs for weights in hub_weights(job.engine))
    shared = [weights for weights, count in uses.items() if count > 1]
    if not shared:
        return
    emit(jobs[0], Event(kind="status", text=f"fetching {', '.join(dict(shared))} on Modal"))
    try:
        with sandbox(session, Recipe(PLAIN_BASE), replace(placement, n_gpu=0), DOWNLOAD_S) as node:
            for model, consolidated in shared:  # a download that fails does so again in its job, which records why
                node.start(PYTHON, "-P", "-c", _FETCH, model, str(consolidated)).wait()
            node.handle.terminate(wait=True)  # which is when the volume is sure to hold the files
    except EngineError as error:
        emit(jobs[0], Event(kind="status", text=f"{error} Each job will fetch its own model."))


@dataclass
class RemoteJob:
    """One job, from its upload to its last file."""

    job: Job
    folder: Path
    emit: Emit
    abandoned: threading.Event  # then the app is stopping, and the end of its containers is no failure
    logs: list[str] = field(default_factory=list)

    def run(self, session: Session, placement: Placement) -> None:
        self.emit(Event(kind="status", text=f"waiting for its image and {placement} on Modal"))
        env = {name: os.environ[name] for name in variables_in(self.job.engine.headers) if name in os.environ}
        try:
            with tempfile.TemporaryDirectory(prefix="harness-") as uploads:
                self.pack(Path(uploads))
                recipe = recipe_for(self.job.engine, files_of(self.job))
                recipe = replace(recipe, files={**recipe.files, _UPLOADS: Path(uploads)})
                with sandbox(session, recipe, placement, deadline_s(self.job), env=env) as container:
                    self.follow(container)
        except ReportError:  # this machine's disk: no other job's results could be kept either
            raise
        except StoppedByModal as error:
            self.fail(CutShort(f"{error} Go on with --resume."))
        except EngineError as error:
            self.fail(error)
        except Exception as error:  # a broken connection raises whatever the client's own libraries do
            self.fail(CutShort(f"The connection to its container was lost ({error!r}). Go on with --resume."))

    def pack(self, uploads: Path) -> None:
        """The job, and the trials that it has already stored, which it will skip."""
        job = _as_run_there(self.job)
        (uploads / "job.json").write_bytes(msgspec.json.encode(job))
        (uploads / "trials").mkdir()
        for path in run_folder.trial_paths(self.folder):
            trial = read_header(path)
            if trial.cell.label == job.engine.label and trial.repeat in job.repeats:
                (uploads / "trials" / path.name).symlink_to(path.absolute())

    def follow(self, container: Sandbox) -> None:
        process = container.start("sh", "-c", _START, "sh", str(Path.cwd()))
        for line in lines(process):
            try:
                event = msgspec.json.decode(line, type=Event)
            except msgspec.DecodeError:  # such as an image's banner
                continue
            if event.log and event.log not in self.logs:
                self.logs.append(event.log)
            if event.file:
                self.fetch(container, event.file)
                self.fetch_logs(container, self.logs[-1:])
            self.emit(event)
        code = process.wait()
        self.fetch_logs(container, self.logs)
        if code not in (0, FAILURE_STORED):
            container.check_alive()
            output = process.stderr.read().decode(errors="replace")
            message = f"The job ended with status {code} in its container. Go on with --resume."
            self.fail(EngineDied(message, code), output)

    def fetch(self, container: Sandbox, name: str) -> None:
        if not _RUN_FILE.fullmatch(name):
            raise EngineError(f"The container named a file outside its run: {name}. Check its image.")
        content = container.read(f"{_COPY}/{name}")
        write_file(self.folder / name, content, replace=name.startswith("logs/"))  # a log grows

    def fetch_logs(self, container: Sandbox, names: Sequence[str]) -> None:
        for name in names:
            with suppress(Exception):  # it was never written, or the container has gone: the last copy stands
                self.fetch(container, name)

    def fail(self, error: EngineError, output: str = "") -> None:
        if self.abandoned.is_set():
            return
        log = self.folder / self.logs[-1] if self.logs else None
        engine, repeat = self.job.engine, unfinished_repeat(_as_run_there(self.job), self.folder)
        repeat = self.job.repeats[-1] if repeat is None else repeat
        self.emit(store_failure(self.folder, engine.label, engine.model, repeat, error, log, output))


def _as_run_there(job: Job) -> Job:
    return msgspec.structs.replace(job, engine=in_container(job.engine))
