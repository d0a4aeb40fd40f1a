"""Continues the latest run in a folder, if it is still the same run."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs, to_builtins

from engines.redact import redact_invocation
from harness.errors import InputError
from harness.plan.planner import Plan, make_plan
from harness.plan.remask_stored import masked_suite
from harness.plan.secret_digest import key_path
from harness.suite.spec import Suite
from reports.store import run_folder
from reports.store.records import Machine, Run
from reports.store.trial_file import read_header

# A resume may ask for more tokens, time or memory. Each trial records the hardware that it got.
MAY_CHANGE = ("--token-budget", "--slurm")

log = logging.getLogger(__name__)


def resumed_plan(suite: Suite, command: str, out: Path, *, dry_run: bool = False) -> tuple[Plan, Path]:
    folder = run_folder.latest_run(out)
    if folder is None:
        raise InputError(f"{out} holds no run to resume. Give its folder with --out, or leave --resume out.")
    return continued_plan(suite, command, folder, dry_run=dry_run), folder


def continued_plan(suite: Suite, command: str, folder: Path, *, dry_run: bool = False) -> Plan:
    stored = run_folder.read_run(folder)
    seed = stored.seed if suite.seed is None else suite.seed
    plan = make_plan(structs.replace(suite, seed=seed), command, dry_run=dry_run)
    if (changes := changes_since(stored, plan)) and not dry_run:
        raise refusal_to_resume(stored, changes)
    if suite.tag not in (None, stored.tag):
        log.warning(
            "Run %s keeps the tag that it began with (%s), and not %s.", stored.id, stored.tag or "none", suite.tag
        )
    if suite.baseline not in (None, stored.baseline):
        log.warning("Run %s keeps the baseline that it began with. `harness report --baseline` changes it.", stored.id)
    seen = {trial.cell.label: trial for trial in map(read_header, run_folder.trial_paths(folder))}
    jobs = []
    for job in plan.jobs:
        earlier = seen.get(job.engine.label)
        version = earlier.server.version if earlier else None
        jobs.append(structs.replace(job, run=stored, expected_version=version))
    return replace(plan, run=stored, jobs=jobs)


def changes_since(stored: Run, plan: Plan) -> list[str]:
    changes = list(differences("", to_builtins(masked_suite(stored.suite)), to_builtins(plan.run.suite)))
    if plan.backend.is_this_machine and hardware(stored.machine) != hardware(plan.run.machine):
        changes.append("it ran on other hardware")
    return changes


def refusal_to_resume(stored: Run, changes: list[str]) -> InputError:
    return InputError(
        f"Run {stored.id} cannot be resumed: {'; '.join(changes[:4])}. "
        "Start a new run without --resume, or add --resume to the command that began it:\n"
        f"  {redact_invocation(stored.command)}"
    )


def hardware(machine: Machine) -> tuple[Any, ...]:
    return machine.cpu, machine.cores, [gpu.name for gpu in machine.gpus]


def differences(name: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        owner = before.get("label", name.removesuffix("later"))
        for key in (key for key in before | after if key not in MAY_CHANGE):
            yield from differences(key if key == owner else f"{owner} {key}".strip(), before.get(key), after.get(key))
    elif isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for old, new in zip(before, after, strict=True):
            yield from differences(name, old, new)
    elif before != after and name.endswith("hidden_digest"):
        owner = name.removesuffix("hidden_digest")
        yield f"{owner}has a masked value that changed, or that {key_path()} cannot vouch for"
    elif before != after:
        yield f"{name.replace('_', ' ')} was {brief(before)} and is now {brief(after)}"


def brief(value: Any) -> str:
    if isinstance(value, dict):
        return str(value.get("label") or value.get("rate_type") or value)
    if isinstance(value, list):
        return ", ".join(map(brief, value))
    return "not set" if value is None else str(value)
