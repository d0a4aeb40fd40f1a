"""Turns packed codes of 4 or 2 bits into an operand for the tensor cores."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def unpack(halves, zeros, BITS: tl.constexpr, TYPE: tl.constexpr):
    """Codes less their `zeros`, exactly, from int16 [rows, n]. Code j of a row's half-word i is column j * n + i.

    In that order no code has to leave the register in which it arrived, and Triton unpacks after its own shuffling.
    """
    codes = _planes(halves, zeros, 0, BITS, BITS, TYPE)
    codes = codes.permute(0, 2, 3, 1) if BITS == 4 else codes.permute(0, 2, 3, 4, 1)
    return codes.reshape(halves.shape[0], halves.shape[1] * 16 // BITS)


@triton.jit
def _planes(halves, zeros, SHIFT: tl.constexpr, APART: tl.constexpr, BITS: tl.constexpr, TYPE: tl.constexpr):
    """The codes at SHIFT, SHIFT + APART and so on, with a new axis for each bit of their number, the highest first."""
    if APART < 16:
        even = _planes(halves, zeros, SHIFT, 2 * APART, BITS, TYPE)
        codes = tl.join(even, _planes(halves, zeros, SHIFT + APART, 2 * APART, BITS, TYPE))
    elif INTERPRETED or TYPE.is_fp32():
        codes = ((halves >> SHIFT & 2**BITS - 1) - zeros).to(TYPE)
    else:
        # Two at a time. Under this exponent the last bit counts 1, which is far cheaper than a conversion.
        UNIT: tl.constexpr = 0x4300 if TYPE.is_bf16() else 0x6400
        MASK: tl.constexpr = 2**BITS - 1
        ASM: tl.constexpr = f"shr.b32 $0, $1, {SHIFT}; lop3.b32 $0, $0, {MASK * 0x10001}, {UNIT * 0x10001}, 0xea;"
        codes = tl.inline_asm_elementwise(ASM, "=r,r", [halves], tl.int16, is_pure=True, pack=2).to(TYPE, bitcast=True)
        codes -= (zeros | UNIT).to(tl.int16).to(TYPE, bitcast=True)
    return codes
