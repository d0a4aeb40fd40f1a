"""Makes an environment of its own for an engine, where later runs find it."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path

from engines import catalog
from engines.deployment.routers import ROUTERS
from engines.launchers.process.locate import UNFINISHED, engines_home, environment_name
from engines.redact import redact
from engines.spec import Adapter, EngineError

_RECEIPT = "harness-requirements.txt"


def install(name: str, say: Callable[[str], None]) -> Path:
    """Does nothing if the pinned release is there already. An installation that fails leaves the old one in place."""
    adapter = _installable(name)
    folder = engines_home() / environment_name(adapter)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_name(f".{folder.name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # a second installer waits, and then finds the work done
            if _holds(folder, adapter):
                say(f"{name} {adapter.version} is already installed in {folder} ({_size_gb(folder):.1f} GB).")
            else:
                _replace(folder, adapter, say)
                say(f"Installed {name} {adapter.version} in {folder} ({_size_gb(folder):.1f} GB).")
    except OSError as error:
        raise EngineError(f"Cannot install {name}: {error}. Set HARNESS_ENGINES to a folder with room.") from error
    return folder


def _installable(name: str) -> Adapter:
    adapters = catalog.adapters() | {name: router.adapter for name, router in ROUTERS.items()}
    adapter = adapters.get(name)
    if adapter is None:
        names = ", ".join(key for key, value in adapters.items() if value.requirements)
        raise EngineError(f"There is no engine {name!r}. These can be installed: {names}.")
    if not adapter.requirements:
        raise EngineError(f"The harness cannot install {name}. {adapter.remedy}".strip())
    return adapter


def _holds(folder: Path, adapter: Adapter) -> bool:
    receipt = folder / _RECEIPT
    whole = receipt.exists() and (folder / "bin" / "python").exists() and not (folder / UNFINISHED).exists()
    return whole and receipt.read_text().splitlines() == list(adapter.requirements)


def _replace(folder: Path, adapter: Adapter, say: Callable[[str], None]) -> None:
    if folder.is_symlink() or (
        folder.exists() and not any((folder / mark).exists() for mark in (_RECEIPT, UNFINISHED))
    ):
        raise EngineError(f"{folder} was not made by the harness. Runs use it as it is; to install afresh, remove it.")
    free_gb = shutil.disk_usage(folder.parent).free / 1e9
    size = f" With PyTorch for CUDA it takes about {adapter.size_gb:g} GB;" if adapter.size_gb else ""
    say(f"Installing {' '.join(adapter.requirements)} in {folder}.{size} {free_gb:.0f} GB are free there.")

    if (adapter.cpu_remedy or "cpu" not in adapter.devices) and not shutil.which("nvidia-smi"):
        say("This build needs an NVIDIA GPU, and this machine seems to have none.")

    if adapter.also_needs:
        say(adapter.also_needs)

    # An environment cannot be built elsewhere and moved in: its scripts name their interpreter by path.
    previous = folder.with_name(f".{folder.name}.previous")
    if (folder / UNFINISHED).exists():
        shutil.rmtree(folder)
    if folder.exists():
        shutil.rmtree(previous, ignore_errors=True)
        folder.rename(previous)
    try:
        folder.mkdir()
        (folder / UNFINISHED).touch()
        for command in _commands(folder, adapter):
            _run(command, say)
        (folder / _RECEIPT).write_text("".join(f"{line}\n" for line in adapter.requirements))
        (folder / UNFINISHED).unlink()
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if previous.exists():
            previous.rename(folder)
        raise
    shutil.rmtree(previous, ignore_errors=True)


def _commands(folder: Path, adapter: Adapter) -> list[list[str]]:
    """uv is several times quicker, but does not read pip's settings, so pip goes first wherever it has any."""
    python = str(folder / "bin" / "python")
    uv = shutil.which("uv", path=os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", ""))))
    if uv and not _pip_has_own_sources():
        prereleases = ["--prerelease=allow"] if adapter.prereleases else []
        return [
            [uv, "venv", "--allow-existing", "--python", sys.executable, str(folder)],
            [uv, "pip", "install", "--python", python, "--compile-bytecode", *prereleases, *adapter.requirements],
        ]
    return [
        [sys.executable, "-m", "venv", str(folder)],
        [python, "-m", "pip", "install", "--no-input", "--progress-bar", "off", *adapter.requirements],
    ]


def _pip_has_own_sources() -> bool:
    variables = (
        "PIP_INDEX_URL",
        "PIP_EXTRA_INDEX_URL",
        "PIP_FIND_LINKS",
        "PIP_NO_INDEX",
        "PIP_CERT",
        "PIP_CONFIG_FILE",
    )
    files = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.config/pip/pip.conf", "~/.pip/pip.conf")
    return any(map(os.environ.get, variables)) or any(Path(file).expanduser().exists() for file in files)


def _run(command: list[str], say: Callable[[str], None]) -> None:
    tail: deque[str] = deque(maxlen=12)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # what it holds must not count
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace", env=env
    ) as process:
        assert process.stdout
        for line in process.stdout:
            tail.append(redact(line.strip()))
            if tail[-1].startswith(("Collecting", "Downloading", "Installing", "Resolved", "Prepared", "Installed")):
                say(f"  {tail[-1].split(' (from ')[0][:100]}")
    if process.returncode:
        raise EngineError("\n".join(("The installation failed, and nothing was changed. It ended:", *tail)))


def _size_gb(folder: Path) -> float:
    return sum(Path(root, name).lstat().st_size for root, _, names in os.walk(folder) for name in names) / 1e9
