"""Whether a trial's tool calls and JSON replies met their schemas."""

from collections.abc import Iterator

from reports import findings
from reports.metrics import formulas
from reports.store.records import UNKNOWN, Check, Finding, Records, Trial

FEWEST_OFFERS = 5  # of fewer requests with tools, none may have needed one


def check_replies(trial: Trial, records: Records) -> Iterator[Finding]:
    offers = records.tool_call[formulas.counted(records) & (records.tool_call != UNKNOWN)]
    if len(offers) >= FEWEST_OFFERS and (offers == Check.NOT_COUNTED).all() and not trial.unchecked_replies:
        yield findings.NO_TOOL_CALLS.finding(f"{len(offers):,} requests offered tools, and no reply called one.")
    if trial.invalid_replies:
        yield findings.INVALID_REPLIES.finding(f"Some replies were not valid: {_by_reason(trial.invalid_replies)}.")
    if trial.unchecked_replies:
        message = f"Some replies could not be checked, and are not counted: {_by_reason(trial.unchecked_replies)}."
        yield findings.UNCHECKED_REPLIES.finding(message)


def _by_reason(counts: dict[str, int]) -> str:
    return "; ".join(f"{reason} ({count:,})" for reason, count in sorted(counts.items(), key=lambda pair: -pair[1]))
