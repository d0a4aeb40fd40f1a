"""Computes a cell's figures. Each trial is reduced to sums and samples, which are then pooled across repeats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from reports.metrics import formulas, resources, sessions, slo
from reports.metrics.bounds import bound_shares
from reports.metrics.steady_state import steady_span, whole_sessions
from reports.metrics.unseen_tokens import FIELDS, find_unseen
from reports.results import Metrics, Requests, Tokens, Validity
from reports.store.records import UNKNOWN, Check, Floats, Ints, Outcome, Records, Run, Trial

N = TypeVar("N", int, float)

FIRST_REQUESTS = 32
_OF_OUTPUT = ("output_tokens_per_s", "joules_per_output_token", "bandwidth_share", "compute_share")


@dataclass(frozen=True, kw_only=True)
class TrialSummary:
    requests: Requests
    tokens: Tokens
    samples: dict[str, Floats]  # by field of Metrics
    slo_samples: dict[str, Floats]  # by the SLO's metric
    withheld: set[str]  # the fields of Metrics that are null because tokens were not seen arriving
    ratios: dict[str, tuple[float, float]]  # by field of Metrics: numerator and denominator
    verdicts: dict[str, Ints]  # by field of Metrics: 1 for each valid reply, and 0 for each invalid one
    peak_concurrency: int | None
    preemptions: float | None
    gpu_memory_bytes: float | None
    gpus: int | None


def summarise(trial: Trial, records: Records, objectives: Sequence[slo.Objective]) -> TrialSummary:
    measured, counted = ~records.warmup, formulas.counted(records)
    outcomes = records.outcome[measured]
    throttled = [index for index, error in enumerate(trial.errors) if error.startswith("http_429")]
    samples = {name: clock(records)[counted] for name, clock in formulas.PER_REQUEST.items()}
    unseen = find_unseen(records, trial.client)
    samples["tpot_ms"][unseen.spoiled["tpot"][counted]] = np.nan
    samples["itl_ms"] = formulas.itl(records, counted & ~unseen.spoiled["itl"])
    waits = {each.metric: slo.samples(records, each.metric, unseen) for each in objectives}
    withheld = unseen.withheld_fields
    if waits.keys() & unseen.withheld:
        withheld |= {"slo_attainment", "goodput_per_s"}
    if trial.cell.task:
        withheld |= {*(name for names in FIELDS.values() for name in names), *_OF_OUTPUT}
    samples["send_lag_ms"] = formulas.send_lag(records)[measured]
    samples["connect_ms"] = records.connect_s[measured & (records.connect_s > 0)]

    ratios: dict[str, tuple[float, float]] = {}
    observed, span = formulas.span(trial, records), steady_span(trial, records)
    sends = formulas.measured_sends(records)
    if trial.cell.unit == "sessions":  # the turns of unmeasured sessions are part of the rate
        sends = np.sort(records.sent[(records.sent >= span[0]) & (records.sent < span[1])]) if span else sends[:0]
    if trial.cell.is_open_loop and len(sends) > 1:
        ratios["sent_per_s"] = (len(sends) - 1, sends[-1] - sends[0])
    good = slo.good(records, objectives, unseen)
    if objectives:
        ratios["slo_attainment"] = (good[measured].sum(), measured.sum())
    if span and not formulas.is_empty_window(trial, records):
        seconds = span[1] - span[0]
        if trial.window or span != observed:
            work, output = formulas.work_between(records, *span), formulas.output_between(records, *span)
        else:
            work, output = counted.astype(np.float64), np.where(counted, np.maximum(records.output_tokens, 0.0), 0.0)
        ratios["requests_per_s"] = (work.sum(), seconds)
        if trial.cell.task:
            ratios["inputs_per_s"] = ((work * records.inputs).sum(), seconds)
        if (whole := whole_sessions(trial, records)).any():
            served_sessions = work.sum() / sessions.turn_counts(records)[whole].mean()
            ratios["concurrent_users"] = (served_sessions * sessions.lives(records)[whole].mean(), seconds)
            if trial.cell.unit == "sessions":
                ratios["sessions_per_s"] = (served_sessions, seconds)
        if (records.output_tokens[counted] != UNKNOWN).all():
            ratios["output_tokens_per_s"] = (output.sum(), seconds)
            if (records.input_tokens[counted] != UNKNOWN).all():
                ratios["total_tokens_per_s"] = (output.sum() + (work * formulas.prompt_tokens(records)).sum(), seconds)
            ratios |= resources.gpu_ratios(trial, span, output) | bound_shares(trial, records, span, work, output)
        served = measured & (records.outcome != Outcome.FAILED) if trial.window else counted
        if objectives and served.any():
            ratios["goodput_per_s"] = (work.sum() * good[served].mean(), seconds)
    span = span or observed
    drafted, accepted = (resources.increase(trial.series.get(f"{name}_tokens"), span) for name in ("draft", "accepted"))
    if drafted and accepted is not None:
        ratios["acceptance_rate"] = (accepted, drafted)

    columns = {"tool_calls": records.tool_call, "json_replies": records.json_reply}
    checks = {name: column[measured & (column != UNKNOWN)] for name, column in columns.items()}
    verdicts = {name: each[each != Check.NOT_COUNTED] for name, each in checks.items() if len(each)}
    ratios["valid_share"] = (sum(each.sum() for each in verdicts.values()), sum(map(len, verdicts.values())))

    return TrialSummary(
        gpus=trial.cell.gpus,
        requests=Requests(
            sent=len(outcomes),
            succeeded=int((outcomes == Outcome.SUCCEEDED).sum()),
            failed=int((outcomes == Outcome.FAILED).sum()),
            throttled=int(np.isin(records.error[measured], throttled).sum()),
            unfinished=int((outcomes == Outcome.UNFINISHED).sum()),
        ),
        tokens=_tokens(trial, records),
        samples=samples,
        slo_samples=waits,
        withheld=withheld,
        ratios=ratios,
        verdicts=verdicts,
        peak_concurrency=formulas.peak_concurrency(records),
        preemptions=resources.increase(trial.series.get("preemptions"), span),
        gpu_memory_bytes=max(resources.within(trial.series.get("gpu_memory_bytes"), span), default=None),
    )


def pool_metrics(summaries: Sequence[TrialSummary], run: Run) -> Metrics:
    pooled = Metrics(
        peak_concurrency=_combine(max, (each.peak_concurrency for each in summaries)),
        preemptions=_combine(sum, (each.preemptions for each in summaries)),
        gpu_memory_bytes=_combine(max, (each.gpu_memory_bytes for each in summaries)),
    )
    withheld = {name for each in summaries for name in each.withheld}
    for name in summaries[0].samples.keys() - withheld:
        setattr(pooled, name, formulas.distribution(*(each.samples[name] for each in summaries)))
    for name in {name for each in summaries for name in each.ratios} - withheld:
        above, below = map(sum, zip(*(each.ratios[name] for each in summaries if name in each.ratios), strict=True))
        setattr(pooled, name, float(above / below) if below > 0 else None)
    for name in {name for each in summaries for name in each.verdicts}:
        verdicts = np.concatenate([each.verdicts[name] for each in summaries if name in each.verdicts])
        setattr(pooled, name, Validity(n=len(verdicts), valid=int(verdicts.sum())))
    if (price := run.hourly_price(summaries[0].gpus)) and pooled.output_tokens_per_s:
        pooled.cost_per_million_output_tokens = price / 3600 / pooled.output_tokens_per_s * 1e6
    elif price and pooled.inputs_per_s and pooled.total_tokens_per_s:
        pooled.cost_per_million_input_tokens = price / 3600 / pooled.total_tokens_per_s * 1e6
    return pooled


def pool_requests(summaries: Sequence[TrialSummary]) -> Requests:
    return Requests(**{name: sum(getattr(t.requests, name) for t in summaries) for name in Requests.__struct_fields__})


def pool_tokens(summaries: Sequence[TrialSummary]) -> Tokens:
    """A total is known only if it is known in every repeat that had a success."""
    tokens = [each.tokens for each in summaries if each.requests.succeeded]
    if not tokens:
        return Tokens()
    pooled = Tokens(
        estimated=any(each.estimated for each in tokens),
        free_length=any(each.free_length for each in tokens),
        first_inputs=summaries[0].tokens.first_inputs,
        first_outputs=summaries[0].tokens.first_outputs,
    )
    for name in ("input", "output", "cached", "planned_cached"):
        totals = [getattr(each, name) for each in tokens]
        setattr(pooled, name, None if None in totals else sum(totals))
    return pooled


def meets_slo(summaries: Sequence[TrialSummary], objectives: Sequence[slo.Objective]) -> bool | None:
    if not objectives:
        return None
    return any(each.requests.succeeded for each in summaries) and all(
        slo.is_met(objective, np.concatenate([each.slo_samples[objective.metric] for each in summaries]))
        for objective in objectives
    )


def _tokens(trial: Trial, records: Records) -> Tokens:
    counted = formulas.counted(records)

    def total(column: Ints) -> int | None:
        return int(column[counted].sum()) if counted.any() and (column[counted] != UNKNOWN).all() else None

    def first(column: Ints) -> list[int]:
        lengths: list[int] = np.where(counted, np.maximum(column, 0), 0)[~records.warmup][:FIRST_REQUESTS].tolist()
        return lengths

    cached = None
    if (records.cached_tokens[counted] != UNKNOWN).any():  # some servers leave the count out when it is 0
        cached = total(np.maximum(records.cached_tokens, 0))
    elif (hits := resources.increase(trial.series.get("prefix_hit_tokens"))) is not None:
        cached = max(0, round(hits) - int(formulas.planned_hits(records)[~counted].sum()))
    return Tokens(
        input=total(records.input_tokens),
        output=total(records.output_tokens),
        cached=cached,
        planned_cached=total(formulas.planned_hits(records)),
        estimated=bool(records.estimated[counted].any()),
        free_length=bool(records.free_length[counted].any()),
        first_inputs=first(records.input_tokens),
        first_outputs=first(records.output_tokens),
    )


def _combine(how: Callable[[list[N]], N], values: Iterable[N | None]) -> N | None:
    known = [value for value in values if value is not None]
    return how(known) if known else None
