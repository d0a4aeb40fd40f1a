"""Runs an engine as processes of this machine, under a guard that ends them even if the harness is killed."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from msgspec import structs

from engines import settings
from engines.deployment import LOOPBACK, Member, local_site, member_at, shell_command
from engines.launchers import loopback
from engines.launchers.managed import ManagedLauncher
from engines.launchers.process.locate import bin_folder, locate
from engines.launchers.process.running import RunningProcess, read_report
from engines.launchers.resources import gpu_memory_returned, reserved_port
from engines.redact import pattern_of, redact, secrets
from engines.spec import Adapter, Availability, Engine, EngineError, Installation

GUARD = Path(__file__).with_name("guard.py")
PROJECT = Path(__file__).parents[3]


class ProcessLauncher(ManagedLauncher):
    on = "local"
    running_kind: ClassVar[type[RunningProcess]] = RunningProcess

    @property
    def runs_on_our_cpu(self) -> bool:
        return self.known_engine and self.engine.device == "cpu"

    @property
    def takes_all_gpus(self) -> bool:
        return not self.known_engine and self.engine.settings.keys().isdisjoint((*settings.GPU_FACTORS, "replicas"))

    def check(self) -> None:
        super().check()
        if (venv := self.engine.settings.get("venv")) and not Path(venv).expanduser().is_dir():
            raise EngineError(f"The venv of {self.engine.label}, {venv}, is not a folder.")

    def find(self) -> Availability:
        if "image" in self.engine.settings:
            return Availability(
                reason="a local process cannot honour the setting image",
                remedy="Add --on docker, modal or slurm, or leave the setting out.",
            )
        if self.adapter.listens_everywhere and loopback.applies_to(self.adapter):
            return Availability(reason=loopback.EVERYWHERE, remedy=loopback.REMEDY)
        # Only the settings that finding an engine depends on: faults in the others are for `check` to report.
        asked = self.engine.settings
        passed = {key: settings.convert(key, asked[key], kind) for key, kind in settings.PASSED.items() if key in asked}
        if not self.known_engine:
            return _find_program(self.planned()[0], passed.get("venv"))
        found = locate(structs.replace(self.engine, settings=asked | passed), self.adapter)
        return Availability(version=found.version or None) if isinstance(found, Installation) else found

    def preview(self, *, installed: bool = True, port: int = 8000) -> str:
        found = locate(self.engine, self.adapter) if installed else None
        site = local_site(self.engine, self.adapter, found if isinstance(found, Installation) else None, port)
        return shell_command(member_at(site, self.engine, self.adapter))

    def confined(self, env: dict[str, str], scratch: str) -> dict[str, str]:
        """`env`, with what keeps the engine's other ports from listening everywhere."""
        return loopback.environment(env, scratch)

    @contextmanager
    def start(self, log: Path, *, port: int | None = None) -> Iterator[RunningProcess]:
        engine, adapter = self.with_model_folder(), self.adapter
        found, confined = locate(engine, adapter), loopback.applies_to(adapter)
        if not isinstance(found, Installation):
            raise EngineError(f"{engine.label} cannot run: {found.reason}. {found.remedy}")
        with ExitStack() as stack:
            port = stack.enter_context(reserved_port(port))
            stack.enter_context(gpu_memory_returned(engine.gpu_ids))
            try:
                folder = tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True)
                scratch = stack.enter_context(folder)
                member = member_at(local_site(engine, adapter, found, port, scratch), engine, adapter)
                for name, text in {**member.launch.files, **(loopback.files() if confined else {})}.items():
                    Path(scratch, name).write_text(text)
                log.parent.mkdir(parents=True, exist_ok=True)
                log.touch()
            except OSError as error:
                raise EngineError(f"Cannot write the files of {engine.label}: {error}.") from error
            command = (sys.executable, "-P", str(GUARD))
            guard = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
            stack.enter_context(guard)
            running = self.running_kind(self, member, found.version, guard, log)
            stack.callback(running.stop)
            commands, env = member.launch.commands, _environment(engine, adapter, found) | dict(member.launch.env)
            if confined:
                env = self.confined(env, scratch)
                commands = tuple(loopback.past_wrapper(each, found.python, scratch) for each in commands)
            if cause := _start_processes(guard, commands, env, log, scratch):
                raise EngineError(f"Cannot start {engine.label}: {redact(cause)}. Check the program's name and path.")
            yield running


def _find_program(member: Member, venv: str | None) -> Availability:
    """Looks for a command's program on the PATH that the command will have."""
    program, folders = member.launch.commands[0][0], [*([str(bin_folder(venv))] if venv else []), *os.get_exec_path()]
    if shutil.which(program, path=member.launch.env.get("PATH", os.pathsep.join(folders))):
        return Availability()
    problem = "is not an executable file" if os.sep in program else "is not on the PATH"
    return Availability(
        reason=f"its program {redact(program)} {problem}",
        remedy="Check the program's name and path, or name its environment with --set venv=DIR.",
    )


def _start_processes(
    guard: subprocess.Popen[bytes], commands: Sequence[Sequence[str]], env: dict[str, str], log: Path, scratch: str
) -> str | None:
    """Hands the guard its instructions. Returns why the processes did not start, if they did not."""
    hidden = secrets(env)
    instructions = {
        "processes": [(command, env) for command in commands],
        "log": str(log),
        "scratch": scratch,
        "secrets": hidden,
        "pattern": pattern_of(hidden).pattern,
        "parent": os.getpid(),
    }
    assert guard.stdin
    with suppress(BrokenPipeError):
        guard.stdin.write(json.dumps(instructions).encode() + b"\n")
        guard.stdin.flush()
    error: str | None = read_report(guard).get("error", "its guard process ended")
    return error


def _environment(engine: Engine, adapter: Adapter, found: Installation) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in engine.foreign_key_envs}
    env["PYTHONUNBUFFERED"] = "1"
    if not adapter.generic:
        env["PYTHONSAFEPATH"] = "1"  # the user's own folders must not shadow the engine's modules
        _prepend(env, "PATH", found.bin)  # kernels built on first use need the environment's ninja
    elif "venv" in engine.settings:
        _prepend(env, "PATH", str(bin_folder(engine.settings["venv"])))
    if adapter.in_tree and (PROJECT / "pyproject.toml").exists():  # a checkout, which need not be installed
        _prepend(env, "PYTHONPATH", str(PROJECT))
    for name in ("no_proxy", "NO_PROXY"):  # some engines send themselves a warm-up request
        if any(variable.lower() in ("http_proxy", "all_proxy") for variable in env):
            env[name] = ",".join(filter(None, (LOOPBACK, os.environ.get(name) or os.environ.get(name.swapcase()))))
    if engine.device == "cpu" and not adapter.generic:
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif engine.gpu_ids:  # in this order CUDA's indices are NVML's
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(str, engine.gpu_ids))}
    if adapter.key_env:  # a key that the harness does not send must not be required
        env.pop(adapter.key_env, None)
        if key := os.environ.get(engine.api_key_env or "", "").strip():
            env[adapter.key_env] = key
    return env


def _prepend(env: dict[str, str], name: str, folder: str) -> None:
    env[name] = os.pathsep.join(filter(None, (folder, env.get(name))))
