"""The gated delta net. `hybrid/delta.py` gives the rule and the tensors.

The grid's second axis counts decodes, or, given `tiles`, the tiles of prefills.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from engines.llmeng.cuda.kernels import FIELDS, FIRST, LAST, LENGTH, SEAT
from engines.llmeng.hybrid import delta

UNIT_EPS = tl.constexpr(delta.UNIT_EPS)


@triton.jit
def _part(rows, tiles):
    """This program's row, and its offset and number of tokens in that row's chunk: none, if it has no work."""
    if tiles is None:
        row = rows + tl.program_id(1) * FIELDS
        offset, size = 0, ((tl.load(row + LAST) == tl.load(row + FIRST)) & (tl.load(row + LENGTH) > 0)).to(tl.int32)
    else:
        tile = tiles + tl.program_id(1) * 3
        row, offset, size = rows + tl.load(tile) * FIELDS, tl.load(tile + 1), tl.load(tile + 2)
    return row, offset, size


@triton.jit
def _chunk(row):
    """The first token, the number of tokens, the seat, and whether earlier chunks left a state."""
    first = tl.load(row + FIRST)
    count = tl.load(row + LAST) + 1 - first
    return first.to(tl.int64), count, tl.load(row + SEAT).to(tl.int64), tl.load(row + LENGTH) > count


@triton.jit
def _inputs(chunk, remembered, at, inside, continues, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr):
    """At these offsets in the chunk, which may be negative."""
    starts = tl.where(at < 0, remembered + (at + TAPS - 1) * CHANNELS, chunk + at * WIDTH)
    return tl.load(starts, inside & ((at >= 0) | continues), 0.0)


@triton.jit
def convolve(
    mixed, projected, taps, recent, rows, tiles,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, offset, size = _part(rows, tiles)
    if size == 0:
        return
    first, count, seat, continues = _chunk(row)
    channels = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[None, :]
    within = tl.arange(0, TOKENS)[:, None]
    chunk, remembered = projected + first * WIDTH + channels, recent + seat * ((TAPS - 1) * CHANNELS) + channels
    for start in range(offset, offset + size, TOKENS):
        at = (start + within).to(tl.int64)
        inside = (at < count) & (channels < CHANNELS)
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            values = _inputs(chunk, remembered, at + (tap + 1 - TAPS), inside, continues, WIDTH, CHANNELS, TAPS)
            total += values.to(tl.float32) * tl.load(taps + tap * CHANNELS + channels, channels < CHANNELS, 0.0)
        tl.store(mixed + (first + at) * CHANNELS + channels, total * tl.sigmoid(total), inside)

    if offset == 0:  # The only program that reads what it now overwrites.
        tl.static_assert(TAPS - 1 <= TOKENS)
        kept = (within < TAPS - 1) & (channels < CHANNELS)
        last = (count + within - (TAPS - 1)).to(tl.int64)
        newest = _inputs(chunk, remembered, last, kept, continues, WIDTH, CHANNELS, TAPS)
        tl.debug_barrier()
        tl.store(remembered + within * CHANNELS, newest, kept)


@triton.jit
def _state(
    states, seat, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """This program's head, its BLOCK columns of that head's state, pointers to them, and which of those exist."""
    parts = tl.cdiv(VALUE_DIM, BLOCK)
    head, down = tl.program_id(0) // parts, tl.arange(0, KEY_PAD)[:, None]
    across = (tl.program_id(0) % parts * BLOCK + tl.arange(0, BLOCK))[None, :]
    stored = states + ((seat * VALUE_HEADS + head) * KEY_DIM + down) * VALUE_DIM + across
    return head, across, stored, (down < KEY_DIM) & (across < VALUE_DIM)


@triton.jit
def _tokens(
    mixed, projected, rates, tokens, real, head, across,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_PAD: tl.constexpr,
):  # fmt: skip
    """For a column of tokens: q, k, v, strengths and the logarithms of decays. Those not `real` change no state."""
    keys, down = KEY_HEADS * KEY_DIM, tl.arange(0, KEY_PAD)[None, :]
    channels = 2 * keys + VALUE_HEADS * VALUE_DIM
    own, key_channels = mixed + tokens * channels, head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + down
    q = tl.load(own + key_channels, real & (down < KEY_DIM), 0.0).to(tl.float32)
    k = tl.load(own + keys + key_channels, real & (down < KEY_DIM), 0.0).to(tl.float32)
    v = tl.load(own + 2 * keys + head * VALUE_DIM + across, real & (across < VALUE_DIM), 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + UNIT_EPS) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + UNIT_EPS)
    scalars = projected + tokens * (channels + 2 * VALUE_HEADS) + channels + head
    strengths = tl.sigmoid(tl.load(scalars, real, 0.0).to(tl.float32))
    steps = tl.load(scalars + VALUE_HEADS, real, 0.0).to(tl.float32) + tl.load(rates + VALUE_HEADS + head)
    log_decays = tl.load(rates + head) * (tl.maximum(steps, 0.0) + tl.log(1 + tl.exp(-tl.abs(steps))))
    return q, k, v, strengths, tl.where(real, log_decays, 0.0)


@triton.jit
def decode(
    out, mixed, projected, rates, states, rows,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_PAD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, _, size = _part(rows, None)
    if size == 0:
        return
    first, _count, seat, continues = _chunk(row)
    head, across, stored, inside = _state(states, seat, VALUE_HEADS, KEY_DIM, VALUE_DIM, KEY_PAD, BLOCK)
    state = tl.load(stored, inside & continues, 0.0)
    token = tl.full((1, 1), first, tl.int64)
    q, k, v, strength, log_decay = _tokens(
        mixed, projected, rates, token, token >= 0, head, across, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, KEY_PAD
    )
    state *= tl.exp(log_decay)
    state += k.T * (strength * (v - tl.sum(k.T * state, 0, keep_dims=True)))
    tl.store(stored, state, inside)
    result = tl.sum(q.T * state, 0, keep_dims=True)
    tl.store(out + (token * VALUE_HEADS + head) * VALUE_DIM + across, result, across < VALUE_DIM)


@triton.jit
def _times(a, b, TYPE: tl.constexpr):
    return tl.dot(a.to(TYPE), b.to(TYPE), input_precision="ieee")


@triton.jit
def _invert(lower, LEVELS: tl.constexpr, TYPE: tl.constexpr):
    """The inverse of 1 + a strictly lower triangle, by diagonal blocks that double in size.

    A series in the triangle's powers would take as few products, but its terms explode when keys repeat.
    """
    i, j = tl.arange(0, 2**LEVELS)[:, None], tl.arange(0, 2**LEVELS)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= _times(_times(inverse, corners, TYPE), inverse, TYPE)
    return inverse


@triton.jit
def prefill(
    out, mixed, projected, rates, states, rows, tiles,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_PAD: tl.constexpr, BLOCK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    """A chunk's first tile walks through all of it, 2 ** LEVELS tokens at a time, with the state in registers."""
    # Nothing here is large, so float16 serves, with three more bits than bfloat16.
    TYPE: tl.constexpr = tl.float32 if out.dtype.element_ty.is_fp32() else tl.float16
    row, offset, size = _part(rows, tiles)
    if (size == 0) | (offset > 0):
        return
    first, count, seat, continues = _chunk(row)
    head, across, stored, inside = _state(states, seat, VALUE_HEADS, KEY_DIM, VALUE_DIM, KEY_PAD, BLOCK)
    state = tl.load(stored, inside & continues, 0.0)
    i, j = tl.arange(0, 2**LEVELS)[:, None], tl.arange(0, 2**LEVELS)[None, :]
    for start in range(0, count, 2**LEVELS):
        tokens, real = first + start + i, start + i < count
        q, k, v, strengths, log_decays = _tokens(
            mixed, projected, rates, tokens, real, head, across, KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM, KEY_PAD
        )
        faded, whole = tl.cumsum(log_decays.reshape(2**LEVELS), 0)[:, None], tl.sum(log_decays)
        between = tl.where(i >= j, tl.exp(tl.minimum(faded - faded.T, 0.0)), 0.0)
        solution = _invert(tl.where(i > j, strengths * between * _times(k, k.T, TYPE), 0.0), LEVELS, TYPE)
        writes = _times(solution, strengths * (v - tl.exp(faded) * _times(k, state, TYPE)), TYPE)
        results = tl.exp(faded) * _times(q, state, TYPE) + _times(between * _times(q, k.T, TYPE), writes, TYPE)
        tl.store(out + (tokens * VALUE_HEADS + head) * VALUE_DIM + across, results, real & (across < VALUE_DIM))
        state = state * tl.exp(whole) + _times(k.T, writes * tl.exp(tl.minimum(whole - faded, 0.0)), TYPE)
    tl.store(stored, state, inside)
