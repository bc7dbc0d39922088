"""Every primitive in plain vector IR. These define the meanings, and run where a target has nothing better.

Dot products take and give vectors of 32-bit lanes, each lane holding two or four narrow numbers.
"""

from matloom.jit import F32, I8, I16, I32, U8, U16, U32, Builder, Pointer, Type, Value, vectors


def widen_half(code: Builder, bits: Value) -> Value:
    """float16 bits (U16) to float32."""
    wide = bits.to(U32)
    shifted, exponent = (wide & 0x7FFF) << 13, wide & 0x7C00
    subnormal = ((wide & 0x3FF).to(I32).to(F32) * 2.0**-24).view(U32)
    normal = shifted + code.select(exponent == 0x7C00, code.constant(U32, 224 << 23), 112 << 23)
    return (code.select(exponent == 0, subnormal, normal) | (wide & 0x8000) << 16).view(F32)


def narrow_half(code: Builder, numbers: Value) -> Value:
    """float32 to float16 bits (U16), rounding to nearest even."""
    bits = numbers.view(U32)
    size = bits & 0x7FFFFFFF
    # Adding 0.5 leaves a float32 whose last place is float16's smallest step.
    subnormal = (size.view(F32) + 0.5).view(U32) - 0x3F000000
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    finite = code.select(size < 113 << 23, subnormal, code.minimum(normal, 0x7C00))
    return (code.select(size > 0x7F800000, 0x7E00, finite) | bits >> 16 & 0x8000).to(U16)


def narrow_bfloat(code: Builder, numbers: Value) -> Value:
    """float32 to bfloat16 bits (U16), rounding to nearest even. Hardware flushes subnormals."""
    bits = numbers.view(U32)
    rounded = bits + 0x7FFF + (bits >> 16 & 1)
    return (code.select(numbers != numbers, bits | 0x400000, rounded) >> 16).to(U16)


def broadcast(code: Builder, number: Value, lanes: int) -> Value:
    return number.splat(lanes)


def _sum_runs(products: Value, run: int) -> Value:
    lanes = products.type.lanes
    parts = [products.shuffle(range(first, lanes, run)) for first in range(run)]
    return sum(parts[1:], parts[0])


def pair_dot(code: Builder, sums: Value, a: Value, b: Value) -> Value:
    """sums + int16 · int16, two to a lane, wrapping."""
    return sums + _sum_runs(a.view(I16).to(I32) * b.view(I16).to(I32), 2)


def _quad_dot(sums: Value, a: Value, b: Value, a_type: Type) -> Value:
    a, b = a.view(a_type), b.view(I8)
    for k in range(4):
        picks = range(k, a.type.lanes, 4)
        sums += a.shuffle(picks).to(I32) * b.shuffle(picks).to(I32)
    return sums


def mixed_quad_dot(code: Builder, sums: Value, unsigned: Value, signed: Value) -> Value:
    """sums + uint8 · int8, four to a lane, wrapping."""
    return _quad_dot(sums, unsigned, signed, U8)


def signed_quad_dot(code: Builder, sums: Value, a: Value, b: Value) -> Value:
    """sums + int8 · int8, four to a lane, wrapping."""
    return _quad_dot(sums, a, b, I8)


def byte_pairs(code: Builder, unsigned: Value, signed: Value) -> Value:
    """uint8 · int8, two to an I16 lane. The caller sees to it that each sum fits: hardware saturates."""
    return _sum_runs(unsigned.view(U8).to(I16) * signed.view(I8).to(I16), 2)


def bfloat_dot(code: Builder, sums: Value, a: Value, b: Value) -> Value:
    """float32 sums + bfloat16 · bfloat16, two to a lane, the high pair first. Hardware flushes subnormals."""
    sums = code.fma((a & -0x10000).view(F32), (b & -0x10000).view(F32), sums)
    return code.fma((a << 16).view(F32), (b << 16).view(F32), sums)


def _pieces(lanes: int) -> list[int]:
    return [1 << power for power in range(lanes.bit_length())]


def load_partial(code: Builder, source: Pointer, count: Value, lanes: int) -> Value:
    """The first `count` elements, 0 to `lanes` of them, and then zeros. Nothing else is read."""
    result = code.variable(source.element.vector(lanes), 0)
    for is_whole in code.either(count == lanes):
        if is_whole:
            result.value = source.vector(0, lanes)
        # A piece for each bit of the count, the last piece first, each pushed in at the front.
        for piece in () if is_whole else _pieces(lanes)[:-1]:
            with code.when(count & piece != 0):
                picks = (lane % piece for lane in range(lanes))
                front = source.vector(count & -2 * piece, piece).shuffle(picks)
                result.value = front.shuffle([*range(piece), *range(lanes, 2 * lanes - piece)], result.value)
    return result.value


def store_partial(code: Builder, destination: Pointer, vector: Value, count: Value) -> None:
    """Store the first `count` lanes. Nothing else is written."""
    lanes = vector.type.lanes
    rest = code.variable(vector.type, vector)
    for piece in reversed(_pieces(lanes)):
        with code.when(count & piece != 0):
            destination[count & -2 * piece] = vectors.split(rest.value, piece)[0]
            rest.value = rest.value.shuffle((lane + piece) % lanes for lane in range(lanes))
