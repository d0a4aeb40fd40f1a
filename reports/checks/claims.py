"""Whether what the server said of its replies agrees with what it sent."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from reports import findings
from reports.findings import Tolerated
from reports.metrics import formulas
from reports.metrics.unseen_tokens import find_unseen
from reports.store.records import UNKNOWN, Check, Finding, Floats, Records, Trial

COUNT_TOLERANCE = 1.15
MOST_DISPUTED_SHARE = 0.02  # of the trial's output tokens
USUAL_BUNDLE = 6  # the most tokens that an event is believed to hold on average, where nothing else tells
CALL_MARKUP_TOKENS = 32  # around a tool call, which a parser takes out
FENCE_TOKENS = 12  # likewise for a code fence around JSON, which llama.cpp's grammar allows
_BUNDLING = re.compile(r"specul|draft|stream.interval|tokens.per.event", re.IGNORECASE)


def check_claims(trial: Trial, records: Records) -> Iterator[Finding | Tolerated]:
    yield from check_models([trial])
    yield from _check_usage(trial, records)
    yield from _check_arrival(trial, records)


def check_models(trials: Iterable[Trial]) -> Iterator[Finding]:
    """A reply from an adapter may name the adapter or its base."""
    named = (name for trial in trials for name in trial.models if name not in trial.asked_models)
    if len(names := list(dict.fromkeys(named))) > 1:
        listed = ", ".join(map(repr, names[:3]))
        yield findings.MODEL_CHANGED.finding(f"The server's replies named {len(names)} models: {listed}.")


def _check_usage(trial: Trial, records: Records) -> Iterator[Finding | Tolerated]:
    rows = formulas.counted(records) & ~records.estimated & (records.output_tokens != UNKNOWN)
    hidden, events = formulas.hidden_tokens(records), records.event_count
    claimed, has_text = records.output_tokens - hidden, records.text_bytes != UNKNOWN
    tokenized = records.text_tokens != UNKNOWN
    # Each word is at least a token, and so is each event, unless a gateway has cut tokens up.
    least = np.maximum(records.text_words, np.where(tokenized, np.minimum(events, records.text_tokens), events))
    most = np.maximum(events, np.where(tokenized, records.text_tokens, records.text_bytes))
    most = np.where(has_text, most, np.inf if _may_bundle(trial) else USUAL_BUNDLE * events).astype(np.float64)
    has_call = np.isin(records.tool_call, (Check.VALID, Check.INVALID)) | records.opens_with_call
    most[has_call] = np.maximum(most, records.text_bytes)[has_call] + CALL_MARKUP_TOKENS
    most[~has_call & (records.json_reply != UNKNOWN)] += FENCE_TOKENS
    if len(doubted := np.flatnonzero(rows & (claimed > _with_slack(most)))):
        most[doubted] *= 1 + _silent_steps(records, doubted.tolist()) / np.maximum(events[doubted], 1)
    too_many = rows & (claimed > _with_slack(most))
    too_few = rows & (least > _with_slack(records.output_tokens.astype(np.float64)))
    if (unproven := too_many & ~has_text).any():  # a stream interval and a false count look alike
        if (claimed - most)[unproven].sum() > MOST_DISPUTED_SHARE * claimed[rows].sum():
            yield findings.USAGE_UNVERIFIED.finding(
                f"The server reported on average {records.output_tokens[unproven].mean():.6g} tokens for "
                f"{events[unproven].mean():.3g} events. This run stored no text that could bear that out."
            )
        too_many &= has_text
    if not (wrong := too_many | too_few).any():
        return
    sent = f"{events[wrong].mean():.3g} events"
    if has_text[wrong].all():
        sent += f" with {records.text_bytes[wrong].mean():.0f} bytes of text"
    finding = findings.USAGE_DISAGREES.finding(
        f"{wrong.sum()} of {rows.sum()} replies cannot have had the tokens that the server reported: on average "
        f"{records.output_tokens[wrong].mean():.6g} tokens for {sent}."
    )
    disputed = (claimed - most)[too_many].sum() + (least - records.output_tokens)[too_few].sum()
    yield finding if disputed > MOST_DISPUTED_SHARE * claimed[rows].sum() else Tolerated(finding)


def _with_slack(tokens: Floats) -> Floats:
    return COUNT_TOLERANCE * tokens + formulas.MARKUP_TOKENS


def _may_bundle(trial: Trial) -> bool:
    """Whether anything but the text suggests many tokens in an event. The engines that we know count truly."""
    server = trial.server
    settings = [
        key for key, value in (server.effective_settings | trial.cell.settings).items() if value not in (None, 0, 1)
    ]
    told = _BUNDLING.search(f"{settings} {server.command}") or "draft_tokens" in trial.series
    return bool(told) or trial.cell.engine not in ("url", "command")


def _silent_steps(records: Records, rows: list[int]) -> Floats:
    """How many decoding steps fit in each row's pauses. Some engines send no event for a token without text."""
    every_gap = formulas.itl(records)
    usual = formulas.median(every_gap[every_gap > formulas.LONGEST_FLUSH_GAP_S])
    steps = np.zeros(len(rows))
    for place, row in enumerate(rows):
        gaps = np.diff(records.events[records.event_start[row] :][: records.event_count[row]])
        gaps = gaps[gaps > formulas.LONGEST_FLUSH_GAP_S]
        pace = formulas.percentile(np.sort(gaps), 25) if len(gaps) > 2 else min(usual, gaps.min(initial=np.inf))
        steps[place] = 1.25 * (gaps[gaps > 1.5 * pace] / pace - 1).sum()  # decoding may have sped up meanwhile
    return steps


def _check_arrival(trial: Trial, records: Records) -> Iterator[Finding]:
    unseen, replies = find_unseen(records, trial.client), formulas.counted(records).sum()
    names = [metric.upper() for metric in unseen.withheld]
    effect = "TPOT counts only tokens that were seen arriving."
    if names:
        effect = f"These figures are null, and meet no SLO: {', '.join(names)}."
    by_parser = unseen.held_markup | (unseen.buffered & (records.tool_call != UNKNOWN))
    if by_parser.any() and not (unseen.buffered & ~by_parser).any():
        yield findings.BUFFERED_STREAM.finding(
            f"A parser held back all or the start of {by_parser.sum()} of {replies} replies. {effect}",
            "Judge tool calls and JSON by their end-to-end time.",
        )
    elif unseen.buffered.any():
        yield findings.BUFFERED_STREAM.finding(
            f"{unseen.buffered.sum()} of {replies} replies came at once or in large bursts, not as they were "
            f"generated. {effect}"
        )
    if unseen.hidden.any():
        reasoning, output = records.reasoning_tokens[unseen.hidden], records.output_tokens[unseen.hidden]
        yield findings.HIDDEN_TOKENS.finding(
            f"{unseen.hidden.sum()} of {replies} replies had reasoning tokens that were not streamed: on average "
            f"{reasoning.mean():.6g} of {output.mean():.6g}. {effect}"
        )
