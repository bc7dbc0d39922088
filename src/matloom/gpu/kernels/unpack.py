"""Packed weights, widened in registers to exact 16-bit numbers for the tensor cores.

At full bandwidth an H100 has under five instructions to spend on each int4 weight, so codes are not
converted one by one. Read as a 16-bit float, a byte b is the subnormal b·2^−133 (bfloat16) or b·2^−24
(float16). One byte permutation puts two codes in the halves of a register, and one paired multiply-add
brings both into the normal range and subtracts their zero point.
"""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import INTERPRETED, narrow, widen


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
def _permute_bytes(first, second, selector):
    """NVIDIA's `prmt`. Each nibble of `selector` picks one of the eight bytes, or with 8 added, its sign."""
    if INTERPRETED:
        first, second = tl.broadcast(first, second + 0 * selector)
        result = tl.zeros(first.shape, tl.int32)
        for place in tl.static_range(4):
            choice = selector >> 4 * place
            byte = tl.where(choice & 4 != 0, second, first) >> (choice & 3) * 8 & 0xFF
            result |= tl.where(choice & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
        return result
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [first, second, selector], tl.int32, True, 1)


@triton.jit
def _paired_fma(pairs, factor, offset, DTYPE: tl.constexpr):
    """Both halves of each word, times `factor`, plus `offset`. These two are the int16 bits of a DTYPE."""
    if INTERPRETED:
        pairs, factor = tl.broadcast(pairs, factor + 0 * offset)
        pairs, offset = tl.broadcast(pairs, offset)
        factor, offset = factor.to(DTYPE, bitcast=True), offset.to(DTYPE, bitcast=True)
        factors, offsets = (
            widen(tl.join(factor, factor), tl.float32),
            widen(tl.join(offset, offset), tl.float32),
        )
        return narrow(widen(halves(pairs, DTYPE), tl.float32) * factors + offsets, DTYPE)
    else:
        KIND: tl.constexpr = "bf16x2" if tl.bfloat16 == DTYPE else "f16x2"
        code: tl.constexpr = (
            "{.reg .b32 f, o; mov.b32 f, {$2, $2}; mov.b32 o, {$3, $3}; fma.rn." + KIND + " $0, $1, f, o;}"
        )
        words = tl.inline_asm_elementwise(code, "=r,r,h,h", [pairs, factor, offset], tl.int32, True, 1)
        return halves(words, DTYPE)


@triton.jit
def _power_of_two(below_largest, DTYPE: tl.constexpr):
    """The bits of DTYPE's largest power of two, divided by 2^below_largest."""
    if tl.bfloat16 == DTYPE:
        return (0x7F00 - below_largest * 0x0080).to(tl.int16)
    else:
        return (0x7800 - below_largest * 0x0400).to(tl.int16)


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
        factor = _power_of_two(4 * ones, DTYPE) | -0x8000
        even, odd = tl.split(_paired_fma(words >> 8 & 0x00F000F0, factor, (0 * ones).to(tl.int16), DTYPE))
        return _by_row(even, odd).to(tl.int16, bitcast=True)
    else:
        return -_by_row(words >> 12 & 15, words >> 28 & 15)


@triton.jit
def int4_levels(words, offsets, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """code − zero point for one group, (rows, 32), from its (rows, 4) words."""
    if PAIRED:
        pair = tl.arange(0, 4)[None, None, :]
        shift = pair // 2 * 4
        pairs = _permute_bytes(words[:, :, None], 0 * pair, 0x4140 + pair % 2 * 0x0202) & 0x000F000F << shift
        levels = _paired_fma(pairs, _power_of_two(shift, DTYPE), offsets[:, :, None], DTYPE)
    else:
        k = tl.arange(0, 8)[None, None, :]
        levels = ((words[:, :, None] >> (k % 4 * 8 + k // 4 * 4) & 15) + offsets[:, :, None]).to(tl.float32)
    return widen(levels, DTYPE).reshape(words.shape[0], 32)


@triton.jit
def int8_levels(words, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """code − 128 for one group, (rows, 32), from its (rows, 8) words."""
    if PAIRED:
        pair = tl.arange(0, 2)[None, None, :]
        pairs = _permute_bytes(words[:, :, None], 0 * pair, 0x4140 + pair * 0x0202)
        # −128 / level_unit: −2 in bfloat16, −1/4 in float16.
        offset = tl.full((1, 1, 1), -0x4000 if tl.bfloat16 == DTYPE else -0x4C00, tl.int16)
        levels = _paired_fma(pairs, _power_of_two(0 * pair, DTYPE), offset, DTYPE)
    else:
        levels = ((words[:, :, None] >> tl.arange(0, 4)[None, None, :] * 8 & 255) - 128).to(tl.float32)
    return widen(levels, DTYPE).reshape(words.shape[0], 32)


@triton.jit
def float8_values(words, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """A 256th of the weights, (rows, depth), from (rows / 4, depth) words that each hold four rows."""
    ROWS: tl.constexpr = 4 * words.shape[0]
    DEPTH: tl.constexpr = words.shape[1]
    row = tl.arange(0, 4)[None, :, None]
    even, odd = tl.split(words.reshape(ROWS // 4, 1, DEPTH // 2, 2))
    if PAIRED:
        pairs = _permute_bytes(even, odd, 0xC480 + row * 0x1111)
    else:
        pairs = (even << 24 - 8 * row >> 24 & 0xFFFF) | (odd << 24 - 8 * row >> 24 << 16)
    # Each half is now a code with its sign extended, whose other bits move to DTYPE's exponent and fraction.
    pairs = to_register_order(pairs.reshape(ROWS, DEPTH // 2))
    if tl.float16 == DTYPE:
        values = halves(pairs << 7 & -0x407F4080, DTYPE)
    elif PAIRED:
        factor, zero = tl.full((1, 1), 0x7780, tl.int16), tl.full((1, 1), -0x8000, tl.int16)
        values = _paired_fma(pairs << 4 & -0x780F7810, factor, zero, DTYPE)
    else:
        values = widen(halves(pairs << 4 & -0x780F7810, DTYPE), DTYPE) * 2.0**112
    return widen(values, DTYPE).reshape(ROWS, DEPTH)


@triton.jit
def float_values(codes, FORMAT: tl.constexpr, DTYPE: tl.constexpr, PAIRED: tl.constexpr):
    """A float format's codes as DTYPE, with the rows in register order."""
    if FORMAT == "float8_e4m3fn":
        values = float8_values(codes, DTYPE, PAIRED)
    elif FORMAT == "bfloat16":
        values = halves(to_register_order(codes), tl.bfloat16).reshape(codes.shape[0], 2 * codes.shape[1])
    else:
        values = codes.to(tl.float16 if FORMAT == "float16" else tl.float32, bitcast=True)
    return widen(values, DTYPE)
