"""Revisions, private checkouts and builds, on real repositories."""

import shlex
import subprocess

import psutil
import pytest

from harness.errors import InputError
from harness.studies.bisect.checkouts import BuildError, Checkouts, removed_afterwards
from harness.studies.bisect.placeholder import fill_command, fill_script
from harness.studies.bisect.repository import open_repository
from harness.studies.bisect.setup import set_up
from harness.suite.spec import Entry, Suite

ODD = '/a b/it\'s "$(x)" \\;'


def checkouts_of(repo, tmp_path, build=None, shared=False):
    return Checkouts(open_repository(repo.folder), tmp_path / "it's here", tmp_path / "logs", build, shared, print)


@pytest.mark.parametrize("word", ["{checkout}/x", '"{checkout}/x"', "'{checkout}/x'", '"{checkout}"/x'])
def test_the_path_stays_one_word(word):
    script = f"printf %s {word}"
    for words in (
        ["sh", "-c", fill_script(script, ODD)],
        shlex.split(fill_command(script, ODD)),
        shlex.split(fill_command(shlex.join(["bash", "-ec", script]), ODD)),
    ):
        assert subprocess.check_output(words, text=True) == f"{ODD}/x"


def test_revisions_and_their_faults(new_repo, tmp_path):
    repo = new_repo()
    first, second = repo.commit("first"), repo.commit("second")
    repo.git("tag", "--annotate", "--message", "one", "v1", first)
    repo.git("update-ref", "refs/tags/-odd", second)
    repo.git("checkout", "--quiet", "--detach", first)
    aside = repo.commit("aside")
    repository = open_repository(repo.folder)
    assert [repository.resolve("", name) for name in ("v1", "-odd", ":/second")] == [first, second, second]
    for name in ("--all", f"--output={tmp_path}/x", "v1..main", "^main", "main^{tree}", "nothing"):
        with pytest.raises(InputError, match="is not a commit"):
            repository.resolve("--good", name)
    for good, bad, message in ((first, first, "both"), (second, first, "Swap"), (aside, second, first[:10])):
        with pytest.raises(InputError, match=message):
            repository.history(good, bad)
    with pytest.raises(InputError, match="not a git repository"):
        open_repository(tmp_path / "missing")


def test_a_checkout_has_its_submodules_and_tags_and_leaves_the_repository_alone(new_repo, tmp_path, monkeypatch):
    repo, library = new_repo(), new_repo("library")
    library.commit("old", kernel="old")
    repo.git("submodule", "--quiet", "add", library.folder, "third party")
    first = repo.commit("first", code="first")
    repo.git("tag", "--annotate", "--message", "one", "v1")
    library.commit("new", kernel="new")
    repo.git("submodule", "--quiet", "update", "--remote")
    repo.commit("second", code="second")
    (repo.folder / "code").write_text("not committed")
    hook = repo.folder / ".git/hooks/post-checkout"
    hook.write_text(f"#!/bin/sh\ntouch {tmp_path}/hooked\n")
    hook.chmod(0o755)
    repo.git("config", "--global", "core.hooksPath", hook.parent)
    monkeypatch.setenv("GIT_DIR", str(repo.folder / ".git"))  # as in a hook
    before = repo.snapshot()

    checkouts = checkouts_of(repo, tmp_path, "git describe > {checkout}/version && mkdir -p ro/x && chmod 500 ro")
    with removed_afterwards(checkouts.folder):
        path = checkouts.prepare(first)
        assert [(path / name).read_text() for name in ("code", "third party/kernel")] == ["first", "old"]
        assert (path / "version").read_text() == "v1\n"
    assert repo.snapshot() == before and not (tmp_path / "hooked").exists() and not checkouts.folder.exists()


def test_a_shallow_clone_is_enough(new_repo, tmp_path):
    repo, clone = new_repo(), new_repo("clone")
    commits = [repo.commit(name, code=name) for name in "abc"]
    clone.git("fetch", "--quiet", "--depth=2", repo.folder.as_uri(), "main")
    path = checkouts_of(clone, tmp_path, "git rev-list --count HEAD > count").prepare(commits[1])
    assert (path / "code").read_text() + (path / "count").read_text() == "b1\n"
    with pytest.raises(InputError, match="--unshallow"):
        open_repository(clone.folder).resolve("--good", commits[0])


def test_a_failed_build_says_why_without_secrets_and_leaves_no_process(new_repo, tmp_path, monkeypatch):
    repo = new_repo()
    monkeypatch.setenv("INDEX_TOKEN", "s3cr3t-s3cr3t")
    checkouts = checkouts_of(repo, tmp_path, f"sleep 60 & echo $! > {tmp_path}/pid; echo no $INDEX_TOKEN; exit 7")
    with pytest.raises(BuildError, match=r"status 7\..* ends: no \*\*\*$"):
        checkouts.prepare(repo.commit("first"))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize(("shared", "builds"), [(False, "ab"), (True, "aba")])
def test_a_build_outside_the_checkout_is_repeated_when_the_revision_changes(new_repo, tmp_path, shared, builds):
    repo = new_repo()
    a, b = (repo.commit(name, code=name) for name in "ab")
    checkouts = checkouts_of(repo, tmp_path, f"cat code >> {tmp_path}/builds", shared)
    for commit in (a, b, b, a):
        checkouts.prepare(commit)
    checkouts.keep_only([b])
    assert (tmp_path / "builds").read_text() == builds and [*checkouts.folder.iterdir()] == [checkouts.path(b)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engines": [Entry(command="server {port}")]}, "same program"),
        ({"engines": [Entry(url="http://127.0.0.1:1")]}, "URL cannot be bisected"),
        ({"engines": [Entry(engine="llmeng"), Entry(engine="vllm")]}, "one engine"),
        ({"metric": ["ttft"]}, "no metric 'ttft'"),
        ({"good": None}, "both ends"),
    ],
)
def test_what_cannot_be_bisected_is_refused_at_once(new_repo, keys, message):
    repo = new_repo()
    asked = {"good": repo.commit("a"), "bad": repo.commit("b"), "engines": [Entry(command="{checkout}/s {port}")]}
    with pytest.raises(InputError, match=message):
        set_up(Suite(repo=str(repo.folder), **asked | keys), "harness bisect")
