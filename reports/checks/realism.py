"""Whether a real engine ran, on real weights."""

import re
from collections.abc import Iterator

from reports import findings
from reports.metrics.precision import speculates
from reports.metrics.resources import increase
from reports.store.records import Finding, Run, Server, Trial

# A part of a --data value that is a shape or has lengths, or an option that only a trace takes.
_GENERATED = re.compile(
    r"(^|\+)in_out_\d+_\d+(:|$)|(^|[:+])input[.=]"
    r"|:(input.column|time.column|time.unit|date.order|start|end|block.size)="
)


def check_realism(trial: Trial, run: Run) -> Iterator[Finding]:
    if is_simulator(trial.server):
        yield findings.SIMULATED.finding("These are a simulator's figures.")
    if has_dummy_weights(trial):
        yield findings.DUMMY_WEIGHTS.finding(
            "The weights are random, so answers are not checked and any experts are routed unlike a real model's."
        )
    if (rate := forced_acceptance(trial)) is not None:
        yield findings.FORCED_ACCEPTANCE.finding(
            f"{rate:.0%} of the guesses were accepted, right or not, so answers are not checked.", share=rate
        )
    # A forced rate does not settle how often an n-gram matches, or how often a separate draft foresees the outcome.
    settled = rate is not None and not _speculation(trial).startswith(("ngram", "ssd"))
    if _speculated(trial) and not settled and (_has_generated_prompts(trial, run) or has_dummy_weights(trial)):
        yield findings.UNREAL_SPECULATION.finding(
            "Replies to random prompts, or from random weights, tend to loop, so guesses are accepted at another rate "
            "than in real use."
        )


def forced_acceptance(trial: Trial) -> float | None:
    rate = trial.cell.settings.get("forced_acceptance", trial.server.effective_settings.get("forced_acceptance"))
    return float(rate) if isinstance(rate, int | float) else None


def _speculation(trial: Trial) -> str:
    return str(trial.cell.settings.get("speculative", trial.server.effective_settings.get("speculative")))


def _speculated(trial: Trial) -> bool:
    """By its settings, or by its own count of drafted tokens, which also covers `args`, commands and URLs."""
    return speculates(trial.cell.settings) or bool(increase(trial.series.get("draft_tokens")))


def _has_generated_prompts(trial: Trial, run: Run) -> bool:
    if trial.generated_prompts is not None:
        return trial.generated_prompts
    # The first release stored only the workload's definition. A file is a trace if any load replayed it.
    name = trial.cell.data
    replayed = any(load.rate_type == "replay" and name in load.data for load in run.suite.loads)
    return replayed or bool(_GENERATED.search(str(run.suite.data_by_name.get(name, name))))


def is_simulator(server: Server) -> bool:
    """Whether the server is the simulator, which says so at /version however it was started."""
    return "simulated" in (server.version, server.effective_settings.get("engine"))


def has_dummy_weights(trial: Trial) -> bool:
    return bool(trial.cell.settings.get("dummy_weights") or trial.server.effective_settings.get("dummy_weights"))
