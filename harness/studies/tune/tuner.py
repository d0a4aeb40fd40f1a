"""Runs a tuning: a search for each engine, the second measurement, and the report."""

import functools
import random
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs
from rich.console import Console

from harness.job.pace import Pace
from harness.job.spec import Job
from harness.plan.remask_stored import masked
from harness.studies.study import Study, open_study, seed_to_resume
from harness.studies.tune import progress
from harness.studies.tune.search import Result, best_point, next_point
from harness.studies.tune.setup import Setup, set_up
from harness.studies.tune.space import Space
from harness.studies.tune.tuned_suite import write_tuned_suite
from harness.suite.spec import Entry, Suite
from reports.analysis.cells import judge
from reports.analysis.objective import load_key
from reports.analysis.ranking.rivals import SUFFIX
from reports.analysis.tuning import KIND, Start, as_tried, read_start, score_of, with_answers_checked
from reports.publish import publish
from reports.results import CellResult, Results
from reports.store import study_folder
from reports.store.study_folder import Attempt
from reports.text.formatting import counted
from reports.text.tuning import describe_settings

THROUGHPUTS = ("requests_per_s", "output_tokens_per_s", "total_tokens_per_s", "inputs_per_s")


def tune(suite: Suite, command: str, out: Path, console: Console, *, resume: bool, track: str | None = None) -> Results:
    setup = set_up(suite, command, seed=seed_to_resume(KIND, out) if resume else None)
    with open_study(KIND, setup.plan, setup.terms, out, console, resume=resume, track=track) as study:
        progress.print_setup(console, setup)
        winners = study_folder.read_conclusion(study.folder, list[Attempt])
        if winners is None:
            winners = search(study, setup)
            study_folder.write_conclusion(study.folder, winners)
        measure_again(study, setup, winners)
        results = publish(out, study.folder, masked)
        write_tuned_suite(out, setup.suite(kept(setup, winners, results), name=None, tag=None), results.tuning)
        return results


def search(study: Study, setup: Setup) -> list[Attempt]:
    """Returns the best setting of each engine whose best is not its defaults. One engine's starts follow each other,
    so that the machine drifts little between the results that are compared.
    """
    objective, seed = setup.objective, study.record.run.seed
    starts = [read_start(folder, objective, judge) for folder in study.finished()]
    if starts:
        progress.say(study.console, f"Resuming after {counted(len(starts), 'finished start')}.")
    total, winners = sum(map(setup.starts, setup.spaces)), []
    seconds: list[float] = []
    for space in setup.spaces:
        label, grid = space.engine.label, space.grid
        while len(own := starts_of(space, starts)) < setup.starts(space):
            results = as_results(own, objective)
            cut_short = study.interrupted(Attempt)
            point = cut_short.point if cut_short and is_of(space, cut_short) else next_point(grid, results, seed)
            if point is None:
                break
            attempt, began = space.attempt(point), time.monotonic()
            left = progress.time_left(seconds, total - len(starts) + progress.second_starts(setup))
            heading = f"Start {len(starts) + 1} of {total}{left}. {label}"
            progress.say(study.console, f"{heading}: {describe_settings(attempt.settings)}", "bold")

            best = best_point(grid, results)
            leader = next((each.cells for each in own if each.attempt.point == best), [])
            suite = setup.suite([space.entry(point, label, setup.asked)], seed=seed, repeats=1, parallel=None, tag=None)
            folder = study.take(attempt, suite, functools.partial(competing, leader, setup))

            starts.append(read_start(folder, objective, judge))
            if starts[-1].cells:  # an engine may refuse a setting at once
                seconds.append(time.monotonic() - began)
            own = starts_of(space, starts)
            progress.print_result(study.console, as_tried(own[-1], own, objective), objective)
        if (best := best_point(grid, as_results(own, objective))) and any(best):
            winners.append(space.attempt(best))
    return winners


def measure_again(study: Study, setup: Setup, winners: Sequence[Attempt]) -> None:
    """The search's own figure for its winner is too high, by the luck that made it win. So none of it is used."""
    entries = []
    for space in setup.spaces:
        entries.append(space.entry(space.grid.defaults, space.engine.label, setup.asked))
        entries += [space.entry(each.point, each.label + SUFFIX, setup.asked) for each in winners if is_of(space, each)]
    progress.say(study.console, "Measuring the defaults and the best settings again, with a fresh seed.", "bold")
    seed = random.Random(study.record.run.seed).randrange(10**9)
    study.conclude(setup.suite(entries, seed=seed, repeats=setup.repeats))


def kept(setup: Setup, winners: Sequence[Attempt], results: Results) -> list[Entry]:
    """Each engine with its best setting if that was confirmed, and else with its defaults."""
    entries = []
    for space, tuning in zip(setup.spaces, results.tuning, strict=True):
        point = next((each.point for each in winners if is_of(space, each) and tuning.confirmed), space.grid.defaults)
        entries.append(space.shown_entry(point, space.engine.label + SUFFIX * tuning.confirmed, setup.asked))
    return entries


def is_of(space: Space, attempt: Attempt) -> bool:
    return (attempt.label, attempt.model) == (space.engine.label, space.engine.model)


def starts_of(space: Space, starts: Sequence[Start]) -> list[Start]:
    return with_answers_checked([each for each in starts if is_of(space, each.attempt)])


def as_results(starts: Sequence[Start], objective: str) -> list[Result]:
    scores = [score_of(each, starts, objective) for each in starts]
    return [
        Result(each.attempt.point, score, each.may_win and score is not None)
        for each, score in zip(starts, scores, strict=True)
    ]


def paces(leader: Sequence[CellResult], setup: Setup) -> dict[str, Pace]:
    """Speed can end a trial only where being slow is sure to lose: not under an SLO, nor for a TTFT, say."""
    found = {}
    for cell in leader:
        closed, rate, longest_ms = not cell.is_open_loop, cell.metrics.requests_per_s, cell.metrics.e2e_ms.p99
        by_latency = setup.objective.startswith("e2e") and (not closed or cell.rate_type == "synchronous")
        decides = by_latency or (closed and setup.objective in THROUGHPUTS)
        timed = decides and not setup.asked.slo and cell.unit == "requests"
        found[load_key(cell)] = Pace(rate, longest_ms / 1000) if timed and longest_ms else Pace()
    return found


def competing(leader: Sequence[CellResult], setup: Setup, job: Job) -> Job:
    """A smaller layout may be far slower than the leader, and still win for each GPU."""
    to_beat = paces(leader, setup)
    same_size = all(cell.gpus == job.gpus for cell in leader)
    return structs.replace(job, to_beat=to_beat if same_size else dict.fromkeys(to_beat, Pace()))


def lacks_an_engine(results: Results) -> bool:
    """Whether an engine has no sound cell at all, tuned or not. That some settings failed is only a result."""
    sound = {(cell.label, cell.model) for cell in results.cells if cell.valid}
    return any(sound.isdisjoint({(t.label, t.model), (t.label + SUFFIX, t.model)}) for t in results.tuning)
