import itertools
import math
import random

from harness.studies.tune.search import Grid, Result, best_point, next_point

ORDERED = (0, 1, 2, 3)


def search(grid, score, budget):
    results = []
    while len(results) < budget and (point := next_point(grid, results, seed=1)) is not None:
        results.append(Result(point, value := score(point), value is not None))
    return results


def test_the_defaults_come_first_and_the_advice_second_and_nothing_twice():
    results = search(Grid(((1, 0, 2), (None, None), (None,)), advice=(2, 1, 0)), lambda point: 0.0, budget=12)
    assert [each.point for each in results[:2]] == [(0, 0, 0), (2, 1, 0)]
    assert sorted(each.point for each in results) == list(itertools.product(range(3), range(2), [0]))


def test_it_finds_a_peak_away_from_the_advice_and_steers_clear_of_failures():
    def score(point):
        return None if point[0] == 3 else 0.1 * point[0] - 0.1 * abs(point[1] - 2) + 0.1 * point[2]

    grid = Grid((ORDERED,) * 4, advice=(3, 0, 0, 3))
    results = search(grid, score, budget=12)
    assert best_point(grid, results)[:3] == (2, 2, 3)
    assert sum(each.score is None for each in results) <= 3


def test_a_setting_that_may_not_win_does_not_however_fast_it_is():
    grid = Grid((ORDERED,))
    assert best_point(grid, [Result((0,), 0.0, True), Result((1,), 1.0, False)]) == (0,)
    assert best_point(grid, [Result((0,), 0.0, False), Result((1,), None, False)]) is None


def test_it_goes_on_where_nothing_starts_or_meets_the_slo():
    grid = Grid((ORDERED,) * 2)
    assert len({each.point for each in search(grid, lambda point: None, budget=6)}) == 6
    missed = [Result((0, 0), 0.0, False), Result((1, 0), 0.3, False)]
    assert next_point(grid, missed, seed=1)[0] > 1


def test_a_lucky_start_among_poor_neighbours_does_not_win():
    noise = random.Random(0)
    points = itertools.product(range(4), repeat=2)
    results = [Result(point, 0.05 * point[0] + noise.gauss(0, 0.05), True) for point in points]
    results[5] = Result((1, 1), max(each.score for each in results) + 0.001, True)
    assert best_point(Grid((ORDERED,) * 2), results)[0] == 3


def test_a_huge_grid_is_sampled():
    grid = Grid((tuple(range(64)),) * 16)
    assert grid.size > 10**28 and len(search(grid, lambda point: math.log1p(point[0]), budget=3)) == 3


def test_the_advice_wins_a_tie_but_not_against_a_plainly_better_start():
    grid = Grid(((1, 0, 2, 3), (None, None)), advice=(3, 1))
    assert best_point(grid, [Result((0, 0), 0.0, True), Result((3, 1), 0.0, True)]) == (3, 1)
    assert best_point(grid, [Result((0, 0), 0.0, True), Result((3, 1), -0.1, True)]) == (0, 0)
