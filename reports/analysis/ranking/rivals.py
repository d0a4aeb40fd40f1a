"""Who is held against whom. An engine may have several rows, such as its defaults and its tuned setting, and they
are not each other's rivals while there is another engine.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from reports.grouping import group_by
from reports.results import Certainty

SUFFIX = "-tuned"
RUN_ID = r" \(\d{8}-\d{6}-(\w+)\)"
CONFIDENCE = 0.95


class Match(NamedTuple):
    """Rows are given by their places in a ranking."""

    leader: int
    rivals: list[list[int]]  # the rows of each other engine; engines and rows both go best first
    confidence: float  # at which the leader is to be held against them

    @property
    def others(self) -> list[int]:
        return sorted(row for rows in self.rivals for row in rows)


def match(labels: Sequence[str], verdict: Callable[[int, int, float], Certainty | None]) -> Match:
    """From two or more rows, best first. `verdict` is that of one row's margin over another, at a confidence.

    The leading engine had a chance to be lucky with each of its rows, so they share the error rate. Its defaults stand
    for it if they lead too, and its fastest row cannot be told from them.
    """
    own, *rivals = sides(labels)
    found = Match(own[0], rivals, 1 - (1 - CONFIDENCE) / len(own))
    for row in own[1:]:
        if (
            is_tuning_of(labels[own[0]], labels[row])
            and row < found.others[0]
            and verdict(own[0], row, CONFIDENCE) == "too close to call"
            and all(verdict(row, other, found.confidence) == "clear" for other in found.others)
        ):
            return found._replace(leader=row)
    return found


def sides(labels: Sequence[str]) -> list[list[int]]:
    """The places of each engine's rows. With one engine, those of each of its runs; with one run too, each alone."""
    untuned = [(name.removesuffix(SUFFIX), run) for name, run in map(split_label, labels)]
    for keys in ([(name, "") for name, _ in untuned], untuned):
        if len(set(keys)) > 1:
            return list(group_by(range(len(keys)), keys.__getitem__).values())
    return [[place] for place in range(len(labels))]


def is_tuning_of(label: str, other: str) -> bool:
    name, run = split_label(other)
    return split_label(label) == (name + SUFFIX, run)


def is_tuned(label: str) -> bool:
    return split_label(label)[0].endswith(SUFFIX)


def split_label(label: str) -> tuple[str, str]:
    """The label as the user gave it, and, if a merge added its run's id, the end of that."""
    merged = re.fullmatch(f"(.*){RUN_ID}", label)
    return (merged[1], f"run {merged[2]}") if merged else (label, "")
