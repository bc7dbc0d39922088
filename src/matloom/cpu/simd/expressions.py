"""Hashable expressions over rows: elementwise operations, and reductions along a row.

Their values are float32s, int64s or booleans. An operation's arguments have one type, and a bare number among them
is a float32. The row emitter and GEMM's epilogue both compile them.
"""

import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from matloom.cpu.simd.activations import ACTIVATIONS, copysign, erf, exp, log, short_gelu
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import FLOAT32, INT64, DType
from matloom.cpu.targets import Target
from matloom.jit import BOOL, F32, I64, Builder, Value

Term: TypeAlias = "Expression | float"

REDUCTIONS = ("row_sum", "row_max", "row_min", "row_integer_sum")

_CONSTANTS = {"constant": F32, "integer": I64, "boolean": BOOL}
_COSTLY = {*ACTIVATIONS, "exp", "log", "erf", "short_gelu"} - {"relu"}

_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{
        name: lambda _, a, b, name=name: getattr(operator, name)(a, b)
        for name in ("add", "sub", "mul", "truediv", "lt", "le", "eq", "ne", "and_", "or_", "xor")
    },
    **ACTIVATIONS,
    "abs": lambda _, x: abs(x),
    "neg": lambda _, x: -x,
    "to_float": lambda _, x: x.to(F32),
    "to_integer": lambda _, x: x.to(I64),
    "copysign": copysign,
    "exp": exp,
    "log": log,
    "erf": erf,
    "short_gelu": short_gelu,
    "sqrt": lambda code, x: code.intrinsic(f"sqrt.{x.type.suffix}", x.type, x),
    "maximum": Builder.maximum,
    "minimum": Builder.minimum,
    "where": Builder.select,
}


def _binary(name: str, reflected: bool = False) -> Callable[["Expression", Term], "Expression"]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


class Expression:
    """Equal ones are one object, so hashing and comparing take no time, however much of it is shared."""

    operation: str
    arguments: tuple["Expression", ...]
    number: Any  # A constant's value, which source or scalar this is, or the dtype to round to.
    varies: bool  # Whether it may differ between the columns of a row.
    _below: tuple["Expression", ...]

    def __new__(
        cls, operation: str, arguments: tuple["Expression", ...] = (), number: Any = None
    ) -> "Expression":
        key = operation, arguments, repr(number)  # -0.0 is not 0.0, and NaN is NaN.
        if known := _EXPRESSIONS.get(key):
            return known
        self = super().__new__(cls)
        self.operation, self.arguments, self.number = operation, arguments, number
        self.varies = operation in ("source", "column") or (
            operation not in REDUCTIONS and any(each.varies for each in arguments)
        )
        self._below = tuple(dict.fromkeys(node for each in arguments for node in each.nodes()))
        return _EXPRESSIONS.setdefault(key, self)

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("truediv"), _binary("truediv", reflected=True)
    __and__, __or__ = _binary("and_"), _binary("or_")
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)

    def __repr__(self) -> str:
        return f"{self.operation}({', '.join(map(repr, self.arguments or [self.number]))})"

    def nodes(self) -> tuple["Expression", ...]:
        """Each once. Arguments come before what uses them."""
        return *self._below, self

    def replace(self, replacements: Mapping["Expression", "Expression"]) -> "Expression":
        new = dict(replacements)
        for node in self.nodes():
            if node not in new:
                new[node] = Expression(
                    node.operation, tuple(map(new.__getitem__, node.arguments)), node.number
                )
        return new[self]

    @property
    def is_costly(self) -> bool:
        """Whether it has a function that takes dozens of instructions."""
        return any(node.operation in _COSTLY for node in self.nodes())


_EXPRESSIONS: WeakValueDictionary[Hashable, Expression] = WeakValueDictionary()

COLUMN = Expression("column")  # Its number, as a float32.
WIDTH = Expression("width")


def source(index: int) -> Expression:
    """A row of one of the operands."""
    return Expression("source", number=index)


def scalar(index: int) -> Expression:
    """A number that is given when the kernel runs, so that another value compiles nothing."""
    return Expression("scalar", number=index)


def apply(operation: str, *terms: Term) -> Expression:
    """An activation, a reduction, or another of the elementwise operations, by name."""
    if operation not in _ELEMENTWISE and operation not in REDUCTIONS:
        raise ValueError(f"an expression has no operation {operation!r}")
    arguments = (
        each if isinstance(each, Expression) else Expression("constant", number=each) for each in terms
    )
    return Expression(operation, tuple(arguments))


def constant(number: float) -> Expression:
    """A float32, an int64 or a boolean, as the number's own type says."""
    return Expression({int: "integer", bool: "boolean"}.get(type(number), "constant"), number=number)


def round_to(x: Expression, dtype: DType) -> Expression:
    """A float32 or an int64, as it would be after being stored in a narrower dtype of its kind."""
    return Expression("round_to", (x,), dtype)


def evaluate(
    code: Builder, target: Target, expression: Expression, lanes: int, known: dict[Expression, Value]
) -> Value:
    """One vector of it. `known` has the sources, scalars and reductions, and gains what is computed."""
    if expression not in known:
        if expression.operation in _CONSTANTS:
            return code.constant(_CONSTANTS[expression.operation].vector(lanes), expression.number)
        arguments = [evaluate(code, target, each, lanes, known) for each in expression.arguments]
        if expression.operation == "round_to":
            wide = FLOAT32 if expression.number.is_float else INT64
            known[expression] = cast(code, target, arguments[0], wide, expression.number, wide)
        else:
            known[expression] = _ELEMENTWISE[expression.operation](code, *arguments)
    return known[expression]
