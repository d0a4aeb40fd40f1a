"""Sampling without sorting: find the lowest logit that top-k and top-p keep, then take a Gumbel-noised maximum.

A 16-bit logit has only 65,536 values, so a histogram with a bin for each stands in for the sorted vocabulary.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from engines.llmeng.cuda.kernels import FIELDS, LENGTH, SEAT, SEED, TEMPERATURE, TOP_K, TOP_P

BINS = tl.constexpr(2**16)


@triton.jit
def _real(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _is_cut(row):
    ONE: tl.constexpr = 0x3F800000  # The bits of floats that are not negative are in the floats' order.
    return (tl.load(row + TEMPERATURE) > 0) & ((tl.load(row + TOP_K) > 0) | (tl.load(row + TOP_P) < ONE))


@triton.jit
def _reorder(bits):
    """From a 16-bit float's bits to an integer in the same order, or back."""
    return bits ^ ((bits >> 15) & 0x7FFF)


@triton.jit
def _logit_of(bins, dtype: tl.constexpr):
    return _reorder(0x7FFF - bins).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def forbid(logits, rows, masks, VOCAB: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    """Apply one mask to a block of its row's logits."""
    index = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    words = tl.load(masks + index * WORDS + ids // 32, ids < VOCAB, 0)
    own = logits + tl.load(rows + index).to(tl.int64) * VOCAB + ids
    values = tl.load(own, ids < VOCAB, 0.0).to(tl.float32)
    tl.store(own, tl.where(((words >> (ids % 32)) & 1) == 1, values, -float("inf")), ids < VOCAB)


@triton.jit
def tally(histograms, logits, rows, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Count a block of logits, the highest in bin 0."""
    index = tl.program_id(0).to(tl.int64)
    if _is_cut(rows + index * FIELDS):
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        bits = tl.load(logits + index * VOCAB + ids, ids < VOCAB, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
        tl.atomic_add(histograms + index * BINS + (0x7FFF - _reorder(bits)), 1, ids < VOCAB, sem="relaxed")


@triton.jit
def find_floor(floors, histograms, logits, rows, BLOCK: tl.constexpr):
    """Walk down the histogram twice, for top-k and then top-p, and leave it empty. `logits` gives only their type."""
    index = tl.program_id(0).to(tl.int64)
    row, histogram = rows + index * FIELDS, histograms + index * BINS
    floor = -float("inf")
    if _is_cut(row):
        sharpness, top_k = 1 / _real(row + TEMPERATURE), tl.load(row + TOP_K)
        peak, total, above, last = -float("inf"), 0.0, 0, 0
        for start in range(0, BINS, BLOCK):
            bins = start + tl.arange(0, BLOCK)
            counts, values = tl.load(histogram + bins), _logit_of(bins, logits.dtype.element_ty)
            if tl.max(counts) > 0:
                kept = (counts > 0) & ((top_k == 0) | (above + tl.cumsum(counts, 0) - counts < top_k))
                peak = tl.maximum(peak, tl.max(tl.where(kept, values, -float("inf"))))
                total += tl.sum(counts * tl.exp(tl.where(kept, values - peak, -float("inf")) * sharpness))
                last = tl.maximum(last, tl.max(tl.where(kept, bins, 0)))
                above += tl.sum(counts)

        top_p, weight_above, floor = _real(row + TOP_P), 0.0, peak
        wanted = top_p * total
        if top_p >= 1:
            wanted *= 2  # Rounding must not cut the tail.
        for start in range(0, BINS, BLOCK):
            bins = start + tl.arange(0, BLOCK)
            counts, values = tl.load(histogram + bins), _logit_of(bins, logits.dtype.element_ty)
            if tl.max(counts) > 0:
                kept = (counts > 0) & (bins <= last)
                weights = counts * tl.exp(tl.where(kept, values - peak, -float("inf")) * sharpness)
                kept &= weight_above + tl.cumsum(weights, 0) - weights < wanted
                floor = tl.minimum(floor, tl.min(tl.where(kept, values, peak)))
                weight_above += tl.sum(weights)
                tl.store(histogram + bins, 0, counts > 0)
    tl.store(floors + index, floor)


@triton.jit
def race(best_scores, best_ids, logits, rows, floors, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """The winner among one block of a row's tokens."""
    index, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = rows + index * FIELDS
    ids = part * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + index * VOCAB + ids, ids < VOCAB, -float("inf")).to(tl.float32)
    temperature = _real(row + TEMPERATURE)
    if temperature > 0:
        seed = (tl.load(row + SEED).to(tl.int64) << 32) | tl.load(row + LENGTH).to(tl.int64)
        uniform = tl.minimum(tl.maximum(tl.rand(seed, ids), 2.0**-32), 1 - 2.0**-24)
        # An unlikely token wins only by a tiny draw, where 1 - uniform has lost the digits that matter.
        exponential = tl.where(uniform < 1e-3, uniform * (1 + uniform / 2), -tl.log(1 - uniform))
        noisy = scores - temperature * tl.log(exponential)
        scores = noisy if floors is None else tl.where(scores >= tl.load(floors + index), noisy, -float("inf"))
    score, place = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + index * tl.num_programs(1) + part, score)
    tl.store(best_ids + index * tl.num_programs(1) + part, part * BLOCK + place)


@triton.jit
def pick(
    tokens, last_tokens, best_scores, best_ids, rows, VOCAB: tl.constexpr, PARTS: tl.constexpr, PARTS_PAD: tl.constexpr
):
    index, parts = tl.program_id(0), tl.arange(0, PARTS_PAD)
    part = tl.argmax(tl.load(best_scores + index * PARTS + parts, parts < PARTS, -float("inf")), 0)
    # Even NaN logits must give a token that can be embedded.
    token = tl.minimum(tl.load(best_ids + index * PARTS + tl.minimum(part, PARTS - 1)), VOCAB - 1)
    tl.store(tokens + index, token)
    tl.store(last_tokens + tl.load(rows + index * FIELDS + SEAT), token)
