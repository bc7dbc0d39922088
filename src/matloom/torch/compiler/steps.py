"""The work of a lowered graph, in order. Each kind of step says how its stages are planned once sizes are known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch.fx import Node

from matloom.cpu.conv.patches import Patches
from matloom.cpu.gemm.costs import crowding
from matloom.cpu.gemm.problem import Fusion, GemmProblem, Matrix
from matloom.cpu.rowwise import strided
from matloom.cpu.runtime.program import Stage
from matloom.cpu.simd.dtypes import FLOAT32
from matloom.cpu.simd.expressions import Expression
from matloom.torch.bridge import DTYPE_OF
from matloom.torch.compiler import planning
from matloom.torch.compiler.sizes import Shape, is_fixed, typical
from matloom.torch.compiler.values import View, merged
from matloom.torch.compiler.weights import Part

FLAG = "flag"  # The operand that a stage sets when torch has to run the graph: to raise an error, say.
Operand: TypeAlias = View | Part | str | None

_ROW_CYCLES = 15


class Call(NamedTuple):
    """`plan(*problem, threads)` gives the stages, once the sizes in the problem have their values."""

    plan: Callable[..., list[Stage]]
    problem: tuple[Any, ...]
    operands: Sequence[Operand]


@dataclass(eq=False)
class Step:
    """Some stages that write `out`."""

    out: View

    def call(self) -> Call:
        raise NotImplementedError

    @property
    def reads(self) -> list[View]:
        return [each for each in self.call().operands if isinstance(each, View) and each is not self.out]


@dataclass(eq=False)
class Planned(Step):
    """One that nothing fuses with."""

    given: Call

    def call(self) -> Call:
        return self.given


def axes_of(views: Sequence[View], dims: Sequence[int]) -> list[Shape]:
    """Those dimensions of views of one shape, merged. They come with the slowest first, and go with it last."""
    return merged(
        (views[0].shape[dim], *(view.strides[dim] * view.unit for view in views)) for dim in dims[::-1]
    )


def _row_axis(axes: Sequence[Shape], views: Sequence[View]) -> int:
    """Which to run vectors along: the result's fastest, unless another is far quicker."""

    def cycles_per_number(index: int) -> float:
        size, *gaps = map(typical, axes[index])
        apart = [
            gap for gap, view in zip(gaps, views, strict=True) if view.buffer and gap not in (0, view.unit)
        ]
        return sum(1 + crowding(gap) / 4 for gap in apart) + _ROW_CYCLES / max(size, 1) + (index > 0) / 2

    return min(range(len(axes)), key=cycles_per_number)


@dataclass(eq=False)
class Map(Step):
    """`out = expression(sources)`. All have one shape, so a reduced result has strides of 0."""

    expression: Expression
    sources: tuple[View, ...]
    reduced: tuple[int, ...] = ()

    @property
    def reads(self) -> list[View]:
        return [each for each in self.sources if each.buffer]

    def call(self) -> Call:
        views = *self.sources, self.out
        axes = axes_of(views, [dim for dim in self.out.order if dim not in self.reduced])
        single = 1, *(view.unit for view in views)
        if self.reduced:
            axes.insert(0, *axes_of(views, self.reduced) or [(1, *[0] * len(views))])
        elif axes:
            axes.insert(0, axes.pop(_row_axis(axes, views)))
        axes = axes or [single]
        accesses = [
            strided.Access(
                DTYPE_OF[view.dtype] if view.buffer else None,
                "same" if gap == 0 else "adjacent" if gap == view.unit else "apart",
            )
            for view, gap in zip(views, axes[0][1:], strict=True)
        ]
        spec = strided.StridedSpec(self.expression, tuple(accesses[:-1]), accesses[-1])
        return Call(strided.stages, (spec, tuple(axes)), views)


class Packed(NamedTuple):
    """The right operand of a product as `Weights`."""

    format: str
    parts: tuple[View | Part, ...]
    rounds: bool = False  # Whether the left one is quantized to int8.


def _matrix(view: View) -> Matrix:
    """A lone column counts as adjacent."""
    (_, columns), (row, column), dtype = view.layout
    return Matrix(dtype, row, dtype.size if columns == 1 else column)


@dataclass(eq=False)
class Product(Step):
    """`out = expression(left @ right + bias, *sources)`. The last two have `out`'s shape."""

    left: View  # With `patches`, their images, though in the shape of the patches.
    right: View | Packed
    bias: View | None = None
    patches: Patches | None = None
    expression: Expression | None = None
    sources: tuple[View, ...] = ()

    def call(self) -> Call:
        out, right = _matrix(self.out), self.right
        gemm = GemmProblem(
            self.left.shape[0],
            self.left.shape[1],
            self.out.shape[1],
            _matrix(self.left),
            Matrix(FLOAT32, 0, 0) if isinstance(right, Packed) else _matrix(right),
            out,
            FLOAT32,
            out.dtype,
            bias=self.bias and _matrix(self.bias),
            fusion=Fusion(self.expression, tuple(map(_matrix, self.sources))) if self.expression else None,
        )
        is_dynamic = not is_fixed(gemm.rows, gemm.depth, gemm.columns)
        if isinstance(right, View):
            operands: list[Operand] = [self.left, right, self.out, self.bias, *self.sources]
            return Call(planning.product, (gemm, is_dynamic), operands)
        operands = [self.left, self.out, self.bias, *right.parts, None, *self.sources]
        return Call(
            planning.packed_product, (gemm, right.format, right.rounds, self.patches, is_dynamic), operands
        )


@dataclass(eq=False)
class OnTorch:
    """A node that runs as it is."""

    node: Node
    reason: str | None = None  # None for what costs nothing, such as a view.


@dataclass(eq=False)
class Export:
    """From here on torch has the node's tensor, which is all of the view's buffer."""

    node: Node
    view: View


Item: TypeAlias = Step | OnTorch | Export
