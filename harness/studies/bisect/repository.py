"""The user's repository, which is only ever read, and private checkouts that borrow its objects."""

import contextlib
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.host.git import GitError, git
from harness.studies.bisect.history import History

MOST_COMMITS = 100_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repository:
    top: Path  # of its working tree; a bare one has none, and this is its git folder
    git_folder: Path  # the one that all its worktrees share

    def resolve(self, flag: str, revision: str) -> str:
        try:  # in two steps, as `:/text` would take a suffix for a part of the text
            named = git(self.top, "rev-parse", "--verify", "--quiet", "--end-of-options", revision)
            return git(self.top, "rev-parse", "--verify", "--quiet", f"{named.replace('^', '-')}^{{commit}}")
        except (GitError, ValueError):
            remedy = "git fetch --unshallow" if (self.git_folder / "shallow").exists() else "git fetch"
            raise InputError(
                f"{flag} {revision!r} is not a commit of {self.top}. Give a hash, a tag or a branch, or run `{remedy}`."
            ) from None

    def history(self, good: str, bad: str) -> History:
        if good == bad:
            raise InputError(f"--good and --bad are both {good[:10]}. Give an earlier commit as --good.")
        try:
            fork = git(self.top, "merge-base", good, bad)
        except GitError:
            raise InputError("--good and --bad share no history here. Check them, or deepen a shallow clone.") from None
        if fork == bad:
            raise InputError("--bad comes before --good. Swap them: the search is for a commit that made it worse.")
        if fork != good:
            raise InputError(f"--bad does not descend from --good. They part at {fork[:10]}: try that as --good.")
        order = ("--topo-order", "--reverse", f"--max-count={MOST_COMMITS + 1}")
        lines = git(self.top, "rev-list", "--parents", *order, bad, f"^{good}", "--").splitlines()
        if len(lines) > MOST_COMMITS:
            raise InputError(f"The ends are over {MOST_COMMITS:,} commits apart, the limit. Give a later --good.")
        return History(good, bad, {commit: parents for commit, *parents in map(str.split, lines)})

    def describe(self, commit: str) -> str:
        return git(self.top, "log", "-1", "--no-show-signature", "--abbrev=10", "--format=%h %s", commit, "--")

    def has(self, name: str) -> bool:
        """Whether there is such an object, as in COMMIT:PATH."""
        try:
            git(self.top, "cat-file", "-e", name)
        except GitError:
            return False
        return True

    def check_out(self, commit: str, folder: Path) -> None:
        """A repository of its own, with the tags that a build may take its version from, and without hooks or remotes.

        `git clone --shared` would do, except that of a shallow repository it takes only the branches.
        """
        folder.mkdir(parents=True, exist_ok=True)
        hashes = git(self.top, "rev-parse", "--show-object-format")
        git(folder, "init", "--quiet", "--template=", f"--object-format={hashes}")
        (folder / ".git/objects/info/alternates").write_bytes(bytes(self.git_folder / "objects") + b"\n")
        if (shallow := self.git_folder / "shallow").exists():
            shutil.copy(shallow, folder / ".git")
        tags = git(self.top, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
        (folder / ".git/packed-refs").write_text(tags and f"{tags}\n", errors="surrogateescape")
        git(folder, "checkout", "--quiet", "--detach", commit)
        git(folder, "diff", "--quiet", "HEAD", "--")  # a checkout that lacks some files' contents still succeeds
        for name, path, pinned in _submodules(folder):
            if (own := self.submodule(name, path)) is None:
                continue
            if not own.has(pinned):
                raise GitError(f"The submodule {path} lacks {pinned[:10]}. Run `git fetch` in {self.top / path}.")
            own.check_out(pinned, folder / path)

    def submodule(self, name: str, path: str) -> "Repository | None":
        """None if the user has never fetched it. Then it stays empty, as it is in their own tree."""
        if (self.top / path / ".git").exists():
            return open_repository(self.top / path)
        if (stored := self.git_folder / "modules" / name).is_dir():
            return Repository(stored, stored)
        log.warning("The submodule %s is left empty. If it is needed, run `git submodule update --init`.", path)
        return None


def open_repository(folder: Path) -> Repository:
    try:
        shared = top = (folder / git(folder, "rev-parse", "--git-common-dir")).resolve()
    except GitError as error:
        raise InputError(f"--repo {folder} is not a git repository that can be read. {error}") from None
    with contextlib.suppress(GitError):
        top = Path(git(folder, "rev-parse", "--show-toplevel"))
    return Repository(top, shared)


def _submodules(checkout: Path) -> list[tuple[str, str, str]]:
    """The name, the path and the commit of each."""
    try:
        listed = git(checkout, "config", "--null", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    except GitError:
        return []
    keys = (entry.partition("\n") for entry in listed.split("\0"))
    names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in keys}
    entries = (entry.partition("\t") for entry in git(checkout, "ls-files", "--stage", "-z").split("\0"))
    return [(names.get(path, path), path, about.split()[1]) for about, _, path in entries if about.startswith("160000")]
