"""A GEMM as the driver sees it: sizes, strides and formats, with no data."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from matloom.cpu.simd.dtypes import DType, accumulator_for, cast_chain
from matloom.cpu.simd.expressions import Expression
from matloom.shapes.sizes import merge_axes


class Layout(NamedTuple):
    """An array or a tensor, without its address. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: DType) -> "Layout":
        return cls(tuple(shape), tuple(dtype.size * prod(shape[i + 1 :]) for i in range(len(shape))), dtype)

    @property
    def has_adjacent_columns(self) -> bool:
        return self.strides[-1] == self.dtype.size or self.shape[-1] == 1

    def broadcast_strides(self, dimensions: int) -> tuple[int, ...]:
        """Strides for this many dimensions: zero where the array lacks one, or has just one element."""
        own = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return ((0,) * dimensions + own)[len(own) :]


class Matrix(NamedTuple):
    """Bytes from one row to the next, and from one column to the next."""

    dtype: DType
    row: int
    column: int

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.dtype, self.column, self.row)


class Axis(NamedTuple):
    """A dimension of the batch, with the operands' strides along it."""

    size: Any
    left: Any = 0
    right: Any = 0
    out: Any = 0
    bias: Any = 0

    @property
    def strides(self) -> tuple[Any, ...]:
        return self.left, self.right, self.out, self.bias


class Fusion(NamedTuple):
    """Elementwise work after the activation. Source 0 is the result so far, and matrices follow it.

    A problem that has one has float32 accumulators, and no batch.
    """

    expression: Expression
    sources: tuple[Matrix, ...] = ()


class GemmProblem(NamedTuple):
    """out = activation(left @ right + bias) for each item of the batch.

    The operands are cast to `compute_dtype`, and the result is rounded to `result` before it is
    cast to `out`'s dtype. If `is_transposed`, left and right have changed places.
    """

    rows: int
    depth: int
    columns: int
    left: Matrix
    right: Matrix
    out: Matrix
    compute_dtype: DType
    result: DType
    batch: tuple[Axis, ...] = ()
    bias: Matrix | None = None
    activation: str | None = None
    is_transposed: bool = False
    fusion: Fusion | None = None

    @property
    def batch_size(self) -> int:
        return prod(axis.size for axis in self.batch)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.rows, self.columns, self.batch_size)

    @property
    def right_casts(self) -> tuple[DType, ...]:
        return cast_chain(self.right.dtype, self.compute_dtype)

    @property
    def right_bytes(self) -> int:
        return self.depth * self.columns * self.right.dtype.size

    @property
    def transposed(self) -> "GemmProblem":
        return self._replace(
            rows=self.columns,
            columns=self.rows,
            left=self.right.transposed,
            right=self.left.transposed,
            out=self.out.transposed,
            batch=tuple(axis._replace(left=axis.right, right=axis.left) for axis in self.batch),
            bias=self.bias and self.bias.transposed,
            is_transposed=not self.is_transposed,
            fusion=self.fusion
            and self.fusion._replace(sources=tuple(it.transposed for it in self.fusion.sources)),
        )

    def with_batch_in_rows(self) -> "GemmProblem":
        """Along an axis where the right operand stays the same, the batch is just more rows."""
        for axis in sorted(self.batch, reverse=True):
            own = (self.left.row, self.out.row, self.bias.row if self.bias else 0)
            steps = (axis.left, axis.out, axis.bias)
            if axis.right == 0 and (self.rows == 1 or steps == tuple(self.rows * each for each in own)):
                left, out, bias = steps if self.rows == 1 else own
                return self._replace(
                    rows=self.rows * axis.size,
                    left=self.left._replace(row=left),
                    out=self.out._replace(row=out),
                    bias=self.bias and self.bias._replace(row=bias),
                    batch=tuple(other for other in self.batch if other is not axis),
                ).with_batch_in_rows()
        return self

    def folded(self) -> "GemmProblem":
        """The same GEMM with as small a batch as can be. Nothing is expanded."""
        if not self.batch:
            return self
        return self.with_batch_in_rows().transposed.with_batch_in_rows().transposed


def merge_batch(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """The batch in as few axes as can be, in the order of `out`'s memory."""
    return merge_axes(sorted(axes, key=lambda axis: abs(axis.out)))


def problem_of(
    a: Layout,
    b: Layout,
    out: Layout,
    compute_dtype: DType,
    *,
    result: DType | None = None,
    bias: Layout | None = None,
    activation: str | None = None,
) -> GemmProblem:
    """`a @ b` by NumPy's rules, for shapes that agree. `bias` broadcasts to `out`."""
    sizes = list(out.shape)
    outputs = [list(each.broadcast_strides(len(sizes))) if each else [0] * len(sizes) for each in (out, bias)]
    # A vector is a matrix of one column, or of one row.
    for is_vector, from_end in ((len(b.shape) == 1, 0), (len(a.shape) == 1, 1)):
        if is_vector:
            for entries, entry in ((sizes, 1), (outputs[0], 0), (outputs[1], 0)):
                entries.insert(len(entries) - from_end, entry)
    if len(b.shape) == 1:
        b = Layout((*b.shape, 1), (*b.strides, 0), b.dtype)
    strides = [a.broadcast_strides(len(sizes)), b.broadcast_strides(len(sizes)), *outputs]
    return GemmProblem(
        sizes[-2],
        a.shape[-1],
        sizes[-1],
        Matrix(a.dtype, *strides[0][-2:]),
        Matrix(b.dtype, *strides[1][-2:]),
        Matrix(out.dtype, *strides[2][-2:]),
        compute_dtype,
        result or compute_dtype,
        merge_batch([Axis(*entries) for entries in zip(sizes, *strides, strict=True)][:-2]),
        bias and Matrix(bias.dtype, *strides[3][-2:]),
        activation,
    )


def dense_layer(
    x: Layout,
    w: Layout,
    out: Layout,
    bias: Layout | None,
    activation: str | None,
    compute_dtype: DType | None = None,
) -> GemmProblem:
    """`activation(x @ w.T + bias)`, rounded once. Only a given `compute_dtype` narrows the operands."""
    compute_dtype = compute_dtype or accumulator_for(x.dtype, w.dtype)
    transposed = Layout(w.shape[::-1], w.strides[::-1], w.dtype)
    result = out.dtype._replace(swapped=False)
    return problem_of(x, transposed, out, compute_dtype, result=result, bias=bias, activation=activation)
