"""The methods of `model/tails.py`, a program for each row or chunk."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from engines.llmeng import batch
from engines.llmeng.cuda.kernels import FIELDS, LAST, LENGTH, SEAT, TABLE
from engines.llmeng.model import tails

PENDING = tl.constexpr(batch.PENDING)
HELD = tl.constexpr(batch.HELD)
RING = tl.constexpr(tails.RING)


@triton.jit
def place(tails, newest, tokens, positions, slots, rows, tables, BLOCK: tl.constexpr):
    index = tl.program_id(0)
    row, token = rows + index * FIELDS, tl.load(tokens + index)
    if token < PENDING:
        seat = tl.load(row + SEAT)
        position = tl.load(newest + seat) + HELD - token
        block = tl.load(tables + tl.load(row + TABLE) + position // BLOCK)
        tl.store(tokens + index, tl.load(tails + seat * RING + position % RING))
        tl.store(positions + index, position)
        tl.store(slots + index, block * BLOCK + position % BLOCK)
        tl.store(row + LENGTH, position + 1)


@triton.jit
def accept(kept, tails, newest, last_tokens, sampled, chunks, tokens, rows, SURE: tl.constexpr):
    chunk = chunks + tl.program_id(0) * 3
    first, guesses, forced = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2)
    each = tl.arange(0, RING)
    guessed = tl.load(tokens + first + 1 + each, each < guesses, 0)
    equal = guessed == tl.load(sampled + first + each, each < guesses, -1)
    count = tl.where(forced < 0, tl.min(tl.where(equal, RING, each), 0), forced)
    row = rows + (first + count) * FIELDS
    seat, length, token = tl.load(row + SEAT), tl.load(row + LENGTH), tl.load(sampled + first + count)
    tl.store(sampled + first + each, guessed, each < count)
    tl.store(kept + tl.program_id(0), count)
    tl.store(tails + seat * RING + length % RING, token)
    if SURE:
        before = tl.load(tokens + tl.load(row + LAST))
        tl.store(tails + seat * RING + (length + RING - 1) % RING, before, before != PENDING)
        tl.store(newest + seat, length)
        tl.store(last_tokens + seat, token)
