"""Matrix products and attention."""

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.fx import Node

from matloom.cpu.attention.plan import Problem
from matloom.formats import rounds_input
from matloom.formats.weights import WeightsSpec
from matloom.shapes.sequences import attention_scale
from matloom.torch.bridge import DTYPE_OF
from matloom.torch.compiler import planning
from matloom.torch.compiler.rules.pointwise import activated, converted, elementwise
from matloom.torch.compiler.rules.table import Result, rule
from matloom.torch.compiler.sizes import is_fixed
from matloom.torch.compiler.steps import Call, Packed, Planned, Product
from matloom.torch.compiler.tape import Tape
from matloom.torch.compiler.values import FLOATS, Formula, Value, View, require
from matloom.torch.compiler.weights import Computed, Part, Recipe, Source, pack
from matloom.torch.ops import attention, matmul, packed  # noqa: F401  (They define the operators.)


def recipe_for(tape: Tape, weight: Value, make: Callable[..., Any], *options: Any) -> Recipe | None:
    """For `make(weight, *options)`, if it follows from the module's weights alone."""
    positions: dict[int, Source] = {}

    def term(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(term, argument))
        if not isinstance(argument, Node):
            return argument
        if argument.op == "placeholder":
            return positions.setdefault(tape.weight_positions[argument], Source(len(positions)))
        return Computed(argument.target, term(argument.args), term(list(argument.kwargs.items())))  # type: ignore[arg-type]

    if weight not in tape.constants:
        return None
    return Recipe(Computed(make, (term(tape.constants[weight]), *options)), tuple(positions))


def packed_weight(
    tape: Tape, weight: Value, arrange: Callable[..., Any], dtype: torch.dtype
) -> Packed | None:
    """`arrange` makes it a matrix with a row for each column of the result."""
    format = DTYPE_OF[dtype].name
    recipe = recipe_for(tape, weight, _arrange_and_pack, arrange, format)
    return recipe and Packed(format, (Part(recipe, 0),))


def _arrange_and_pack(weight: torch.Tensor, arrange: Callable[..., Any], format: str) -> Any:
    return pack(arrange(weight), format)


def require_floats(*values: Any) -> None:
    for value in values:
        require(value is None or value.dtype in FLOATS, f"it has no kernel for {value and value.dtype}")


def as_bias(tape: Tape, bias: Value | None, out: View) -> View | None:
    """A cast of it need not be stored: the epilogue adds it with all of its bits."""
    if isinstance(bias, Formula) and bias.expression.operation == "round_to" and not bias.reduced:
        uncast = bias._replace(dtype=torch.float32, expression=bias.expression.arguments[0])
        bias = uncast.view or bias
    return bias and tape.view(bias).expand(out.shape)


def _dense_layer(tape: Tape, result: Result, x: Value, right: View | Packed, bias: Value | None) -> Value:
    rows = prod(x.shape[:-1])
    left = tape.reshape(x, (rows, x.shape[-1]))
    out = View.new(result.dtype, (rows, result.shape[-1]))
    left = tape.rows(left) if isinstance(right, Packed) else tape.view(left)
    tape.items.append(Product(out, left, right, as_bias(tape, bias, out)))
    return tape.reshape(out, result.shape)


def _right(tape: Tape, matrix: Value, dtype: torch.dtype) -> View | Packed:
    return packed_weight(tape, matrix, torch.t, dtype) or tape.view(converted(tape, matrix, dtype))


@rule("kernel", "mm")
def _mm(tape: Tape, result: Result, a: Value, b: Value) -> Value:
    require_floats(a, b)
    require(a.dtype == b.dtype, "its operands differ in dtype")
    return _dense_layer(tape, result, a, _right(tape, b, b.dtype), None)


def _scaled(tape: Tape, result: Result, product: Value, addend: Value, beta: Any, alpha: Any) -> Value:
    if beta == 0:  # Not even a NaN of the addend counts.
        return elementwise(tape, result.dtype, result.shape, operator.mul, product, alpha)
    return elementwise(
        tape, result.dtype, result.shape, lambda p, a, c, b: p * a + c * b, product, alpha, addend, beta
    )


@rule("kernel", "addmm")
def _addmm(
    tape: Tape, result: Result, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    require_floats(a)
    require(a.dtype == b.dtype == bias.dtype, "its operands differ in dtype")
    if beta == alpha == 1:
        return _dense_layer(tape, result, a, _right(tape, b, b.dtype), bias)
    return _scaled(tape, result, _mm(tape, result, a, b), bias, beta, alpha)


def _batched(tape: Tape, result: Result, a: Value, b: Value) -> Value:
    """Of operands with at least two dimensions."""
    if not any(stride for view in Formula.of(b).sources for stride in view.strides[:-2]):
        matrix = tape.viewed(b, lambda view: view.strided(view.shape[-2:], view.strides[-2:]))
        if a.shape[:-1] == result.shape[:-1]:
            return _dense_layer(tape, result, a, _right(tape, matrix, b.dtype), None)
    views = tape.view(a), tape.view(b), View.new(result.dtype, result.shape)
    is_dynamic = not is_fixed(*a.shape, *b.shape)
    problem = *(view.layout for view in views), DTYPE_OF[a.dtype], is_dynamic
    tape.items.append(Planned(views[-1], Call(planning.batched_product, problem, views)))
    return views[-1]


@rule("kernel", "bmm")
def _bmm(tape: Tape, result: Result, a: Value, b: Value) -> Value:
    require_floats(a)
    require(a.dtype == b.dtype, "its operands differ in dtype")
    return _batched(tape, result, a, b)


@rule("kernel", "baddbmm")
def _baddbmm(
    tape: Tape, result: Result, addend: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1
) -> Value:
    return _scaled(tape, result, _bmm(tape, result, a, b), addend, beta, alpha)


@rule("kernel", "matloom::matmul")
def _own_matmul(tape: Tape, result: Result, a: Value, b: Value, dtype: Any, out_dtype: Any) -> Value:
    require_floats(a, b, result)
    require(dtype is None or dtype in FLOATS, f"it has no kernel for {dtype}")
    require(min(len(a.shape), len(b.shape)) > 1, "it has a vector")
    return _batched(tape, result, *(converted(tape, each, dtype or a.dtype) for each in (a, b)))


@rule("kernel", "matloom::linear")
def _own_linear(
    tape: Tape, result: Result, x: Value, w: Value, bias: Any, activation: Any, dtype: Any, out_dtype: Any
) -> Value:
    require_floats(x, w, bias, result)
    require(dtype is None or dtype in FLOATS, f"it has no kernel for {dtype}")
    weights = packed_weight(tape, w, torch.detach, dtype or w.dtype)
    right = weights or tape.view(converted(tape, w, dtype or w.dtype)).permute((1, 0))
    return activated(
        tape, _dense_layer(tape, result, converted(tape, x, dtype or x.dtype), right, bias), activation
    )


@rule("kernel", "matloom::packed_linear")
def _packed_linear(
    tape: Tape,
    result: Result,
    x: Value,
    bias: Any,
    activation: Any,
    out_dtype: Any,
    input_format: str,
    *w: Any,
) -> Value:
    require_floats(x, bias, result)
    parts: Any
    parts, format, shape = packed._from_arguments(*w)
    require(is_fixed(*shape), "the shape of its weights is dynamic")
    layout = WeightsSpec.parse(format, shape).format.layout(*shape)
    found = {name: (part.shape, DTYPE_OF[part.dtype].name) for name, part in parts.items()}
    expected = {name: (part.shape, part.dtype.name) for name, part in layout.items()}
    require(found == expected, "its weights are not whole")
    right = Packed(
        format, tuple(tape.dense(parts[name]) for name in layout), rounds_input(input_format, format)
    )
    return activated(tape, _dense_layer(tape, result, x, right, bias), activation)


def _attention(
    tape: Tape, result: Result, q: Value, k: Value, v: Value, mask: Any, is_causal: bool, scale: Any
) -> View:
    require_floats(q, k, v)
    require(len(q.shape) == len(k.shape) == len(v.shape) == 4, "its operands do not have four dimensions")
    require(is_fixed(scale, q.shape[-1], v.shape[-1]), "the width of its heads is dynamic")
    views = [tape.view(each) for each in (q, k, v)]
    scores = *result.shape[:-1], k.shape[-2]
    # Token by token, as the next layer reads it.
    views += mask and tape.view(mask).expand(scores), View.new(result.dtype, result.shape, (0, 2, 1, 3))
    problem = Problem._make(
        [*(view and view.layout for view in views), attention_scale(scale, q.shape[-1]), False, None]
    )
    call = Call(planning.attention, (problem, is_causal, not is_fixed(*q.shape[1:3])), views)
    tape.items.append(Planned(views[-1], call))
    return views[-1]


@rule("kernel", "_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    tape: Tape, result: Result, q: Value, k: Value, v: Value, dropout_p: float = 0.0, is_causal: bool = False,
    attn_mask: Any = None, scale: Any = None,
) -> list[Value]:  # fmt: skip
    require(dropout_p == 0, "it has dropout")
    require_floats(attn_mask)
    return [_attention(tape, result, q, k, v, attn_mask, is_causal, scale)]


@rule("kernel", "matloom::attention")
def _own_attention(
    tape: Tape,
    result: Result,
    q: Value,
    k: Value,
    v: Value,
    mask: Any,
    causal: int,
    scale: Any,
    *options: Any,
) -> list[Value]:
    is_aligned = causal != attention.LAST_WITH_LAST or q.shape[-2] == k.shape[-2]
    require(is_aligned, "its causal mask is offset")
    return [_attention(tape, result, q, k, v, mask, bool(causal), scale)]
