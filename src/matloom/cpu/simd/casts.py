"""NumPy's casts, on vectors."""

import ml_dtypes
import numpy as np

from matloom.cpu.simd.dtypes import DType, accumulator_for
from matloom.cpu.targets import Target, fallbacks
from matloom.jit import F32, F64, I8, I16, I32, U8, U16, U32, U64, Builder, Type, Value


def _swap_bytes(code: Builder, stored: Value) -> Value:
    bits = stored.view(Type.of("uint", stored.type.bits, 0))
    return code.intrinsic(f"bswap.{bits.type.suffix}", bits.type, bits).view(stored.type.scalar)


def float8_as_half(codes: Value) -> Value:
    """The float16 bits of an e4m3 number divided by 256. NaN comes out as a number."""
    return (codes.view(I8).to(I16) << 7 & 0xBFFF).view(U16)


def _decode(code: Builder, target: Target, stored: Value, name: str) -> Value:
    match name:
        case "float16":
            return target.widen_half(code, stored)
        case "bfloat16":
            return (stored.to(U32) << 16).view(F32)
        case "float8_e5m2":
            return target.widen_half(code, stored.to(U16) << 8)
        case "float8_e4m3fn":
            half = float8_as_half(stored)
            return target.widen_half(code, code.select(half & 0x3F80 == 0x3F80, 0x7E00, half)) * 256.0
        case "bool":
            return code.minimum(stored, 1)
    return stored


def _round_to_odd(wide: Value) -> Value:
    """A float32 that still rounds correctly to float16 and float8."""
    if wide.type.scalar != F64:
        return wide.to(F32)
    bits, dropped = wide.view(U64), (1 << 29) - 1
    return ((bits | (bits & dropped) + dropped) & ~dropped).view(F64).to(F32)


def _round_to_float8(code: Builder, single: Value, to: DType) -> Value:
    """The nearest code, ties to even."""
    limits, size = ml_dtypes.finfo(np.dtype(to.name)), abs(single)
    bits, dropped = size.view(I32), 23 - limits.nmant
    rounded = bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped
    # The code after the largest number is infinity in e5m2, and NaN in e4m3.
    overflow = 0x7C if to.name == "float8_e5m2" else 0x7E if to.saturates else 0x7F
    normal = code.minimum(rounded - (126 + limits.minexp << limits.nmant), overflow)
    # float32 near this power of two has the spacing of the subnormals.
    subnormal = (size + 2.0 ** (dropped + limits.minexp)).view(I32) & 0xF
    codes = code.select(size != size, 0x7F, code.select(size < 2.0**limits.minexp, subnormal, normal))
    return (codes | single.view(I32) >> 24 & 0x80).to(U8)


def _encode(code: Builder, target: Target, number: Value, to: DType) -> Value:
    match to.name:
        case "float16":
            return target.narrow_half(code, _round_to_odd(number))
        case "float8_e4m3fn" | "float8_e5m2":
            return _round_to_float8(code, _round_to_odd(number), to)
        case "bfloat16":
            return (target if to.flushes else fallbacks).narrow_bfloat(code, number.to(F32))
        case "bool":
            return (number != 0).to(U8)
    return number.to(to.storage)


def is_round_trip(*chain: DType) -> bool:
    """Whether a float comes back as it was, from a dtype that holds all of its values."""
    own = chain[0]
    return own.is_float and own == chain[-1] and {*chain} <= {own, accumulator_for(own)}


def cast(code: Builder, target: Target, stored: Value, *chain: DType) -> Value:
    """A vector stored as `chain[0]`, cast to each of the others in turn, and stored as the last."""
    if is_round_trip(*chain) and not chain[0].swapped:
        return stored
    name = chain[0].name
    if chain[0].swapped:
        stored = _swap_bytes(code, stored)
    if all(element.name == "bool" for element in chain):
        return _decode(code, target, stored, name)  # Any byte but 0 is true.
    for element in chain[1:]:
        if element.name != name:
            stored = _encode(code, target, _decode(code, target, stored, name), element)
            name = element.name
    return _swap_bytes(code, stored) if len(chain) > 1 and chain[-1].swapped else stored
