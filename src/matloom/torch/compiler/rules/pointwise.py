"""Elementwise operators, casts and fills, as formulas.

A formula of a narrow float keeps float32's bits, except where a rounding would show: in a cast or a comparison.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from matloom.cpu.simd.activations import ACTIVATIONS
from matloom.cpu.simd.expressions import Expression, Term, apply, constant, round_to, source
from matloom.torch.bridge import DTYPE_OF
from matloom.torch.compiler.rules.table import Result, rule
from matloom.torch.compiler.sizes import Polynomial, Shape, Size
from matloom.torch.compiler.tape import Tape
from matloom.torch.compiler.values import Formula, Value, View, require

_Table: TypeAlias = dict[str, Callable[..., Expression]]  # By the names of operators.
_WIDE = (torch.float32, torch.int64, torch.bool)
where = partial(apply, "where")


def _kind(dtype: torch.dtype) -> type:
    return float if dtype.is_floating_point else bool if dtype == torch.bool else int


def rounded(x: Expression, dtype: torch.dtype) -> Expression:
    is_exact = x.operation == "round_to" and x.number == DTYPE_OF[dtype]
    return x if dtype in _WIDE or is_exact else round_to(x, DTYPE_OF[dtype])


def _as_stored(x: Expression, dtype: torch.dtype) -> Expression:
    return x if x.operation == "source" else rounded(x, dtype)


def to_kind(x: Expression, old: torch.dtype, new: torch.dtype) -> Expression:
    if _kind(old) is _kind(new):
        return x
    x = _as_stored(x, old)
    if new == torch.bool:
        return apply("ne", x, constant(_kind(old)(0)))
    return apply("to_float" if new.is_floating_point else "to_integer", x)


def _cast(x: Expression, old: torch.dtype, new: torch.dtype) -> Expression:
    return x if old == new else rounded(to_kind(_as_stored(x, old), old, new), new)


def count(shape: Shape, strides: Sequence[Size], first: Size = 0) -> Formula:
    return Formula(
        torch.int64,
        shape,
        shape,
        source(0),
        (View.of(None, torch.int64, shape, strides)._replace(offset=first),),
    )


def _operand(given: Any, dtype: torch.dtype) -> Value:
    """A number becomes a formula of the kind of `dtype`."""
    if isinstance(given, View | Formula):
        return given
    if isinstance(given, Polynomial):
        return count((), (), given)
    require(isinstance(given, int | float), f"it has an argument of {type(given).__name__}")
    kind = _kind(dtype)
    if kind is int:
        limits = torch.iinfo(dtype)
        require(limits.min <= given <= limits.max, f"{given} is beyond the range of {dtype}")
    with np.errstate(over="ignore"):
        number = float(np.float32(given)) if kind is float else kind(given)
    return Formula(torch.float32 if kind is float else dtype, (), (), constant(number))


def _storable(given: Any, dtype: torch.dtype) -> Any:
    """torch refuses to fill with a number that would overflow."""
    if isinstance(given, int | float) and dtype.is_floating_point and math.isfinite(given):
        require(abs(given) <= torch.finfo(dtype).max, f"{given} is beyond the range of {dtype}")
    return given


def elementwise(
    tape: Tape, dtype: torch.dtype, shape: Shape, function: Callable[..., Expression], *operands: Any
) -> Formula:
    """Of tensors and numbers, which `function` gets as the kind of number that `dtype` is."""
    values = [_operand(each, dtype) for each in operands]

    def on_terms(*terms: Expression) -> Expression:
        result = function(
            *(to_kind(term, value.dtype, dtype) for term, value in zip(terms, values, strict=True))
        )
        return rounded(result, dtype) if _kind(dtype) is int else result

    return tape.combine(dtype, shape, values, on_terms)


def converted(tape: Tape, x: Value, dtype: torch.dtype, shape: Shape | None = None) -> Value:
    if x.dtype == dtype and shape in (None, x.shape):
        return x
    return tape.combine(
        dtype, x.shape if shape is None else shape, [x], lambda term: _cast(term, x.dtype, dtype)
    )


def filled(tape: Tape, dtype: torch.dtype, shape: Shape, number: Any) -> Value:
    return converted(tape, _operand(_storable(number, dtype), dtype), dtype, shape)


def _common_dtype(operands: Sequence[Any]) -> torch.dtype:
    """torch's promotion, in which numbers and tensors with no dimensions count for less."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, View | Formula):
            return torch.empty([1] * bool(operand.shape), dtype=operand.dtype, device="meta")
        return 0 if isinstance(operand, Polynomial) else operand

    return torch.result_type(*map(stand_in, operands))


def is_nan(x: Expression) -> Expression:
    return apply("ne", x, x)


def _not(x: Expression) -> Expression:
    return apply("xor", x, constant(True))


def _maximum(a: Expression, b: Term) -> Expression:
    return where(is_nan(a), a, apply("maximum", a, b))


def _minimum(a: Expression, b: Term) -> Expression:
    return where(is_nan(a), a, apply("minimum", a, b))


def _exp(x: Expression) -> Expression:
    """Up to infinity, which the kernels' own does not reach."""
    is_large = x > 80.0
    return apply("exp", where(is_large, apply("minimum", x, 100.0) - 16.0, x)) * where(
        is_large, math.exp(16), 1.0
    )


def _log1p(x: Expression) -> Expression:
    more = 1.0 + x
    is_plain = apply("eq", more, 1.0) | apply("eq", x, math.inf)
    return where(is_plain, x, apply("log", more) * (x / (more - 1.0)))


def _expm1(x: Expression) -> Expression:
    half = apply("tanh", x * 0.5)
    return where(apply("abs", x) < 1.0, 2.0 * half / (1.0 - half), _exp(x) - 1.0)


def _nearest(x: Expression) -> Expression:
    size = apply("abs", x)
    return apply("copysign", where(size < 2.0**23, size + 2.0**23 - 2.0**23, size), x)


def _floor(x: Expression) -> Expression:
    return where(_nearest(x) > x, _nearest(x) - 1.0, _nearest(x))


def _softplus(x: Expression, beta: Term = 1.0, threshold: Term = 20.0) -> Expression:
    return where(x * beta > threshold, x, _log1p(_exp(x * beta)) / beta)


def _hard_sigmoid(x: Expression) -> Expression:
    return _minimum(_maximum(x + 3.0, 0.0), 6.0) / 6.0


def _elu(x: Expression, alpha: Term = 1.0, scale: Term = 1.0, input_scale: Term = 1.0) -> Expression:
    return where(x > 0.0, x, _expm1(x * input_scale) * alpha) * scale


# Each takes its operator's arguments in their order, as float32s.
_FLOAT_FUNCTIONS: _Table = {
    **{name: partial(apply, name) for name in ("sigmoid", "tanh", "silu", "sqrt", "log", "erf")},
    "div.Tensor div.Scalar": lambda a, b: a / b,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / apply("sqrt", x),
    "exp": _exp,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": lambda x: apply("log", x) / math.log(2),
    "log10": lambda x: apply("log", x) / math.log(10),
    "leaky_relu": lambda x, slope=0.01: where(x > 0.0, x, x * slope),
    "_prelu_kernel": lambda x, slope: where(x > 0.0, x, x * slope),
    "hardsigmoid": _hard_sigmoid,
    "hardswish": lambda x: x * _hard_sigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * apply("tanh", _softplus(x)),
    "elu": _elu,
}
_ROUNDINGS: _Table = {
    "round": _nearest,
    "floor": _floor,
    "ceil": lambda x: apply("neg", _floor(apply("neg", x))),
    "trunc": lambda x: apply("copysign", _floor(apply("abs", x)), x),
}
_NUMBER_FUNCTIONS: _Table = {
    "neg": partial(apply, "neg"),
    "abs": partial(apply, "abs"),
    "maximum clamp_min clamp_min.Tensor": _maximum,
    "minimum clamp_max clamp_max.Tensor": _minimum,
}
_BITWISE: _Table = {
    f"bitwise_{name}.Tensor bitwise_{name}.Scalar": partial(apply, operation)
    for name, operation in (("and", "and_"), ("or", "or_"), ("xor", "xor"))
}
_LOGICAL: _Table = {
    "logical_and": partial(apply, "and_"),
    "logical_or": partial(apply, "or_"),
    "logical_xor": partial(apply, "xor"),
    "logical_not": _not,
}
_COMPARISONS: _Table = {
    **{f"{name}.Tensor {name}.Scalar": partial(apply, name) for name in ("eq", "ne", "lt", "le")},
    "gt.Tensor gt.Scalar": lambda a, b: apply("lt", b, a),
    "ge.Tensor ge.Scalar": lambda a, b: apply("le", b, a),
}


def _function(
    function: Callable[..., Expression], kinds: tuple[type, ...], tape: Tape, result: Result, *operands: Any
) -> Value:
    require(_kind(result.dtype) in kinds, f"it has no kernel for {result.dtype}")
    return elementwise(tape, result.dtype, result.shape, function, *operands)


def _rounding(function: Callable[..., Expression], tape: Tape, result: Result, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return x
    return elementwise(tape, x.dtype, x.shape, lambda term: function(_as_stored(term, x.dtype)), x)


def _comparison(function: Callable[..., Expression], tape: Tape, result: Result, *operands: Any) -> Value:
    dtype = _common_dtype(operands)
    a, b = (_operand(each, dtype) for each in operands)

    def compare(*terms: Expression) -> Expression:
        return function(
            *(_as_stored(_cast(term, x.dtype, dtype), dtype) for term, x in zip(terms, (a, b), strict=True))
        )

    return tape.combine(torch.bool, result.shape, [a, b], compare)


def _register(table: _Table, lower: Callable[..., Value], *options: Any) -> None:
    for names, function in table.items():
        rule("formula", names)(partial(lower, function, *options))


_register(_FLOAT_FUNCTIONS, _function, (float,))
_register(_NUMBER_FUNCTIONS, _function, (float, int))
_register(_BITWISE, _function, (int, bool))
_register(_LOGICAL, _function, (bool,))
_register(_ROUNDINGS, _rounding)
_register(_COMPARISONS, _comparison)


def _scaled_sum(operation: str, tape: Tape, result: Result, a: Any, b: Any, alpha: Any) -> Value:
    if result.dtype == torch.bool:
        return elementwise(tape, torch.bool, result.shape, lambda a, b, alpha: a | b & alpha, a, b, alpha)
    if alpha == 1:
        return elementwise(tape, result.dtype, result.shape, partial(apply, operation), a, b)
    return elementwise(
        tape, result.dtype, result.shape, lambda a, b, c: apply(operation, a, b * c), a, b, alpha
    )


@rule("formula", "add.Tensor add.Scalar")
def _add(tape: Tape, result: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _scaled_sum("add", tape, result, a, b, alpha)


@rule("formula", "sub.Tensor sub.Scalar")
def _subtract(tape: Tape, result: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _scaled_sum("sub", tape, result, a, b, alpha)


@rule("formula", "rsub.Tensor rsub.Scalar")
def _subtract_from(tape: Tape, result: Result, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _scaled_sum("sub", tape, result, b, a, alpha)


@rule("formula", "mul.Tensor mul.Scalar")
def _multiply(tape: Tape, result: Result, a: Any, b: Any) -> Value:
    operation = "and_" if result.dtype == torch.bool else "mul"
    return elementwise(tape, result.dtype, result.shape, partial(apply, operation), a, b)


@rule("formula", "addcmul")
def _add_product(tape: Tape, result: Result, x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return _function(lambda x, a, b, value: x + value * a * b, (float, int), tape, result, x, a, b, value)


@rule("formula", "pow.Tensor_Scalar")
def _power(tape: Tape, result: Result, x: Value, exponent: Any) -> Value:
    require(exponent in (-2, -1, -0.5, 0.5, 1, 2, 3, 4), f"it has no kernel for the exponent {exponent}")

    def power(x: Expression) -> Expression:
        positive = (
            apply("sqrt", x) if abs(exponent) < 1 else reduce(Expression.__mul__, [x] * int(abs(exponent)))
        )
        return positive if exponent > 0 else 1.0 / positive

    return _function(power, (float, int) if exponent >= 1 else (float,), tape, result, x)


@rule("formula", "bitwise_not")
def _invert(tape: Tape, result: Result, x: Value) -> Value:
    ones = constant(True if x.dtype == torch.bool else -1)
    return elementwise(tape, x.dtype, x.shape, lambda term: apply("xor", term, ones), x)


@rule("formula", "isnan")
def _isnan(tape: Tape, result: Result, x: Value) -> Value:
    return tape.combine(torch.bool, x.shape, [x], is_nan)


@rule("formula", "isinf")
def _isinf(tape: Tape, result: Result, x: Value) -> Value:
    require(x.dtype.is_floating_point, f"it has no kernel for {x.dtype}")
    return tape.combine(
        torch.bool, x.shape, [x], lambda it: apply("eq", apply("abs", _as_stored(it, x.dtype)), math.inf)
    )


def activated(tape: Tape, x: Value, name: str | None) -> Value:
    require(name is None or name in ACTIVATIONS, f"there is no activation {name}")
    return x if name is None else elementwise(tape, x.dtype, x.shape, partial(apply, name), x)


@rule("formula", "relu")
def _relu(tape: Tape, result: Result, x: Value) -> Value:
    return _function(lambda term, zero: apply("maximum", zero, term), (float, int), tape, result, x, 0)


@rule("formula", "gelu")
def _gelu(tape: Tape, result: Result, x: Value, approximate: str = "none") -> Value:
    if approximate != "tanh" and x.dtype == torch.bfloat16:
        return elementwise(tape, x.dtype, x.shape, partial(apply, "short_gelu"), x)
    return activated(tape, x, "gelu_tanh" if approximate == "tanh" else "gelu")


@rule("formula", "glu")
def _glu(tape: Tape, result: Result, x: Value, dim: int = -1) -> Value:
    whole, half = tape.view(x), result.shape[dim]
    halves = whole.narrow(dim, 0, half), whole.narrow(dim, half, half)
    return _function(lambda a, b: a * apply("sigmoid", b), (float,), tape, result, *halves)


@rule("formula", "clamp clamp.Tensor")
def _clamp(tape: Tape, result: Result, x: Value, min: Any = None, max: Any = None) -> Value:
    for function, bound in ((_maximum, min), (_minimum, max)):
        if bound is not None:
            x = _function(function, (float, int), tape, result, x, _storable(bound, result.dtype))
    return x


@rule("formula", "hardtanh")
def _hardtanh(tape: Tape, result: Result, x: Value, min: Any = -1, max: Any = 1) -> Value:
    return _clamp(tape, result, x, min, max)


@rule("formula", "where.self")
def _where(tape: Tape, result: Result, condition: Value, yes: Any, no: Any) -> Value:
    require(condition.dtype == torch.bool, "its condition is not boolean")
    options = (
        converted(tape, _operand(_storable(it, result.dtype), result.dtype), result.dtype) for it in (yes, no)
    )
    return tape.combine(result.dtype, result.shape, [condition, *options], where)


@rule("formula", "masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(tape: Tape, result: Result, x: Value, mask: Value, value: Any) -> Value:
    return _where(tape, result, mask, value, x)


def _triangle(
    compare: Callable[..., Expression], tape: Tape, result: Result, x: Value, diagonal: Size = 0
) -> Value:
    offsets = count(x.shape[-2:], (-1, 1), -diagonal)
    keeps = tape.combine(torch.bool, offsets.shape, [offsets], lambda term: compare(term, constant(0)))
    return _where(tape, result, keeps, x, 0)


rule("formula", "tril")(partial(_triangle, partial(apply, "le")))
rule("formula", "triu")(partial(_triangle, lambda a, b: apply("le", b, a)))


@rule("formula", "_to_copy")
def _to_copy(tape: Tape, result: Result, x: Value, **options: Any) -> Value:
    require(not options.get("pin_memory"), "it pins memory")
    return converted(tape, x, result.dtype)


@rule("formula", "prims::convert_element_type")
def _convert(tape: Tape, result: Result, x: Value, dtype: torch.dtype) -> Value:
    return converted(tape, x, dtype)


@rule("formula", "copy fill.Tensor")
def _copy(tape: Tape, result: Result, old: Value, new: Value, non_blocking: bool = False) -> Value:
    return converted(tape, new, result.dtype, result.shape)


def _fill(number: Any, tape: Tape, result: Result, *arguments: Any, **options: Any) -> Value:
    """With no `number`, the last argument."""
    require(not options.get("pin_memory"), "it pins memory")
    return filled(tape, result.dtype, result.shape, arguments[-1] if number is None else number)


rule("formula", "full full_like new_full scalar_tensor fill.Scalar")(partial(_fill, None))
rule("formula", "zeros zeros_like new_zeros zero")(partial(_fill, 0))
rule("formula", "ones ones_like new_ones")(partial(_fill, 1))


@rule("formula", "arange arange.start arange.start_step")
def _arange(tape: Tape, result: Result, *bounds: Any, **options: Any) -> Value:
    require(not any(isinstance(each, float) for each in bounds), "its bounds are floats")
    require(result.dtype.itemsize >= 4, f"it has no kernel for {result.dtype}")
    first, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    return converted(tape, count(result.shape, [step], first), result.dtype)
