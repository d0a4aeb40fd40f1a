"""Whether the engines give the same greedy answers.

Rounding makes correct engines diverge where two tokens are almost equally likely, usually well into a reply. A broken
engine or a wrong model diverges at once. So only the start of each reply is compared.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, takewhile, zip_longest
from statistics import fmean, median_high

from msgspec import structs

from reports import findings
from reports.analysis.batch_answers import NOUNS, REMEDY, THRESHOLDS, batch_similarity, makes_sense
from reports.checks.realism import forced_acceptance, has_dummy_weights
from reports.grouping import group_by, listed
from reports.metrics.precision import quantization_settings
from reports.results import Agreement, CellResult
from reports.store.records import Trial

QUESTIONS = {
    "The capital of France is": "paris",
    "Count from one to twenty: one, two, three,": "four",
    "def fibonacci(n):\n    ": None,
    "Water is made of hydrogen and": "oxygen",
    "List the days of the week. Monday, Tuesday,": "wednesday",
    "Once upon a time, in a small village,": None,
}
"""What every engine is asked, with the word that a right answer holds. Stored runs hold the answers in this order."""

OPENING_CHARACTERS = 40  # about ten tokens
AGREES_FROM = 0.5
NEAR_FROM = 0.25
LEAST_RIGHT_ANSWERS = 3
MOST_PEERS = 24


class Sense(IntEnum):
    """What an engine's answers show by themselves."""

    NO_WORDS = 0
    ONE_REPLY = 1  # the same whatever the question
    TEXT = 2
    RIGHT = 3


@dataclass(frozen=True, eq=False)
class _Engine:
    trial: Trial
    answers: list[str]
    sense: Sense
    quantized: tuple[str, ...]
    unchecked: str | None  # the reason

    @property
    def form(self) -> tuple[str | None, int]:
        return self.trial.server.answers_form, len(self.answers)

    def similarity(self, other: "_Engine") -> float:
        if task := self.trial.cell.task:
            return batch_similarity(task, self.answers, other.answers)
        return similarity(self._as_far_as(other), other._as_far_as(self))

    def _as_far_as(self, other: "_Engine") -> list[str]:
        """What an engine was forced to write past the end of an answer is not held against one that may stop there."""
        if self.trial.natural_lengths or not other.trial.natural_lengths:
            return self.answers
        pairs = zip(self.answers, other.answers, strict=True)
        return [ours.lstrip()[: len(theirs.lstrip()) or None] for ours, theirs in pairs]

    @property
    def agrees_from(self) -> float:
        return THRESHOLDS[task][0] if (task := self.trial.cell.task) else AGREES_FROM


def agreement(trials: Iterable[Trial]) -> list[Agreement]:
    rows = []
    for of_model in group_by(trials, lambda trial: (trial.cell.model, trial.cell.task)).values():
        by_label = group_by(of_model, lambda trial: trial.cell.label).values()
        engines = [_engine(next((trial for trial in own if trial.server.answers), own[0])) for own in by_label]
        # A large grid is compared with a sample that takes from each kind of engine in turn.
        kinds = group_by(engines, lambda e: (e.trial.cell.engine, e.form, e.sense, bool(e.quantized), e.unchecked))
        sample = set([*filter(None, chain(*zip_longest(*kinds.values())))][: max(MOST_PEERS, len(kinds)) + 1])
        peers = [engine for engine in engines if engine in sample]
        rows += [_score(engine, [other for other in peers if other is not engine]) for engine in engines]
    return rows


def flag_odd_answers(cells: Iterable[CellResult], agreements: Iterable[Agreement]) -> None:
    """Replaces whatever the cells' warnings said of their answers."""
    odd = {(each.label, each.model): each for each in agreements if each.stands_out or each.varies}
    codes = findings.DIFFERENT_ANSWERS.code, findings.ANSWERS_VARY.code
    for cell in cells:
        cell.warnings = [each for each in cell.warnings if each.code not in codes]
        if row := odd.get((cell.label, cell.model)):
            kind = findings.DIFFERENT_ANSWERS if row.stands_out else findings.ANSWERS_VARY
            cell.warnings.insert(0, kind.finding(row.note, REMEDY if cell.task else None))


def asked_trial(cells: Sequence[CellResult], **names: str) -> Trial | None:
    """The trial whose server was asked the questions, as far as `agreement` reads it, under another label or model."""
    for cell, repeat in ((each, own) for each in cells for own in each.repeats):
        if repeat.server and repeat.server.answers and repeat.client:
            side = structs.replace(cell, **names)
            return Trial(cell=side, repeat=repeat.repeat, started_at="", server=repeat.server, client=repeat.client)
    return None


def similarity(ours: Sequence[str], theirs: Sequence[str]) -> float:
    """The mean share of the replies' openings that comes before their first difference."""
    shares = []
    for pair in zip(ours, theirs, strict=True):
        openings = [text.lstrip()[:OPENING_CHARACTERS] for text in pair]
        common = list(takewhile(lambda letters: letters[0] == letters[1], zip(*openings, strict=False)))
        shares.append(len(common) / max(map(len, openings)) if any(openings) else 1)
    return fmean(shares)


def _engine(trial: Trial) -> _Engine:
    answers = trial.server.answers or []
    silent = "it was asked to sample" if trial.cell.sampling else "it gave no answers"
    unchecked = "it has dummy weights" if has_dummy_weights(trial) else None if answers else silent
    if forced_acceptance(trial) is not None:
        unchecked = "it was forced to accept guesses"
    sense = _sense(answers)
    if (task := trial.cell.task) and answers:
        sense = Sense.RIGHT if makes_sense(task, answers) else Sense.ONE_REPLY if len(set(answers)) == 1 else Sense.TEXT
    return _Engine(trial, answers, sense, tuple(quantization_settings(trial.cell.settings)), unchecked)


def _sense(answers: Sequence[str]) -> Sense:
    right = sum(word in text.lower() for word, text in zip(QUESTIONS.values(), answers, strict=False) if word)
    if 2 * sum(bool(re.search(r"[^\W_]", text)) for text in answers) < len(answers):
        return Sense.NO_WORDS
    if len(answers) > 1 and len(set(answers)) == 1:
        return Sense.ONE_REPLY
    return Sense.RIGHT if right >= LEAST_RIGHT_ANSWERS else Sense.TEXT


def _score(engine: _Engine, others: list[_Engine]) -> Agreement:
    label, model = engine.trial.cell.label, engine.trial.cell.model
    peers, reason = _peers(engine, others)
    if not peers:
        return Agreement(label=label, model=model, score=None, note=f"Does not apply: {reason}.")
    shares = {peer.trial.cell.label: engine.similarity(peer) for peer in peers}
    score = median_high(shares.values())
    agrees = score >= engine.agrees_from
    names = listed([name for name, share in shares.items() if (share >= engine.agrees_from) == agrees])
    excuse = f", which {' and '.join(engine.quantized)} may explain" if engine.quantized else ""
    undecided = len(peers) == 1 and peers[0].sense <= engine.sense
    doubt = excuse or ("; a third engine would show which is wrong" if undecided else "")
    if task := engine.trial.cell.task:
        (noun, measure), near = NOUNS[task], score >= THRESHOLDS[task][2 if engine.quantized else 1]
        verb, ending = (
            ("agree with", "") if agrees else ("differ a little from", excuse) if near else ("differ from", doubt)
        )
        note = f"Its {noun} {verb} those of {names} ({measure}: {score:.3f}){ending}."
        return Agreement(
            label=label, model=model, score=score, note=note, varies=near and not agrees, stands_out=not near
        )
    if agrees:
        limit = " These short answers do not show what quantization costs." if engine.quantized else ""
        return Agreement(label=label, model=model, score=score, note=f"Agrees with {names}.{limit}")
    signs = score >= NEAR_FROM, engine.sense == Sense.RIGHT
    if engine.sense >= Sense.TEXT and (any(signs) if engine.quantized else all(signs)):
        note = f"Its greedy answers are worded differently from those of {names}{excuse}."
        return Agreement(label=label, model=model, score=score, note=note, varies=True)
    note = f"Its greedy answers part from those of {names} almost at once{doubt}."
    return Agreement(label=label, model=model, score=score, note=note, stands_out=True)


def _peers(engine: _Engine, others: list[_Engine]) -> tuple[list[_Engine], str]:
    """The engines whose answers can speak against this one's; and the reason, should there be none."""
    if not others or engine.unchecked:
        return [], (others and engine.unchecked) or "its run had no other engine on this model"
    if not (peers := [other for other in others if not other.unchecked]):
        return [], "no other engine's answers can be compared"
    # Broken engines would vouch for each other, and nonsense is nonsense in either form of prompt.
    better = [peer for peer in peers if peer.sense > engine.sense and len(peer.answers) == len(engine.answers)]
    if better and engine.sense < Sense.TEXT:
        return better, ""
    if not (peers := [peer for peer in peers if peer.form == engine.form]):
        return [], "the others took prompts in a different form"
    # Quantization changes answers, which says nothing against an engine without it.
    if not (peers := [peer for peer in peers if engine.quantized or not peer.quantized or peer in better]):
        return [], "the others are quantized"
    peers = [p for p in peers if p.sense >= engine.sense or engine.similarity(p) >= engine.agrees_from]
    # So would two settings of one broken engine.
    rivals = [peer for peer in peers if peer.trial.cell.engine != engine.trial.cell.engine]
    return rivals or peers, "the others' answers make less sense than its own"
