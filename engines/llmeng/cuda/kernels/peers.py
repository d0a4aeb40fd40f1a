"""An all-reduce through the memory of the other GPUs, with the residual and the norm that follow it.

Each rank has a box, [2, ROWS, ROOM], and flags, [PROGRAMS, RANKS] and one more. A program copies its rows to its own
box, raises its flag at every rank, waits for the same program of the others, and adds up all the boxes in one order, so
every rank gets the same bits. A row always belongs to the same program. Turns alternate between the halves of a box,
and a program cannot be two turns ahead of its peers, so nothing is overwritten while it is read.

A wait ends after `patience` reads. The last flag is then raised at every rank, and from then on nobody waits.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def _read(flag):
    """One thread reads it for all, so they agree on whether to go on waiting."""
    value = tl.atomic_add(flag, 0, sem="acquire", scope="sys")
    tl.debug_barrier()
    return value


@triton.jit
def _box(boxes, rank, TYPE: tl.constexpr):
    return tl.multiple_of(tl.load(boxes + rank).to(tl.pointer_type(TYPE)), 16)


@triton.jit(do_not_specialize=["tokens", "rank", "patience"])
def all_reduce(
    out, residual, partial, weight, boxes, flags, turns, tokens, rank, patience,
    EPS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr, RANKS: tl.constexpr, RANKS_PAD: tl.constexpr,
    ROWS: tl.constexpr, ROOM: tl.constexpr, PROGRAMS: tl.constexpr,
):  # fmt: skip
    """`boxes` and `flags` hold each rank's address. `residual`, if given, gains the sum; `weight` is that of a norm."""
    TYPE: tl.constexpr = partial.dtype.element_ty
    LATE: tl.constexpr = PROGRAMS * RANKS
    program, columns, ranks = tl.program_id(0), tl.arange(0, WIDTH_PAD), tl.arange(0, RANKS_PAD)
    inside, turn = columns < WIDTH, tl.load(turns + program) + 1
    half = (turn & 1) * (ROWS * ROOM) + columns
    own_flags = tl.load(flags + rank).to(tl.pointer_type(tl.int32))
    all_flags = tl.load(flags + ranks % RANKS).to(tl.pointer_type(tl.int32))
    own_box = _box(boxes, rank, TYPE)
    for row in range(program, tokens, PROGRAMS):
        tl.store(own_box + row * ROOM + half, tl.load(partial + row * WIDTH + columns, inside), inside)
    tl.debug_barrier()  # A few threads announce what all have stored.
    tl.atomic_xchg(all_flags + program * RANKS + rank, turn, ranks < RANKS, sem="release", scope="sys")
    tl.store(turns + program, turn)

    left = tl.where(_read(own_flags + LATE) == 0, patience, 0)
    for peer in tl.static_range(RANKS):
        seen = _read(own_flags + program * RANKS + peer)
        while (seen == turn - 1) & (left > 0):
            seen = _read(own_flags + program * RANKS + peer)
            left -= 1
    if left == 0:
        tl.atomic_xchg(all_flags + LATE, 1, ranks < RANKS, sem="release", scope="sys")

    for row in range(program, tokens, PROGRAMS):
        total, at = tl.zeros((WIDTH_PAD,), tl.float32), row * WIDTH + columns
        for peer in tl.static_range(RANKS):
            total += tl.load(_box(boxes, peer, TYPE) + row * ROOM + half, inside, 0.0, volatile=True).to(tl.float32)
        if residual is not None:
            total += tl.load(residual + at, inside, 0.0).to(tl.float32)
            tl.debug_barrier()  # In a narrow row, several threads have read the same numbers.
            tl.store(residual + at, total, inside)
        if weight is not None:
            total *= tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * tl.load(weight + columns, inside).to(tl.float32)
        tl.store(out + at, total, inside)
