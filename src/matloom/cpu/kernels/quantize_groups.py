"""Choosing the scale of a group of 32 weights, for 16 rows at once: a vector is a column.

Weights come divided by their row's largest magnitude. No multiply-add is fused and no sum crosses lanes,
so every processor makes the same choices.
"""

from typing import NamedTuple

import numpy as np

from matloom.cpu.kernels.quantize_read import FLOATS, SIDE, WORDS
from matloom.formats import GROUP_SIZE, int4, int8
from matloom.jit import F32, I16, I32, Builder, Operand, Pointer, Value

# Adding this rounds to an integer, which then stands in the low bits.
_ROUNDER = 1.5 * 2**23
_BFLOAT_STEP = 1 << 16

# int8 tries this many consecutive bfloat16 scales, from the one that just covers the group.
_INT8_TRIALS = 8
_INT8_LEAST_PEAK = 2.0**-118  # Below this a scale would be subnormal.

# int4 tries spreading a group's range over so many steps. Beyond 15 the ends are clipped.
_INT4_FEWEST_STEPS, _INT4_STEP_INCREMENT, _INT4_TRIALS = 14.0, 0.25, 12
_INT4_LEAST_SCALE = 2.0**-31
# A weight of its group's mean square counts this much more than a zero: models lean on their large weights.
_EMPHASIS = 0.3


class Group(NamedTuple):
    """The columns to encode, and the places for the result."""

    values: Pointer
    spare: Pointer
    importance: Pointer
    row_scales: Value
    codes: Pointer
    scales: Pointer


def _nearest(number: Value) -> Value:
    return number + _ROUNDER - _ROUNDER


def _clamp(code: Builder, number: Value, least: Operand, most: Operand) -> Value:
    """A NaN gives `least`."""
    return code.minimum(code.maximum(number, least), most)


def _down_to_bfloat(number: Value) -> Value:
    return (number.view(I32) & -_BFLOAT_STEP).view(F32)


def _to_bfloat(number: Value) -> Value:
    return _down_to_bfloat((number.view(I32) + _BFLOAT_STEP // 2).view(F32))


def _without_overflow(code: Builder, scale: Value, largest_level: Operand, row_scales: Value) -> Value:
    """Rounding may carry a weight past its row's largest, but must not carry it past float32's."""
    headroom = code.maximum(float(np.finfo(np.float32).max) * (1 - 2**-20) / row_scales, 1)
    return code.minimum(scale, _down_to_bfloat(headroom / largest_level))


def _store_codes(
    code: Builder, group: Group, inverse: Value, zero: Operand, limits: tuple[int, int], shifts: list[int]
) -> None:
    """Round the columns to levels within `limits`, and put each run of them in a word, at `shifts`."""
    with code.loop(GROUP_SIZE // len(shifts)) as step:
        word = code.constant(WORDS, 0)
        for place, shift in enumerate(shifts):
            level = _nearest(group.values[step * len(shifts) + place] * inverse) + zero
            word |= _clamp(code, level, *limits).to(I32) << shift
        group.codes.pointer(WORDS)[step] = word


def encode_int8(code: Builder, group: Group) -> None:
    """Nearby scales differ by a tenth in how well the weights happen to round: take the luckiest."""
    peak = code.variable(FLOATS, 0)
    with code.loop(GROUP_SIZE) as column:
        peak.value = code.maximum(peak.value, abs(group.values[column]))
    # Rounding this down by 2^−8 at most, the peak still rounds to 127.
    first = _to_bfloat(code.maximum(peak.value, _INT8_LEAST_PEAK) / int8.LARGEST)
    best, least_cost = code.variable(FLOATS, first), code.variable(FLOATS, np.inf)
    with code.loop(0, _INT8_TRIALS, 2) as trial:
        scales = [(first.view(I32) + (trial + each).to(I32) * _BFLOAT_STEP).view(F32) for each in range(2)]
        inverses, sums = [1 / scale for scale in scales], [code.variable(FLOATS, 0) for _ in scales]
        with code.loop(GROUP_SIZE) as column:
            for inverse, total in zip(inverses, sums, strict=True):
                exact = group.values[column] * inverse
                error = exact - _nearest(exact)
                total.value += error * error
        for scale, total in zip(scales, sums, strict=True):
            growth = scale / first
            cost = total.value * growth * growth
            best.value = code.select(cost < least_cost.value, scale, best.value)
            least_cost.value = code.minimum(cost, least_cost.value)

    scale = _without_overflow(code, best.value, int8.LARGEST, group.row_scales)
    is_zero = peak.value < _INT8_LEAST_PEAK
    limits = int8.ZERO - int8.LARGEST, int8.ZERO + int8.LARGEST
    _store_codes(code, group, code.select(is_zero, 0, 1 / scale), int8.ZERO, limits, [0, 8, 16, 24])
    group.scales[0] = (code.select(is_zero, 0, scale).view(I32) >> 16).to(I16)


def _weigh(code: Builder, group: Group) -> tuple[Value, Value]:
    """Fill `spare` with how much each weight's error counts, and give the ends of a range that includes 0."""
    low, high, energy = (code.variable(FLOATS, 0) for _ in range(3))
    with code.loop(GROUP_SIZE) as column:
        value = group.values[column]
        low.value, high.value = code.minimum(low.value, value), code.maximum(high.value, value)
        energy.value += value * value
    emphasis = _EMPHASIS * GROUP_SIZE / code.maximum(energy.value, _INT4_LEAST_SCALE**2)
    with code.loop(GROUP_SIZE) as column:
        value = group.values[column]
        group.spare[column] = (value * value * emphasis + 1) * group.importance[column].splat(SIDE)
    return low.value, high.value


def encode_int4(code: Builder, group: Group) -> None:
    """Each trial centres the range on the 16 levels, rounds, and fits the scale to that by least squares."""
    low, high = _weigh(code, group)
    span, middle = code.maximum(high - low, _INT4_LEAST_SCALE), (high + low) * 0.5
    per_span = 1 / span
    best_scale, best_zero = code.variable(FLOATS, _INT4_LEAST_SCALE), code.variable(FLOATS, 0)
    least_cost = code.variable(FLOATS, np.inf)
    with code.loop(_INT4_TRIALS) as trial:
        inverse = per_span * (trial.to(I32).to(F32) * _INT4_STEP_INCREMENT + _INT4_FEWEST_STEPS)
        zero = _clamp(code, _nearest(int4.LARGEST / 2 - middle * inverse), 0, int4.LARGEST)
        lowest, highest = -zero, int4.LARGEST - zero
        overlap, size = code.variable(FLOATS, 0), code.variable(FLOATS, 0)
        with code.loop(0, GROUP_SIZE, 2) as pair:
            for column in (pair, pair + 1):
                value = group.values[column]
                level = _clamp(code, _nearest(value * inverse), lowest, highest)
                weighted = level * group.spare[column]
                overlap.value += weighted * value
                size.value += weighted * level
        scale = _to_bfloat(code.maximum(overlap.value / size.value, _INT4_LEAST_SCALE))
        # The weighted squared error, less a term that all trials share.
        cost = scale * (scale * size.value - 2 * overlap.value)
        is_better = cost < least_cost.value
        for best, found in ((best_scale, scale), (best_zero, zero), (least_cost, cost)):
            best.value = code.select(is_better, found, best.value)

    zero = best_zero.value
    scale = _without_overflow(
        code, best_scale.value, code.maximum(zero, int4.LARGEST - zero), group.row_scales
    )
    _store_codes(code, group, 1 / scale, zero, (0, int4.LARGEST), [0, 8, 16, 24, 4, 12, 20, 28])
    group.scales[0] = (scale.view(I32) >> 16 & int4.SCALE_MASK | zero.to(I32) << int4.ZERO_SHIFT).to(I16)
