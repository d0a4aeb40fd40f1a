"""Finds the prefixes that the rows of a user's file share, and orders the rows for sending."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


@dataclass(frozen=True)
class PrefixIndex:
    """Rows sorted by their tokens, with the length of the prefix that each shares with the one before.

    The prefix that any two rows share is the shortest of those lengths between their places.
    """

    order: NDArray[np.int32]
    rank: NDArray[np.int32]  # each row's place in the order
    common: NDArray[np.int32]  # by place

    def with_earlier(self, row: int, earlier: int) -> int:
        """The longest prefix that a row shares with the `earlier` rows before it, wrapping around the file."""
        order, common = self.order, self.common
        place = int(self.rank[row])
        sides = [(order[:place][::-1], common[1 : place + 1][::-1]), (order[place + 1 :], common[place + 1 :])]
        best, reach = 0, 64
        while earlier and (sides := [(rows, links) for rows, links in sides if len(rows)]):
            rows, links = sides.pop(0)
            sent = np.flatnonzero((row - rows[:reach]) % len(order) <= earlier)
            if len(sent):
                best = max(best, int(links[: sent[0] + 1].min()))
            elif reach < len(rows) and links[:reach].min() > best:
                sides.append((rows, links))
                reach *= 2
        return best


def index_prefixes(rows: list[bytes]) -> PrefixIndex:
    """Each row is its tokens, four bytes each."""
    order = sorted(range(len(rows)), key=rows.__getitem__)
    common = [0, *(_common_bytes(rows[one], rows[other]) // 4 for one, other in pairwise(order))]
    return PrefixIndex(np.array(order, np.int32), np.argsort(order).astype(np.int32), np.array(common, np.int32))


def spread(rows: list[T]) -> list[T]:
    """Every row once, in strides of the golden ratio, so that any stretch of the result covers the file evenly."""
    shares = np.arange(len(rows)) * ((math.sqrt(5) - 1) / 2) % 1
    return [rows[row] for row in shares.argsort().argsort().tolist()]


def _common_bytes(one: bytes, other: bytes) -> int:
    length = min(len(one), len(other))
    difference = int.from_bytes(one[:length]) ^ int.from_bytes(other[:length])
    return length - (difference.bit_length() + 7) // 8
