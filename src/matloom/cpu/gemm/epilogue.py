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
from matloom.jit import F32, Builder, Operand, Pointer, Value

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

    def add_bias(
        self, code: Builder, target: Target, vector: Value, at: Pointer, stride: Value, count: Value | None
    ) -> Value:
        return (
            vector + self.bias.load(code, target, at, stride, count, self.casts[0]) if self.bias else vector
        )

    def activate(self, code: Builder, vectors: list[Value]) -> list[Value]:
        if not self.activation:
            return vectors
        return code.interleave(partial(ACTIVATIONS[self.activation], code), vectors)

    def store(
        self, code: Builder, target: Target, vector: Value, at: Pointer, stride: Value, count: Value | None
    ) -> None:
        rounded = cast(code, target, vector, *self.casts)
        gap = None if self.adjacent else stride
        store(code, target, at.pointer(self.casts[-1].storage), rounded, count, gap)


def emit_epilogue(code: Builder, target: Target, spec: Epilogue) -> None:
    """The epilogue for a result that is a strided matrix."""
    number = spec.casts[0].storage
    lanes = target.lanes(number)
    with kernel_function(code, EpilogueParams, OutputBlock) as (params, block):
        if spec.scale is not None or spec.fusion:
            operands = read_record(block.operands, Operands)
            scales = operands.column_scales.pointer(F32) + block.column
        fused_steps = params[-MOST_FUSED:]
        out_column = spec.casts[-1].size if spec.adjacent else params.out_column

        def read(j: Value, count: Value | None) -> Value:
            vector = load(code, target, source + j, lanes, count)
            if spec.scale is not None:
                vector *= load(code, target, scales + j, lanes, count).to(number) * spec.scale
            step = params.bias.column
            return spec.add_bias(code, target, vector, bias + j * step, step, count)

        def fusion_sources(vector: Value, j: Value, count: Value | None) -> dict[Expression, Value]:
            known = {expressions.source(0): vector}
            for index, (kind, start, steps) in enumerate(
                zip(spec.fused, fused, fused_steps, strict=False), 1
            ):
                known[expressions.source(index)] = kind.load(
                    code, target, start + j * kind.step(steps.column), steps.column, count, spec.casts[0]
                )
            return known

        def finish(positions: list[Value], count: Value | None) -> None:
            vectors = spec.activate(code, [read(j, count) for j in positions])
            if spec.fusion:
                sources: list[Any] = [
                    fusion_sources(*each, count) for each in zip(vectors, positions, strict=True)
                ]
                vectors = code.interleave(
                    partial(expressions.evaluate, code, target, spec.fusion, lanes), sources
                )
            for j, vector in zip(positions, vectors, strict=True):
                spec.store(code, target, vector, out + j * out_column, params.out_column, count)

        with code.loop(block.rows) as i:
            source = block.accumulators.pointer(number).offset(i * params.accumulator_stride)
            out = block.out + (block.row + i) * params.out_row + block.column * params.out_column
            bias = block.bias + (block.row + i) * params.bias.row + block.column * params.bias.column
            fused = [
                start.pointer() + (block.row + i) * steps.row + block.column * steps.column
                for start, steps in zip(operands.fused if spec.fusion else (), fused_steps, strict=False)
            ]
            done: Operand = 0
            if spec.activation not in (None, "relu") or (spec.fusion and spec.fusion.is_costly):
                done = block.columns & -_INTERLEAVED_VECTORS * lanes
                with code.loop(0, done, _INTERLEAVED_VECTORS * lanes) as j:
                    finish([j + each * lanes for each in range(_INTERLEAVED_VECTORS)], None)
            for j, count in runs(code, block.columns - done, lanes):
                finish([done + j], count)
