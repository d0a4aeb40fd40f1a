"""Triton kernels for the quantized cache, whose layout `layout.py` gives.

A layer runs `pack`, then attention, then `remember`. `fresh` is its new keys and values: [2, KV_HEADS, capacity, DIM].
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from engines.llmeng.cuda.kernels import FIELDS, FIRST, LAST, LENGTH, SEAT, TABLE, codes
from engines.llmeng.kivi import layout

BLOCK = tl.constexpr(layout.BLOCK)
WINDOW = tl.constexpr(layout.WINDOW)
LARGEST = tl.constexpr(layout.LARGEST)


@triton.jit
def _chunk(row, kv_head, fresh, capacity, windows, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """A chunk's first position and its end, and its keys and values: in `fresh` by position, and in its window."""
    first, length = tl.load(row + FIRST), tl.load(row + LENGTH)
    start = length - (tl.load(row + LAST) + 1 - first)
    keys = fresh + (kv_head * capacity + first - start).to(tl.int64) * DIM
    window = windows + (tl.load(row + SEAT) * 2 * KV_HEADS + kv_head).to(tl.int64) * (WINDOW * DIM)
    return start, length, keys, keys + KV_HEADS * DIM * capacity, window, window + KV_HEADS * WINDOW * DIM


@triton.jit
def _exact(fresh, window, block, start, length, DIM: tl.constexpr):
    """A block's keys or values at full precision."""
    positions = tl.arange(0, BLOCK)[:, None] + block * BLOCK
    starts = tl.where(positions < start, window + positions % WINDOW * DIM, fresh + positions * DIM)
    return tl.load(starts + tl.arange(0, DIM)[None, :], positions < length, 0.0)


@triton.jit
def _page(pages, block, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr):
    """Pointers to a page's key codes, value codes, key steps [1, DIM] and value steps [BLOCK, groups, 1]."""
    HALVES: tl.constexpr = DIM * BITS // 16
    GROUPS: tl.constexpr = DIM // GROUP
    page = pages.to(tl.pointer_type(tl.int16))
    page += (block * KV_HEADS + kv_head).to(tl.int64) * (2 * (BLOCK * HALVES + DIM + BLOCK * GROUPS))
    halves = page + tl.arange(0, BLOCK)[:, None] * HALVES + tl.arange(0, HALVES)[None, :]
    steps = (page + 2 * BLOCK * HALVES).to(tl.pointer_type(tl.float16))
    groups = tl.arange(0, BLOCK)[:, None, None] + tl.arange(0, GROUPS)[None, :, None] * BLOCK
    return halves, halves + BLOCK * HALVES, steps + tl.arange(0, DIM)[None, :], steps + 2 * DIM + groups


@triton.jit
def _store_packed(halves, steps, numbers, ALONG: tl.constexpr, BITS: tl.constexpr):
    TOP: tl.constexpr = 2**BITS - 1
    numbers = tl.clamp(numbers.to(tl.float32), -LARGEST, LARGEST)
    least, most = tl.min(numbers, ALONG, keep_dims=True), tl.max(numbers, ALONG, keep_dims=True)
    step, least = ((most - least) * (1 / TOP)).to(tl.float16), least.to(tl.float16)
    tl.store(steps, step)
    tl.store(steps + steps.numel, least)
    levels = tl.div_rn(numbers - least.to(tl.float32), tl.maximum(step.to(tl.float32), 1e-30))
    levels = tl.clamp(levels + 0.5, 0.0, TOP * 1.0).to(tl.int32).reshape(BLOCK, 16 // BITS, halves.shape[1])
    tl.store(halves, tl.sum(levels << tl.arange(0, 16 // BITS)[None, :, None] * BITS, 1))


@triton.jit
def _load_packed(halves, steps, DIM: tl.constexpr, BITS: tl.constexpr):
    """A block's keys or values, in float16 whatever the model's type: it takes two in each instruction."""
    levels = codes.unpack(tl.load(halves), tl.zeros((1, 1), tl.int16), BITS, tl.float16)
    if len(steps.shape) == 3:
        levels = levels.reshape(BLOCK, steps.shape[1], DIM // steps.shape[1])
    return tl.fma(levels, tl.load(steps), tl.load(steps + steps.numel)).reshape(BLOCK, DIM)


@triton.jit
def pack(
    fresh, windows, pages, rows, tables, capacity,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """Quantize the blocks that a chunk completes. The grid's last axis shares them out."""
    kv_head, row = tl.program_id(0), rows + tl.program_id(1) * FIELDS
    start, length, keys, values, old_keys, old_values = _chunk(row, kv_head, fresh, capacity, windows, KV_HEADS, DIM)
    table = tables + tl.load(row + TABLE)
    for block in range(tl.maximum(start, 0) // BLOCK + tl.program_id(2), length // BLOCK, tl.num_programs(2)):
        key_codes, value_codes, key_steps, value_steps = _page(
            pages, tl.load(table + block), kv_head, KV_HEADS, DIM, BITS, GROUP
        )
        _store_packed(key_codes, key_steps, _exact(keys, old_keys, block, start, length, DIM), 0, BITS)
        groups = _exact(values, old_values, block, start, length, DIM).reshape(BLOCK, DIM // GROUP, GROUP)
        _store_packed(value_codes, value_steps, groups, 2, BITS)


@triton.jit
def remember(fresh, windows, rows, capacity, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """Copy the end of a chunk to its window."""
    kv_head, row = tl.program_id(0), rows + tl.program_id(1) * FIELDS
    start, length, keys, values, old_keys, old_values = _chunk(row, kv_head, fresh, capacity, windows, KV_HEADS, DIM)
    positions, columns = length - 1 - tl.arange(0, WINDOW)[:, None], tl.arange(0, DIM)[None, :]
    new = positions >= tl.maximum(start, 0)
    source, target = positions * DIM + columns, positions % WINDOW * DIM + columns
    tl.store(old_keys + target, tl.load(keys + source, new), new)
    tl.store(old_values + target, tl.load(values + source, new), new)


@triton.jit
def _fold(total, weight, peak, queries, keys, values, visible):
    """One turn of an online softmax in base 2."""
    SCALE: tl.constexpr = queries.shape[1] ** -0.5 * 1.4426950408889634
    scores = tl.where(visible, tl.dot(queries, keys.T, input_precision="ieee") * SCALE, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = tl.dot(shares.to(queries.dtype), values, total * fade[:, None], input_precision="ieee")
    return total, weight * fade + tl.sum(shares, 1), new_peak


@triton.jit
def _attend(
    queries, positions, begin, end, row, kv_head, fresh, windows, pages, tables, capacity,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The attention of queries at `positions` over blocks `begin` to `end`, and the logarithm of its weight."""
    start, length, keys, values, old_keys, old_values = _chunk(row, kv_head, fresh, capacity, windows, KV_HEADS, DIM)
    table = tables + tl.load(row + TABLE)
    total, weight = tl.zeros(queries.shape, tl.float32), tl.zeros(positions.shape, tl.float32)
    peak = tl.full(positions.shape, -1e30, tl.float32)  # finite, as a query may see nothing of a block
    exact_from = positions // BLOCK - 1
    narrow, upcoming = queries.to(tl.float16), tl.load(table + begin)
    for block in range(begin, tl.minimum(end, tl.max(exact_from))):
        key_codes, value_codes, key_steps, value_steps = _page(pages, upcoming, kv_head, KV_HEADS, DIM, BITS, GROUP)
        upcoming = tl.load(table + block + 1)  # a turn early, as in plain attention
        total, weight, peak = _fold(
            total, weight, peak, narrow, _load_packed(key_codes, key_steps, DIM, BITS),
            _load_packed(value_codes, value_steps, DIM, BITS), exact_from[:, None] > block,
        )  # fmt: skip
    for block in tl.range(tl.maximum(begin, tl.min(exact_from)), end, num_stages=1):
        visible = (exact_from[:, None] <= block) & (tl.arange(0, BLOCK)[None, :] + block * BLOCK <= positions[:, None])
        total, weight, peak = _fold(
            total, weight, peak, queries, _exact(keys, old_keys, block, start, length, DIM),
            _exact(values, old_values, block, start, length, DIM), visible,
        )  # fmt: skip
    return total / weight[:, None], peak + tl.log2(weight)


@triton.jit
def prefill(
    out, qkv, tiles, fresh, windows, pages, rows, tables, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    """One head of one tile of a chunk's queries. Those beyond the tile's end repeat its last."""
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * 3
    count = tl.load(tile + 2)
    if count > 0:
        row, within, columns = rows + tl.load(tile) * FIELDS, tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
        tokens = tl.load(row + FIRST) + tl.load(tile + 1) + tl.minimum(within, count - 1)
        positions = tl.load(row + LENGTH) - 1 - (tl.load(row + LAST) - tokens)
        index = tokens[:, None].to(tl.int64)
        result, _ = _attend(
            tl.load(qkv + (index * (HEADS + 2 * KV_HEADS) + head) * DIM + columns), positions,
            0, tl.max(positions) // BLOCK + 1, row, head // (HEADS // KV_HEADS),
            fresh, windows, pages, tables, capacity, KV_HEADS, DIM, BITS, GROUP,
        )  # fmt: skip
        tl.store(out + (index * HEADS + head) * DIM + columns, result, within[:, None] < count)


@triton.jit
def decode(
    partials, partial_logs, qkv, pieces, fresh, windows, pages, rows, tables, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    SHARING_PAD: tl.constexpr,
):  # fmt: skip
    """The heads that share one key, over one piece of a context."""
    SHARING: tl.constexpr = HEADS // KV_HEADS
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    index, part, parts = tl.load(pieces + piece * 3), tl.load(pieces + piece * 3 + 1), tl.load(pieces + piece * 3 + 2)
    if parts > 0:
        row, member, columns = rows + index * FIELDS, tl.arange(0, SHARING_PAD), tl.arange(0, DIM)[None, :]
        length, heads = tl.load(row + LENGTH), kv_head * SHARING + tl.minimum(member, SHARING - 1)
        blocks = tl.cdiv(length, BLOCK)
        result, logs = _attend(
            tl.load(qkv + (index * (HEADS + 2 * KV_HEADS) + heads[:, None]) * DIM + columns),
            tl.full((SHARING_PAD,), length - 1, tl.int32), part * blocks // parts, (part + 1) * blocks // parts,
            row, kv_head, fresh, windows, pages, tables, capacity, KV_HEADS, DIM, BITS, GROUP,
        )  # fmt: skip
        tl.store(partials + (piece * HEADS + heads[:, None]) * DIM + columns, result, member[:, None] < SHARING)
        tl.store(partial_logs + piece * HEADS + heads, logs, member < SHARING)


@triton.jit
def merge(out, partials, partial_logs, pieces, HEADS: tl.constexpr, DIM: tl.constexpr, MAX_PARTS: tl.constexpr):
    """The first piece of each context joins one head's results from all of them."""
    head, piece = tl.program_id(0), tl.program_id(1)
    parts = tl.load(pieces + piece * 3 + 2)
    if (parts > 0) & (tl.load(pieces + piece * 3 + 1) == 0):
        each, columns = tl.arange(0, MAX_PARTS), tl.arange(0, DIM)
        at = (piece + each) * HEADS + head
        logs = tl.load(partial_logs + at, each < parts, -float("inf"))
        shares = tl.exp2(logs - tl.max(logs))
        results = tl.load(partials + at[:, None] * DIM + columns[None, :], each[:, None] < parts, 0.0)
        merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares)
        tl.store(out + (tl.load(pieces + piece * 3) * HEADS + head) * DIM + columns, merged)
