"""Whether prompts and replies had the lengths that were asked for."""

from collections.abc import Iterator

import numpy as np

from reports import findings
from reports.findings import Tolerated
from reports.metrics import formulas
from reports.store.records import UNKNOWN, Finding, Ints, Records, Trial

MAX_WRONG_LENGTH_SHARE = 0.01
FEWEST_IMAGE_TOKENS = 4
ESTIMATE_TOLERANCE = 0.25  # generated text does not tokenize back to the tokens that it came from


def check_lengths(trial: Trial, records: Records) -> Iterator[Finding | Tolerated]:
    if (records.estimated & formulas.counted(records)).any():
        message = "The server sent no usage, so token counts are estimates from the text."
        if trial.cell.task:
            yield findings.ESTIMATED_TOKENS.finding("The server sent no usage.", "Go by inputs/s, which is exact.")
        else:
            yield findings.ESTIMATED_TOKENS.finding(message)
    pictured = formulas.counted(records) & (records.images > 0) & (records.input_tokens != UNKNOWN)
    pictured &= records.likely_input != UNKNOWN
    if pictured.any() and (records.input_tokens - records.likely_input)[pictured].mean() < FEWEST_IMAGE_TOKENS:
        yield findings.IMAGES_UNCOUNTED.finding("The server counted hardly more input tokens than the text alone has.")
    output, asked_output, remedy = records.output_tokens, records.asked_output, None
    answer = output - np.maximum(records.reasoning_tokens, 0)  # some servers hold only this part to the limit
    output = np.where(output > asked_output, np.maximum(answer, asked_output), output)
    if trial.natural_lengths:
        yield _natural_lengths(records, output)
    if trial.natural_lengths or not trial.cell.ignore_eos:
        remedy = "The engine must honour max_tokens; check its version."
    may_end = records.free_length | (trial.natural_lengths or not trial.cell.ignore_eos)
    asked_output = np.where(may_end, np.minimum(asked_output, output), asked_output)
    yield from _wrong_length(records, "output", output, asked_output, 0, remedy)
    # Text may gain or lose a token where it meets a template.
    slack = 0 if trial.server.form == "ids" else np.maximum(1, records.asked_input // 100)
    yield from _wrong_length(records, "input", records.input_tokens, records.asked_input, slack)


def _natural_lengths(records: Records, output: Ints) -> Finding:
    rows = formulas.counted(records) & (output != UNKNOWN)
    asked, effect = records.asked_output, "replies may end early"
    if short := (rows & (output < asked)).sum():
        effect = (
            f"{short} of {rows.sum()} replies ended early, and the figures are for {output[rows].mean():.6g} "
            f"tokens on average, not {asked[rows].mean():.6g}"
        )
    return findings.IGNORE_EOS_REJECTED.finding(f"This server or API cannot force a reply's length, so {effect}.")


def _wrong_length(
    records: Records, side: str, got: Ints, asked: Ints, slack: Ints | int, remedy: str | None = None
) -> Iterator[Finding | Tolerated]:
    known = formulas.counted(records) & (asked != UNKNOWN) & (got != UNKNOWN)
    wrong = known & ~records.estimated & (np.abs(got - asked) > slack)
    guessed = known & records.estimated
    if abs((got - asked)[guessed].sum()) > (ESTIMATE_TOLERANCE * asked[guessed] + 1).sum():
        wrong |= guessed
    if wrong.any():
        message = (
            f"{wrong.sum()} of {known.sum()} requests had an {side} length other than asked: on average "
            f"{got[wrong].mean():.6g} tokens for {asked[wrong].mean():.6g}."
        )
        kind = findings.WRONG_INPUT_LENGTH if side == "input" else findings.WRONG_OUTPUT_LENGTH
        finding = kind.finding(message, remedy)
        yield finding if wrong.sum() > MAX_WRONG_LENGTH_SHARE * known.sum() else Tolerated(finding)
