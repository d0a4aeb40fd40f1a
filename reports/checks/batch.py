"""Whether the batch size that the harness chose, and not the engine, was what limited a load."""

from collections.abc import Iterator, Sequence

import numpy as np

from reports import findings
from reports.metrics import formulas, slo
from reports.store.records import Finding, Records, Trial

FULL_BATCH = (0.95, 1.05)  # of the cap: a few requests are in their prefill, and replies reach the client late
MOST_FULL_SHARE = 0.05  # of the trial's time
SAMPLES = 500


def check_batch(trial: Trial, records: Records, objectives: Sequence[slo.Objective]) -> Iterator[Finding]:
    cap, span = _levelled_cap(trial), formulas.span(trial, records)
    if cap is None or span is None:
        return
    places = cap * trial.server.effective_settings.get("data_parallel", 1)
    places *= sum(member.role != "prefill" for member in trial.members) or 1
    times, streamed = np.linspace(*span, SAMPLES), records.event_count > 0
    began, ended = (np.searchsorted(np.sort(at[streamed]), times) for at in (records.first_event, records.last_event))
    is_full = (began - ended >= FULL_BATCH[0] * places) & (began - ended <= FULL_BATCH[1] * places)
    share = (is_full & (formulas.in_flight(records, times) > FULL_BATCH[1] * places)).mean()
    if share > MOST_FULL_SHARE and not (trial.cell.search == "capacity" and _decodes_too_slowly(records, objectives)):
        yield findings.BATCH_LIMITED.finding(
            f"For {share:.0%} of the time, requests waited while the batch stood at the harness's default of {cap:,}."
        )


def _levelled_cap(trial: Trial) -> int | None:
    """None where the user chose the batch size, or the engine could not have had a larger one."""
    cell, effective = trial.cell, trial.server.effective_settings
    cap = effective.get("max_running")
    if cell.engine in ("url", "command") or not isinstance(cap, int) or "max_running_bound" in effective:
        return None
    return None if "max_running" in cell.settings or cell.settings.get("max_batch_tokens") == cap else cap


def _decodes_too_slowly(records: Records, objectives: Sequence[slo.Objective]) -> bool:
    """Then a probe would fail with a larger batch too."""
    tpot = formulas.tpot(records)[formulas.counted(records)]
    return any(each.metric == "tpot" and not slo.is_met(each, tpot) for each in objectives)
