"""Finds the commit that an engine runs from, so that a red gate can say where to bisect."""

import contextlib
import functools
import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from msgspec import structs

from engines import catalog
from engines.launchers.process.launcher import PROJECT
from engines.launchers.process.locate import locate
from engines.redact import redact_command
from engines.spec import Engine, Installation
from harness.backends.spec import Backend
from harness.host.git import GitError, git
from harness.job.spec import Job
from reports.store.records import Source


def with_sources(jobs: list[Job], backend: Backend) -> list[Job]:
    """An engine that is not seen to come from a repository, such as one in an image, gets none."""
    checkout = functools.cache(_checkout)  # a grid asks the same for each of its points

    def source_of(engine: Engine) -> Source | None:
        if engine.url or engine.on == "docker" or "image" in engine.settings:
            return None
        for path in _own_files(engine, backend.shares_our_files):
            if found := checkout(path):
                top, commit, modified = found
                command = engine.command and redact_command(_within(engine.command, top), engine.model)
                return Source(commit=commit, repo=str(top), modified=modified, command=command)
        return None

    engines = {(job.engine.label, job.engine.model): job.engine for job in jobs}
    sources = {name: source_of(engine) for name, engine in engines.items()}
    return [structs.replace(job, source=sources[job.engine.label, job.engine.model]) for job in jobs]


def _own_files(engine: Engine, installed_here: bool) -> Iterator[Path]:
    """Files and folders that would be the engine's code, if git tracks them."""
    adapter = catalog.adapter_for(engine)
    search_path = catalog.typed_settings(engine, adapter).get("env", {}).get("PYTHONPATH")
    if adapter.in_tree:
        yield Path(search_path.split(os.pathsep)[0] if search_path else PROJECT, "engines").absolute()
    elif engine.command and installed_here:
        for word in shlex.split(engine.command):
            if word.startswith("-") and word not in ("-u", "-P"):
                break  # what follows may be a model or a config, from another repository
            with contextlib.suppress(OSError):
                if (path := Path(word.removeprefix("PYTHONPATH="))).exists():
                    yield path.absolute()
    elif adapter.packages and installed_here and isinstance(found := locate(engine, adapter), Installation):
        pattern = f"lib/python*/site-packages/{adapter.packages[0].replace('-', '_')}-*.dist-info/direct_url.json"
        for file in Path(found.bin).parent.glob(pattern):
            with contextlib.suppress(OSError, ValueError, KeyError):
                if (origin := json.loads(file.read_text()))["dir_info"]["editable"]:
                    yield Path(url2pathname(urlsplit(origin["url"]).path))


def _checkout(path: Path) -> tuple[Path, str, bool] | None:
    """The top of the working tree that tracks `path`, its commit, and whether its tracked files have been changed."""
    folder, name = (path, ".") if path.is_dir() else (path.parent, path.name)
    try:
        git(folder, "--literal-pathspecs", "ls-files", "--error-unmatch", "--", name)
        top, _, commit = git(folder, "rev-parse", "--show-toplevel", "HEAD").rpartition("\n")
        return Path(top), commit, bool(git(folder, "status", "--porcelain", "--untracked-files=no"))
    except GitError:
        return None


def _within(command: str, top: Path) -> str:
    """The command, with {checkout} for the working tree in each path that git tracks there."""

    def word(text: str) -> str:
        name = "PYTHONPATH=" if text.startswith("PYTHONPATH=") else ""
        with contextlib.suppress(OSError, ValueError, GitError):
            if text and (path := Path(text.removeprefix(name))).exists():
                inner = (path.absolute().parent.resolve() / path.name).relative_to(top)
                git(top, "--literal-pathspecs", "ls-files", "--error-unmatch", "--", str(inner))
                return f"{name}{'{checkout}' / inner}"
        return text

    return shlex.join(map(word, shlex.split(command)))
