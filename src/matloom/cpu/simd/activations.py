"""Activation functions on float32 and float64 vectors, good to a few units in the last place. NaN stays NaN."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from matloom.jit import F32, I32, I64, Builder, Value

_ERFC_REACH = 26.0  # Beyond it erfc is below 1e-295.
# The logarithm of the normal distribution's upper tail. Beyond 6 it falls faster than that does, and never rises.
_LOG_TAIL = (
    -0.693144209, -0.79797931, -0.317810502, -0.037364802, 0.00587348703, -0.000637502291, 4.15559806e-05,
    -1.20517199e-06,
)  # fmt: skip
_POWER_OF_TWO = (
    0.999999261,
    0.693121808,
    0.240247449,
    0.0559179158,
    0.00957011894,
)  # On [−0.5, 0.5], to 3e-6.


def _polynomial(code: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    result = code.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = code.fma(result, x, coefficient)
    return result


def _exp_parts(code: Builder, x: Value) -> tuple[Value, Value]:
    """(s, p) with exp(x) = s + s·p, for x up to about 88. Where that would be subnormal, s is zero."""
    integer, fraction, bias, terms = (I32, 23, 127, 7) if x.type.bits == 32 else (I64, 52, 1023, 13)
    x = code.maximum(-bias * math.log(2), x)
    # Adding this leaves the nearest integer, with the exponent's bias, in the lowest bits.
    magic = 1.5 * 2**fraction + bias
    rounded = code.fma(x, 1 / math.log(2), magic)
    n = rounded - magic
    high = 0.693145751953125  # ln 2 in so few bits that n times it is exact.
    rest = code.fma(n, -1.4286068203094173e-06, code.fma(n, -high, x))
    series = _polynomial(code, rest, [1 / math.factorial(power) for power in range(1, terms + 1)])
    return (rounded.view(integer) << fraction).view(x.type.scalar), series * rest


def exp(code: Builder, x: Value) -> Value:
    """For x up to about 88. Results below the smallest normal number are zero."""
    scale, fraction = _exp_parts(code, x)
    return code.fma(scale, fraction, scale)


def log(code: Builder, x: Value) -> Value:
    """For float32."""
    is_subnormal = x < 2.0**-126
    bits = code.select(is_subnormal, x * 2.0**23, x).view(I32)
    # x is 2**exponent times a number between √½ and √2.
    exponent = bits - 0x3F3504F3 >> 23
    near_one = (bits - (exponent << 23)).view(F32)
    ratio = (near_one - 1.0) / (near_one + 1.0)
    series = ratio * _polynomial(code, ratio * ratio, [2 / odd for odd in range(1, 11, 2)])
    result = code.fma(
        exponent.to(F32) - code.select(is_subnormal, code.constant(F32, 23), 0), math.log(2), series
    )
    special = code.select(x == 0, -math.inf, code.select(x < 0, math.nan, x))
    return code.select((x > 0) & (x < math.inf), result, special)


def copysign(code: Builder, size: Value, sign: Value) -> Value:
    return code.intrinsic(f"copysign.{size.type.suffix}", size.type, size, sign)


def sigmoid(code: Builder, x: Value) -> Value:
    small = exp(code, -abs(x))
    return code.select(x < 0, small, 1.0) / (1.0 + small)


def tanh(code: Builder, x: Value) -> Value:
    scale, fraction = _exp_parts(code, -2.0 * abs(x))
    minus = code.fma(scale, fraction, scale - 1.0)
    return copysign(code, minus / (minus + 2.0), x)


@cache
def _tail_fit(degree: int) -> tuple[float, list[float]]:
    """erfc(z)·exp(z²)/(2t) as a polynomial in t − middle, for t = 1/(2 + z), where it is smooth."""

    def smooth(t: float) -> float:
        z = 1 / t - 2
        if z < 1:
            return math.erfc(z) * math.exp(z * z) / (2 * t)
        # Laplace's continued fraction, which has no large exponent to round.
        fraction = z
        for term in range(400, 0, -1):
            fraction = z + term / 2 / fraction
        return 1 / (fraction * math.sqrt(math.pi) * 2 * t)

    low, high = 1 / (2 + _ERFC_REACH), 0.5
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(smooth), degree, domain=[low, high])
    # Interpolating loses a few bits, which a fit of what it left over gives back.
    fit += fit.interpolate(lambda t: np.vectorize(smooth)(t) - fit(t), degree, domain=[low, high])
    powers = np.polynomial.chebyshev.cheb2poly(fit.coef)
    return (low + high) / 2, [float(each) * (2 / (high - low)) ** power for power, each in enumerate(powers)]


def gelu(code: Builder, x: Value) -> Value:
    middle, coefficients = _tail_fit(8 if x.type.bits == 32 else 24)
    t = 1.0 / code.fma(abs(x), math.sqrt(0.5), 2.0)
    tail = exp(code, x * x * -0.5) * t * _polynomial(code, t - middle, coefficients)
    return x * code.select(x < 0, tail, 1.0 - tail)


def short_gelu(code: Builder, x: Value) -> Value:
    """For float32 on its way to bfloat16: good to 1e-5 above −5, in half of the instructions."""
    power = code.maximum(-127.0, _polynomial(code, abs(x), [each / math.log(2) for each in _LOG_TAIL]))
    magic = 1.5 * 2**23 + 127
    rounded = power + magic
    tail = _polynomial(code, power - (rounded - magic), _POWER_OF_TWO) * (rounded.view(I32) << 23).view(F32)
    return x * code.select(x < 0, tail, 1.0 - tail)


def erf(code: Builder, x: Value) -> Value:
    """For float32."""
    middle, coefficients = _tail_fit(8)
    t = 1.0 / (abs(x) + 2.0)
    far = code.fma(exp(code, -x * x) * t * -2.0, _polynomial(code, t - middle, coefficients), 1.0)
    taylor = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
    return code.select(abs(x) < 0.5, x * _polynomial(code, x * x, taylor), copysign(code, far, x))


def gelu_tanh(code: Builder, x: Value) -> Value:
    factor = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(code, x * code.fma(x * x, factor * 0.044715, factor))


ACTIVATIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "relu": lambda code, x: code.maximum(0.0, x),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": lambda code, x: x * sigmoid(code, x),
    "sigmoid": sigmoid,
    "tanh": tanh,
}
