"""Turns a suite into jobs. Whatever can be checked before an engine starts is checked here."""

import logging
import secrets
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from engines.launchers import launcher_for
from engines.launchers.url import host_and_port
from engines.settings import asks_for_flush
from engines.spec import Dialect
from harness.backends import backend_for
from harness.backends.spec import Backend
from harness.errors import InputError
from harness.job.served_model import check_adapters
from harness.job.server import usable_forms
from harness.job.spec import Job
from harness.plan.candidates import Candidate, choose_engines
from harness.plan.demand import with_demand
from harness.plan.layouts import check_price, check_router, fitting
from harness.plan.models import ModelInfo, data_of, inspect_models
from harness.plan.run_record import new_run, recorded_suite
from harness.plan.servers import query_running
from harness.plan.source import with_sources
from harness.suite.loads import Step, expand_steps, load_specs
from harness.suite.spec import FLAGS, MAX_CELLS, MAX_TRIALS, Suite
from reports.analysis.ranking.standings import unknown_baseline
from reports.metrics.slo import parse_slo
from reports.store.records import Run

LONG_PAUSES_S = 600
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    suite: Suite  # with its defaults filled in
    run: Run
    jobs: list[Job]  # in the order in which they run
    backend: Backend
    models: dict[str, ModelInfo]


def make_plan(asked: Suite, command: str, *, dry_run: bool = False) -> Plan:
    backend = backend_for(asked, dry_run=dry_run)
    if asked.slo:
        parse_slo(asked.slo)
    if asked.token_budget and asked.on not in FLAGS["token_budget"].only_on:
        raise InputError(f"Jobs on {asked.on} cannot share a count of their tokens. Leave token_budget out.")
    check_loads(asked)
    data = data_of(asked)
    candidates, skipped = choose_engines(backend)
    fast = any(each.engine.device == "cuda" or not launcher_for(each.engine).managed for each in candidates)
    steps = expand_steps(asked, fast)
    check_grid(asked, candidates, steps)

    seed = secrets.randbelow(10**9) if asked.seed is None else asked.seed
    suite = structs.replace(backend.resolved_suite(), data=data, seed=seed, repeats=asked.repeats or (3 if fast else 1))
    candidates = candidates if dry_run else query_running(candidates)
    models = inspect_models(candidates, suite, dry_run)
    candidates, misfits = fitting(candidates, steps, models, backend)
    if asked.baseline not in (None, *(labels := [each.engine.label for each in candidates])):
        raise unknown_baseline(str(asked.baseline), labels)
    run = new_run(suite, command, skipped + misfits, recorded_suite(suite, candidates, steps, models))
    jobs = with_sources(make_jobs(suite, run, candidates, steps, models), backend)

    for candidate in candidates:
        for data_set in suite.data:
            check_adapters(data_set.models, candidate.facts.listed if candidate.facts else ())
    for job in jobs[: len(candidates)]:
        check_workloads(job, models[job.engine.model])
        check_router(job.engine, backend)
        backend.check_fit(job.engine, models[job.engine.model].facts)
    backend.check(jobs)
    for name, think_s in {each.name: each.think_s for info in models.values() for each in info.workloads}.items():
        if think_s > LONG_PAUSES_S:
            log.warning(
                "A session of %s may pause for %.0f minutes in all: see think and max_think.", name, think_s / 60
            )
    return Plan(suite, run, jobs, backend, models)


def check_loads(suite: Suite) -> None:
    """Counts them before they are expanded."""
    cells = sum(len(each.data) * len(each.rate or [0]) * len(each.concurrency or [0]) for each in load_specs(suite))
    if cells > MAX_CELLS:
        raise InputError(f"The loads make {cells:,} cells, and the limit is {MAX_CELLS:,}. Split the run.")


def check_grid(suite: Suite, candidates: list[Candidate], steps: list[Step]) -> None:
    if (cells := len(candidates) * sum(len(step.data) for step in steps)) > MAX_CELLS:
        raise InputError(f"The grid has {cells:,} cells, and the limit is {MAX_CELLS:,}. Split it into several runs.")
    if (trials := cells * (suite.repeats or 1)) > MAX_TRIALS:
        raise InputError(f"The repeats make {trials:,} trials, and the limit is {MAX_TRIALS:,}. Ask for fewer.")
    if suite.peak and all(step.rate_type != "capacity" for step in steps):
        raise InputError(
            "--peak is divided by a server's capacity. Add --rate-type capacity and an --slo to find that."
        )
    check_price(suite, {each.gpus for each in candidates})


def make_jobs(
    suite: Suite,
    run: Run,
    candidates: list[Candidate],
    steps: list[Step],
    models: dict[str, ModelInfo],
) -> list[Job]:
    """A fresh server for each repeat, in an order that rotates, so that drift favours no engine."""
    repeats = list(range(suite.repeats or 1))
    rounds = [repeats] if suite.restart == "never" else [[repeat] for repeat in repeats]
    hosts = [host_and_port(each.engine.url) for each in candidates]
    shared = structs.replace(suite, engines=[], settings={}, loads=[])  # one engine's secrets must not go to another
    empty_cache = when_caches_are_empty(suite, candidates, len(rounds[0]))
    jobs = []
    for turn, repeats_of_round in enumerate(rounds):
        first = turn % len(candidates)
        for candidate in candidates[first:] + candidates[:first]:
            engine, model = candidate.engine, models[candidate.engine.model]
            place = candidates.index(candidate)
            sharers = hosts[:place].count(hosts[place]) if engine.url else 0
            jobs.append(
                Job(
                    engine=with_demand(engine, steps, model, suite),
                    gpus=candidate.gpus,
                    tokenizer=model.tokenizer,
                    context=model.context,
                    data_api=model.api,
                    data=suite.data,
                    steps=steps,
                    repeats=repeats_of_round,
                    total_repeats=len(repeats),
                    run=run,
                    suite=shared,
                    collect_answers=turn == 0 and not engine.settings.get("dummy_weights"),
                    empty_cache=empty_cache,
                    sharers=sharers if any(hosts) else None,
                )
            )
    return jobs


def when_caches_are_empty(
    suite: Suite, candidates: list[Candidate], repeats_in_a_job: int
) -> Literal["never", "first trial", "every trial"]:
    """The trials that every engine begins with an empty prefix cache, because it was just started or flushed."""
    unflushed = [each.engine for each in candidates if not asks_for_flush(each.engine)]
    if not all(launcher_for(engine).managed for engine in unflushed):
        return "never"
    if not unflushed or suite.restart == "cell":
        return "every trial"
    return "first trial" if repeats_in_a_job == 1 else "never"  # the repeats of a cell must be alike


def check_workloads(job: Job, model: ModelInfo) -> None:
    for workload in model.workloads:
        usable_forms(job, workload.forms, job.launcher.dialect or Dialect())
        replayed = any(step.rate_type == "replay" and workload.name in step.data for step in job.steps)
        if replayed and not workload.is_trace:
            raise InputError(f"{workload.name} has no timestamps to replay. Give a trace, or another --rate-type.")
