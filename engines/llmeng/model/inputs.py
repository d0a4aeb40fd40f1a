"""A batch as the device sees it: one array of int32, so that one copy sends it and a CUDA graph can read it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from struct import Struct
from typing import NamedTuple

import numpy as np
from torch import Tensor

from engines.llmeng.batch import Batch, Chunk
from engines.llmeng.model.sharing import MAX_SHARES, SHARE_FIELDS, Sharing

TILE = 128
"""Query tokens in one unit of prefill attention."""

LARGEST_GRAPH = 2560
"""Tokens in the largest step that a CUDA graph holds."""

EXTRA_PIECES = 64
MAX_PARTS = 32
"""Decode attention cuts contexts into pieces: at most EXTRA_PIECES more than there are rows, and MAX_PARTS a row."""


class Field(IntEnum):
    """The columns of a row, which describes one chunk or guess. A padding row has LENGTH 0."""

    TABLE = 0  # where its blocks start in `tables`; a guess has that of the row before it
    LENGTH = 1  # of its sequence, this chunk included
    FIRST = 2  # the index in the batch of its first token
    LAST = 3  # and of its last
    SEAT = 4
    SEED = 5
    TOP_K = 6
    TOP_P = 7  # float32 bits
    TEMPERATURE = 8  # float32 bits


_ROW = Struct("7i2f")


class Shape(NamedTuple):
    """The sizes of a step's tensors. A batch is padded up to them."""

    tokens: int
    rows: int
    decodes: int  # rows that may hold a single token
    tiles: int
    sharing: bool = False  # whether it has a `Sharing`
    span: int = 1  # consecutive rows of a sequence that a piece covers, at most; it names the last of them

    @staticmethod
    def of(batch: Batch) -> "Shape":
        prefills = [count for chunk in batch if (count := len(chunk.tokens)) > 1]
        decodes = len(batch) - len(prefills)
        return Shape(decodes + sum(prefills), len(batch), decodes, sum(-(-count // TILE) for count in prefills))

    @property
    def pieces(self) -> int:
        return self.decodes and self.decodes + min(EXTRA_PIECES, self.decodes * (MAX_PARTS - 1))

    def sections(self) -> list[int]:
        """The length of each part before the block tables. They keep 16-byte alignment, which Triton specialises on."""
        sizes = (self.tokens, self.tokens, self.tokens, self.rows * len(Field), self.pieces * 3, self.tiles * 3)
        shared = (MAX_SHARES * SHARE_FIELDS, self.decodes, self.decodes * 3) if self.sharing else (0, 0, 0)
        return [(size + 3) & ~3 for size in sizes + shared]


@dataclass
class Inputs:
    shape: Shape
    tokens: Tensor  # [tokens]; may hold PENDING
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: where each token's key and value go
    rows: Tensor  # [rows, Field]
    pieces: Tensor  # flat triples: a row, which part of its context, and of how many parts (0 in padding)
    tiles: Tensor  # flat triples: a row, an offset in its chunk, and how many tokens (0 in padding)
    shares: Tensor  # these three as in `Sharing`, with zeros for padding
    members: Tensor
    prefixes: Tensor
    tables: Tensor  # the block tables, end to end

    @staticmethod
    def view(packed: Tensor, shape: Shape) -> "Inputs":
        sizes = shape.sections()
        sizes.append(len(packed) - sum(sizes))
        tokens, positions, slots, rows, *lists = packed.split_with_sizes(sizes)
        rows = rows[: shape.rows * len(Field)].view(shape.rows, len(Field))
        count = shape.tokens
        return Inputs(shape, tokens[:count], positions[:count], slots[:count], rows, *lists)

    @cached_property
    def real_rows(self) -> list[list[int]]:
        """On the host, without padding. The reference ops read them; a kernel never waits for them."""
        return [row for row in self.rows.tolist() if row[Field.LENGTH]]

    @cached_property
    def spans(self) -> list[list[int]]:
        """The same, with a token and the guesses after it as one chunk."""
        spans: dict[int, list[int]] = {}
        for table, length, first, *rest in self.real_rows:
            spans[table] = [table, length, spans[table][Field.FIRST] if table in spans else first, *rest]
        return list(spans.values())


def as_rows(batch: Batch) -> Batch:
    """Each guess as a chunk of its own, since a token is sampled after each."""
    rows = []
    for chunk in batch:
        rows.append(chunk)
        for start, guess in enumerate(chunk.guesses, chunk.start + 1):
            rows.append(Chunk((guess,), start, chunk.blocks, chunk.seat, chunk.sampling))
    return rows


def pack(
    batch: Batch, shape: Shape, block_size: int, spare_slot: int, spare_seat: int, sharing: Sharing | None = None
) -> bytearray:
    """The bytes that `Inputs.view` reads. Padding writes to the spare slot and seat, which nothing reads."""
    tokens, positions, slots, tables = array("i"), array("i"), array("i"), array("i")
    rows, table, previous = bytearray(), 0, None
    for chunk in batch:
        first, start, count, how = len(tokens), chunk.start, len(chunk.tokens), chunk.sampling
        end, last = start + count, first + count - 1
        if chunk.blocks is not previous:
            table, previous = len(tables), chunk.blocks
            tables.extend(previous)
        rows += _ROW.pack(table, end, first, last, chunk.seat, how.seed, how.top_k, how.top_p, how.temperature)
        tokens.extend(chunk.tokens)
        if count == 1:
            positions.append(start)
            slots.append(chunk.blocks[start // block_size] * block_size + start % block_size)
        else:
            span = np.arange(start, end, dtype=np.int32)
            blocks = np.array(chunk.blocks, dtype=np.int32)
            positions.frombytes(span.tobytes())
            slots.frombytes((blocks[span // block_size] * block_size + span % block_size).tobytes())
    slots.extend([spare_slot] * (shape.tokens - len(slots)))
    rows += _ROW.pack(0, 0, 0, 0, spare_seat, 0, 0, 1.0, 0.0) * (shape.rows - len(batch))

    packed = bytearray()
    parts = (
        tokens,
        positions,
        slots,
        rows,
        _pieces(batch, block_size, sharing, shape.span),
        _tiles(batch),
        *(sharing or [b""] * 3),
    )
    for part, size in zip(parts, shape.sections(), strict=True):
        packed += bytes(part).ljust(4 * size, b"\0")
    packed += tables
    return packed


def _pieces(batch: Batch, block_size: int, sharing: Sharing | None, span: int) -> "array[int]":
    """Cut long contexts, so that a few rows still fill the GPU and one long row does not outlast many short ones."""
    blocks = [chunk.start // block_size + 1 for chunk in batch if len(chunk.tokens) == 1]
    if sharing:
        blocks = [count - shared for count, shared in zip(blocks, sharing.prefixes[::3], strict=True)]
    rows: Sequence[int] = range(len(blocks))
    if span > 1:
        firsts = _spans(batch[: len(blocks)], span)
        rows, blocks = list(firsts), [blocks[first] for first in firsts.values()]
    longest = -(-sum(blocks) // EXTRA_PIECES)
    pieces = array("i")
    for row, count in zip(rows, blocks, strict=True):
        parts = 1 if count <= longest else min(-(-count // longest), MAX_PARTS)
        for part in range(parts):
            pieces.extend((row, part, parts))
    return pieces


def _spans(decodes: Batch, span: int) -> dict[int, int]:
    """The first row of each span, by its last. A sequence's rows are cut from its end."""
    firsts, last = {}, len(decodes) - 1
    for row in reversed(range(len(decodes))):
        if last - row == span or decodes[row].blocks is not decodes[last].blocks:
            last = row
        firsts[last] = row
    return firsts


def _tiles(batch: Batch) -> "array[int]":
    """Those with the most context come first, so that the GPU does not end on one."""
    tiles = [
        (chunk.start + offset, row, offset, min(TILE, count - offset))
        for row, chunk in enumerate(batch)
        if (count := len(chunk.tokens)) > 1
        for offset in range(0, count, TILE)
    ]
    return array("i", [value for tile in sorted(tiles, reverse=True) for value in tile[1:]])
