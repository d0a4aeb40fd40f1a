"""What a bisection will do, with every check that can come before a start."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from engines import catalog, redact
from engines.spec import Engine
from harness.backends import backend_for
from harness.errors import InputError
from harness.plan.api_keys import check_keys_are_set
from harness.plan.grid import expand_engines
from harness.plan.planner import Plan, make_plan
from harness.plan.secret_digest import digest_of
from harness.studies.bisect.history import History
from harness.studies.bisect.placeholder import PLACEHOLDER, fill_command, fill_setting
from harness.studies.bisect.repository import Repository, open_repository
from harness.studies.bisect.search import MOST_TURNS, Rules
from harness.studies.objective import check_objective
from harness.studies.study import entry_of
from harness.suite.apis import task_in
from harness.suite.loads import load_specs
from harness.suite.spec import Suite
from reports.analysis.objective import CAPACITY
from reports.grouping import listed
from reports.regression.outcome import DEFAULT_METRICS
from reports.results import paths_for


@dataclass(frozen=True)
class Setup:
    asked: Suite
    plan: Plan  # of one start, made without a checkout
    engine: Engine  # with its placeholders
    repository: Repository
    history: History
    metrics: list[str]
    rules: Rules

    def suite(self, checkout: Path, seed: int) -> Suite:
        """For one start."""
        engine, path = self.engine, str(checkout)
        command = engine.command and fill_command(engine.command, path)
        filled = structs.replace(engine, command=command, settings=fill_setting(engine.settings, path))
        return _one_start(self.asked, filled, seed)

    @property
    def terms(self) -> dict[str, Any]:
        """What a resume must repeat, besides the plan."""
        build = self.asked.build or ""
        hidden = redact.hidden_values(build, self.engine.settings)
        return {
            "good": self.history.good,
            "bad": self.history.bad,
            "build": redact.redact_command(build) or None,
            "settings": redact.redact_settings(self.engine.settings),
            "hidden_digest": digest_of(hidden, self.plan.run.seed),
            "metric": self.metrics,
            "threshold": self.rules.threshold,
            "repeats": self.rules.least_turns,
        }


def set_up(asked: Suite, command: str, *, seed: int | None = None, dry_run: bool = False) -> Setup:
    if not (asked.repo and asked.good and asked.bad):
        raise InputError("Give the engine's repository and both ends, as in --repo . --good v1.2 --bad HEAD.")
    repository = open_repository(Path(asked.repo).expanduser().absolute())
    history = repository.history(repository.resolve("--good", asked.good), repository.resolve("--bad", asked.bad))
    engine = _from_checkout(_only_engine(asked, dry_run), asked, repository, history)
    redact.remember(redact.hidden_values(asked.build, engine.settings))

    plain = {key: value for key, value in engine.settings.items() if PLACEHOLDER not in repr(value)}
    first = _one_start(asked, structs.replace(engine, settings=plain), seed if asked.seed is None else asked.seed)
    plan = make_plan(structs.replace(first, tag=asked.tag), command, dry_run=True)
    backend = plan.backend
    if not (backend.shares_our_files or (backend.is_this_machine and not names_checkout(engine))):
        raise InputError(
            f"With --on {asked.on}, an engine cannot read a checkout on this machine. Use --on local. For Docker, "
            f"leave {PLACEHOLDER} out of the engine, and have --build make the image that --set image names."
        )
    return Setup(asked, plan, engine, repository, history, _metrics(asked), _rules(asked))


def names_checkout(engine: Engine) -> bool:
    return PLACEHOLDER in repr((engine.command, engine.settings))


def _only_engine(asked: Suite, dry_run: bool) -> Engine:
    if any(entry.url for entry in asked.engines):
        raise InputError("A URL cannot be bisected, since each revision must be started. Give --engine or --command.")
    engines = [engine for engine, _ in expand_engines(backend_for(asked, dry_run=dry_run))]
    if len(engines) > 1:
        names = listed([*dict.fromkeys(engine.label for engine in engines)])
        raise InputError(
            f"A bisection follows one engine with one model and one value of each setting, and here are "
            f"{len(engines)}: {names}. Choose with --engine or --command, --model and --set."
        )
    if not dry_run:
        check_keys_are_set(engines, asked.api_key_env)
    return engines[0]


def _from_checkout(engine: Engine, asked: Suite, repository: Repository, history: History) -> Engine:
    """An engine of this project is found through PYTHONPATH. Of any other, the user must say where it comes from."""
    if names_checkout(engine):
        return engine
    if (
        catalog.adapter_for(engine).in_tree
        and asked.on != "docker"
        and repository.has(f"{history.bad}:engines/spec.py")
    ):
        env = catalog.typed_settings(engine, catalog.adapter_for(engine)).get("env", {})
        return structs.replace(engine, settings=engine.settings | {"env": {**env, "PYTHONPATH": PLACEHOLDER}})
    if not asked.build:
        example = shlex.quote(f"python {PLACEHOLDER}/server.py --port {{port}}")
        raise InputError(
            f"Nothing uses {PLACEHOLDER}, so every revision would run the same program. Put it in the command, as in "
            f"--command {example}, or in a setting, as in --set venv={PLACEHOLDER}/.venv with a --build that makes it."
        )
    return engine


def _one_start(asked: Suite, engine: Engine, seed: int | None) -> Suite:
    entry = entry_of(engine, engine.label, asked)
    return structs.replace(
        asked, engines=[entry], settings={}, models=[], seed=seed, repeats=1, parallel=None, tag=None, build=None
    )


def _metrics(asked: Suite) -> list[str]:
    for metric in asked.metric:
        check_objective(metric, asked, "metric")
    searches_capacity = any(load.rate_type[0] == CAPACITY for load in load_specs(asked))
    usual = [CAPACITY] if searches_capacity else paths_for(task_in(asked), DEFAULT_METRICS)
    return [*dict.fromkeys(asked.metric or usual)]


def _rules(asked: Suite) -> Rules:
    usual = Rules()
    threshold = usual.threshold if asked.threshold is None else asked.threshold / 100
    return Rules(threshold, min(max(asked.repeats or 0, usual.least_turns), MOST_TURNS))
