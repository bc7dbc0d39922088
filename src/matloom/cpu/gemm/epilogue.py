"""From a block of finished accumulators, still in cache, to the result: scale, bias, activation, fusion, rounding."""

from functools import partial
from typing import Any, Literal, NamedTuple

from matloom.cpu.gemm.contract import MOST_FUSED, Operands, OutputBlock
from matloom.cpu.runtime.params import kernel_function, read_record
from matloom.cpu.simd import expressions
from matloom.cpu.simd.access import load, runs, store
from matloom.cpu.simd.activations import ACTIVATIONS
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.simd.expressions import Expression
from matloom.cpu.targets import Target
from matloom.jit import F32, Builder, Operand, Pointer, Value, vectors

_INTERLEAVED_VECTORS = 4


class Steps(NamedTuple):
    row: Any = 0
    column: Any = 0


class EpilogueParams(NamedTuple):
    accumulator_stride: Any
    out_row: Any
    out_column: Any
    bias: Steps = Steps()
    first_fused: Steps = Steps()
    second_fused: Steps = Steps()
    third_fused: Steps = Steps()
    fourth_fused: Steps = Steps()
    fifth_fused: Steps = Steps()


class EpilogueInput(NamedTuple):
    """A matrix that the epilogue reads beside the accumulators."""

    dtype: DType
    spacing: Literal["same", "adjacent", "apart"]  # Of the elements of one vector.

    @classmethod
    def at_stride(cls, dtype: DType, stride: int) -> "EpilogueInput":
        return cls(dtype, "adjacent" if stride == dtype.size else "apart" if stride else "same")

    def step(self, stride: Value) -> Operand:
        return self.dtype.size if self.spacing == "adjacent" else stride

    def load(
        self, code: Builder, target: Target, at: Pointer, stride: Value, count: Value | None, to: DType
    ) -> Value:
        at, lanes = at.pointer(self.dtype.storage), target.lanes(to.storage)
        if self.spacing == "same":
            stored = at[0].splat(lanes)
        else:
            stored = load(code, target, at, lanes, count, stride if self.spacing == "apart" else None)
        return cast(code, target, stored, self.dtype, to)


class Epilogue(NamedTuple):
    """The arithmetic of every epilogue, wherever it stores."""

    casts: tuple[DType, ...]  # From the accumulators' dtype to `out`'s.
    adjacent: bool  # Whether the elements of one vector are, in `out`.
    bias: EpilogueInput | None = None
    activation: str | None = None
    scale: float | None = None  # If given, accumulators are multiplied by their column's scale times this.
    fusion: Expression | None = None
    fused: tuple[EpilogueInput, ...] = ()
    transposes: bool = False  # Whether `out` has adjacent rows, and is written a square of numbers at a time.

    def add_bias(
        self, code: Builder, target: Target, vector: Value, at: Pointer, stride: Value, count: Value | None
    ) -> Value:
        return (
            vector + self.bias.load(code, target, at, stride, count, self.casts[0]) if self.bias else vector
        )

    def activate(self, code: Builder, sums: list[Value]) -> list[Value]:
        return code.interleave(partial(ACTIVATIONS[self.activation], code), sums) if self.activation else sums

    def store(
        self, code: Builder, target: Target, vector: Value, at: Pointer, stride: Value, count: Value | None
    ) -> None:
        rounded = cast(code, target, vector, *self.casts)
        gap = None if self.adjacent else stride
        store(code, target, at.pointer(self.casts[-1].storage), rounded, count, gap)


class _Block:
    def __init__(
        self, code: Builder, target: Target, spec: Epilogue, params: EpilogueParams, block: OutputBlock
    ) -> None:
        self.code, self.target, self.spec, self.params, self.block = code, target, spec, params, block
        self.number = spec.casts[0].storage
        self.lanes = target.lanes(self.number)
        self.fused: list[tuple[EpilogueInput, Value, Steps]] = []
        if spec.scale is not None or spec.fusion:
            operands = read_record(block.operands, Operands)
            self.scales = operands.column_scales.pointer(F32) + block.column
            self.fused = list(zip(spec.fused, operands.fused, params[-MOST_FUSED:], strict=False))

    def row_of(self, matrix: Pointer, steps: Steps, i: Value) -> Pointer:
        return matrix + (self.block.row + i) * steps.row + self.block.column * steps.column

    def read(self, i: Value, j: Value, count: Value | None) -> Value:
        code, target, spec, params = self.code, self.target, self.spec, self.params
        source = self.block.accumulators.pointer(self.number).offset(i * params.accumulator_stride)
        vector = load(code, target, source + j, self.lanes, count)
        if spec.scale is not None:
            vector *= load(code, target, self.scales + j, self.lanes, count).to(self.number) * spec.scale
        bias, step = self.row_of(self.block.bias, params.bias, i), params.bias.column
        return spec.add_bias(code, target, vector, bias + j * step, step, count)

    def fusion_sources(
        self, vector: Value, i: Value, j: Value, count: Value | None
    ) -> dict[Expression, Value]:
        known = {expressions.source(0): vector}
        for index, (kind, matrix, steps) in enumerate(self.fused, 1):
            at = self.row_of(matrix.pointer(), steps, i) + j * kind.step(steps.column)
            known[expressions.source(index)] = kind.load(
                self.code, self.target, at, steps.column, count, self.spec.casts[0]
            )
        return known

    def finished(self, i: Value, columns: list[Value], count: Value | None) -> list[Value]:
        """Vectors of row i, with all done but the rounding."""
        code, spec = self.code, self.spec
        results = spec.activate(code, [self.read(i, j, count) for j in columns])
        if not spec.fusion:
            return results
        sources: list[Any] = [
            self.fusion_sources(each, i, j, count) for each, j in zip(results, columns, strict=True)
        ]
        return code.interleave(
            partial(expressions.evaluate, code, self.target, spec.fusion, self.lanes), sources
        )

    def by_rows(self) -> None:
        code, spec, params, block, lanes = self.code, self.spec, self.params, self.block, self.lanes
        out_column = spec.casts[-1].size if spec.adjacent else params.out_column

        def finish(columns: list[Value], count: Value | None) -> None:
            for j, vector in zip(columns, self.finished(i, columns, count), strict=True):
                spec.store(code, self.target, vector, out + j * out_column, params.out_column, count)

        with code.loop(block.rows) as i:
            out = self.row_of(block.out, Steps(params.out_row, params.out_column), i)
            done: Operand = 0
            if spec.activation not in (None, "relu") or (spec.fusion and spec.fusion.is_costly):
                done = block.columns & -_INTERLEAVED_VECTORS * lanes
                with code.loop(0, done, _INTERLEAVED_VECTORS * lanes) as j:
                    finish([j + each * lanes for each in range(_INTERLEAVED_VECTORS)], None)
            for j, count in runs(code, block.columns - done, lanes):
                finish([done + j], count)

    def by_squares(self) -> None:
        code, params, block, lanes = self.code, self.params, self.block, self.lanes
        square, along_columns = code.buffer(self.number, lanes * lanes), self.spec._replace(adjacent=True)
        for j, width in runs(code, block.columns, lanes):
            with code.loop(0, block.rows, lanes) as top:
                height = code.minimum(block.rows - top, lanes)
                with code.loop(height) as i:
                    square[i * lanes] = self.finished(top + i, [j], width)[0]
                rows = [square.vector(code.minimum(height - 1, k) * lanes, lanes) for k in range(lanes)]
                for k, column in enumerate(vectors.transpose(rows)):
                    square[k * lanes] = column
                corner = self.row_of(block.out, Steps(params.out_row, params.out_column), top)
                with code.loop(lanes if width is None else width) as index:
                    column, at = square.vector(index * lanes, lanes), corner + (j + index) * params.out_column
                    along_columns.store(code, self.target, column, at, params.out_row, height)


def emit_epilogue(code: Builder, target: Target, spec: Epilogue) -> None:
    """The epilogue for a result that is a strided matrix."""
    with kernel_function(code, EpilogueParams, OutputBlock) as (params, block):
        own = _Block(code, target, spec, params, block)
        own.by_squares() if spec.transposes else own.by_rows()
