"""Whether a trial's tool calls and JSON replies met their schemas."""

from collections.abc import Iterator

from reports import findings
from reports.store.records import Finding, Trial


def check_replies(trial: Trial) -> Iterator[Finding]:
    if trial.invalid_replies:
        yield findings.INVALID_REPLIES.finding(f"Some replies were not valid: {_by_reason(trial.invalid_replies)}.")
    if trial.unchecked_replies:
        message = f"Some replies could not be checked, and are not counted: {_by_reason(trial.unchecked_replies)}."
        yield findings.UNCHECKED_REPLIES.finding(message)


def _by_reason(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in sorted(counts.items(), key=lambda pair: -pair[1]))
