"""Which recurrent states are kept for the prefix cache. A hit on a model with delta nets needs one, beside its blocks.

A state can be copied only between steps, so a prompt's chunk is ended at the block boundaries that are worth keeping.
"""

from collections import OrderedDict
from dataclasses import dataclass

from engines.llmeng.batch import Chunk

TAIL = 8  # tokens at a prompt's end that the next turn may lack, as chat templates drop the opening of the reasoning


@dataclass
class _Seated:
    start: int  # the position that it resumed from
    length: int  # when it took its seat
    stops: list[int]
    newest: bytes | None = None  # the key of the last state that it kept while decoding


class KeptStates:
    """States are named by the key of the block that they end. The least recently used gives up its slot."""

    def __init__(self, count: int, block_size: int, *, cuts_prompts: bool) -> None:
        self._count = count
        self._block_size = block_size
        self._cuts_prompts = cuts_prompts
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._writers: dict[int, Chunk] = {}  # by slot
        self._seats: dict[int, _Seated] = {}

    def usable(self, keys: list[bytes]) -> int:
        """How many of these cached blocks a sequence can skip."""
        return next((count for count in range(len(keys), 0, -1) if keys[count - 1] in self._slots), 0)

    def seat(self, seat: int, start: int, matched: int, length: int) -> None:
        """It stops where it parts from the cached prompts, which others then may too, and near its own end."""
        stops = (matched, (length - TAIL) // self._block_size * self._block_size) if self._cuts_prompts else ()
        self._seats[seat] = _Seated(start, length, list(stops))

    def chunk_end(self, seat: int, start: int, end: int) -> int:
        return min([end, *(stop for stop in self._seats[seat].stops if stop > start)])

    def mark(self, chunk: Chunk, keys: list[bytes]) -> None:
        """Have a chunk that starts on a boundary resume from the state there, or keep it.

        In one batch, those that resume must be marked last.
        """
        if not chunk.start or chunk.start % self._block_size:
            return
        seated, key = self._seats[chunk.seat], keys[chunk.start // self._block_size - 1]
        if chunk.start == seated.start:
            chunk.resume = self._slots[key]
        elif key not in self._slots:
            if seated.newest and seated.newest in self._slots:  # A reply needs only its last.
                self._slots.move_to_end(seated.newest, last=False)
            seated.newest = key if chunk.start >= seated.length else None
            self._keep(chunk, key)
        self._slots.move_to_end(key)

    def clear(self) -> None:
        self._slots.clear()

    def _keep(self, chunk: Chunk, key: bytes) -> None:
        slot = len(self._slots) if len(self._slots) < self._count else self._slots.popitem(last=False)[1]
        if earlier := self._writers.get(slot):  # It may be in this batch, which has no order among its copies.
            earlier.keep = -1
        self._slots[key] = chunk.keep = slot
        self._writers[slot] = chunk
