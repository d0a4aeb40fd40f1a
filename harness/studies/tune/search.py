"""Chooses the next setting to try, and at the end the best one. It sees only indices and scores.

A dozen noisy starts cannot cover a grid, so every start must inform every axis. The model is a Gaussian process over
the axes' effects and their interactions. So few results cannot settle how much each axis matters, how noisy a start is,
or how good the makers' advice is: the model is averaged over many guesses at those, each weighted by how well it
explains the results.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

Point = tuple[int, ...]  # for each axis, the index of its value; 0 is the default
Floats = NDArray[np.float64]

GUESSES = 64
MOST_CANDIDATES = 1024
# Scores are logarithms, so these are shares. Each is the median of a wide prior.
USUAL_EFFECT = 0.07
USUAL_NOISE = 0.045
TRUST = (1.0, 2.0)  # mean and deviation of what an axis's length away from the advice costs, in that axis's effects
BOLDNESS = 0.6  # the share of its uncertainty that counts for a setting: few starts are left to follow up a long shot
DEEPEST_LOSS = 0.35  # how much further behind a setting is matters little, and would swamp the small effects


class Grid(NamedTuple):
    ranks: tuple[tuple[float | None, ...], ...]  # each value's place in its axis's order; None if it has none
    advice: Point | None = None
    layout_axes: tuple[int, ...] = ()
    misfits: frozenset[Point] = frozenset()  # the combinations of those axes' values that cannot run

    def allows(self, point: Point) -> bool:
        return tuple(point[axis] for axis in self.layout_axes) not in self.misfits

    @property
    def defaults(self) -> Point:
        return (0,) * len(self.ranks)

    @property
    def size(self) -> int:
        others = math.prod(len(ranks) for axis, ranks in enumerate(self.ranks) if axis not in self.layout_axes)
        return math.prod(map(len, self.ranks)) - others * len(self.misfits)


class Result(NamedTuple):
    point: Point
    score: float | None  # the log of its figure, signed so that more is better; None without a figure
    may_win: bool


class Guesses(NamedTuple):
    """The priors that the model is averaged over. Each array has a row for each guess."""

    noise: Floats
    variance: Floats
    factors: list[Floats]  # for each axis, a matrix over its values; with `variance`, their product is the covariance
    means: list[Floats]  # for each axis, what each value adds to the expected score


def next_point(grid: Grid, results: Sequence[Result], seed: int) -> Point | None:
    """The defaults, then the makers' advice, then the greatest expected improvement. None once all have been tried."""
    tried = {each.point for each in results}
    for point in (grid.defaults, grid.advice):
        if point is not None and point not in tried:
            return point
    random = np.random.default_rng([seed, len(results)])
    if not (untried := [p for p in _candidates(grid, results, random) if p not in tried and grid.allows(p)]):
        return None
    promise = _chance_to_count(grid, results, untried)
    if winners := [each.point for each in results if each.may_win]:
        weights, means, deviations = _posterior(grid, results, [*winners, *untried])
        lead = means[:, len(winners) :] - means[:, : len(winners)].max(axis=1, keepdims=True)
        promise *= weights @ _expected_excess(lead, BOLDNESS * deviations[:, len(winners) :])
    elif any(each.score is not None for each in results):  # all missed the SLO, so head for where they came closest
        weights, means, deviations = _posterior(grid, results, untried)
        promise *= np.exp(weights @ (means + deviations))
    return untried[int(np.argmax(promise * random.uniform(0.999, 1, len(untried))))]


def best_point(grid: Grid, results: Sequence[Result]) -> Point | None:
    """Of those that may win, the best by the model, which discounts a lucky start. None if none may."""
    if not (winners := [each.point for each in results if each.may_win]):
        return None
    weights, means, _ = _posterior(grid, results, winners)
    return winners[int(np.argmax(weights @ means))]


def _candidates(grid: Grid, results: Sequence[Result], random: np.random.Generator) -> list[Point]:
    """A small grid whole. Of a large one, a sample and the neighbours of the leader."""
    sizes = [len(axis) for axis in grid.ranks]
    if grid.size <= MOST_CANDIDATES:
        return list(itertools.product(*map(range, sizes)))
    best = best_point(grid, results) or grid.defaults
    near = [(*best[:axis], value, *best[axis + 1 :]) for axis, size in enumerate(sizes) for value in range(size)]
    return list(
        dict.fromkeys([*near, *map(tuple, random.integers(sizes, size=(MOST_CANDIDATES, len(sizes))).tolist())])
    )


def _posterior(grid: Grid, results: Sequence[Result], points: Sequence[Point]) -> tuple[Floats, Floats, Floats]:
    """Each guess's weight, and under it the mean and the deviation of the score at each of `points`."""
    known = np.array([each.point for each in results if each.score is not None], dtype=np.int64)
    scores = np.array([each.score for each in results if each.score is not None])
    scores = -DEEPEST_LOSS * np.arcsinh((scores.max() - scores) / DEEPEST_LOSS)

    noise, variance, factors, means = _guesses(grid)
    every = np.concatenate([known, np.array(points, dtype=np.int64)])
    expected = np.sum([mean[:, every[:, axis]] for axis, mean in enumerate(means)], axis=0)
    shared, own = variance[:, None, None], variance[:, None]
    for axis, factor in enumerate(factors):
        shared = shared * factor[:, known[:, axis]].take(every[:, axis], axis=2)
        own = own * factor[:, every[:, axis], every[:, axis]]

    count = len(known)
    root = np.linalg.cholesky(shared[:, :, :count] + noise[:, None, None] ** 2 * np.eye(count))
    whiten = np.linalg.inv(root)
    surprises = scores - expected[:, :count]
    surprises -= surprises.mean(axis=1, keepdims=True)
    residuals, across = (whiten @ surprises[:, :, None])[:, :, 0], whiten @ shared[:, :, count:]
    fit = -(residuals**2).sum(axis=1) / 2 - np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
    weights = np.exp(fit - fit.max())
    variances = np.maximum(own[:, count:] - (across**2).sum(axis=1), 1e-12)
    return weights / weights.sum(), expected[:, count:] + (residuals[:, None] @ across)[:, 0], np.sqrt(variances)


@functools.lru_cache(maxsize=4)
def _guesses(grid: Grid) -> Guesses:
    random = np.random.default_rng(0)
    noise = USUAL_NOISE * random.lognormal(0, 0.4, GUESSES)
    scale = random.lognormal(math.log(0.6), 0.6, (GUESSES, 1, 1))  # the larger, the less the axes interact
    factors, losses = [], []
    for ranks, advised in zip(grid.ranks, grid.advice or grid.defaults, strict=True):
        likeness = _likeness(ranks, reach=random.uniform(0.25, 0.85, (GUESSES, 1, 1)))
        effect = USUAL_EFFECT * random.lognormal(0, 0.8, (GUESSES, 1, 1))
        factors.append(1 + (effect / scale) ** 2 * _centred(likeness))
        away = np.nan_to_num(_distances(ranks)[advised], nan=0.5) * (np.arange(len(ranks)) != advised)
        losses.append(effect[:, 0] * (away - away.mean()))
    trust = random.normal(*TRUST, (GUESSES, 1))
    return Guesses(noise, scale.ravel() ** 2, factors, [-trust * loss for loss in losses])


def _distances(ranks: Sequence[float | None]) -> Floats:
    """Between each two values of an axis, as a share of its length. NaN for a value that has no place in its order."""
    places = np.array(ranks, dtype=np.float64)
    return np.abs(places[:, None] - places) / max(len(ranks) - 1, 1)


def _likeness(ranks: Sequence[float | None], reach: Floats) -> Floats:
    """How alike each two values of an axis are expected to do. `reach` is a share of the axis's length."""
    likeness = np.nan_to_num(np.exp(-((_distances(ranks) / reach) ** 2) / 2))
    return np.where(np.eye(len(ranks), dtype=bool), 1.0, 0.9 * likeness)


def _centred(likeness: Floats) -> Floats:
    """The covariance of the values' differences from their mean, scaled to a variance of 1."""
    centred = likeness - likeness.mean(axis=1, keepdims=True)
    centred -= centred.mean(axis=2, keepdims=True)
    variance = np.diagonal(centred, axis1=1, axis2=2).mean(axis=1)
    scaled: Floats = centred / np.maximum(variance, 1e-12)[:, None, None]  # an axis may have a single value
    return scaled


def _expected_excess(mean: Floats, deviation: Floats) -> Floats:
    z = mean / deviation
    excess: Floats = mean * ndtr(z) + deviation * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return excess


def _chance_to_count(grid: Grid, results: Sequence[Result], points: Sequence[Point]) -> Floats:
    """The chance that each point would start, be valid and meet the SLO.

    A failure is blamed on one value or a pair of values, of those that no sound setting had. On an ordered axis, the
    blame may extend to the values beyond it, as seen from a sound one.
    """
    candidates = np.array(points, dtype=np.int64)
    sound = np.array([each.point for each in results if each.may_win], dtype=np.int64).reshape(-1, len(grid.ranks))
    chance = np.ones(len(points))
    for failed in (each.point for each in results if not each.may_win):
        suspects = []  # an axis, and which of its values would fail too
        for axis, ranks in enumerate(grid.ranks):
            places = np.array(ranks, dtype=np.float64)
            same, place = np.arange(len(ranks)) == failed[axis], places[failed[axis]]
            suspects += [(axis, same | (places > place)), (axis, same | (places < place))]
        blame, total = np.zeros(len(points)), 0.01  # or it was none of these, but bad luck
        for cause in itertools.chain(itertools.combinations(suspects, 1), itertools.combinations(suspects, 2)):
            if not np.all([values[sound[:, axis]] for axis, values in cause], axis=0).any():
                weight = 1 if len(cause) == 1 else 1 / len(suspects)
                blame += weight * np.all([values[candidates[:, axis]] for axis, values in cause], axis=0)
                total += weight
        chance *= 1 - blame / total
    return chance
