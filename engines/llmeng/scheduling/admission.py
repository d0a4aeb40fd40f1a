"""The order in which waiting requests start."""

import heapq
import random
from collections import OrderedDict
from collections.abc import Callable

from engines.llmeng.messages import Generate

RANKS: dict[str, Callable[[Generate], float]] = {
    "fifo": lambda request: 0,
    "spf": lambda request: len(request.prompt),
    "ljf": lambda request: -(len(request.prompt) + request.max_tokens),
    "random": lambda request: random.random(),
}

OLDEST_EVERY = 8
"""Every eighth admission takes the oldest request, so one with n ahead of it starts within 8 (n + 1) admissions."""


class WaitingLine:
    """Requests by rank, lowest first, then by arrival."""

    def __init__(self, policy: str) -> None:
        self._rank = RANKS[policy]
        self._by_arrival: OrderedDict[int, Generate] = OrderedDict()
        self._by_rank: list[tuple[float, int, int]] = []  # a heap; entries that have left are dropped lazily
        self._arrived = 0
        self._admitted = 0
        self.tokens = 0  # in their prompts

    def __len__(self) -> int:
        return len(self._by_arrival)

    def add(self, request: Generate) -> None:
        self._arrived += 1
        self.tokens += len(request.prompt)
        self._by_arrival[request.request] = request
        heapq.heappush(self._by_rank, (self._rank(request), self._arrived, request.request))

    def discard(self, request: int) -> None:
        if left := self._by_arrival.pop(request, None):
            self.tokens -= len(left.prompt)
        if len(self._by_rank) > 2 * len(self._by_arrival):
            self._by_rank = [entry for entry in self._by_rank if entry[2] in self._by_arrival]
            heapq.heapify(self._by_rank)

    def pop(self) -> Generate:
        self._admitted += 1
        request = next(iter(self._by_arrival))
        if self._admitted % OLDEST_EVERY:
            while (request := heapq.heappop(self._by_rank)[2]) not in self._by_arrival:
                pass
        chosen = self._by_arrival[request]
        self.discard(request)
        return chosen
