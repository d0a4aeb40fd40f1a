"""Whether enough requests succeeded, and whether the records add up."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from reports import findings
from reports.findings import Tolerated
from reports.metrics import formulas, sessions
from reports.results import Requests
from reports.store.records import UNKNOWN, Finding, Outcome, Records, Run, Trial


def check_outcomes(trial: Trial, records: Records, run: Run, requests: Requests) -> Iterator[Finding | Tolerated]:
    lost = requests.failed + requests.unfinished
    too_many = lost > run.max_failed_share * requests.sent
    allowed = f"{run.max_failed_share * 100:g}% may be lost"
    if trial.stopped_early:
        yield findings.STOPPED_EARLY.finding(
            f"This load was ended once it had {'missed the SLO' if run.slo else 'lost'}."
        )
    elif requests.unfinished:
        message = f"{requests.unfinished} of {requests.sent} requests were still open when the cell ended ({allowed})."
        finding = findings.UNFINISHED_REQUESTS.finding(message)
        yield finding if too_many else Tolerated(finding)
    if requests.throttled:
        # A closed loop waits as it is told, so even one refusal may have cost it much of its time.
        spoiled = requests.throttled > run.max_failed_share * requests.sent or not trial.cell.is_open_loop
        finding = findings.RATE_LIMITED.finding(
            f"{requests.throttled} of {requests.sent} requests were throttled with status 429, and not sent again."
            + (" The figures show the rate limit, and not the engine." if spoiled else "")
        )
        yield finding if spoiled else Tolerated(finding)
    if requests.failed:
        commonest = "".join(f", mostly with {text[:200]!r}" for text, _ in count_errors(trial, records).most_common(1))
        remedy = None
        if requests.throttled == requests.failed:
            remedy = findings.RATE_LIMITED.remedy
        elif trial.cell.ignore_eos and not requests.succeeded:
            remedy = "See the engine's log; if the model cannot go on past its end of text, pass --no-ignore-eos."
        message = f"{requests.failed} of {requests.sent} requests failed ({allowed}){commonest}."
        finding = findings.FAILED_REQUESTS.finding(message, remedy)
        yield finding if too_many else Tolerated(finding)
    if not requests.sent and not any(each.code == findings.ALL_FAILED.code for each in trial.problems):
        yield findings.NO_SUCCESS.finding(
            "No request was sent after the warm-up.", "Raise --duration, or use --requests."
        )
    elif not requests.succeeded:
        yield findings.NO_SUCCESS.finding("No request succeeded.")
    elif formulas.is_empty_window(trial, records):
        yield findings.EMPTY_WINDOW.finding("No token arrived within the window.")


def check_consistency(trial: Trial, records: Records, requests: Requests) -> Iterator[Finding]:
    """Whether the records keep the load generator's invariants."""
    cell, succeeded = trial.cell, records.outcome == Outcome.SUCCEEDED
    faults = []
    if requests.sent != requests.succeeded + requests.failed + requests.unfinished:
        faults.append("some requests have no outcome")
    if not (formulas.ttft(records)[succeeded] >= 0).all():
        faults.append("a request succeeded without a token after it was sent")
    # An agent's session may have several requests open.
    peak = min(formulas.peak_concurrency(records) or 0, sessions.most_open(records)) if cell.concurrency else 0
    if cell.concurrency and peak > cell.concurrency:
        faults.append(f"{peak} {cell.unit} were open at once, over the cap of {cell.concurrency}")
    cut_short = trial.stopped_early or trial.problems or trial.client.lost_workers
    started = int((sessions.first_turns(records) & ~records.warmup).sum())
    if started < (cell.planned_requests or 0) and not cut_short:
        faults.append(f"only {started} of the {cell.planned_requests} planned {cell.unit} have an outcome")
    if faults:
        yield findings.INCONSISTENT_RECORDS.finding(f"The records do not add up: {'; '.join(faults)}.")


def count_errors(trial: Trial, records: Records) -> Counter[str]:
    indices, counts = np.unique(records.error[~records.warmup & (records.error != UNKNOWN)], return_counts=True)
    errors: Counter[str] = Counter()
    for index, count in zip(indices, counts, strict=True):
        errors[trial.errors[index] if 0 <= index < len(trial.errors) else "unknown error"] += int(count)
    return errors
