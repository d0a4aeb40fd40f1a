"""How a router shared each cell's work among its members."""

from collections.abc import Sequence
from typing import NamedTuple

from reports.grouping import group_by
from reports.results import CellResult, Member

MOST_BARS = 2000


class Share(NamedTuple):
    name: str
    member: Member
    share: float | None  # of its role's requests; or of their output tokens, where requests are not counted


def member_shares(cells: Sequence[CellResult]) -> list[tuple[CellResult, list[Share]]]:
    """Of each cell's most uneven repeat. Members are new in every repeat, so a sum would even them out by chance."""
    found, bars = [], 0
    for cell in cells:
        repeats = [_shares(repeat.members) for repeat in cell.repeats if repeat.members]
        if repeats and (bars := bars + len(repeats[0])) <= MOST_BARS:
            found.append((cell, max(repeats, key=lambda shares: sum((each.share or 0) ** 2 for each in shares))))
    return found


def _shares(members: Sequence[Member]) -> list[Share]:
    shares = []
    for role, alike in group_by(members, lambda member: member.role).items():
        counts = ([each.requests for each in alike], [each.output_tokens for each in alike])
        work = next((each for each in counts if None not in each and any(each)), [None] * len(alike))
        for number, (member, part) in enumerate(zip(alike, work, strict=True), 1):
            shares.append(Share(f"{role} {number}", member, None if part is None else part / sum(filter(None, work))))
    return shares
