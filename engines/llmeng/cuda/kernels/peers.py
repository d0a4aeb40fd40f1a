"""An all-reduce through the memory of the other GPUs, with the residual and the norm that follow it.

Each rank has a box, [2, ROWS, ROOM], and flags, [PROGRAMS, RANKS] and one more. A program copies its rows to its own
box, raises its flag at every rank, waits for the same program of the others, and adds up all the boxes in one order, so
every rank gets the same bits. A row always belongs to the same program. Turns alternate between the halves of a box,
and a program cannot be two turns ahead of its peers, so nothing is overwritten while it is read.

A wait ends after `patience` reads. The last flag is then raised at every rank, and from then on nobody waits.

Across nodes no peer's memory can be addressed, so a rank holds a box, [ROWS, 2, ROOM], and a count for every rank.
`post` fills its own box, the host has the rows put into that box's like at each peer, which adds 1 to the count there,
and `collect` waits for the counts and adds up. A graph fixes a put's addresses, and not the turn at which it is
replayed, so a put carries both halves of its rows. The half that a peer may still be reading gets the bits it had.
A wait that fails raises only the rank's own flag.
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


@triton.jit
def _wait(flags, late, turn, patience, RANKS: tl.constexpr):
    """For each rank's flag to leave the turn before. Returns the patience that is left."""
    left = tl.where(_read(late) == 0, patience, 0)
    for peer in tl.static_range(RANKS):
        seen = _read(flags + peer)
        while (seen == turn - 1) & (left > 0):
            seen = _read(flags + peer)
            left -= 1
    return left


@triton.jit
def _add_up(
    out, residual, weight, boxes, place, row, columns, EPS: tl.constexpr, WIDTH: tl.constexpr, RANKS: tl.constexpr
):
    """One row, whose columns lie at `place` in every box."""
    total, at, inside = tl.zeros(columns.shape, tl.float32), row * WIDTH + columns, columns < WIDTH
    for peer in tl.static_range(RANKS):
        total += tl.load(_box(boxes, peer, out.dtype.element_ty) + place, inside, 0.0, volatile=True).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # In a narrow row, several threads have read the same numbers.
        tl.store(residual + at, total, inside)
    if weight is not None:
        total *= tl.rsqrt(tl.sum(total * total) / WIDTH + EPS) * tl.load(weight + columns, inside).to(tl.float32)
    tl.store(out + at, total, inside)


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

    if _wait(own_flags + program * RANKS, own_flags + LATE, turn, patience, RANKS) == 0:
        tl.atomic_xchg(all_flags + LATE, 1, ranks < RANKS, sem="release", scope="sys")
    for row in range(program, tokens, PROGRAMS):
        _add_up(out, residual, weight, boxes, row * ROOM + half, row, columns, EPS, WIDTH, RANKS)


@triton.jit(do_not_specialize=["rank"])
def post(partial, box, counts, ended, rank, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr, ROOM: tl.constexpr):
    """A program for each row. `ended` holds the last turn; each kernel writes only the copy that the other reads."""
    row, columns, turn = tl.program_id(0), tl.arange(0, WIDTH_PAD), tl.load(ended) + 1
    inside = columns < WIDTH
    tl.store(box + (2 * row + (turn & 1)) * ROOM + columns, tl.load(partial + row * WIDTH + columns, inside), inside)
    tl.store(counts + rank, turn, row == 0)


@triton.jit(do_not_specialize=["rank", "patience"])
def collect(
    out, residual, weight, boxes, counts, ended, late, rank, patience,
    EPS: tl.constexpr, WIDTH: tl.constexpr, WIDTH_PAD: tl.constexpr, RANKS: tl.constexpr, ROOM: tl.constexpr,
):  # fmt: skip
    """A program for each row, as none waits for another."""
    row, columns, turn = tl.program_id(0), tl.arange(0, WIDTH_PAD), tl.load(counts + rank)
    tl.store(ended, turn, row == 0)
    if _wait(counts, late, turn, patience, RANKS) == 0:
        tl.atomic_xchg(late, 1)
    _add_up(out, residual, weight, boxes, (2 * row + (turn & 1)) * ROOM + columns, row, columns, EPS, WIDTH, RANKS)
