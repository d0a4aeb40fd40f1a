"""Attention over the paged cache, with an online softmax in base 2. One turn of a loop reads one block."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from engines.llmeng.cuda.kernels import FIELDS, FIRST, LAST, LENGTH, TABLE, wait_for_input
from engines.llmeng.model import sharing

SHARE_QUERIES = tl.constexpr(sharing.SHARE_QUERIES)
SHARE_FIELDS = tl.constexpr(sharing.SHARE_FIELDS)
SHARED_PLACES = tl.constexpr(sharing.MAX_SHARES * sharing.SHARE_QUERIES)
MAX_SPLITS = tl.constexpr(sharing.MAX_SPLITS)


@triton.jit
def _attend_blocks(
    total, weight, peak, queries, keys, values, table, begin, end, length, visible,
    DIM: tl.constexpr, DIM_PAD: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr, WINDOW: tl.constexpr = 0,
):  # fmt: skip
    """Fold in blocks `begin` to `end`.

    With MASKED, query i sees only the positions below visible[i] <= length, and with WINDOW only so many of them.
    """
    SCALE: tl.constexpr = DIM**-0.5 * 1.4426950408889634
    if keys.dtype.element_ty.is_fp8():  # The GPU widens e4m3 only to float16.
        queries = queries.to(tl.float16)
    within, columns = tl.arange(0, BLOCK), tl.arange(0, DIM_PAD)
    offsets = within[:, None] * DIM + columns[None, :]
    upcoming = tl.load(table + begin, begin < end, 0)
    for index in range(begin, end):
        # The block number is read a turn early; otherwise Triton spends its pipeline stages waiting for it.
        start = upcoming.to(tl.int64) * (BLOCK * DIM)
        upcoming = tl.load(table + index + 1, index + 1 < end, 0)
        positions = index * BLOCK + within
        inside = columns[None, :] < DIM
        if MASKED:
            inside &= positions[:, None] < length
        block = tl.load(keys + start + offsets, inside, 0.0).to(queries.dtype)
        scores = tl.dot(queries, block.T, input_precision="ieee")
        if MASKED:
            scores = tl.where(positions[None, :] < visible[:, None], scores, -float("inf"))
        if WINDOW > 0:
            scores = tl.where(positions[None, :] >= visible[:, None] - WINDOW, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        shares = tl.exp2(scores * SCALE - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        block = tl.load(values + start + offsets, inside, 0.0).to(queries.dtype)
        total = tl.dot(shares.to(block.dtype), block, total * fade[:, None], input_precision="ieee")
        weight = weight * fade + tl.sum(shares, 1)
        peak = new_peak
    return total, weight, peak


@triton.jit
def prefill(
    out, qkv, cache, rows, tiles, tables, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr, BLOCK: tl.constexpr,
    TILE: tl.constexpr, WINDOW: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One head of one tile of a chunk's queries."""
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * 3
    count = tl.load(tile + 2)
    wait_for_input(EARLY, THEN_NEXT=False)
    if count == 0:
        return
    row = rows + tl.load(tile) * FIELDS
    first = tl.load(row + FIRST) + tl.load(tile + 1)
    position = tl.load(row + LENGTH) - 1 - (tl.load(row + LAST) - first)  # of the tile's first query
    table = tables + tl.load(row + TABLE)
    kv_head = (head // (HEADS // KV_HEADS)).to(tl.int64)
    keys = cache + kv_head * cache_slots * DIM
    values = cache + (KV_HEADS + kv_head) * cache_slots * DIM

    within, columns = tl.arange(0, TILE), tl.arange(0, DIM_PAD)[None, :]
    index = (first + within).to(tl.int64)[:, None]
    inside = (within[:, None] < count) & (columns < DIM)
    queries = tl.load(qkv + (index * (HEADS + 2 * KV_HEADS) + head) * DIM + columns, inside, 0.0)
    total = tl.zeros((TILE, DIM_PAD), tl.float32)
    weight = tl.zeros((TILE,), tl.float32)
    peak = tl.full((TILE,), -float("inf"), tl.float32)
    length, clear = position + count, position // BLOCK
    visible = tl.minimum(position + within + 1, length)
    begin = 0  # of the blocks that every query sees whole
    if WINDOW > 0:
        peak = tl.full((TILE,), -1e30, tl.float32)  # finite, as a query may see nothing of the first blocks
        begin = tl.minimum(tl.cdiv(tl.maximum(length - WINDOW, 0), BLOCK), clear)
        total, weight, peak = _attend_blocks(
            total, weight, peak, queries, keys, values, table, tl.maximum(position + 1 - WINDOW, 0) // BLOCK, begin,
            length, visible, DIM, DIM_PAD, BLOCK, True, WINDOW,
        )  # fmt: skip
    total, weight, peak = _attend_blocks(
        total, weight, peak, queries, keys, values, table, begin, clear, length, visible, DIM, DIM_PAD, BLOCK, False
    )
    total, weight, peak = _attend_blocks(
        total, weight, peak, queries, keys, values, table, clear, tl.cdiv(length, BLOCK), length, visible,
        DIM, DIM_PAD, BLOCK, True, WINDOW,
    )  # fmt: skip
    tl.store(out + (index * HEADS + head) * DIM + columns, total * (1 / weight)[:, None], inside)


@triton.jit
def shared_prefix(
    results, logs, qkv, cache, rows, shares, members, tables, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """One key-value head of one share (see `model/sharing.py`): its result, and the logarithm of its weight."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, share = tl.program_id(0), shares + tl.program_id(1) * SHARE_FIELDS
    within, columns = tl.arange(0, SHARE_QUERIES), tl.arange(0, DIM_PAD)[None, :]
    count, begin, end = tl.load(share + 4), tl.load(share + 1), tl.load(share + 2)
    present = within < count * GROUP
    index = tl.load(members + tl.load(share + 3) + within // GROUP, present, 0)
    table = tables + tl.load(rows + tl.load(share) * FIELDS + TABLE)
    wait_for_input(EARLY, THEN_NEXT=False)
    if count == 0:
        return
    keys = cache + kv_head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * cache_slots * DIM
    head, inside = index * (HEADS + 2 * KV_HEADS) + kv_head * GROUP + within % GROUP, present[:, None] & (columns < DIM)
    total, weight, peak = _attend_blocks(
        tl.zeros((SHARE_QUERIES, DIM_PAD), tl.float32), tl.zeros((SHARE_QUERIES,), tl.float32),
        tl.full((SHARE_QUERIES,), -float("inf"), tl.float32), tl.load(qkv + head[:, None] * DIM + columns, inside, 0.0),
        keys, values, table, begin, end, 0, 0, DIM, DIM_PAD, BLOCK, False,
    )  # fmt: skip
    place = kv_head * SHARED_PLACES + tl.program_id(1) * SHARE_QUERIES + within
    tl.store(results + place[:, None] * DIM + columns, total * (1 / weight)[:, None], inside)
    tl.store(logs + place, peak + tl.log2(weight), present)


@triton.jit
def _add_shares(total, weight, peak, results, logs, place, splits, present, DIM: tl.constexpr, DIM_PAD: tl.constexpr):
    """Fold in what `shared_prefix` left for the queries at `place`."""
    each, columns = tl.arange(0, MAX_SPLITS)[None, :], tl.arange(0, DIM_PAD)[None, :]
    known = tl.load(logs + place[:, None] + each * SHARE_QUERIES, present[:, None] & (each < splits), -float("inf"))
    new_peak = tl.maximum(peak, tl.max(known, 1))
    fade = tl.exp2(peak - new_peak)
    total, weight = total * fade[:, None], weight * fade + tl.sum(tl.exp2(known - new_peak[:, None]), 1)
    for split in tl.static_range(MAX_SPLITS):
        at, wanted = (place + split * SHARE_QUERIES)[:, None], present[:, None] & (split < splits)
        share = tl.exp2(tl.load(logs + at, wanted, -float("inf")) - new_peak[:, None])
        total += tl.load(results + at * DIM + columns, wanted & (columns < DIM), 0.0) * share
    return total, weight, new_peak


@triton.jit
def decode(
    out, qkv, cache, rows, pieces, tables, partials, partial_logs, arrivals, prefixes, shared, shared_logs, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr, BLOCK: tl.constexpr,
    GROUP_PAD: tl.constexpr, MAX_PARTS: tl.constexpr, WINDOW: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The heads that share one key, over one piece of a context. The last piece to finish merges them all.

    With `prefixes`, the pieces cover only the blocks after a row's shared ones, and the first adds the shares' results.
    With WINDOW, which excludes `prefixes`, they cover only the blocks that it reaches.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    index, part, parts = tl.load(pieces + piece * 3), tl.load(pieces + piece * 3 + 1), tl.load(pieces + piece * 3 + 2)
    length = tl.load(rows + index * FIELDS + LENGTH)
    table = tables + tl.load(rows + index * FIELDS + TABLE)
    skipped = 0 if prefixes is None else tl.load(prefixes + index * 3)
    if WINDOW > 0:
        skipped = tl.maximum(length - WINDOW, 0) // BLOCK
        parts = tl.minimum(parts, tl.cdiv(length, BLOCK) - skipped)  # No piece may be empty.
        parts = tl.where(part < parts, parts, 0)
    wait_for_input(EARLY, THEN_NEXT=False)
    if parts == 0:
        return
    keys = cache + kv_head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * cache_slots * DIM

    member, columns = tl.arange(0, GROUP_PAD), tl.arange(0, DIM_PAD)
    head = kv_head * GROUP + member
    inside = (member[:, None] < GROUP) & (columns[None, :] < DIM)
    queries = tl.load(qkv + (index * (HEADS + 2 * KV_HEADS) + head[:, None]) * DIM + columns[None, :], inside, 0.0)
    blocks = tl.cdiv(length, BLOCK) - skipped
    total, weight, peak = _attend_blocks(
        tl.zeros((GROUP_PAD, DIM_PAD), tl.float32), tl.zeros((GROUP_PAD,), tl.float32),
        tl.full((GROUP_PAD,), -float("inf"), tl.float32), queries, keys, values, table,
        skipped + part * blocks // parts, skipped + (part + 1) * blocks // parts,
        length, tl.full((GROUP_PAD,), length, tl.int32), DIM, DIM_PAD, BLOCK, True, WINDOW,
    )  # fmt: skip
    if prefixes is not None:  # noqa: SIM102 (Triton decides this one as it compiles)
        if skipped > 0 and part == 0:
            place, splits = tl.load(prefixes + index * 3 + 1), tl.load(prefixes + index * 3 + 2)
            total, weight, peak = _add_shares(
                total, weight, peak, shared, shared_logs, kv_head * SHARED_PLACES + place + member, splits,
                member < GROUP, DIM, DIM_PAD,
            )  # fmt: skip
    result = total / weight[:, None]
    if parts == 1:
        tl.store(out + (index * HEADS + head[:, None]) * DIM + columns[None, :], result, inside)
        return

    tl.store(partials + (piece * HEADS + head[:, None]) * DIM + columns[None, :], result, inside)
    tl.store(partial_logs + piece * HEADS + head, peak + tl.log2(weight), member < GROUP)
    tl.debug_barrier()  # One thread announces what all have stored.
    counter = arrivals + index * KV_HEADS + kv_head
    if tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1:
        tl.store(counter, 0)
        each = tl.arange(0, MAX_PARTS)
        for one in tl.static_range(GROUP):
            at = (piece - part + each) * HEADS + kv_head * GROUP + one
            logs = tl.load(partial_logs + at, each < parts, -float("inf"), cache_modifier=".cg")
            present = (each[:, None] < parts) & (columns[None, :] < DIM)
            results = tl.load(partials + at[:, None] * DIM + columns[None, :], present, 0.0, cache_modifier=".cg")
            shares = tl.exp2(logs - tl.max(logs))
            merged = tl.sum(results * shares[:, None], 0) / tl.sum(shares)
            tl.store(out + (index * HEADS + kv_head * GROUP + one) * DIM + columns, merged, columns < DIM)


@triton.jit
def verify(
    out, qkv, cache, rows, pieces, tables, partials, partial_logs, arrivals, cache_slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr, BLOCK: tl.constexpr,
    SPAN: tl.constexpr, QUERIES_PAD: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """As `decode`, for a piece's row and up to SPAN - 1 rows of its sequence before it, in one pass over the cache."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    QUERIES: tl.constexpr = SPAN * GROUP
    kv_head, piece = tl.program_id(0), tl.program_id(1)
    index, part, parts = tl.load(pieces + piece * 3), tl.load(pieces + piece * 3 + 1), tl.load(pieces + piece * 3 + 2)
    length, table = tl.load(rows + index * FIELDS + LENGTH), tl.load(rows + index * FIELDS + TABLE)
    member, columns = tl.arange(0, QUERIES_PAD), tl.arange(0, DIM_PAD)[None, :]
    behind, head = member // GROUP, kv_head * GROUP + member % GROUP
    present = tl.load(rows + (index - behind) * FIELDS + TABLE, (member < QUERIES) & (behind <= index), -1) == table
    behind = tl.where(present, behind, 0)
    wait_for_input(EARLY, THEN_NEXT=False)
    if parts == 0:
        return
    keys = cache + kv_head.to(tl.int64) * cache_slots * DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * cache_slots * DIM

    inside = present[:, None] & (columns < DIM)
    queries = tl.load(qkv + ((index - behind) * (HEADS + 2 * KV_HEADS) + head)[:, None] * DIM + columns, inside, 0.0)
    blocks = tl.cdiv(length - tl.max(behind, 0), BLOCK)  # A piece starts with a block that every query sees.
    end = tl.where(part == parts - 1, tl.cdiv(length, BLOCK), (part + 1) * blocks // parts)
    total, weight, peak = _attend_blocks(
        tl.zeros((QUERIES_PAD, DIM_PAD), tl.float32), tl.zeros((QUERIES_PAD,), tl.float32),
        tl.full((QUERIES_PAD,), -float("inf"), tl.float32), queries, keys, values, tables + table,
        part * blocks // parts, end, length, length - behind, DIM, DIM_PAD, BLOCK, True,
    )  # fmt: skip
    result = total / weight[:, None]
    targets = out + ((index - behind) * HEADS + head)[:, None] * DIM + columns
    if parts == 1:
        tl.store(targets, result, inside)
        return

    first = (kv_head * tl.num_programs(1) + piece - part) * QUERIES + member
    tl.store(partials + (first + part * QUERIES)[:, None] * DIM + columns, result, inside)
    tl.store(partial_logs + first + part * QUERIES, peak + tl.log2(weight), present)
    tl.debug_barrier()  # One thread announces what all have stored.
    counter = arrivals + index * KV_HEADS + kv_head
    if tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1:
        tl.store(counter, 0)
        merged = _merge_pieces(partials, partial_logs, first, parts, present, QUERIES, QUERIES_PAD, DIM, DIM_PAD)
        tl.store(targets, merged, inside)


@triton.jit
def _merge_pieces(
    partials, logs, first, parts, present,
    QUERIES: tl.constexpr, QUERIES_PAD: tl.constexpr, DIM: tl.constexpr, DIM_PAD: tl.constexpr,
):  # fmt: skip
    """Four at a turn, so that their loads overlap."""
    LOWEST: tl.constexpr = -1e30  # Finite, so that a query that is not present gives no NaN.
    columns = tl.arange(0, DIM_PAD)[None, :]
    total, weight = tl.zeros((QUERIES_PAD, DIM_PAD), tl.float32), tl.zeros((QUERIES_PAD,), tl.float32)
    peak = tl.full((QUERIES_PAD,), LOWEST, tl.float32)
    for start in range(0, parts, 4):
        for step in tl.static_range(4):
            at, wanted = first + (start + step) * QUERIES, present & (start + step < parts)
            log = tl.load(logs + at, wanted, LOWEST, cache_modifier=".cg")
            known = wanted[:, None] & (columns < DIM)
            result = tl.load(partials + at[:, None] * DIM + columns, known, 0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, log)
            fade, share = tl.exp2(peak - new_peak), tl.exp2(log - new_peak)
            total, weight, peak = total * fade[:, None] + result * share[:, None], weight * fade + share, new_peak
    return total / weight[:, None]
