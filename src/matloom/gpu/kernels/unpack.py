"""Packed weights, widened in registers to exact 16-bit numbers for the tensor cores.

At full bandwidth an H100 has under five instructions to spend on each int4 weight, so codes are not
converted one by one. Read as a 16-bit float, a byte b is the subnormal b·2^−133 (bfloat16) or b·2^−24
(float16). One byte permutation puts two codes in the halves of a register, and one paired multiply-add
brings both into the normal range and subtracts their zero point.
"""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import INTERPRETED, e4m3_over_256, narrow, widen


@triton.jit
def to_register_order(tile):
    """Reorder the rows of a (64i, j) tile so that those which one thread multiplies are neighbours in memory.

    A thread of a tensor-core product holds rows r and r + 8 of every 64. Any order of rows gives the same
    sums, and this one lets it read them with one wide load.
    """
    rows: tl.constexpr = tile.shape[0]
    return tile.reshape(4, 8, rows // 64, 2, tile.shape[1]).permute(2, 0, 3, 1, 4).reshape(tile.shape)


@triton.jit
def from_register_order(tile):
    rows: tl.constexpr = tile.shape[0]
    return tile.reshape(rows // 64, 4, 2, 8, tile.shape[1]).permute(1, 3, 0, 2, 4).reshape(tile.shape)


@triton.jit
def quarters(tile):
    """The four consecutive quarters of a tile's columns."""
    even, odd = tl.split(tile.reshape(tile.shape[0], 2, 2, tile.shape[1] // 4).permute(0, 3, 1, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def halves(words, DTYPE: tl.constexpr):
    """The low and the high half of each word, along a new last axis."""
    low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return tl.join(low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True))


@triton.jit
def _spread_twin(words, selector, mask, factor, offset, DTYPE: tl.constexpr):
    """What `_spread`'s three instructions compute, for the interpreter."""
    words, selector = tl.broadcast(words, selector)
    low = (words >> (selector & 3) * 8) & 0xFF
    high = (words >> (selector >> 8 & 3) * 8) & 0xFF
    pairs = (low | high << 16) & mask
    zeros = tl.zeros(pairs.shape, tl.int32)
    codes = widen(halves(pairs, DTYPE), tl.float32)
    factors = widen(halves(factor + zeros, DTYPE), tl.float32)
    offsets = widen(halves(offset + zeros, DTYPE), tl.float32)
    low, high = tl.split(narrow(codes * factors + offsets, DTYPE).to(tl.int16, bitcast=True).to(tl.int32))
    return (low & 0xFFFF) | high << 16


@triton.jit
def _spread(words, selector, mask, factor, offset, DTYPE: tl.constexpr):
    """(two chosen bytes of each word & mask) · factor + offset, on pairs of 16-bit floats."""
    if INTERPRETED:
        return _spread_twin(words, selector, mask, factor, offset, DTYPE)
    else:
        KIND: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
        code: tl.constexpr = (
            "{.reg .b32 t; prmt.b32 t, $1, 0, $2; and.b32 t, t, $3; fma.rn." + KIND + " $0, t, $4, $5;}"
        )
        operands = [words, selector, mask, factor, offset]
        return tl.inline_asm_elementwise(code, "=r,r,r,r,r,r", operands, tl.int32, is_pure=True, pack=1)


@triton.jit
def _powers_of_two(below_largest, DTYPE: tl.constexpr):
    """A pair of DTYPE's largest power of two, divided by 2^below_largest."""
    if tl.bfloat16 == DTYPE:
        return 0x7F007F00 - below_largest * 0x00800080
    else:
        return 0x78007800 - below_largest * 0x04000400


@triton.jit
def level_unit(DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """What the levels that come from `int4_levels` and `int8_levels` must be multiplied by."""
    return (64.0 if tl.bfloat16 == DTYPE else 512.0) if PAIRED else 1.0


@triton.jit
def _by_row(even, odd):
    """Figures of even and of odd rows, interleaved and put in register order."""
    return to_register_order(tl.join(even, odd).permute(0, 2, 1).reshape(2 * even.shape[0], even.shape[1]))


@triton.jit
def group_scales(words, FORMAT: tl.constexpr):
    """float32 scales by row and group, from words that each hold those of two rows."""
    if FORMAT == "int4":
        words = (words & 0x0FFF0FFF) | 0x30003000
    return _by_row(words << 16, words & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def int4_offsets(words, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """Minus the zero points by row and group, in the form that `int4_levels` takes."""
    if PAIRED:
        ones = tl.full((1, 1), 1, tl.int32)
        factor = _powers_of_two(4 * ones, DTYPE) | -0x7FFF8000
        even = _spread(words, 0x4141 * ones, 0x00F000F0 * ones, factor, 0 * ones, DTYPE)
        odd = _spread(words, 0x4343 * ones, 0x00F000F0 * ones, factor, 0 * ones, DTYPE)
        return _by_row(even, odd)
    else:
        return -_by_row(words >> 12 & 15, words >> 28 & 15)


@triton.jit
def int4_levels(words, offsets, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """code − zero point for one group, (rows, 32), from its (rows, 4) words."""
    if PAIRED:
        pair = tl.arange(0, 4)[None, None, :]
        shift = pair // 2 * 4
        selector = 0x4140 + pair % 2 * 0x0202
        factor = _powers_of_two(shift, DTYPE)
        pairs = _spread(words[:, :, None], selector, 0x000F000F << shift, factor, offsets[:, :, None], DTYPE)
        levels = halves(pairs, DTYPE)
    else:
        k = tl.arange(0, 8)[None, None, :]
        levels = ((words[:, :, None] >> (k % 4 * 8 + k // 4 * 4) & 15) + offsets[:, :, None]).to(tl.float32)
    return widen(levels, DTYPE).reshape(words.shape[0], 32)


@triton.jit
def int8_levels(words, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """code − 128 for one group, (rows, 32), from its (rows, 8) words."""
    if PAIRED:
        ones = tl.full((1, 1, 1), 1, tl.int32)
        selector = 0x4140 + tl.arange(0, 2)[None, None, :] * 0x0202
        # A pair of −128 / level_unit: −2 in bfloat16, −1/4 in float16.
        offset = (-0x3FFF4000 if tl.bfloat16 == DTYPE else -0x4BFF4C00) * ones
        pairs = _spread(words[:, :, None], selector, -ones, _powers_of_two(0 * ones, DTYPE), offset, DTYPE)
        levels = halves(pairs, DTYPE)
    else:
        levels = ((words[:, :, None] >> tl.arange(0, 4)[None, None, :] * 8 & 255) - 128).to(tl.float32)
    return widen(levels, DTYPE).reshape(words.shape[0], 32)


@triton.jit
def float_values(codes, FORMAT: tl.constexpr, DTYPE: tl.constexpr):
    """A float format's codes as DTYPE; float8's come out 256 times too small."""
    if FORMAT == "float32":
        values = codes.to(tl.float32, bitcast=True)
    elif FORMAT == "float16":
        values = codes.to(tl.float16, bitcast=True)
    elif FORMAT == "bfloat16":
        values = halves(codes, tl.bfloat16).reshape(codes.shape[0], 2 * codes.shape[1])
    elif tl.bfloat16 == DTYPE:
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 4) & ~0x7800
        values = widen(bits.to(tl.bfloat16, bitcast=True), DTYPE) * 2.0**112
    else:
        values = e4m3_over_256(codes)
    return widen(values, DTYPE)
