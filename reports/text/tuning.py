"""A tuning in words and rows, the same in the terminal, in Markdown and on the page."""

import json
import shlex
from collections.abc import Mapping
from statistics import geometric_mean
from typing import Any

from reports.analysis.objective import CAPACITY, measure
from reports.analysis.ranking.rivals import SUFFIX
from reports.analysis.tuning import chosen_of, passed_over
from reports.results import Gain, Results, Tried, Tuning, Worse
from reports.text.columns import Column
from reports.text.formatting import MISSING, counted, number, places_beside_1

TRIED_HEADER = ("settings", "value", "against the defaults", "outcome")
OUTCOMES = {"missed_slo": "missed the SLO", "did_not_start": "did not start"}


def describe_settings(settings: Mapping[str, Any]) -> str:
    """As they are given to --set or --space."""
    spelled = (f"{key}={v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)}" for key, v in settings.items())
    return shlex.join(spelled) or "defaults"


def objective_title(objective: str) -> str:
    return (
        "Capacity, requests or sessions/s"
        if objective == CAPACITY
        else f"{Column(objective).title}, {Column(objective).unit}"
    )


def describe_search(tuning: Tuning) -> str:
    counts = f"{len(tuning.tried)} of a budget of {tuning.budget}"
    subject = " on ".join(filter(None, (tuning.label, tuning.model)))  # a command that never started names no model
    return f"Tuning of {subject}: {objective_title(tuning.objective)} ({counts})"


def figure(value: float | None, objective: str) -> str:
    return number(value if value is None or objective == CAPACITY else value * Column(objective).scale)


def describe_outcome(tried: Tried) -> str:
    return (
        "ended early"
        if tried.ended_early and tried.outcome == "measured"
        else OUTCOMES.get(tried.outcome, tried.outcome)
    )


def tried_row(tried: Tried, objective: str) -> list[str]:
    ratio = MISSING if tried.ratio is None else f"{tried.ratio:.2f}x"
    return [describe_settings(tried.settings), figure(tried.value, objective), ratio, describe_outcome(tried)]


def tried_rows(tuning: Tuning) -> list[list[str]]:
    rows = [tried_row(each, tuning.objective) for each in tuning.tried]
    for row, tried in zip(rows, tuning.tried, strict=True):
        if is_marked_chosen(tried, tuning):
            row[-1] += ", chosen"
    return rows


def is_marked_chosen(tried: Tried, tuning: Tuning) -> bool:
    """The defaults get no such mark."""
    return bool(tuning.best) and tried is chosen_of(tuning)


def describe_choice(tuning: Tuning) -> str:
    """Why the best figure in the table was not chosen. Empty if it was."""
    if not (other := passed_over(tuning)):
        return ""
    return (
        f"The best figure, that of {describe_settings(other.settings)}, is from one start and may be luck. "
        "The choice weighs all the starts, and any advice of the engine's makers."
    )


def describe_limits(tuning: Tuning) -> str:
    """What "at its best" stands for."""
    goal = "capacity" if tuning.objective == CAPACITY else tuning.objective
    return f"Tuned for {goal} alone, on a budget of {counted(tuning.budget, 'setting')}. A better setting may exist."


def gain_figures(gain: Gain) -> tuple[str, str]:
    """The ratio and any interval, with the digits to show whether that lies above 1."""
    if gain.low is None or gain.high is None:
        return f"{gain.ratio:.2f}x", ""
    places = places_beside_1(gain.low, gain.high)
    return f"{gain.ratio:.{places}f}x", f"{gain.low:.{places}f} to {gain.high:.{places}f}"


def describe_gain(tuning: Tuning) -> str:
    if not tuning.gain:
        return MISSING
    ratio, interval = gain_figures(tuning.gain)
    return f"{ratio} (95% interval {interval})" if interval else ratio


def describe_verdict(tuning: Tuning) -> str:
    best = describe_settings(tuning.best)
    if tuning.confirmed:
        text = f"Confirmed: {best} gains {describe_gain(tuning)}."
    elif tuning.gain:
        text = f"Not confirmed, so the defaults stay: measured again, {best} gave {describe_gain(tuning)}."
    else:
        text = f"Not confirmed: the search chose {best}." if tuning.best else ""
    return f"{text} {tuning.note}".strip()


def describe_worse(worse: Worse) -> str:
    column = Column(worse.metric)
    change = f"from {figure(worse.default, worse.metric)} to {figure(worse.tuned, worse.metric)} {column.unit}"
    return f"{column.title} went {change} [{worse.load}]" + ("" if worse.clear else ", which may be noise")


def conclusions(tuning: Tuning) -> list[str]:
    """The choice, the verdict, what got worse, and the command."""
    worse = "Worse" if tuning.confirmed else "Worse with that setting"
    lines = [*filter(None, [describe_choice(tuning)]), describe_verdict(tuning)]
    lines += [f"{worse}: {describe_worse(each)}" for each in tuning.worse if each.clear]
    if doubtful := [f"{Column(each.metric).title} {each.factor:.2f}x" for each in tuning.worse if not each.clear]:
        lines.append(f"Perhaps worse, within the noise: {', '.join(doubtful)}")
    return lines + ([f"Served by: {tuning.command}"] if tuning.confirmed and tuning.command else [])


def second_figures(tuning: Tuning, results: Results) -> list[float | None]:
    """The objective in the second measurement, with the defaults and with the best setting."""
    run = next((run for run in results.merged_runs if run.id == tuning.run_id), results.run)
    figures: list[float | None] = []
    for label in (tuning.label, tuning.label + SUFFIX):
        names = (label, f"{label} ({run.id})")  # as a merged report renames it
        cells = [c for c in results.cells if c.label in names and (c.model, c.run_id) == (tuning.model, run.id)]
        found = measure(cells, run, tuning.objective)
        figures.append(0.0 if found.is_bound else geometric_mean(found.figures.values()) if found.figures else None)
    return figures
