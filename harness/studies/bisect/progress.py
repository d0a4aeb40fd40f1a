"""What a bisection prints: its plan, each start and step, and its answer."""

import math
from collections.abc import Iterator, Sequence

from engines import redact
from harness.run.dry_run import describe_step
from harness.run.progress import duration_text
from harness.studies.bisect.answer import Answer, Change, Step
from harness.studies.bisect.placeholder import PLACEHOLDER
from harness.studies.bisect.repository import Repository
from harness.studies.bisect.search import STEP_TURNS, Next
from harness.studies.bisect.setup import Setup, names_checkout
from harness.studies.bisect.starts import Figure
from reports.grouping import listed
from reports.text.formatting import counted, number

MOST_LISTED = 20
_FAILS = {
    "did_not_build": "does not build",
    "did_not_start": "does not start",
    "invalid": "gives invalid results",
    "different_answers": "answers differently",
}


def least_starts(setup: Setup, suspects: int, comparisons: int) -> int:
    """To find one of so many commits, with so many comparisons of ends or with a parent still to come."""
    return 2 * (STEP_TURNS * math.ceil(math.log2(suspects)) + comparisons * setup.rules.least_turns)


def setup_lines(setup: Setup, *, in_full: bool = False) -> Iterator[str]:
    history, engine, plan = setup.history, setup.engine, setup.plan
    starts = least_starts(setup, len(history.main_line) - 1, 2)
    yield (
        f"Bisecting {counted(len(history.parents), 'commit')} for a loss of over {setup.rules.threshold * 100:g}% in "
        f"{listed(setup.metrics)}: about {starts} starts of {engine.label}, and more if they are noisy."
    )
    yield f"  good: {setup.repository.describe(history.good)}"
    yield f"  bad:  {setup.repository.describe(history.bad)}"
    if not names_checkout(engine):
        yield f"The engine does not use {PLACEHOLDER}, so --build runs again whenever the revision changes."
    if in_full:
        job = plan.jobs[0]
        if setup.asked.build:
            yield f"Each revision is built with: {redact.redact_command(setup.asked.build)}"
        yield f"It is started with: {job.launcher.preview(installed=False)}"
        for key in engine.settings.keys() - job.engine.settings.keys():
            yield f"  and with {key}={redact.redact_settings(engine.settings)[key]}"
        workloads = {workload.name: workload for workload in plan.models[job.engine.model].workloads}
        for data, _, step in job.tasks():
            yield f"Each start measures: {data.name}, {describe_step(step, workloads.get(data.name))}"


def start_line(setup: Setup, action: Next, done: int, taken: int, seconds: Sequence[float]) -> str:
    """`taken` is how many starts its pair has had, and `seconds` how long each start of this process took."""
    start, stage = action.start, action.start.pair.stage
    comparisons = {"ends": 2, "search": 1, "confirmation": 1}[stage]
    to_come = max(least_starts(setup, action.suspects, comparisons) - taken, 1)
    left = f", about {duration_text(sum(seconds) / len(seconds) * to_come)} left" if seconds else ""
    doing = {
        "ends": "Comparing the ends" if start.pair.commit == setup.history.bad else "Trying a merged branch",
        "search": f"{counted(action.suspects, 'commit')} in question",
        "confirmation": "Confirming",
    }[stage]
    return f"Start {done + 1}{left}. {doing}, turn {start.turn + 1}: {setup.repository.describe(start.revision)}"


def step_line(step: Step, figure: Figure | None) -> str:
    how = f"It {_FAILS[step.failure]}." if step.failure else "It works."
    if figure and step.change.ratio and not step.failure:
        moved = f"{figure.metric} went from {_change(step.change)}"
        how = f"Against {step.against[:10]}, {moved}, in {counted(step.turns, 'turn')}."
    return f"{step.commit[:10]} is {step.verdict}. {how}"


def answer_lines(answer: Answer, repository: Repository) -> Iterator[str]:
    measured = f"{answer.metric} of {answer.load} went from {_change(answer.change)}." if answer.change.ratio else ""
    fails = f"{_FAILS[answer.failure]}. {answer.note}" if answer.failure else ""
    threshold = f"{answer.threshold * 100:g}%"
    if answer.first_bad:
        yield f"The first bad commit is {repository.describe(answer.first_bad)}"
        yield f"Its parent works, and it {fails}" if fails else f"From its parent to it, {measured}"
        yield from _rest_of_the_loss(answer)
    elif answer.candidates:
        yield f"No single commit is named: {counted(len(answer.candidates), 'candidate')} remain."
        yield from (f"  {repository.describe(commit)}" for commit in answer.candidates[:MOST_LISTED])
        if more := answer.candidates[MOST_LISTED:]:
            yield f"  and {len(more)} more"
        yield f"The bad end {fails}" if fails else f"Across them and the rest of the range, {measured}"
        yield (
            "The revisions that would tell them apart do not build, start or give valid results."
            if answer.outcome == "untestable"
            else "None was confirmed against its parent: the loss may be spread over several, or the machine too noisy."
        )
    elif answer.outcome == "no_difference":
        yield f"The ends do not differ: the bad one is not worse by over {threshold}. No commit is blamed."
        yield f"Of all the figures, this comes closest: {measured}"
    else:
        yield "The ends do not differ beyond the noise. No commit is blamed."
        yield f"A loss of {threshold} is not ruled out either."
        yield measured or "They have no figure in common."
        yield "Measure for longer with --requests or --duration, or choose one --metric, on a quiet machine."


def _rest_of_the_loss(answer: Answer) -> Iterator[str]:
    """The search finds where half of the loss is passed. Another commit may add to it."""
    whole, own = answer.steps[0].change, answer.change
    if not (answer.first_bad and whole.ratio and whole.high and own.ratio and own.low):
        return
    if whole.high < own.low and own.ratio / whole.ratio > 1 + answer.threshold:
        yield (
            f"That is only a part of the loss between the ends, {whole.ratio:.3f}x. "
            f"For the rest, bisect again with --bad {answer.first_bad[:10]}^, or with --good {answer.first_bad[:10]}."
        )


def _change(change: Change) -> str:
    interval = f" (95%: {change.low:.3f} to {change.high:.3f})" if change.high else ""
    return f"{number(change.before)} to {number(change.after)}, {change.ratio:.3f}x as good{interval}"
