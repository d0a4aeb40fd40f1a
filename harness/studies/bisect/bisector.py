"""Runs a bisection: takes the start that the search asks for, until it has a verdict."""

import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.errors import InputError
from harness.studies.bisect import progress
from harness.studies.bisect.answer import Answer, answer_of, figure_of, steps_of, write_answer
from harness.studies.bisect.checkouts import BuildError, Checkouts, removed_afterwards
from harness.studies.bisect.search import Decision, Next, Verdict, decide
from harness.studies.bisect.setup import Setup, names_checkout, set_up
from harness.studies.bisect.starts import NOT_BUILT, Stored, read_start, with_answers_checked
from harness.studies.bisect.turns import Pair, Start
from harness.studies.study import Study, open_study, seed_to_resume
from harness.suite.spec import Suite
from reports.text.formatting import counted

KIND = "bisect"


def bisect(suite: Suite, command: str, out: Path, console: Console, *, resume: bool, track: str | None) -> Answer:
    def say(line: str, style: str = "") -> None:
        console.print(Text(line, style=style), soft_wrap=True)

    setup = set_up(suite, command, seed=seed_to_resume(KIND, out) if resume else None)
    with open_study(KIND, setup.plan, setup.terms, out, console, resume=resume, track=track) as study:
        say("\n".join(progress.setup_lines(setup)))
        folder, shared = study.folder.absolute(), not names_checkout(setup.engine)
        checkouts = Checkouts(setup.repository, folder / "checkouts", folder / "logs", suite.build, shared, say)
        with removed_afterwards(checkouts.folder):
            answer = search(study, setup, checkouts, say)
        path = write_answer(out, answer)
    if answer.outcome == "good_end_failed":
        raise InputError(
            f"The good end, {answer.good[:10]}, fails, so there is nothing to compare with. {answer.note} "
            "Check --build and the engine's command, or give another --good. If the machine was at fault, add --resume."
        )
    headline, *details = progress.answer_lines(answer, setup.repository)
    say(f"\n{headline}", "bold")
    say("\n".join([*details, f"Wrote {path}"]))
    return answer


def search(study: Study, setup: Setup, checkouts: Checkouts, say: Callable[[str, str], None]) -> Answer:
    history, seconds = setup.history, list[float]()
    stored = [read_start(folder, setup.metrics) for folder in study.finished()]
    if stored:
        say(f"Resuming after {counted(len(stored), 'finished start')}.", "")
    stored, told = to_keep(stored, setup), set[tuple[Pair, str]]()
    while True:
        starts = with_answers_checked(stored, history.good)
        decision = decide(history, [each.result for each in starts], setup.rules)
        key = decision.symptom.figure if decision.symptom else ""
        for step in steps_of(decision, key, starts) if decision.symptom else ():
            if step.verdict and (news := (Pair(step.stage, step.against, step.commit), step.verdict)) not in told:
                told.add(news)
                say(progress.step_line(step, figure_of(key, starts)), "cyan")
        if not isinstance(action := decision.action, Next):
            return answer_of(decision, starts, setup.rules.threshold, study.record.run.id)

        start, began = study.interrupted(Start) or action.start, time.monotonic()
        taken = len(decision.turns[action.start.pair].results)
        say(progress.start_line(setup, Next(start, action.suspects), len(stored), taken, seconds), "bold")
        checkouts.keep_only(still_needed(decision, start, history.good))
        stored.append(read_start(take(study, setup, checkouts, start), setup.metrics))
        seconds.append(time.monotonic() - began)
        if stored[-1].failure:
            say(f"  {stored[-1].failure}: {stored[-1].note}", "yellow")


def take(study: Study, setup: Setup, checkouts: Checkouts, start: Start) -> Path:
    try:
        checkout = checkouts.prepare(start.revision)
    except BuildError as error:
        return study.refuse(start, f"{NOT_BUILT}{error}")
    seed = random.Random(f"{study.record.run.seed} {start.pair.stage} {start.turn}").randrange(10**9)
    return study.take(start, setup.suite(checkout, seed))


def to_keep(stored: Sequence[Stored], setup: Setup) -> list[Stored]:
    """A resume tries again where the good end failed, as the user may have mended the machine since."""
    action = decide(setup.history, [each.result for each in stored], setup.rules).action
    if not isinstance(action, Verdict) or action.outcome != "good_end_failed":
        return list(stored)
    return [each for each in stored if not (each.failure and each.start.pair == action.pair)]


def still_needed(decision: Decision, start: Start, good: str) -> set[str]:
    """The pair in hand, and the latest good and bad commits, which a confirmation may need: five at the most."""
    latest = {side: pair.commit for pair, side in decision.sides.items() if side != "skipped"}
    return {good, start.pair.base, start.pair.commit, *latest.values()}
