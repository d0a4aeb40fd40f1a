"""What a tuning prints: its plan, and each start with the time that is left."""

from collections.abc import Sequence
from statistics import fmean

from rich.console import Console
from rich.text import Text

from engines.launchers import launcher_for
from harness.plan.grid import spelled
from harness.run.dry_run import describe_step
from harness.run.progress import duration_text, least_step_seconds, print_skipped
from harness.studies.tune.setup import Setup
from harness.studies.tune.space import Space
from reports.results import Tried
from reports.text.formatting import counted
from reports.text.tuning import describe_settings, tried_row


def say(console: Console, line: str, style: str = "") -> None:
    console.print(Text(line, style=style), soft_wrap=True)


def second_starts(setup: Setup, only: Space | None = None) -> int:
    """At most: an engine whose defaults win needs half."""
    return sum(setup.repeats * min(setup.starts(space), 2) for space in ([only] if only else setup.spaces))


def print_setup(console: Console, setup: Setup, *, in_full: bool = False) -> None:
    plan, searching = setup.plan, sum(map(setup.starts, setup.spaces))
    job = plan.jobs[0]
    workloads = {workload.name: workload for workload in plan.models[job.engine.model].workloads}
    seconds = (searching + second_starts(setup)) * sum(
        least_step_seconds(step, workloads[data.name]) for data, _, step in job.tasks() if data.name in workloads
    )
    print_skipped(console, plan)
    say(
        console,
        f"Tuning {setup.objective} with a budget of {counted(setup.budget, 'setting')} for each engine: "
        f"{counted(searching, 'start')} to search, and up to {second_starts(setup)} to confirm"
        + (f", with at least {duration_text(seconds)} of load." if seconds else "."),
        "bold",
    )
    for space in setup.spaces:
        engine = space.engine
        say(console, f"{engine.label}, serving {engine.model or 'the model that it reports'}: {_size(space)}")
        for axis in space.axes:
            values = (spelled(space.shown(axis.key, value)) or "(nothing)" for value in axis.values)
            default = [] if len(space.choices(axis)) == len(axis.values) else ["default"]
            say(console, f"  {axis.key}: {', '.join([*default, *values])}")
        for reason in space.left_out:
            say(console, f"  Left out: {reason}", "yellow")
        for key in space.unfilled:
            say(console, f"  {{{key}}} stays in the command as it is. To fill it, add --space {key}=A,B.", "yellow")
        if in_full:
            if any(advice := space.grid.advice or ()):
                say(console, f"  Advised, and tried second: {describe_settings(space.attempt(advice).settings)}")
            say(console, f"  {launcher_for(engine).preview(installed=plan.backend.is_this_machine)}")
    if in_full:
        for data, _, step in job.tasks():
            say(console, f"Each start measures: {data.name}, {describe_step(step, workloads.get(data.name))}")
        firsts = zip(plan.jobs, setup.spaces, strict=False)
        jobs = [job for job, space in firsts for _ in range(setup.starts(space) + second_starts(setup, space))]
        if place := plan.backend.preview(jobs):
            say(console, place.partition("\n")[0].rstrip(":") + ".")


def _size(space: Space) -> str:
    return counted(space.grid.size, "possible setting") if space.grid.size > 1 else "nothing to vary"


def time_left(seconds: Sequence[float], starts: int) -> str:
    """From the time that each measured start of this process has taken."""
    return f", about {duration_text(fmean(seconds) * starts)} left" if seconds else ""


def print_result(console: Console, tried: Tried, objective: str) -> None:
    _, value, ratio, outcome = tried_row(tried, objective)
    figures = f": {objective} {value}" if tried.value is not None else ""
    against = f", {ratio} the defaults" if tried.ratio is not None else ""
    note = f" {tried.note}" if tried.note else ""
    say(console, f"  {outcome}{figures}{against}.{note}", "" if tried.outcome == "measured" else "yellow")
