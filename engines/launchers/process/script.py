"""Runs a user's shell script under the guard, so that its output is masked and none of its processes outlives it."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from engines.launchers.process.launcher import GUARD
from engines.launchers.process.running import read_report
from engines.redact import pattern_of, secrets


def run_script(
    script: str, folder: Path, env: Mapping[str, str], log: Path, report: Callable[[], None], period_s: float
) -> int:
    """Returns its exit status. Until then, `report` is called once in each period."""
    hidden, command = secrets(env), (sys.executable, "-P", str(GUARD))
    instructions = {
        "processes": [(["/bin/sh", "-c", 'cd "$1" && exec /bin/sh -c "$2"', "sh", str(folder), script], env)],
        "log": str(log.absolute()),
        "scratch": tempfile.mkdtemp(prefix="harness-"),
        "secrets": hidden,
        "pattern": pattern_of(hidden).pattern,
        "parent": os.getpid(),
    }
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as guard:
        assert guard.stdin
        guard.stdin.write(json.dumps(instructions).encode() + b"\n")
        guard.stdin.flush()
        try:
            while True:
                try:
                    guard.wait(period_s)
                except subprocess.TimeoutExpired:
                    report()
                else:
                    return int((read_report(guard) | read_report(guard)).get("code", 127))
        finally:
            guard.terminate()
            guard.wait()
