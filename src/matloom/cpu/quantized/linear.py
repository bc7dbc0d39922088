"""`linear` on `Weights`.

Whatever the batch, a row's sum is formed in the same order: `_CHUNK` of the depth at a time, each from zero.
Tiles, blocks and dequantizing differ with the batch, but none of them changes a bit.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from matloom.cpu.gemm.blocked import ROW_BLOCK, packed_path, with_left
from matloom.cpu.gemm.contract import MOST_FUSED, BlockParams, Operands, Prefetch
from matloom.cpu.gemm.costs import Costed, tile_cycles, with_output
from matloom.cpu.gemm.kernels.arithmetic import PLAIN, plain
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.readers import Words
from matloom.cpu.gemm.packing import Strides
from matloom.cpu.gemm.problem import Axis, GemmProblem, Layout, Matrix, merge_batch
from matloom.cpu.gemm.schedule import BlockShape, Cycles, Extent, Path, Schedule
from matloom.cpu.quantized import integer_kernel as integer
from matloom.cpu.quantized.centred_kernel import (
    CentredGroups,
    CentredMicroKernel,
    CentringPacker,
    emit_centring_packer,
)
from matloom.cpu.quantized.codecs import Codec, codec_of
from matloom.cpu.quantized.codecs.groups import GroupReader
from matloom.cpu.quantized.dequantize import DequantizingPacker, PanelLayout, emit_dequantizing_packer
from matloom.cpu.quantized.rescue import Rescue, RescueParams, emit_rescue
from matloom.cpu.runtime import host
from matloom.cpu.runtime.dispatch import current_target
from matloom.cpu.runtime.params import Kernel
from matloom.cpu.runtime.program import Stage, single
from matloom.cpu.runtime.threads import Workers
from matloom.cpu.simd.access import STREAM_AHEAD, odd_lines
from matloom.cpu.simd.dtypes import BFLOAT16, FLOAT32, FLOAT64, accumulator_for
from matloom.cpu.targets import Target, TileShape
from matloom.formats import PANEL_ROWS
from matloom.jit import F32
from matloom.shapes.sizes import ceil_divide, even_block, round_up

_CHUNK = 256
_INTEGER_CHUNK = 1024  # With quantized activations each group is one addition.
_MOST_INTEGER_ROWS_STREAMED = 32
_MOST_ROWS_SPREAD = 16  # Beyond, arithmetic binds, and long streams gain nothing.
_GEMV_PANELS = 2  # Each is a stream of codes and one of scales.
_COLUMN_BLOCK = 256
_AHEAD = 2048  # Bytes that a lone strip prefetches, over all of its panels. AVX-512 takes twice as many.
_ROOMY_CACHE = 1 << 20  # A smaller second level holds too few rows for each pass of the weights.
_WIDE_RANGE = {BFLOAT16.name, FLOAT32.name, FLOAT64.name}  # No other x can take a sum out of range.


class LinearProblem(NamedTuple):
    gemm: GemmProblem
    codec: Codec
    rounds: bool  # Whether x is quantized to int8.

    @property
    def panels(self) -> PanelLayout:
        return PanelLayout.of(self.codec.reader, self.gemm.depth)


def _streamed(target: Target, problem: LinearProblem, micro: MicroKernel, chunk: int, effort: float) -> Path:
    """The weights pass once, straight from memory, while a block of rows stays in the second-level cache."""
    gemm, panels, lanes, step_bytes = problem.gemm, problem.panels, target.lanes(F32), micro.reader.step_bytes
    span = max(micro.vectors * lanes, PANEL_ROWS)
    row_chunks = min(host.caches().l2, 1 << 20) // 3 // (chunk // micro.step_depth * micro.left_step_bytes)
    rows = even_block(gemm.rows, row_chunks, micro.rows)
    depth = min(max(1, row_chunks // rows), ceil_divide(max(gemm.depth, 1), chunk)) * chunk
    block = BlockShape(rows, depth, _COLUMN_BLOCK)
    prefetch = Prefetch(
        _AHEAD * ceil_divide(target.vector_bytes, 32) * PANEL_ROWS // span, per_step=step_bytes
    )
    if gemm.rows <= _MOST_ROWS_SPREAD and span > PANEL_ROWS:
        micro, block = replace(micro, spreads=True), block._replace(columns=8 * _COLUMN_BLOCK)
        if gemm.rows > 2:
            # Steps take longer, and come in bursts.
            prefetch = prefetch._replace(distance=2 * prefetch.distance)
        elif not problem.rounds:
            prefetch = prefetch._replace(distance=max(prefetch.distance // 2, STREAM_AHEAD))
    if (strips := ceil_divide(rows, micro.rows)) > 1:
        # Each strip prefetches its share of the next chunk, so that memory is never idle.
        chunk_bytes = ceil_divide(min(chunk, gemm.depth), micro.step_depth) * step_bytes
        next_span = (1 if micro.spreads else span // PANEL_ROWS) * panels.panel_stride
        per_step = ceil_divide(step_bytes, strips)
        prefetch = Prefetch(chunk_bytes, chunk_bytes // strips, per_step, next_span=next_span)
    params = BlockParams(
        step_stride=step_bytes, chunk=chunk, span=span, prefetch=prefetch, **panels._asdict()
    )
    shape = TileShape(micro.rows, micro.vectors)
    multiply = effort * tile_cycles(gemm.rows, gemm.depth, ceil_divide(gemm.columns, lanes), shape)
    cycles = Cycles(multiply, 0, panels.panel_stride * ceil_divide(gemm.columns, PANEL_ROWS) / 8)
    kernel = Kernel(emit_macro_kernel, micro, params)
    return Path("weights", micro.arithmetic, kernel, Extent(micro.rows, span), block, cycles, most_rows=rows)


def _with_quantizer(path: Path, gemm: GemmProblem, group: integer.QuantizedGroup) -> Path:
    x = gemm.left
    quantizer = integer.ActivationQuantizer(x.dtype, x.column == x.dtype.size, group)
    return path._replace(
        pack_left=Kernel(integer.emit_activation_quantizer, quantizer, Strides(x.row, x.column)),
        left_row_bytes=odd_lines(path.block.depth // group.size * group.nbytes),
        left_overrun=0,
        cycles=path.cycles._replace(left=gemm.rows * gemm.depth * 1.0),
    )


def _centred(target: Target, problem: LinearProblem, reader: GroupReader, micro: CentredMicroKernel) -> Path:
    """A block of the weights is decoded into the second-level cache, and every row passes it."""
    gemm, lanes, shape = problem.gemm, target.lanes(F32), TileShape(micro.rows, micro.vectors)
    depth = min(_INTEGER_CHUNK, round_up(max(gemm.depth, 1), reader.words))
    panel_stride = odd_lines(depth // reader.words * micro.reader.step_bytes)
    params = BlockParams(panel_stride=panel_stride, step_stride=micro.reader.step_bytes, chunk=depth)
    panels = max(min(host.caches().l2, 1 << 20) // 2 // panel_stride, 2)
    multiply = 0.4 * tile_cycles(gemm.rows, gemm.depth, ceil_divide(gemm.columns, lanes), shape)
    return Path(
        "weights",
        micro.arithmetic,
        Kernel(emit_macro_kernel, micro, params),
        Extent(shape.rows, shape.vectors * lanes),
        BlockShape(ROW_BLOCK, depth, panels * PANEL_ROWS),
        Cycles(multiply, 0, gemm.depth * gemm.columns / 6),
        pack_right=Kernel(emit_centring_packer, CentringPacker(reader, micro.reader), problem.panels),
    )


def _on_integers(target: Target, problem: LinearProblem, reader: GroupReader) -> Path:
    gemm, shapes, method = problem.gemm, target.shapes, integer.method_for(target, reader)
    arithmetic = PLAIN[FLOAT32]._replace(name=f"int8 dot product in groups of {reader.words}")
    if gemm.rows > _MOST_INTEGER_ROWS_STREAMED and reader.has_whole_zeros:
        packed = CentredGroups.of(reader, method)
        centred = CentredMicroKernel(arithmetic, packed, *shapes.centred, spills=shapes.spills_floats)
        return _with_quantizer(_centred(target, problem, reader, centred), gemm, packed.group)
    shape, spills = shapes.integer, shapes.spills_floats
    if gemm.rows <= 2:
        shape, spills = (
            TileShape(gemm.rows, min(8 // gemm.rows, _GEMV_PANELS * PANEL_ROWS // target.lanes(F32))),
            False,
        )
    micro = integer.IntegerMicroKernel(arithmetic, reader, *shape, "panels", method, spills=spills)
    return _with_quantizer(_streamed(target, problem, micro, _INTEGER_CHUNK, 0.5), gemm, micro.group)


def _gains_by_streaming(problem: LinearProblem) -> bool:
    """Packing decodes the weights once for all rows, but nothing is multiplied while it waits for memory."""
    is_only_a_copy = isinstance(problem.codec.reader, Words)
    return problem.gemm.rows <= problem.codec.most_rows_streamed or (
        is_only_a_copy and host.caches().l2 >= _ROOMY_CACHE
    )


def _on_floats(target: Target, problem: LinearProblem) -> Path:
    gemm, codec, reader = problem.gemm, problem.codec, problem.codec.reader
    arithmetic, shape = plain(gemm.compute_dtype), target.tile_shape(gemm.rows)
    dot, primitive = codec.native_dot or (None, "")
    if dot and gemm.left.dtype == dot.left and target.has(primitive):
        micro = MicroKernel(dot, Words(dot.word), *shape, "panels")
        path = _streamed(target, problem, micro, dot.run * _CHUNK, 0.5)
    elif gemm.compute_dtype == FLOAT32 and _gains_by_streaming(problem):
        shape = TileShape(gemm.rows, 4) if codec.group_size else shape
        path = _streamed(target, problem, MicroKernel(arithmetic, reader, *shape, "panels"), _CHUNK, 1)
    else:
        packer = Kernel(emit_dequantizing_packer, DequantizingPacker(reader, arithmetic.word), problem.panels)
        path = packed_path(target, gemm, arithmetic, Costed(packer, gemm.depth * gemm.columns / 3), _CHUNK)
    return with_left(path, target, gemm)


def schedule(target: Target, problem: LinearProblem, threads: int) -> Schedule:
    gemm, codec, x = problem.gemm, problem.codec, problem.gemm.left
    if problem.rounds and isinstance(codec.reader, GroupReader):
        path = _on_integers(target, problem, codec.reader)
    else:
        path = _on_floats(target, problem)
    if codec.has_row_scales:
        path = path._replace(scale=codec.epilogue_scale)
    if codec.has_row_scales and x.dtype.name in _WIDE_RANGE:
        spec = Rescue(codec, path.arithmetic.accumulator_dtype, x.dtype, x.column == x.dtype.size)
        params = RescueParams(gemm.depth, Strides(x.row, x.column), problem.panels)
        path = path._replace(rescue=Kernel(emit_rescue, spec, params))
    return Schedule(gemm, with_output(path, target, gemm), threads)


def problem_of(
    x: Layout, format: str, out: Layout, bias: Layout | None, activation: str | None, rounds: bool
) -> LinearProblem:
    """Leading dimensions become rows as far as their strides allow, and the batch otherwise."""
    leading = zip(x.shape[:-1], x.strides[:-1], out.strides[:-1], strict=True)
    gemm = GemmProblem(
        rows=1,
        depth=x.shape[-1],
        columns=out.shape[-1],
        left=Matrix(x.dtype, 0, x.strides[-1]),
        right=Matrix(FLOAT32, 0, 0),
        out=Matrix(out.dtype, 0, out.strides[-1]),
        compute_dtype=accumulator_for(x.dtype),
        result=out.dtype._replace(swapped=False),
        batch=merge_batch([Axis(size, left=own, out=other) for size, own, other in leading]),
        bias=bias and Matrix(bias.dtype, 0, bias.strides[0]),
        activation=activation,
    )
    return LinearProblem(gemm.with_batch_in_rows(), codec_of(format), rounds)


@cache
def operands_of(codec: Codec) -> tuple[int | None, ...]:
    """The driver's, picked from those of `stages`."""
    codes, row_scales, *group_parts = codec.part_operands(3)
    end = 3 + len(codec.layout(0, 0))
    return *Operands(0, codes, 1, 2, row_scales, *range(end, end + 1 + MOST_FUSED)), *group_parts


def stages(problem: LinearProblem, threads: int) -> list[Stage]:
    """Their operands are x, out, bias, and then the parts of the `Weights`, in their order.

    After those come a `row_range`, if there is one, and the sources of a fusion.
    """
    if problem.gemm.is_empty:
        return []
    stage = schedule(current_target(), problem, threads).stage()
    return [stage._replace(operands=operands_of(problem.codec))]


def are_cut_alike(stages: Sequence[Stage]) -> bool:
    """Whether task i of each has the same rows and columns."""
    cuts = ((stage.kernel.params.rows, stage.kernel.params.columns) for stage in stages)
    return len({(rows.size, rows.share, columns.size, columns.share) for rows, columns in cuts}) == 1


def prepare(problem: LinearProblem, workers: Workers) -> Callable[..., None]:
    """`linear(x, parts, out, bias)`, where `parts` are those of a `Weights`. All are arrays or addresses."""
    names = list(problem.codec.layout(0, 0))
    run, in_order = single(stages(problem, workers.threads), 3 + len(names), workers), itemgetter(*names)
    if len(names) == 1:
        return lambda x, parts, out, bias: run(x, out, bias, in_order(parts))
    return lambda x, parts, out, bias: run(x, out, bias, *in_order(parts))
