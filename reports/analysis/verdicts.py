"""Whether a trial's figures can be believed. A problem makes its cell invalid; a warning does not."""

from collections.abc import Sequence

from reports import findings
from reports.analysis.capacity import bounds_capacity, searches
from reports.checks.batch import check_batch
from reports.checks.cache import check_cache_hits, judge_stored_warnings
from reports.checks.claims import check_claims
from reports.checks.client import check_client
from reports.checks.lengths import check_lengths
from reports.checks.outcomes import check_consistency, check_outcomes
from reports.checks.realism import check_realism
from reports.checks.replies import check_replies
from reports.checks.saturation import check_saturation
from reports.findings import Tolerated, has_finding, kind_of
from reports.metrics import slo
from reports.results import Requests, Results
from reports.store.records import Finding, Records, Run, Trial


def examine(
    trial: Trial, records: Records, run: Run, requests: Requests, objectives: Sequence[slo.Objective]
) -> tuple[list[Finding], list[Finding]]:
    """Runs every check on a trial, and returns its problems and its warnings."""
    found: list[Finding | Tolerated] = [
        *judge_stored_warnings(trial, records),
        *check_outcomes(trial, records, run, requests),
        *check_consistency(trial, records, requests),
        *check_lengths(trial, records),
        *check_replies(trial, records),
        *check_claims(trial, records),
        *check_cache_hits(trial, records),
        *check_saturation(trial, records),
        *check_batch(trial, records, objectives),
        *check_client(trial, records, objectives),
        *check_realism(trial, run),
    ]
    problems, warnings = list(trial.problems), []
    for each in found:
        if isinstance(each, Tolerated):
            warnings.append(each.finding)
        else:
            (problems if kind_of(each).severity == "problem" else warnings).append(each)
    return problems, warnings


def run_failed(results: Results) -> bool:
    """Whether the exit status is 1. A capacity search overloads its engine on purpose, so that is no failure."""
    excused = {
        id(probe)
        for probes in searches(results.cells)
        if not all(has_finding(probe, findings.FAILED_REQUESTS) and not probe.valid for probe in probes)
        for probe in filter(bounds_capacity, probes)
    }
    invalid = (cell for cell in results.cells if not cell.valid and not cell.imported_from)
    return bool(results.failures) or any(id(cell) not in excused for cell in invalid)
