"""What a tuning will do, with every check that can come before a start."""

import shlex
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from msgspec import structs

from engines import redact
from harness.errors import InputError
from harness.plan.planner import Plan, make_plan
from harness.plan.secret_digest import digest_of
from harness.studies.objective import check_objective
from harness.studies.tune.space import Space, is_layout_axis, spaces_of
from harness.suite.apis import task_in
from harness.suite.loads import load_specs
from harness.suite.spec import Entry, Suite
from reports.analysis.objective import CAPACITY
from reports.analysis.ranking.rivals import SUFFIX
from reports.analysis.ranking.standings import unknown_baseline

DEFAULT_BUDGET = 12
DEFAULT_REPEATS = 3
FOR_LATENCY = {"synchronous", "constant", "poisson", "replay"}


@dataclass(frozen=True)
class Setup:
    asked: Suite
    plan: Plan  # of the engines at their defaults
    spaces: list[Space]
    objective: str
    budget: int

    @property
    def repeats(self) -> int:
        return self.asked.repeats or DEFAULT_REPEATS

    def starts(self, space: Space) -> int:
        return min(self.budget, space.grid.size)

    def suite(self, entries: list[Entry], **changes: Any) -> Suite:
        """The user's loads and options, for these engines."""
        cleared: dict[str, Any] = {"settings": {}, "models": [], "space": {}, "budget": None, "objective": None}
        return structs.replace(self.asked, engines=entries, baseline=None, **cleared | changes)

    @property
    def terms(self) -> dict[str, Any]:
        """What a resume must repeat, besides the plan. Steps are stored as indices into these axes."""
        spaces = [
            {
                "label": space.engine.label,
                "axes": [axis.key for axis in space.axes],
                **{f"axis {axis.key}": [space.shown(axis.key, value) for value in axis.values] for axis in space.axes},
                "hidden_digest": digest_of(space.secrets(), self.plan.run.seed),
            }
            for space in self.spaces
        ]
        return {"objective": self.objective, "budget": self.budget, "spaces": spaces}


def set_up(asked: Suite, command: str, *, seed: int | None = None, dry_run: bool = False) -> Setup:
    if any(entry.url for entry in asked.engines):
        raise InputError(
            "A URL cannot be tuned, since the harness cannot start that server with other settings. Give --engine, "
            "or --command with a {KEY} for each --space. `harness run --url` measures a running server."
        )
    if asked.restart == "never":
        raise InputError("A gain is confirmed on fresh servers, which --restart never forbids. Use --restart repeat.")
    objective = objective_of(asked)
    asked = structs.replace(asked, engines=[_as_one_replica(entry, asked) for entry in asked.engines])
    seed = seed if asked.seed is None else asked.seed
    plan = make_plan(
        structs.replace(asked, seed=seed, repeats=asked.repeats or DEFAULT_REPEATS, baseline=None),
        command,
        dry_run=dry_run,
    )
    spaces = spaces_of(plan, objective)
    labels = {space.engine.label for space in spaces}
    for label in labels & {label + SUFFIX for label in labels}:
        raise InputError(f"The label {label!r} is the one that a tuned engine will get. Choose another.")
    if asked.baseline not in (None, *(known := sorted(labels | {label + SUFFIX for label in labels}))):
        raise unknown_baseline(str(asked.baseline), known)
    plan.run.baseline = asked.baseline
    if objective == "joules_per_output_token" and not all(space.engine.gpu_ids for space in spaces):
        raise InputError(f"{objective} is measured only on a GPU. Choose another --objective.")

    plan.run.skipped += [each for space in spaces for each in space.misfits.values()]
    secrets = [value for space in spaces for value in space.secrets()]
    redact.remember(secrets)
    plan.run.command = _masked(plan.run.command, secrets)
    return Setup(asked, plan, spaces, objective, asked.budget or DEFAULT_BUDGET)


def _as_one_replica(entry: Entry, suite: Suite) -> Entry:
    """A plain command is given all the GPUs. Where its layouts compete for each GPU, it must have only its own."""
    axes = (name.rpartition(".") for name in suite.space)
    own = (key for owner, _, key in axes if owner in ("", entry.name, entry.label))
    if entry.command and "replicas" not in suite.settings and any(is_layout_axis(entry.command, key) for key in own):
        return structs.replace(entry, settings={"replicas": 1} | entry.settings)
    return entry


def _masked(command: str, secrets: list[str]) -> str:
    """The command line without these values of --space."""
    pattern, words = redact.pattern_of(filter(None, secrets)), shlex.split(command)
    return shlex.join(
        pattern.sub(redact.MASK, word) if before == "--space" or word.startswith("--space=") else word
        for before, word in pairwise(("", *words))
    )


def objective_of(suite: Suite) -> str:
    kinds = {load.rate_type[0] for load in load_specs(suite)}
    if suite.objective is None:
        if CAPACITY in kinds:
            return CAPACITY
        throughput = "inputs_per_s" if task_in(suite) else "output_tokens_per_s"
        return "goodput_per_s" if suite.slo else "e2e_ms.p50" if kinds <= FOR_LATENCY else throughput
    check_objective(suite.objective, suite, "objective")
    return suite.objective
