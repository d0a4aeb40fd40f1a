"""The decisions of a bisection, on made-up starts."""

import itertools
import random

import pytest

from harness.studies.bisect.history import History
from harness.studies.bisect.search import Next, Rules, decide
from harness.studies.bisect.turns import Result


def line(count):
    return History("0", str(count), {str(n): [str(n - 1)] for n in range(1, count + 1)})


def bisect(history, measure):
    """`measure` gives a start's cost, its costs, or how it fails."""
    results = []
    while isinstance(action := decide(history, results, Rules()).action, Next):
        found = measure(action.start)
        costs = found if isinstance(found, dict) else {"speed": found}
        results.append(Result(action.start, {}, found) if isinstance(found, str) else Result(action.start, costs))
        assert len(results) < 2000
    return action, [result.start for result in results]


def step_at(culprit, **others):
    return lambda start: others.get(f"c{start.revision}", 0.1 * (int(start.revision) >= culprit))


@pytest.mark.parametrize("culprit", range(1, 8))
def test_the_culprit_is_named_once_it_is_confirmed_against_its_parent(culprit):
    verdict, starts = bisect(line(7), step_at(culprit))
    assert (verdict.outcome, verdict.candidates) == ("found", [str(culprit)])
    assert (verdict.pair.stage, verdict.pair.base) == ("confirmation", str(culprit - 1))
    assert [start.revision for start in starts[:6]] == ["7", "0", "0", "7", "7", "0"]
    assert len(set(starts)) == len(starts)


def test_noise_seldom_misleads_it():
    for seed in range(12):
        draw = random.Random(seed)
        slow = step_at(culprit := draw.randint(1, 64))
        verdict, _ = bisect(line(64), lambda start, slow=slow, draw=draw: slow(start) + draw.gauss(0, 0.03))
        assert verdict.candidates == [str(culprit)]
        assert not bisect(line(64), lambda start, draw=draw: draw.gauss(0, 0.03))[0].candidates


@pytest.mark.parametrize("loss", [0, 0.03, -0.5])
def test_ends_that_are_alike_or_better_blame_nobody(loss):
    verdict, starts = bisect(line(8), step_at(9, c8=loss))
    assert (verdict.outcome, verdict.candidates, len(starts)) == ("no_difference", (), 6)


def test_ends_too_noisy_to_tell_are_not_called_alike():
    costs = itertools.cycle([0.5, 0, 0, -0.5])
    assert bisect(line(8), lambda start: next(costs))[0].outcome == "undecided"


def test_a_loss_in_one_figure_is_not_averaged_away():
    verdict, _ = bisect(line(8), lambda start: {"a": 0, "b": step_at(3)(start), "c": -step_at(6)(start)})
    assert (verdict.candidates, verdict.symptom.figure) == (["3"], "b")


def test_a_step_that_went_wrong_is_caught_by_the_confirmation_and_measured_again():
    def measure(start):
        unlucky = start.revision == "4" and start.pair.stage == "search" and start.turn < 2
        return 0.1 if unlucky else step_at(7)(start)

    assert bisect(line(8), measure)[0].candidates == ["7"]


def test_a_gradual_loss_names_nobody():
    verdict, _ = bisect(line(32), lambda start: int(start.revision) * 0.005)
    assert verdict.outcome == "not_confirmed" and "16" in verdict.candidates


@pytest.mark.parametrize("failure", ["did_not_build", "did_not_start", "invalid"])
def test_revisions_that_fail_are_skipped_and_remain_candidates_beside_the_culprit(failure):
    assert bisect(line(8), step_at(7, c4=failure))[0].candidates == ["7"]
    verdict, _ = bisect(line(8), step_at(5, c4=failure, c5=failure))
    assert (verdict.outcome, verdict.candidates) == ("untestable", ["4", "5", "6"])


def test_a_figure_that_a_start_withholds_is_measured_again():
    verdict, _ = bisect(line(8), lambda start: {"a": 0} | ({"b": step_at(4)(start)} if start.turn else {}))
    assert verdict.candidates == ["4"]


def test_one_failed_start_is_only_bad_luck():
    verdict, _ = bisect(line(8), lambda start: "did_not_start" if start.turn == 0 else step_at(4)(start))
    assert verdict.candidates == ["4"]


@pytest.mark.parametrize("failure", ["did_not_build", "did_not_start", "invalid", "different_answers"])
def test_a_bad_end_that_fails_leads_to_the_commit_that_broke_it(failure):
    other = "invalid" if failure != "invalid" else "did_not_start"
    verdict, _ = bisect(line(8), step_at(2, c4=other, c7=failure, c8=failure))
    assert (verdict.candidates, verdict.symptom.failure) == (["7"], failure)


@pytest.mark.parametrize("sound_starts", [0, 6, 9, 15])
def test_a_machine_that_stops_working_blames_no_commit(sound_starts):
    count = itertools.count()
    verdict, _ = bisect(line(4), lambda start: step_at(2)(start) if next(count) < sound_starts else "did_not_start")
    assert verdict.outcome != "found"


# "old" comes before the good end "g". The branch x1, x2, x3 forks from it, and "m" merges that.
MERGED = History("g", "b", {"a": ["g"], "x1": ["old"], "x2": ["x1"], "x3": ["x2"], "m": ["a", "x3"], "b": ["m"]})


@pytest.mark.parametrize(
    ("slow", "broken", "candidates"),
    [("a m b", "", ["a"]), ("x2 x3 m b", "", ["x2"]), ("m b", "", ["m"]), ("m b", "x3", ["x1", "x2", "x3", "m"])],
)
def test_a_merged_branch_is_searched_against_its_own_fork(slow, broken, candidates):
    def measure(start):
        before_a_speed_up = start.revision in ("old", "x1", "x2", "x3")
        cost = 0.3 * before_a_speed_up + 0.1 * (start.revision in slow.split())
        return "did_not_build" if start.revision == broken else cost

    assert bisect(MERGED, measure)[0].candidates == candidates


def test_a_good_end_that_was_merged_as_the_second_parent():
    history = History("g", "m", {"x": ["old"], "m": ["x", "g"]})
    assert bisect(history, lambda start: 0.1 * (start.revision in ("x", "m")))[0].candidates == ["x"]
