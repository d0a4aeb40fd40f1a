"""Prints what a run would do."""

import math

from rich.console import Console
from rich.text import Text

from harness.job.spec import Job, selection_of
from harness.plan.planner import Plan
from harness.run.progress import outline, print_skipped
from harness.run.token_forecast import forecast
from harness.search import first_step
from harness.search.sweep import DEFAULT_RATES
from harness.suite.loads import Step, to_load
from reports.store.cell_names import describe_pace
from workloads.describe import describe
from workloads.workload import Workload

DIGEST_REQUESTS = 1000  # where the plan leaves the number open


def print_plan(console: Console, plan: Plan) -> None:
    def say(line: str, style: str = "") -> None:
        console.print(Text(line, style=style), soft_wrap=True)

    print_skipped(console, plan)
    say(f"Seed {plan.run.seed}: {outline(plan)}", "bold")
    for job in (job for job in plan.jobs if job.repeats[0] == 0):
        engine = job.engine
        say(f"\n{engine.label}, serving {engine.model or 'the model that it reports'}", "bold")
        say(f"  {job.launcher.preview(installed=plan.backend.is_this_machine)}")
        workloads = {workload.name: workload for workload in plan.models[engine.model].workloads}
        for data, _, step in job.tasks():
            say(f"  cell: {data.name}, {describe_step(step, workloads.get(data.name))}")
    for model, info in plan.models.items():
        say(f"\nWorkloads for {model}" if model else "\nWorkloads", "bold")
        if info.unknown:
            say(f"Not checked. {info.unknown}")
        for workload in info.workloads:
            say(describe_first_cell(plan.jobs[0], workload))
    say("\nTokens to send: input and asked output, with the warm-up and all repeats", "bold")
    for line in forecast(plan):
        say(f"  {line}")
    if place := plan.backend.preview(plan.jobs):
        say(f"\n{place}")


def describe_first_cell(job: Job, workload: Workload) -> str:
    """The other cells' requests follow from the seed and the data in the same way."""
    slot, step = next(each for each in enumerate(job.steps) if workload.name in each[1].data)
    load = to_load(first_step(step), workload)
    scheduled = math.ceil(load.rate * load.duration_s) if load.rate and load.duration_s else None
    count = load.requests or scheduled or workload.trace_requests or workload.rows or DIGEST_REQUESTS
    return describe(
        workload,
        selection_of(job, workload, load, slot, repeat=0, first=job.tasks()[0][0].name == workload.name),
        count,
        load.warmup,
    )


def describe_step(step: Step, workload: Workload | None) -> str:
    load, unit = to_load(step, workload), workload.unit if workload else "requests"
    extent = f"{load.requests} {unit}" if load.requests else f"{load.duration_s:g} s"
    if step.rate_type in ("sweep", "capacity"):
        return f"{step.rate_type}, {extent} at each rate that the search chooses"
    if step.is_search:
        rates = ", ".join(f"{rate:g}" for rate in DEFAULT_RATES)
        return f"{step.rate_type} {rates} {unit}/s until saturated, {extent} each"
    if step.rate_type == "replay" and not step.requests and not step.duration:
        extent = "the whole trace"
    return f"{describe_pace(load, unit)}, {extent} after {load.warmup} to warm up"
