"""Shared prefixes in a trace: each row lists an id for every block of its prompt, and equal ids mean equal tokens."""

import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workloads.definition import FileData
from workloads.distribution import hash64
from workloads.errors import RowError, at_line
from workloads.readers.values import is_missing, nested_json
from workloads.tokenizer.vocabulary import Vocabulary, WordIndices

USUAL_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048, 4096, 8, 4, 2, 1)


@dataclass(frozen=True)
class PrefixBlocks:
    size: int
    digest: bytes
    ids: NDArray[np.uint64]  # of all rows, end to end
    starts: NDArray[np.int64]  # where each row's ids begin
    counts: NDArray[np.int32]
    roots: NDArray[np.int32]  # rows have the same number here if their first blocks are the same
    root_count: int
    shared: NDArray[np.int32]  # leading blocks that an earlier row has too

    def shared_tokens(self, row: int) -> int:
        return int(self.shared[row]) * self.size

    def tokens(
        self, vocabulary: Vocabulary, key: str, first_serial: int, lap: int, row: int, count: int
    ) -> WordIndices:
        """A row's tokens. Each pass (`lap`) through the trace gets new ones."""
        start = int(self.starts[row])
        ids = self.ids[start : start + int(self.counts[row])].tolist()
        serial = first_serial + lap * self.root_count + int(self.roots[row])
        parts = [vocabulary.text_start(key, serial, min(self.size, count))]
        parts += [vocabulary.words(f"{key}/{serial}/block{id_}", min(self.size, count)) for id_ in ids[1:]]
        parts.append(vocabulary.words(f"{key}/{serial}/row{row}", max(count - len(parts) * self.size, 0)))
        return np.concatenate(parts)[:count]


class BlockReader:
    """Collects each row's hash_ids while a trace is read."""

    def __init__(self) -> None:
        self._ids = bytearray()
        self._counts = array("i")
        self._lines = array("i")

    def add(self, ids: Any, line: int) -> None:
        self._ids += (packed := packed_ids(ids))
        self._counts.append(len(packed))
        self._lines.append(line)

    def finish(self, file: FileData, order: NDArray[np.intp], inputs: NDArray[np.int32]) -> PrefixBlocks | None:
        """The blocks of the rows in `order`, whose lengths are `inputs`."""
        every_count = np.frombuffer(self._counts, np.int32)
        counts = every_count[order]
        if not counts.any():
            file.refuse(["block_size"], "no hash_ids")
            return None
        starts = (np.cumsum(every_count, dtype=np.int64) - every_count)[order]
        misfits = {
            size: _misfits(inputs, counts, size, file)
            for size in ([file.block_size] if file.block_size else USUAL_SIZES)
        }
        size = min(misfits, key=lambda size: int(misfits[size].sum()))
        if misfits[size].any():
            row = int(misfits[size].argmax())
            cause = f"{counts[row]} hash_ids do not fit {inputs[row]} tokens in blocks of {size}. Set block_size=N."
            raise at_line(file.path, self._lines[order[row]], cause)
        ids = np.frombuffer(self._ids, np.uint64)
        roots, shared = _sharing(ids, starts, counts)
        digest = hashlib.sha256(self._ids)
        digest.update(b"%d" % size + starts.tobytes())
        return PrefixBlocks(size, digest.digest(), ids, starts, counts, roots, int(roots.max()) + 1, shared)


def packed_ids(ids: Any) -> "array[int]":
    """A row's hash_ids as 64-bit numbers."""
    if isinstance(ids, array):
        return ids
    if isinstance(ids, str):
        ids = None if is_missing(ids) else nested_json(ids)
    if not isinstance(ids, list | None):
        raise RowError("hash_ids must be a list, such as [0, 1, 2].")
    try:
        return array("Q", ids or ())
    except (TypeError, OverflowError):
        return array("Q", map(_as_number, ids or ()))


def _as_number(id_: Any) -> int:
    if not isinstance(id_, int | float | str):
        raise RowError("hash_ids must hold numbers or strings.")
    text = str(id_).removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) <= 20 and int(text) < 2**64 else hash64(ascii(text))


def _misfits(inputs: NDArray[np.int32], counts: NDArray[np.int32], size: int, file: FileData) -> NDArray[np.bool_]:
    """Marks the rows whose number of ids does not fit their length in blocks of `size`.

    A last, partial block needs no id. With a size that the user gave, any number of ids may be left off the end.
    """
    too_many = counts > -(-inputs // size)
    return too_many if file.block_size else too_many | ((counts > 0) & (counts < inputs // size))


def _sharing(
    ids: NDArray[np.uint64], starts: NDArray[np.int64], counts: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Each row's root, and how many of its leading blocks an earlier row has. It walks the tree of prefixes a level
    at a time, keeping only the rows that still share their prefix with another."""
    roots = np.arange(len(counts), dtype=np.int32)
    shared = np.zeros(len(counts), np.int32)
    rows = np.flatnonzero(counts)
    parents = np.zeros(len(rows), np.int32)
    depth = 0
    while len(rows):
        here = ids[starts[rows] + depth]
        order = np.lexsort((here, parents))  # stable, so each node's first holder stays first
        rows, here, parents = rows[order], here[order], parents[order]
        first = np.concatenate([[True], (here[1:] != here[:-1]) | (parents[1:] != parents[:-1])])
        nodes = np.cumsum(first, dtype=np.int32) - 1
        if depth == 0:
            roots[rows] = rows[first][nodes]
        depth += 1
        shared[rows[~first]] = depth
        going_on = (np.bincount(nodes)[nodes] > 1) & (counts[rows] > depth)
        rows, parents = rows[going_on], nodes[going_on]
    return np.unique(roots, return_inverse=True)[1].astype(np.int32), shared
