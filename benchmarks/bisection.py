"""How often `harness bisect` names the right commit or blames a wrong one, and how many starts it takes.

    python benchmarks/bisection.py [SEARCHES]

The decisions are the product's own. Only the starts are simulated. Exits 1 if it misses a target.
"""

import math
import random
import sys
from dataclasses import dataclass
from statistics import mean, quantiles

from harness.studies.bisect.history import History
from harness.studies.bisect.search import Next, Rules, decide
from harness.studies.bisect.turns import Result


@dataclass(frozen=True)
class Case:
    name: str
    step: float = 0.10  # by how much the culprit slows the engine
    noise: float = 0.03  # the standard deviation between starts
    commits: int = 64
    drift: float = 0.0  # of the machine's speed from one start to the next, as a random walk
    outliers: float = 0.0  # the share of starts that a busy machine slows by 30%
    broken: float = 0.0  # the share of commits that do not build
    figures: int = 1  # the step is in one of them
    least_right: float = 0.0
    most_wrong: float = 0.01


CASES = (
    Case("10% step, 3% noise", least_right=0.95),
    Case("No step", step=0),
    Case("No step, in 12 figures", step=0, figures=12),
    Case("Step in 1 of 12 figures", figures=12),
    Case("1% noise", noise=0.01),
    Case("6% noise", noise=0.06),
    Case("30% step", step=0.3),
    Case("1,024 commits", commits=1024),
    Case("Drift of 2% a start", drift=0.02),
    Case("1 start in 20 is 30% slow", outliers=0.05),
    Case("1 commit in 10 does not build", broken=0.1),
)


def simulate(case: Case, seed: int) -> tuple[str, int, bool]:
    """The outcome, the number of starts, and whether the interval of a rightly named commit holds the true step."""
    draw = random.Random(f"{case.name} {seed}")
    history = History("0", str(case.commits), {str(n): [str(n - 1)] for n in range(1, case.commits + 1)})
    culprit, step = draw.randint(1, case.commits), math.log1p(case.step)
    broken = {n for n in range(1, case.commits) if draw.random() < case.broken}
    results: list[Result] = []
    machine = 0.0
    while isinstance(action := (decision := decide(history, results, Rules())).action, Next):
        commit = int(action.start.revision)
        machine += draw.gauss(0, case.drift)
        shared = machine + math.log(1.3) * (draw.random() < case.outliers)
        costs = {str(figure): shared + draw.gauss(0, case.noise) for figure in range(case.figures)}
        costs["0"] += step * (commit >= culprit)
        results.append(Result(action.start, {}, "did_not_build") if commit in broken else Result(action.start, costs))
    if action.outcome != "found":
        return "several" if action.candidates else "nobody", len(results), False
    low, high = decision.turns[action.pair].loss(action.symptom.figure).bounds()
    right = case.step and action.candidates == [str(culprit)]
    return "right" if right else "wrong", len(results), bool(right) and low <= step <= high


def main() -> None:
    searches, missed = int(sys.argv[1]) if sys.argv[1:] else 500, False
    print("| Case | Right | Wrong | Several remain | Nobody blamed | Starts: mean | 95th percentile | Interval holds |")
    print("|---|---|---|---|---|---|---|---|")
    for case in CASES:
        outcomes, starts, held = zip(*(simulate(case, seed) for seed in range(searches)), strict=True)
        shares = {name: outcomes.count(name) / searches for name in ("right", "wrong", "several", "nobody")}
        holds = f"{sum(held) / outcomes.count('right'):.0%}" if shares["right"] else ""
        cells = [*(f"{share:.1%}" for share in shares.values()), f"{mean(starts):.0f}"]
        print(f"| {case.name} | {' | '.join(cells)} | {quantiles(starts, n=20)[-1]:.0f} | {holds} |", flush=True)
        missed |= shares["right"] < case.least_right or shares["wrong"] > case.most_wrong
    sys.exit(missed)


if __name__ == "__main__":
    main()
