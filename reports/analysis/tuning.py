"""From a tuning's stored steps and second measurement to `tuning` in the results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, geometric_mean

from msgspec import structs

from reports import findings
from reports.analysis.agreement import agreement, similarity
from reports.analysis.objective import Measurement, direction, load_key, measure, scores, size_ratio, was_asked_for
from reports.analysis.ranking.rivals import SUFFIX
from reports.errors import NewerSchemaError, ReportError
from reports.grouping import group_by
from reports.metrics.ratios import cell_log_ratio, difference
from reports.results import CellResult, Gain, Results, Tried, Tuning, Worse, value_of
from reports.store import run_folder, study_folder
from reports.store.cell_names import describe_load
from reports.store.records import Records, Run, Trial
from reports.store.strays import why_stray
from reports.store.study_folder import Attempt
from reports.store.trial_file import read_trial

Judge = Callable[[Trial, Records, Run], CellResult]

KIND = "tune"
WATCHED = (
    "output_tokens_per_s",
    "inputs_per_s",
    *(f"{name}_ms.{rank}" for name in ("ttft", "tpot", "itl", "e2e") for rank in ("p50", "p99")),
)
LEAST_WORSE = 1.05
ONLY_TO_MEASURE = "VLLM_SERVER_DEV_MODE=1 "  # It opens routes that no key guards, and users deploy this command.


@dataclass(frozen=True)
class Start:
    """One step of the search, with its result."""

    attempt: Attempt
    measurement: Measurement
    folder: Path
    cells: list[CellResult] = field(default_factory=list)  # of the loads that were asked for
    trial: Trial | None = None  # the one with its greedy answers, if any

    @property
    def may_win(self) -> bool:
        return self.measurement.outcome == "measured" and not self.measurement.ended_early


def read_start(folder: Path, objective: str, judge: Judge) -> Start:
    step = study_folder.read_step(folder, Attempt)
    if step.refused:
        return Start(step.choice, Measurement("did_not_start", step.refused), folder)
    run = run_folder.read_run(folder)
    trials, fault = read_cells(folder, judge)
    if fault:
        return Start(step.choice, fault, folder)
    cells = [cell for _, cell in trials]
    trial = max((trial for trial, _ in trials), key=lambda trial: bool(trial.server.answers))
    asked = [cell for cell in cells if was_asked_for(cell, run)]
    return Start(step.choice, measure(cells, run, objective), folder, asked, structs.replace(trial, series={}))


def read_cells(folder: Path, judge: Judge) -> tuple[list[tuple[Trial, CellResult]], Measurement | None]:
    """The trials of a study's step, and its outcome if it did not run to its end."""
    trials = _judged(folder, run_folder.read_run(folder), judge)
    if failures := run_folder.read_failures(folder):
        last_words = failures[0].log_tail.strip().rpartition("\n")[2][-300:]
        note = failures[0].message + (f" Its log ends: {last_words}" if last_words and not trials else "")
        return trials, Measurement("invalid" if trials else "did_not_start", note)
    if not trials or len(trials) < len(run_folder.finished_trials(folder) or ()):
        return trials, Measurement("invalid", "Some of its records are lost or damaged.")
    return trials, None


def _judged(folder: Path, run: Run, judge: Judge) -> list[tuple[Trial, CellResult]]:
    trials = []
    for path in run_folder.trial_paths(folder):
        try:
            trial, records = read_trial(path)
        except NewerSchemaError:
            raise
        except ReportError:
            continue
        if not why_stray(path, trial, run):
            trials.append((trial, judge(trial, records, run)))
    return trials


def with_answers_checked(starts: Sequence[Start]) -> list[Start]:
    """One engine's starts, each held to the greedy answers of the first that gave any: as a rule, the defaults."""
    reference = next((each.trial for each in starts if each.trial), None)
    return [replace(each, measurement=_held_to(each.measurement, each.trial, reference)) for each in starts]


def _held_to(measurement: Measurement, trial: Trial | None, reference: Trial | None) -> Measurement:
    if not (trial and reference) or measurement.outcome == "invalid":
        return measurement
    sides = ((trial, "this setting"), (reference, "the defaults"))
    own, theirs = agreement(structs.replace(t, cell=structs.replace(t.cell, label=name)) for t, name in sides)
    if trial.cell.task and own.stands_out:
        return Measurement("invalid", f"{findings.DIFFERENT_ANSWERS.code}: {own.note}")
    if trial.cell.task:
        return replace(measurement, note=f"{measurement.note} {own.note}".strip()) if own.varies else measurement
    if own.stands_out:
        note = f"{findings.DIFFERENT_ANSWERS.code}: Its greedy answers part from those of the defaults almost at once."
        return Measurement("invalid", note)
    ours, expected = trial.server.answers or [], reference.server.answers or []
    compared = own.score is not None or theirs.score is not None
    if compared and len(ours) == len(expected) and (share := similarity(ours, expected)) < 1:
        note = f"Its greedy answers differ from those of the defaults: {share:.0%} of their openings agree."
        return replace(measurement, note=f"{measurement.note} {note}".strip())
    return measurement


def score_of(start: Start, starts: Sequence[Start], objective: str) -> float | None:
    """The log of its ratio to the defaults; or, if those gave no figure, to the first start that did."""
    pair = scores(start.measurement, _reference(starts), objective)
    return None if pair is None else pair[0] - pair[1]


def _reference(starts: Sequence[Start]) -> Measurement:
    return next((each.measurement for each in starts if each.measurement.figures), starts[0].measurement)


def as_tried(start: Start, starts: Sequence[Start], objective: str) -> Tried:
    measurement, reference, score = start.measurement, _reference(starts), score_of(start, starts, objective)
    value = ratio = None
    size = size_ratio(measurement, reference, objective)
    if score is not None and not (measurement.ended_early and len(reference.figures) > 1):
        value = geometric_mean(reference.figures.values()) * math.exp(direction(objective) * score) * size
        value = 0.0 if measurement.is_bound else float(f"{value:.12g}")
        exact = reference is starts[0].measurement and not (reference.is_bound or measurement.is_bound)
        ratio = math.exp(score) if exact else None
    return Tried(
        settings=start.attempt.settings,
        value=value,
        outcome=measurement.outcome,
        ratio=ratio,
        ended_early=measurement.ended_early,
        note=f"{measurement.note} {_per_gpu(measurement, reference, objective)}".strip(),
        step=f"steps/{start.folder.name}",
    )


def _per_gpu(one: Measurement, other: Measurement, objective: str) -> str:
    if not (one.gpus and other.gpus) or one.gpus == other.gpus:
        return ""
    if size_ratio(one, other, objective) == 1:
        return f"Its count of GPUs is {one.gpus}, not {other.gpus}."
    return f"It is compared per GPU: it has {one.gpus}, not {other.gpus}."


def estimate_gain(pairs: Sequence[tuple[float, float]], below: float = 0.0, above: float = 0.0) -> Gain:
    """From each repeat's scores, tuned and default. `below` and `above` widen the interval, as logs."""
    estimate = difference([tuned for tuned, _ in pairs], [default for _, default in pairs], pairs=pairs)
    if estimate is None:
        return Gain(ratio=math.exp(fmean(tuned - default for tuned, default in pairs)), low=None, high=None)
    low, high = estimate.bounds()
    return Gain(
        ratio=math.exp(estimate.value), low=round(math.exp(low - below), 9), high=round(math.exp(high + above), 9)
    )


def tunings(folder: Path, results: Results, judge: Judge) -> list[Tuning]:
    """Empty unless the run in `folder` is the second measurement of a tuning."""
    study = study_folder.read_study(folder)
    if study is None or study.kind != KIND:
        return []
    objective, budget = study.terms["objective"], study.terms["budget"]
    steps = (read_start(step, objective, judge) for step in study_folder.step_folders(folder))
    winners = {(each.label, each.model): each for each in study_folder.read_conclusion(folder, list[Attempt]) or ()}
    trials = _judged(folder, results.run, judge)
    found = []
    for (label, model), own in group_by(steps, lambda each: (each.attempt.label, each.attempt.model)).items():
        starts, winner = with_answers_checked(own), winners.get((label, model))
        tuning = Tuning(
            label=label,
            model=next((each.trial.cell.model for each in starts if each.trial), model),
            objective=objective,
            budget=budget,
            tried=[as_tried(each, starts, objective) for each in starts],
            best=winner.settings if winner else {},
            run_id=results.run.id,
        )
        if winner:
            _confirm(tuning, results, trials)
        elif starts[0].may_win:
            tuning.note = "No setting did better than the defaults." if len(starts) > 1 else "Nothing else was tried."
            if passed_over(tuning):
                tuning.note = "The search chose the defaults."
        else:
            missed = any(each.measurement.outcome == "missed_slo" for each in starts)
            tuning.note = "No setting met the SLO." if missed else "No setting gave a valid result."
        found.append(tuning)
    return found


def passed_over(tuning: Tuning) -> Tried | None:
    """The setting with the best figure of those that could win, if that is better than the chosen one's."""
    sound = [each for each in tuning.tried if each.outcome == "measured" and not each.ended_early and each.value]
    by_ratio = all(each.ratio for each in sound)  # which is per GPU

    def merit(tried: Tried) -> float:
        return (tried.ratio or 0) if by_ratio else direction(tuning.objective) * (tried.value or 0)

    chosen = chosen_of(tuning)
    better = [each for each in sound if merit(each) > merit(chosen)] if chosen and chosen in sound else []
    return max(better, key=merit, default=None)


def chosen_of(tuning: Tuning) -> Tried | None:
    """The start with the setting that the search chose. The first has the defaults."""
    return next((each for each in tuning.tried if not tuning.best or each.settings == tuning.best), None)


def _confirm(tuning: Tuning, results: Results, trials: Sequence[tuple[Trial, CellResult]]) -> None:
    """Fills in all that the second measurement shows."""
    run, objective = results.run, tuning.objective
    labels = tuning.label + SUFFIX, tuning.label
    cells = [[c for c in results.cells if (c.label, c.model) == (label, tuning.model)] for label in labels]
    sides = [[each for each in trials if (each[1].label, each[1].model) == (label, tuning.model)] for label in labels]
    failed = [
        next((f for f in results.failures if f.label == label and f.model in (tuning.model, "")), None)
        for label in labels
    ]
    served = next((trial.server.command for trial, _ in sides[0]), None)
    tuning.command = served and served.replace(ONLY_TO_MEASURE, "")
    if failed[0] or failed[1]:
        who, failure = ("The best setting", failed[0]) if failed[0] else ("The defaults", failed[1])
        tuning.note = (
            f"{who} failed in the second measurement, so there is no gain to give. {failure and failure.message}"
        )
        return
    if not results.complete or not all(cells):
        tuning.note = "The second measurement is incomplete. Give the same command with --resume."
        return

    answers = (max((trial for trial, _ in side), key=lambda trial: bool(trial.server.answers)) for side in sides)
    tuned, default = _held_to(measure(cells[0], run, objective), *answers), measure(cells[1], run, objective)
    if tuned.outcome == "missed_slo":
        tuning.note = "The best setting missed the SLO in the second measurement."
        return
    if "invalid" in (tuned.outcome, default.outcome):
        who, why = ("best setting was", tuned.note) if tuned.outcome == "invalid" else ("defaults were", default.note)
        tuning.note = f"The {who} invalid in the second measurement, so there is no gain to give. {why}"
        return

    ours, theirs = (
        {
            repeat: measure([cell for _, cell in own], run, objective)
            for repeat, own in group_by(side, lambda each: each[0].repeat).items()
        }
        for side in sides
    )
    pairs = [scores(ours[repeat], theirs[repeat], objective) for repeat in sorted(ours.keys() & theirs.keys())]
    if not pairs or None in pairs or any(each.is_bound for each in ours.values()):
        tuning.note = f"Not every repeat of the second measurement has a figure for {objective}."
        return
    below, above = (fmean(each.resolution for each in side.values()) for side in (theirs, ours))
    tuning.gain = gain = estimate_gain([pair for pair in pairs if pair], below, above)
    tuning.confirmed = gain.low is not None and gain.low > 1
    tuning.worse = _what_got_worse(*([c for c in side if was_asked_for(c, run) or c.search] for side in cells))
    notes = {
        tuned.note: tuned.note,
        (sizes := _per_gpu(tuned, default, objective)): sizes,
        "The defaults missed the SLO.": default.outcome == "missed_slo",
        "They scored 0 at times, so the true gain is higher.": any(each.is_bound for each in theirs.values()),
        "One repeat gives no interval: use --repeats 3.": gain.low is None,
    }
    tuning.note = " ".join(note for note, applies in notes.items() if applies)


def _what_got_worse(tuned: Sequence[CellResult], defaults: Sequence[CellResult]) -> list[Worse]:
    """Each watched metric at the load where it lost most, if that is 5% or more. Those beyond doubt come first."""
    before = {load_key(cell): cell for cell in defaults if cell.valid}
    found = []
    for cell in tuned:
        for path in WATCHED if cell.valid and (other := before.get(load_key(cell))) else ():
            ours, theirs = value_of(cell, path), other and value_of(other, path)
            if other and ours and theirs and (factor := (theirs / ours) ** direction(path)) >= LEAST_WORSE:
                estimate = cell_log_ratio(cell, other, path)
                clear = estimate is not None and all(direction(path) * end < 0 for end in estimate.bounds())
                load = f"{cell.data}, {describe_load(cell)}"
                found.append(Worse(metric=path, load=load, default=theirs, tuned=ours, factor=factor, clear=clear))
    found.sort(key=lambda each: (not each.clear, -each.factor))
    return [same[0] for same in group_by(found, lambda each: each.metric).values()]
