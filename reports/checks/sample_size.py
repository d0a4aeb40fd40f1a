"""Whether a cell has enough requests for its percentiles."""

from collections.abc import Iterator

from reports import findings
from reports.results import Metrics
from reports.store.records import Finding

SAMPLES_BEYOND_PERCENTILE = 5


def requests_needed(percentile: int) -> int:
    return SAMPLES_BEYOND_PERCENTILE * 100 // (100 - percentile)


def few_samples(pooled: Metrics) -> Iterator[Finding]:
    needed = {rank: requests_needed(rank) for rank in (50, 90, 95, 99)}
    count = pooled.ttft_ms.n or pooled.e2e_ms.n
    if count and (short := [rank for rank, least in needed.items() if count < least]):
        yield findings.FEW_SAMPLES.finding(
            f"Too few requests ({count}) for a steady {', '.join(f'p{rank}' for rank in short)}: p{short[0]} needs "
            f"{needed[short[0]]}."
        )
