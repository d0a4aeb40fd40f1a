import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Repo:
    folder: Path

    def git(self, *words):
        command = ["git", "-C", self.folder, "-c", "protocol.file.allow=always", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, subject, **files):
        for name, text in files.items():
            (self.folder / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", subject)
        return self.git("rev-parse", "HEAD")

    def snapshot(self):
        """Every file, those of .git included, with its time and content."""
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def new_repo(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    (tmp_path / "gitconfig").write_text("[user]\nname = A\nemail = a@example.invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))

    def new(name="the engine"):
        (tmp_path / name).mkdir()
        repo = Repo(tmp_path / name)
        repo.git("init", "--quiet", "--initial-branch=main")
        return repo

    return new
