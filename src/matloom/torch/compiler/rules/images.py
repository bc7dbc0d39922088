"""Convolution and pooling. Their results have the channels last."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from matloom.cpu.conv.patches import Patches, Side
from matloom.cpu.conv.problem import slides
from matloom.shapes.images import Sliding
from matloom.torch.compiler import planning
from matloom.torch.compiler.rules.pointwise import activated
from matloom.torch.compiler.rules.products import as_bias, packed_weight, require_floats
from matloom.torch.compiler.rules.table import Result, rule
from matloom.torch.compiler.sizes import Shape, is_fixed
from matloom.torch.compiler.steps import FLAG, Call, Planned, Product
from matloom.torch.compiler.tape import Tape
from matloom.torch.compiler.values import Value, View, require
from matloom.torch.ops import convolution  # noqa: F401  (It defines the operators.)

_CHANNELS_LAST = 0, 2, 3, 1


def _as_patches(filters: Tensor) -> Tensor:
    return filters.movedim(1, -1).flatten(1)


def _with_height(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (*shape[:2], 1, shape[2])


def _pair(numbers: Sequence[int] | int) -> Any:
    numbers = [numbers] if isinstance(numbers, int) else numbers
    require(is_fixed(*numbers), "its window is dynamic")
    return numbers[0], numbers[-1]


def _takes_winograd(x: Value, w: Value, out: View, sliding: Sliding) -> bool:
    """Its kernels follow from the sizes, so those must be known."""
    if len(w.shape) != 4 or not is_fixed(*x.shape):
        return False
    image, filters = View.new(x.dtype, x.shape, _CHANNELS_LAST), View.new(w.dtype, w.shape)
    return planning.gains_by_winograd(image.layout, filters.layout, out.layout, sliding)


def _convolved(
    tape: Tape, result: Result, x: Value, w: Value, bias: Any, sliding: Sliding, groups: int
) -> Value:
    require_floats(x, w, bias)
    require(is_fixed(*w.shape, groups), "the shape of its filters is dynamic")
    x, (filters, channels, *taps) = tape.reshape(x, _with_height(x.shape)), _with_height(w.shape)
    out = View.new(result.dtype, _with_height(result.shape), _CHANNELS_LAST)
    if groups == 1 and _takes_winograd(x, w, out, sliding):
        views = tape.view(x), tape.view(w), out, bias and tape.view(bias)
        problem = *(view and view.layout for view in views), sliding
        # What is not finite would spread over its tile, so torch then runs the graph.
        tape.items.append(Planned(out, Call(planning.winograd, problem, (*views, FLAG))))
    elif groups == 1 and (right := packed_weight(tape, w, _as_patches, w.dtype)):
        rows, depth = out.shape[0] * prod(out.shape[2:]), channels * prod(taps)
        left = tape.dense(x, _CHANNELS_LAST).strided((rows, depth), (depth, 1))
        matrix = out.strided((rows, filters), (filters, 1))
        sides = map(Side.of, x.shape[2:], out.shape[2:], taps, slides(sliding))
        is_pointwise = (*taps, *sliding.stride, *sliding.before, *sliding.after) == (1, 1, 1, 1, 0, 0, 0, 0)
        patches = None if is_pointwise else Patches(channels, *sides)
        tape.items.append(Product(matrix, left, right, as_bias(tape, bias, matrix), patches=patches))
    else:
        views = tape.view(x), tape.view(tape.reshape(w, _with_height(w.shape))), out, bias and tape.view(bias)
        problem = *(view and view.layout for view in views), sliding, groups
        tape.items.append(Planned(out, Call(planning.convolution_in_place, problem, views)))
    return tape.reshape(out, result.shape)


@rule("kernel", "convolution")
def _convolution(
    tape: Tape, result: Result, x: Value, w: Value, bias: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int,
) -> Value:  # fmt: skip
    require(not transposed, "it is transposed")
    require(len(x.shape) in (3, 4), "it has three spatial dimensions")
    require(x.dtype == w.dtype == (bias or x).dtype, "its operands differ in dtype")
    if len(x.shape) == 3:
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    return _convolved(
        tape, result, x, w, bias, Sliding(*map(_pair, (stride, padding, padding, dilation))), groups
    )


def _sliding(numbers: Sequence[int]) -> Sliding:
    return Sliding(*(_pair(numbers[first : first + 2]) for first in range(0, 8, 2)))


@rule("kernel", "matloom::conv2d")
def _own_convolution(
    tape: Tape, result: Result, x: Value, w: Value, bias: Any, sliding: Any, groups: int, activation: Any
) -> Value:
    return activated(tape, _convolved(tape, result, x, w, bias, _sliding(sliding), groups), activation)


def _pooled(tape: Tape, result: Result, x: Value, size: Any, sliding: Sliding, is_max: bool) -> View:
    require_floats(x)
    require(len(x.shape) == 4, "its image has no batch")
    source, out = tape.view(x), View.new(result.dtype, result.shape, _CHANNELS_LAST)
    problem = source.layout, out.layout, _pair(size), sliding, "max" if is_max else "average"
    tape.items.append(Planned(out, Call(planning.pooling, problem, (source, out))))
    return out


@rule("kernel", "max_pool2d_with_indices")
def _max_pool(
    tape: Tape, result: Result, x: Value, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:  # fmt: skip
    require(_pair(dilation) == (1, 1), "it is dilated")
    # The result's size says how far windows reach, and what lies outside the image never wins.
    return [
        _pooled(tape, result, x, size, Sliding(_pair(stride or size), _pair(padding), _pair(padding)), True)
    ]


@rule("kernel", "avg_pool2d")
def _average_pool(
    tape: Tape, result: Result, x: Value, size: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: Any = None,
) -> Value:  # fmt: skip
    is_uniform = (
        not ceil_mode and (count_include_pad or _pair(padding) == (0, 0)) and divisor_override is None
    )
    require(is_uniform, "its divisor is not the size of the window")
    return _pooled(
        tape, result, x, size, Sliding(_pair(stride or size), _pair(padding), _pair(padding)), False
    )


@rule("kernel", "_adaptive_avg_pool2d")
def _adaptive_pool(tape: Tape, result: Result, x: Value, size: Any) -> Value:
    sides = list(zip(x.shape[-2:], result.shape[-2:], strict=True))
    require(all(is_fixed(*side) and side[0] % side[1] == 0 for side in sides), "its windows differ in size")
    return _average_pool(tape, result, x, [pixels // results for pixels, results in sides])


@rule("kernel", "matloom::pool2d")
def _own_pool(tape: Tape, result: Result, x: Value, size: Any, sliding: Any, is_max: bool) -> Value:
    return _pooled(tape, result, x, size, _sliding(sliding), is_max)
