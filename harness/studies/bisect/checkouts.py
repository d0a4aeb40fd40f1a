"""Checks revisions out and builds them, and removes each as soon as the search has no more use for it."""

import contextlib
import logging
import stat
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from shutil import rmtree

from engines.launchers.process.script import run_script
from harness.host import git
from harness.job.failures import tail
from harness.run.progress import PLAIN_PERIOD_S, duration_text
from harness.studies.bisect.placeholder import fill_script
from harness.studies.bisect.repository import Repository

log = logging.getLogger(__name__)


class BuildError(Exception):
    pass


@dataclass
class Checkouts:
    repository: Repository
    folder: Path
    logs: Path
    build: str | None
    shared_build: bool  # the engine does not name the checkout, so each build takes the place of the last
    say: Callable[[str], None]
    built: set[str] = field(default_factory=set)

    def path(self, commit: str) -> Path:
        return self.folder / commit[:16]

    def prepare(self, commit: str) -> Path:
        """Raises BuildError."""
        path = self.path(commit)
        if commit not in self.built:
            _remove(path)
            try:
                self.repository.check_out(commit, path)
            except git.GitError as error:
                raise BuildError(f"It cannot be checked out. {error}") from None
            if self.shared_build:
                self.built.clear()
            if self.build:
                self.run_build(fill_script(self.build, str(path)), path)
            self.built.add(commit)
        return path

    def run_build(self, script: str, path: Path) -> None:
        file, began = self.logs / f"build.{path.name}.log", time.monotonic()
        self.logs.mkdir(exist_ok=True)
        file.write_bytes(b"")
        self.say(f"  Building. Its log: {file}")

        def report() -> None:
            self.say(f"  Building for {duration_text(time.monotonic() - began)}: {_last_line(file)}")

        if status := run_script(script, path, git.environment(), file, report, PLAIN_PERIOD_S):
            raise BuildError(f"The build exited with status {status}. {file} ends: {_last_line(file) or '(nothing)'}")

    def keep_only(self, commits: Collection[str]) -> None:
        self.built.intersection_update(commits)
        for path in set(self.folder.glob("*/")) - set(map(self.path, commits)):
            _remove(path)


@contextlib.contextmanager
def removed_afterwards(folder: Path) -> Iterator[None]:
    """Whatever a killed bisection left there is removed first, as its build may have been cut short."""
    _remove(folder)
    try:
        yield
    finally:
        _remove(folder)


def _last_line(file: Path) -> str:
    return "".join(tail(file).strip().splitlines()[-1:])[-300:]


def _remove(folder: Path) -> None:
    """Go and Bazel leave folders that cannot be written to."""
    if not folder.exists():
        return
    rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        for path in (folder, *folder.rglob("*/")):
            if not path.is_symlink():
                path.chmod(stat.S_IRWXU)
    rmtree(folder, ignore_errors=True)
    if folder.exists():
        log.warning("%s cannot be removed. Delete it by hand.", folder)
