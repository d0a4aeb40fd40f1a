"""The parts of a layer around attention."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from engines.llmeng import batch
from engines.llmeng.cuda.kernels import FIELDS, SEAT, wait_for_input

PENDING = tl.constexpr(batch.PENDING)


@triton.jit
def embed(out, embedding, tokens, rows, last_tokens, HIDDEN: tl.constexpr, HIDDEN_PAD: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + index)
    if token == PENDING:  # Only a decode can be pending, and a decode's index is also its row.
        token = tl.load(last_tokens + tl.load(rows + index * FIELDS + SEAT))
    columns = tl.arange(0, HIDDEN_PAD)
    inside = columns < HIDDEN
    tl.store(out + index * HIDDEN + columns, tl.load(embedding + token.to(tl.int64) * HIDDEN + columns, inside), inside)


@triton.jit
def norm(out, x, weight, EPS: tl.constexpr, HIDDEN: tl.constexpr, HIDDEN_PAD: tl.constexpr, EARLY: tl.constexpr):
    columns = tl.arange(0, HIDDEN_PAD)
    inside = columns < HIDDEN
    at = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    if EARLY:  # The product after this one can already fetch its weights.
        gdc_launch_dependents()
    scale = tl.load(weight + columns, inside).to(tl.float32)
    wait_for_input(EARLY)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / HIDDEN + EPS) * scale, inside)


@triton.jit
def rotate_and_store(
    qkv, qk_norm, rotary, cache, positions, slots, cache_slots,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HALF_PAD: tl.constexpr, HEADS_AT_ONCE: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Queries are rotated in place; keys and values go to the cache."""
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    HALF: tl.constexpr = DIM // 2
    index = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE))[:, None]
    columns = tl.arange(0, HALF_PAD)[None, :]
    inside = (head < ALL) & (columns < HALF)
    source = qkv + (index * ALL + head) * DIM + columns
    angles = rotary + tl.load(positions + index) * DIM + columns
    cos, sin = tl.load(angles, columns < HALF), tl.load(angles + HALF, columns < HALF)
    target = cache + ((head - HEADS).to(tl.int64) * cache_slots + tl.load(slots + index)) * DIM + columns
    wait_for_input(EARLY)
    raw_low = tl.load(source, inside, 0.0).to(tl.float32)
    raw_high = tl.load(source + HALF, inside, 0.0).to(tl.float32)

    low, high = raw_low, raw_high
    if qk_norm is not None:
        weight = qk_norm + tl.where(head < HEADS, 0, DIM) + columns
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + EPS)
        low *= scale * tl.load(weight, inside).to(tl.float32)
        high *= scale * tl.load(weight + HALF, inside).to(tl.float32)
    is_value = head >= HEADS + KV_HEADS
    new_low = tl.where(is_value, raw_low, low * cos - high * sin)
    new_high = tl.where(is_value, raw_high, high * cos + low * sin)
    tl.store(source, new_low, inside & (head < HEADS))
    tl.store(source + HALF, new_high, inside & (head < HEADS))
    tl.store(target, new_low, inside & (head >= HEADS))
    tl.store(target + HALF, new_high, inside & (head >= HEADS))


@triton.jit
def gated(gate, up):
    return tl.fdiv(gate, 1 + tl.exp(-gate)) * up


@triton.jit
def activate(out, gate_up, MLP: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, EARLY: tl.constexpr):
    wait_for_input(EARLY)
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = gate_up + index * 2 * MLP + columns
    gate = tl.load(source, columns < MLP, 0.0).to(tl.float32)
    up = tl.load(source + MLP, columns < MLP, 0.0).to(tl.float32)
    if GELU:  # in its approximation by tanh, where (1 + tanh(z)) / 2 is the sigmoid of 2 z
        result = tl.fdiv(gate, 1 + tl.exp(-1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))) * up
    else:
        result = gated(gate, up)
    tl.store(out + index * MLP + columns, result, columns < MLP)


@triton.jit
def place_in_band(tile, down, ACROSS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BAND: tl.constexpr):
    """A tile's first row and column. Tiles go in bands of rows, for the L2 cache's sake."""
    top = tile // (BAND * ACROSS) * BAND
    height = min(down - top, BAND)
    within = tile % (BAND * ACROSS)
    return (top + within % height) * M, within // height * N


@triton.jit(do_not_specialize=["tokens"])
def gated_linear(
    out, x, gate_up, tokens,
    HIDDEN: tl.constexpr, MLP: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BAND: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """A persistent matrix product that applies the activation before storing, so gate and up never reach memory.

    The tensors are TMA descriptors, `gate_up` as [2, MLP, HIDDEN].
    """
    ACROSS: tl.constexpr = (MLP + N - 1) // N
    down = tl.cdiv(tokens, M)
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=True):
        row, column = place_in_band(tile, down, ACROSS, M, N, BAND)
        total = tl.zeros((M, 2 * N), tl.float32)
        for k in range(0, HIDDEN, K):
            total = tl.dot(x.load([row, k]), gate_up.load([0, column, k]).reshape(2 * N, K).T, total)
        gate, up = total.reshape(M, 2, N).permute(0, 2, 1).split()
        out.store([row, column], gated(gate, up).to(out.dtype))
