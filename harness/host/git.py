"""Runs git so that it changes nothing that it was not asked to, whatever the user's configuration."""

import os
import subprocess
from pathlib import Path

from harness.errors import InputError

# A hook, or `git rebase --exec`, sets these. They would turn every command on the user's repository.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX")
_QUIET = {"GIT_OPTIONAL_LOCKS": "0", "GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
_CONFIG = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "gc.auto=0", "submodule.recurse=false")


class GitError(InputError):
    """With git's own words."""


def environment() -> dict[str, str]:
    """This process's, without what would point git at another repository than the one it is run in."""
    return {name: value for name, value in os.environ.items() if name not in _LOCATING}


def git(folder: Path, *words: str, stdin: str = "") -> str:
    command = ["git", "-C", str(folder), *(word for each in _CONFIG for word in ("-c", each)), *words]
    try:
        done = subprocess.run(command, input=os.fsencode(stdin), capture_output=True, env=environment() | _QUIET)
    except FileNotFoundError:
        raise GitError("git is not on the PATH. Install it.") from None
    if done.returncode:
        raise GitError(done.stderr.decode(errors="replace").strip())
    return os.fsdecode(done.stdout).removesuffix("\n")
