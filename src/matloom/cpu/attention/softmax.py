"""The online softmax between flash attention's GEMMs, on a strip of scores that is still in the nearest cache."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from operator import add
from typing import Any, NamedTuple

from matloom.cpu.runtime.params import Address, kernel_function
from matloom.cpu.simd import activations
from matloom.cpu.simd.access import clamp, load
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import BFLOAT16, FLOAT32, DType
from matloom.cpu.targets import Target
from matloom.jit import F32, F64, I32, I64, U16, Builder, Pointer, Type, Value, vectors

RUN = 16  # Rows of scratch memory have space for a multiple of this many numbers.

# 2**x on [-0.5, 0.5], to a relative error of 1e-7.
_POWER_OF_TWO = (1.0, 0.6931469776, 0.2402224208, 0.05550733745, 0.009671512812, 0.001326472721)
_ROUGH_POWER_OF_TWO = (1.0, 0.6932829271, 0.2422109594, 0.05500893106)  # To 1e-4, for rounding to bfloat16.
# Smaller float32 exponentials are zero: their products with values would be subnormal, which is slow on Intel.
_LEAST_POWER = -100
_BFLOAT_ONES = 0x3F803F80
_WAYS = 4  # Vectors in flight, to hide the exponential's latency.


class RowState(NamedTuple):
    """A word each. The last three hold a float of the scores' type."""

    limit: Any  # The row sees only keys before this one.
    mask: Any  # The address of its row of the mask.
    max: Any  # Its largest score so far.
    sum: Any  # Of exp(score − max); in the backward pass, one over that.
    shift: Any  # The max with this strip's scores; in the backward pass, the result's dot product with its gradient.


def row_state(states: Pointer, row: Value | int, number: Type) -> RowState:
    """Pointers to a row's fields."""
    at = states.offset(row * 8 * len(RowState._fields))
    return RowState(*(at.offset(8 * i).pointer(each) for i, each in enumerate((I64, I64, *[number] * 3))))


class Softmax(NamedTuple):
    accumulator_dtype: DType
    mask: DType | None
    adjacent: bool  # Whether the mask's keys are.
    rounds: bool = False  # Whether the exponentials are left as bfloat16, at the start of their row.


class StripParams(NamedTuple):
    scale: Any
    mask_gap: Any  # Bytes from one key of the mask to the next.
    scores_stride: Any
    other_stride: Any
    other_width: Any


class Strip(NamedTuple):
    """The arguments of these kernels: rows with a `RowState` each, and their scores of `keys` keys from `start`."""

    states: Address
    rows: Any
    start: Any
    keys: Any
    scores: Address
    other: Address = 0


def exp_nonpositive(code: Builder, x: Value, polynomial: Sequence[float] = _POWER_OF_TWO) -> Value:
    """exp(x) for x ≤ 0. In float32 it takes two thirds of the instructions of the general one."""
    if x.type.scalar != F32:
        return activations.exp(code, x)
    x = code.maximum(_LEAST_POWER * math.log(2), x)
    # Adding this leaves the nearest integer, counted from the least power, in the lowest bits.
    magic = 1.5 * 2**23 - _LEAST_POWER
    rounded = code.fma(x, 1 / math.log(2), magic)
    fraction = code.fma(x, 1 / math.log(2), magic - rounded)
    *lower, highest = (each * 2.0 ** (127 + _LEAST_POWER) for each in polynomial)
    result = code.constant(x.type, highest)
    for coefficient in reversed(lower):
        result = code.fma(result, fraction, coefficient)
    return result * (rounded.view(I32) << 23).view(F32)


def finite_max(code: Builder, row_max: Value) -> Value:
    """What to subtract from scores: a row that has seen nothing must not compute −inf − −inf."""
    return code.select(row_max == -math.inf, 0.0, row_max)


class _Rows:
    def __init__(
        self, code: Builder, target: Target, spec: Softmax, params: StripParams, strip: Strip
    ) -> None:
        self.code, self.target, self.spec, self.params, self.strip = code, target, spec, params, strip
        self.number = spec.accumulator_dtype.storage
        self.lanes = target.lanes(self.number)
        self.scale = params.scale.view(F64).to(self.number)

    def __iter__(self) -> Iterator[tuple[RowState, Pointer, Pointer]]:
        """Loop over the rows: each one's state, its scores, and its part of `other`."""
        with self.code.loop(self.strip.rows) as row:
            state = row_state(self.strip.states, row, self.number)
            self.visible = clamp(self.code, state.limit[0] - self.strip.start, self.strip.keys)
            self.mask_row = state.mask[0]
            scores = self.strip.scores.pointer(self.number).offset(row * self.params.scores_stride)
            yield state, scores, self.strip.other.pointer(self.number).offset(row * self.params.other_stride)

    def runs(self, whole: Value) -> Iterator[tuple[Value, int, Value | None]]:
        """Loop over the row: (first key, lanes, how many of them come before `whole` unless all do)."""
        wide = whole & -_WAYS * self.lanes
        with self.code.loop(0, wide, _WAYS * self.lanes) as key:
            yield key, _WAYS * self.lanes, None
        with self.code.loop(wide, self.strip.keys, self.lanes) as key:
            yield key, self.lanes, clamp(self.code, whole - key, self.lanes)

    def mask(self, key: Value, lanes: int, count: Value | None) -> Value:
        """Booleans, or numbers to add."""
        spec, gap = self.spec, self.params.mask_gap
        assert spec.mask
        at = self.mask_row.pointer(spec.mask.storage).offset((self.strip.start + key) * gap)
        mask = load(self.code, self.target, at, lanes, count, None if spec.adjacent else gap)
        if not spec.mask.is_float:
            return mask != 0
        return cast(self.code, self.target, mask, spec.mask, spec.accumulator_dtype)

    def exp(self, scores: Value) -> Value:
        parts = vectors.split(scores, self.lanes)
        polynomial = _ROUGH_POWER_OF_TWO if self.spec.rounds else _POWER_OF_TWO
        exp = partial(exp_nonpositive, self.code, polynomial=polynomial)
        return vectors.join(self.code.interleave(exp, parts))

    def store(self, row: Pointer, key: Value, terms: Value) -> Value:
        """Store exponentials, and give one vector that has the sum of them as they are stored."""
        code, target, lanes = self.code, self.target, self.lanes
        if not self.spec.rounds:
            row[key] = terms
            while terms.type.lanes > lanes:
                terms = add(*vectors.split(terms, terms.type.lanes // 2))
            return terms
        row.pointer(U16)[key] = rounded = target.narrow_bfloat(code, terms)
        if terms.type.lanes == lanes:
            return cast(code, target, rounded, BFLOAT16, FLOAT32)
        total, ones = code.constant(F32.vector(lanes), 0), code.constant(I32.vector(lanes), _BFLOAT_ONES)
        for pairs in vectors.split(rounded.view(I32), lanes):
            total = target.bfloat_dot(code, total, pairs, ones)
        return total

    def before(self, count: Value) -> Value:
        return self.code.constant(I32, range(self.lanes)) < count.to(I32)

    def scores(self, products: Pointer, key: Value, lanes: int, count: Value | None) -> Value:
        """Scaled and masked: −inf where the row does not look."""
        code, mask = self.code, self.spec.mask
        scores = products.vector(key, lanes)
        if mask and not mask.is_float:
            return code.select(self.mask(key, lanes, count), scores * self.scale, -math.inf)
        scores = code.fma(scores, self.scale, self.mask(key, lanes, count)) if mask else scores * self.scale
        return scores if count is None else code.select(self.before(count), scores, -math.inf)


def emit_reach(code: Builder, target: Target, spec: Softmax) -> None:
    """Returns about how many keys are left without those at the end that all of the rows have masked."""
    with kernel_function(code, StripParams, Strip, returns=I64) as (params, strip):
        rows = _Rows(code, target, spec, params, strip)
        reach = code.variable(I64, 0)
        # The last row usually reaches furthest, which spares the others the search.
        with code.loop(strip.rows) as turn:
            rows.mask_row = row_state(strip.states, strip.rows - 1 - turn, rows.number).mask[0]
            end = code.variable(I64, strip.keys)
            with code.repeat() as stop_if:
                stop_if(end.value <= reach.value)
                key = code.maximum(end.value - RUN, 0)
                attends = code.variable(I32, 1)
                with code.when(end.value >= RUN):
                    mask = rows.mask(key, RUN, None)
                    flags = mask != -math.inf if mask.type.kind == "float" else mask
                    attends.value = flags.view(Type.of("uint", RUN, 0)).to(I32)
                stop_if(attends.value != 0)
                end.value = key
            reach.value = code.maximum(reach.value, end.value)
        code.leave(reach.value)


def emit_softmax(code: Builder, target: Target, spec: Softmax) -> None:
    """One step: `scores` turns from Q·Kᵀ to exponentials, and `other`, which is P·V so far, is rescaled."""
    with kernel_function(code, StripParams, Strip) as (params, strip):
        rows = _Rows(code, target, spec, params, strip)
        vector, lanes = rows.number.vector(rows.lanes), rows.lanes
        for state, row, _ in rows:
            maxima = [code.variable(vector, state.max[0]) for _ in range(_WAYS)]
            for key, width, count in rows.runs(rows.visible):
                row[key] = scores = rows.scores(row, key, width, count)
                for largest, part in zip(maxima, vectors.split(scores, lanes), strict=False):
                    largest.value = code.maximum(part, largest.value)
            state.shift[0] = vectors.fold(vectors.join([each.value for each in maxima]), code.maximum)

        for state, row, accumulators in rows:
            row_max, row_sum = finite_max(code, state.shift[0]), code.variable(vector, 0)
            decay = exp_nonpositive(code, (state.max[0] - row_max).splat(lanes)).lane(0)
            for key, width, _ in rows.runs(strip.keys):
                row_sum.value += rows.store(row, key, rows.exp(row.vector(key, width) - row_max))
            state.max[0] = state.shift[0]
            state.sum[0] = code.fma(state.sum[0], decay, vectors.fold(row_sum.value, Value.__add__))
            with code.loop(0, params.other_width, RUN) as column:
                accumulators[column] = accumulators.vector(column, RUN) * decay


def emit_softmax_gradient(code: Builder, target: Target, spec: Softmax) -> None:
    """`scores` turns from Q·Kᵀ to the probabilities, and `other` from their gradient to that of Q·Kᵀ."""
    with kernel_function(code, StripParams, Strip) as (params, strip):
        rows = _Rows(code, target, spec, params, strip)
        for state, row, gradients in rows:
            row_max, reciprocal, shift = state.max[0], state.sum[0], state.shift[0]
            for key, width, count in rows.runs(rows.visible):
                # The forward pass may have summed in another order, and found a max that is a little lower.
                below = code.minimum(0.0, rows.scores(row, key, width, count) - row_max)
                row[key] = probabilities = rows.exp(below) * reciprocal
                result = probabilities * ((gradients.vector(key, width) - shift) * rows.scale)
                gradients[key] = result if count is None else code.select(rows.before(count), result, 0.0)
