import pytest

from reports.analysis.cells import analyse
from reports.analysis.comparability import comparable
from reports.analysis.ranking.confounders import doubt
from reports.regression.compare import compare
from reports.regression.nightly.gate import judge_night
from reports.results import Validity
from reports.store.records import UNKNOWN, Check


def replies(make, valid, invalid=0, uncounted=0, **changes):
    checks = [Check.VALID] * valid + [Check.INVALID] * invalid + [Check.NOT_COUNTED] * uncounted
    return [make.row(at, asked_output=256, tool_call=check, **changes) for at, check in enumerate(checks)]


def cells(make, **rows):
    return analyse(make.folder([(make.trial(label), each) for label, each in rows.items()])).cells


def codes(cell):
    return {finding.code for finding in (*cell.problems, *cell.warnings)} - {"few_samples"}


def test_replies_that_end_by_themselves_are_counted_and_have_no_wrong_length(make):
    cell = make.cell(replies(make, 6, 2, 3), invalid_replies={"the arguments are not JSON": 2})
    assert (cell.metrics.tool_calls, cell.metrics.json_replies) == (Validity(n=8, valid=6), None)
    assert (cell.metrics.valid_share, cell.valid, codes(cell)) == (0.75, True, {"invalid_replies"})
    assert make.cell(replies(make, 0, 0, 3)).metrics.tool_calls == Validity(n=0, valid=0)
    assert make.cell(make.steady()).metrics.valid_share is None


def test_a_lone_engine_that_never_calls_a_tool_gets_a_warning(make):
    assert codes(make.cell(replies(make, 0, 0, 20))) == {"no_tool_calls"}
    assert not codes(make.cell(replies(make, 1, 0, 19)))


@pytest.mark.parametrize(("counts", "stands_out"), [((10, 10), True), ((0, 0, 20), True), ((17, 3), False)])
def test_an_engine_with_far_fewer_valid_replies_is_named_and_not_ranked(make, counts, stands_out):
    good, other = cells(make, good=replies(make, 20), other=replies(make, *counts))
    assert ("fewer_valid_replies" in codes(other)) == stands_out != comparable(good, other) and not codes(good)
    assert not stands_out or other.warnings[0].message.startswith(f"other gave a valid tool call in {counts[0]} of 20")


def test_lengths_may_differ_by_a_tenth_and_a_lead_must_exceed_the_difference(make):
    short, near, far = cells(make, **{f"n{n}": replies(make, 5, tokens=n) for n in (50, 54, 70)})
    assert comparable(short, near) and not comparable(short, far) and "unequal_work" in codes(far)
    assert "lengths of their replies" in doubt(short, near, "e2e_ms.p50", 1.07)
    assert doubt(short, near, "e2e_ms.p50", 1.09) is None


def test_engines_may_word_the_tools_differently_but_not_drop_them(make):
    rows = {f"n{n}": replies(make, 5, input_tokens=n, asked_input=UNKNOWN) for n in (645, 662, 60)}
    without, plain, wordy = sorted(cells(make, **rows), key=lambda cell: cell.tokens.input)
    assert comparable(plain, wordy) and not comparable(plain, without)
    assert "lengths of their prompts" in doubt(plain, wordy, "e2e_ms.p50", 1.02)
    assert doubt(plain, wordy, "e2e_ms.p50", 1.03) is None


def test_markup_that_a_parser_held_back_is_no_false_count_and_gives_no_tpot(make):
    text = {"text_bytes": 20, "text_words": 2, "text_tokens": 9, "output_tokens": 35, "opens_with_call": True}
    cell = make.cell(replies(make, 5, tokens=8, **text))
    assert (cell.valid, codes(cell), cell.metrics.tpot_ms.p50) == (True, {"buffered_stream"}, None)
    assert cell.metrics.e2e_ms.p50 == pytest.approx(170)


@pytest.mark.parametrize(("claimed", "found"), [(13, set()), (20, {"buffered_stream"}), (40, {"usage_disagrees"})])
def test_a_fence_that_a_parser_took_off_json_is_no_false_count_and_gives_no_tpot(make, claimed, found):
    """llama.cpp b9222 counted 20 tokens for such a reply."""
    reply = {"text_bytes": 14, "text_words": 4, "text_tokens": 10, "output_tokens": claimed, "json_reply": Check.VALID}
    cell = make.cell([make.row(sent, tokens=12, asked_output=40, **reply) for sent in range(5)])
    assert found <= codes(cell) and cell.valid == (claimed < 40)
    assert (cell.metrics.tpot_ms.p50 is None) == bool(found)


def test_a_closed_loop_caps_an_agents_sessions_and_not_their_parallel_calls(make):
    load = {"rate_type": "concurrency", "concurrency": 1, "unit": "sessions"}
    assert make.cell([make.row(at, session=at) for at in (0, 0, 1, 1)], **load).valid
    assert "inconsistent_records" in codes(make.cell([make.row(0, session=n) for n in (0, 0, 1, 1)], **load))


def test_a_release_with_far_fewer_valid_replies_fails_both_gates(make):
    base, new = (make.results([(make.trial("a"), replies(make, *counts))]) for counts in ((20, 0), (10, 10)))
    (failure,) = compare(base, new).checked("failed")
    assert "valid tool call in 10 of 20 replies, and the base in 20 of 20" in failure
    assert not compare(new, base).failed
    nights = [judge_night([], base, 0.05)[0]]
    for _ in range(2):
        night, comparison = judge_night(nights, new, 0.05)
        assert comparison.checked("failed") == [failure]
        nights.append(night)


def test_a_replay_of_whole_sessions_has_a_throughput(make):
    rows = [make.row(at, session=session) for session in (0, 1) for at in (0, 4, 9.81)]
    cell = make.cell(rows, rate_type="replay", concurrency=None, unit="sessions")
    assert cell.metrics.output_tokens_per_s == pytest.approx(6) and "short_window" not in codes(cell)
