"""Who holds which block of the KV cache, and which blocks hold a known prefix."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable


def block_key(parent: bytes, tokens: bytes) -> bytes:
    """Names a block by all the tokens up to its end. A collision would hand one user's context to another."""
    return hashlib.sha256(parent + tokens).digest()


def root_key(salt: str) -> bytes:
    """The parent of a sequence's first block. Its odd length keeps any salt from posing as a block."""
    return b"s" + hashlib.sha256(salt.encode()).digest()


class BlockPool:
    """Each block is in exactly one state: blank, held (users > 0), or idle with a prefix that may be reused."""

    def __init__(self, count: int, block_size: int) -> None:
        self.count = count
        self.block_size = block_size
        self._users = [0] * count
        self._blank = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest cached run at the start of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def take(self, fresh: int, shared: Iterable[int] = ()) -> list[int] | None:
        """Hold the `shared` blocks and `fresh` more; or nothing, if there are too few."""
        blocks = list(shared)
        if fresh + sum(block in self._idle for block in blocks) > self.available:
            return None
        for block in blocks:
            self._idle.pop(block, None)
        blocks += (self._blank.pop() if self._blank else self._evict() for _ in range(fresh))
        for block in blocks:
            self._users[block] += 1
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        # Tails go idle first, and so are evicted first: a block is useless without those before it.
        for block in reversed(list(blocks)):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def forget_prefixes(self) -> bool:
        """Empty the prefix cache, unless a block is held."""
        if self.available < self.count:
            return False
        self._blank = list(reversed(range(self.count)))
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()
        return True

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
