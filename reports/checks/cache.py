"""Whether the prefix cache served what the workload shares on purpose, and no more."""

from collections.abc import Iterator

import numpy as np

from reports import findings
from reports.findings import Tolerated
from reports.metrics import formulas, resources
from reports.store.records import UNKNOWN, Finding, Records, Trial

MAX_UNPLANNED_HIT_SHARE = 0.05
CACHE_BLOCK_TOKENS = 16
MARKER_TOKENS = 4  # of which any may match an earlier marker's by chance


def check_cache_hits(trial: Trial, records: Records) -> Iterator[Finding | Tolerated]:
    if seen := int((formulas.counted(records) & records.marked & (records.images > 0)).sum()):
        message = f"{seen} requests had images that the server may have seen, and so need not encode again."
        yield findings.IMAGES_REPEATED.finding(message)
    if trial.cell.task or (records.images.any() and records.planned_cached.any()):
        return  # what a batch's inputs or a history's images share cannot be counted beforehand
    planned, prompt = formulas.planned_hits(records), formulas.prompt_tokens(records)
    # A shared prefix may be rounded up to a block. A fresh prompt may lead with a BOS, and match one more by chance.
    by_chance = trial.server.template_tokens + 2 + MARKER_TOKENS * records.marked
    allowed = np.where(planned > 0, planned + CACHE_BLOCK_TOKENS, 0).clip(by_chance)
    rows, certain = formulas.counted(records), True
    if (records.cached_tokens[rows] != UNKNOWN).any():
        hits = float(np.maximum(records.cached_tokens, 0)[rows].sum())
    elif (rise := resources.increase(trial.series.get("prefix_hit_tokens"))) is not None and rows.any():
        rows = np.isfinite(records.sent)  # the server's counter includes the warm-up
        hits = rise
        certain = not resources.increase(trial.series.get("preemptions"))
    else:
        return
    unplanned = hits - allowed[rows].sum()  # in sum: of two concurrent requests, either may fill the cache
    total, expected = prompt[rows].sum(), planned[rows].sum()
    if total and unplanned > MAX_UNPLANNED_HIT_SHARE * total:
        message = f"{unplanned / total:.0%} of the input tokens came from the prefix cache unplanned"
        behind_url = trial.server.on == "url"
        cache_off = "turn the server's prefix cache off" if behind_url else "set prefix_cache=false"
        if certain:
            remedy = f"Measure URLs that lead to one server in separate runs, or {cache_off}." if behind_url else None
            yield findings.UNPLANNED_CACHE_HITS.finding(f"{message}, which flatters TTFT.", remedy)
        else:
            message += ", perhaps as preempted requests resumed."
            yield Tolerated(findings.UNPLANNED_CACHE_HITS.finding(message, f"To be sure, {cache_off}."))
    in_blocks = (planned - planned % CACHE_BLOCK_TOKENS)[rows].sum()  # most caches cannot serve less than a block
    if in_blocks > MAX_UNPLANNED_HIT_SHARE * total and hits < in_blocks / 2:
        message = f"The prefix cache served {hits:,.0f} tokens of the {expected:,} that the workload shares."
        yield findings.MISSED_CACHE_HITS.finding(message)


def judge_stored_warnings(trial: Trial, records: Records) -> Iterator[Finding | Tolerated]:
    """Release 0.1.0 could send a prompt twice, and only warned. Its figures stand if next to no hits were seen."""
    for warning in trial.warnings:
        if warning.code in (findings.ROWS_REUSED.code, findings.CACHE_UNVERIFIED.code):
            rows = formulas.counted(records)
            cached, prompt = records.cached_tokens[rows], formulas.prompt_tokens(records)[rows]
            if (cached != UNKNOWN).all() and cached.sum() <= MAX_UNPLANNED_HIT_SHARE * prompt.sum():
                yield Tolerated(warning)
            else:
                yield findings.kind_of(warning).finding("The prefix cache may have answered prompts that it had seen.")
        else:
            yield warning
