"""Paths that pack the right operand block by block, and how any path reads the left one."""

from dataclasses import replace
from typing import Any

from matloom.cpu.gemm.contract import OVERRUN, BlockParams
from matloom.cpu.gemm.costs import Costed, crowding, fetch_cycles, pack_cycles, tile_cycles
from matloom.cpu.gemm.kernels.arithmetic import PAIRS, Arithmetic
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.readers import Words, is_ready
from matloom.cpu.gemm.kernels.winograd_inner import MOST_COLUMNS, WINOGRAD_INNER, emit_winograd_inner
from matloom.cpu.gemm.packing import Packing, Strides, emit_packer
from matloom.cpu.gemm.problem import GemmProblem, Matrix
from matloom.cpu.gemm.schedule import BlockShape, Cycles, Extent, Path
from matloom.cpu.runtime import host
from matloom.cpu.runtime.params import Kernel
from matloom.cpu.simd.access import LINE, odd_lines
from matloom.cpu.simd.dtypes import DType, cast_chain
from matloom.cpu.targets import Target
from matloom.shapes.sizes import ceil_divide, even_block, round_up

CHUNK = 256  # Words summed in registers before they join the total: longer runs lose accuracy.
ROW_BLOCK = 48  # Whole tiles, and whole vectors of rows, on every target.

_ROW_BIAS_CYCLES = 12


def depth_block(depth: int, arithmetic: Arithmetic) -> int:
    # With 8-byte words, a whole chunk of a tile's operands would fill the first-level cache.
    words = CHUNK if arithmetic.word.size == 4 else CHUNK * 3 // 4
    return even_block(depth, words * arithmetic.run, OVERRUN * arithmetic.run)


def packer(
    target: Target,
    matrix: Matrix,
    count: int,
    depth: int,
    compute_dtype: DType,
    arithmetic: Arithmetic,
    *,
    is_right: bool,
    padding: int = 1,
    is_loose: bool = False,
) -> Costed:
    """The packer for `count` rows of a matrix whose columns are the depth. See `Packing`."""
    size = matrix.dtype.size
    if size in (matrix.row, matrix.column) and min(count, depth) > 1:
        along_depth, adjacent = matrix.column == size, True
    else:
        along_depth = count == 1 or (depth > 1 and abs(matrix.column) <= abs(matrix.row))
        adjacent = (matrix.column if along_depth else matrix.row) == size or count == depth == 1
    is_loose &= adjacent and (not along_depth or arithmetic.run == padding == 1)
    casts = cast_chain(matrix.dtype, compute_dtype)
    spec = Packing(casts, arithmetic, is_right, along_depth, adjacent, padding, is_loose)
    kernel = Kernel(emit_packer, spec, Strides(matrix.row, matrix.column))
    return Costed(kernel, pack_cycles(target, spec, count, depth))


def _left_in_place(path: Path, problem: GemmProblem) -> Path | None:
    """The path on the left operand's own memory, unless its tiles pass that so often that packing pays."""
    left, micro, cycles = problem.left, path.multiply.spec, path.cycles
    passes = problem.columns / path.tile.columns
    total_bytes = problem.rows * problem.depth * left.dtype.size
    fetch = fetch_cycles(total_bytes)
    if left.column == left.dtype.size or problem.depth == 1:
        collides = crowding(left.row) >= 8 and problem.rows > 4 and passes > 8
        return None if collides else path._replace(cycles=cycles._replace(left=cycles.left + fetch))
    if not (isinstance(micro, MicroKernel) and micro.step_depth == 1 and not micro.streams):
        return None
    fits = total_bytes * crowding(left.column) <= host.caches().l2 // 2
    if left.row != left.dtype.size or not left.column or passes > (16 if fits else 6 / crowding(left.column)):
        return None
    kernel = path.multiply._replace(spec=replace(micro, is_left_transposed=True))
    cycles = cycles._replace(left=fetch * (1.5 if fits else 3))
    return path._replace(multiply=kernel.with_params(left_step=left.column), cycles=cycles)


def with_left(path: Path, target: Target, problem: GemmProblem) -> Path:
    """Add how the left operand is read: where it lies if it can be, or else packed."""
    left, arithmetic, micro = problem.left, path.arithmetic, path.multiply.spec
    padding = micro.reader.words if isinstance(micro, MicroKernel) else 1
    has_whole_steps = problem.depth % (arithmetic.run * padding) == 0
    is_words = has_whole_steps and is_ready(cast_chain(left.dtype, problem.compute_dtype), arithmetic.left)
    if is_words and (in_place := _left_in_place(path, problem)):
        return in_place
    return with_packed_left(path, target, problem, padding)


def with_packed_left(path: Path, target: Target, problem: GemmProblem, padding: int = 1) -> Path:
    left, arithmetic = problem.left, path.arithmetic
    operand = left, problem.rows, problem.depth, problem.compute_dtype, arithmetic
    kernel, cycles = packer(target, *operand, is_right=False, padding=padding, is_loose=True)
    packing: Any = kernel.spec
    words = round_up(ceil_divide(path.block.depth, arithmetic.run), max(OVERRUN, padding))
    return path._replace(
        pack_left=kernel,
        left_row_bytes=odd_lines(words * arithmetic.word.size),
        left_overrun=0 if packing.along_depth else OVERRUN,
        cycles=path.cycles._replace(left=path.cycles.left + cycles),
    )


def packed_path(
    target: Target, problem: GemmProblem, arithmetic: Arithmetic, packing: Costed, depth: int
) -> Path:
    """A block of the right operand is packed into half of the second-level cache, and every row passes it."""
    lanes, shape = target.lanes(arithmetic.word), target.tile_shape(problem.rows)
    words = ceil_divide(depth, arithmetic.run)
    columns = min(host.caches().l2, 1 << 20) // 2 // (words * arithmetic.word.size)
    panel_stride = odd_lines(round_up(words, 2 * OVERRUN) * LINE)
    params = BlockParams(panel_stride=panel_stride, step_stride=LINE, chunk=depth)
    steps = ceil_divide(problem.depth, arithmetic.run)
    multiply = tile_cycles(problem.rows, steps, ceil_divide(problem.columns, lanes), shape)
    if arithmetic.biased:
        multiply += problem.rows * (_ROW_BIAS_CYCLES + steps / lanes)
    return Path(
        "blocked",
        arithmetic,
        Kernel(emit_macro_kernel, MicroKernel(arithmetic, Words(arithmetic.word), *shape), params),
        Extent(shape.rows, shape.vectors * lanes),
        BlockShape(ROW_BLOCK, depth, min(columns, 1024)),
        Cycles(multiply, 0, packing.cycles),
        pack_right=packing.kernel,
    )


def blocked(target: Target, problem: GemmProblem, arithmetic: Arithmetic, padding: int = 1) -> Path:
    operand = problem.right.transposed, problem.columns, problem.depth, problem.compute_dtype, arithmetic
    packing = packer(target, *operand, is_right=True, padding=padding, is_loose=True)
    return packed_path(target, problem, arithmetic, packing, depth_block(problem.depth, arithmetic))


def winograd_inner(target: Target, problem: GemmProblem) -> Path:
    """The blocked path for int16 pairs, with half of the multiplies."""
    reader = WINOGRAD_INNER.reader
    path = blocked(target, problem, PAIRS, padding=reader.words)
    params = path.multiply.params._replace(step_stride=reader.step_bytes)
    row_terms = 40 * problem.rows * ceil_divide(problem.depth, path.block.depth)
    return path._replace(
        multiply=Kernel(emit_winograd_inner, WINOGRAD_INNER, params),
        tile=path.tile._replace(rows=WINOGRAD_INNER.rows),
        block=BlockShape(2 * ROW_BLOCK, path.block.depth, min(path.block.columns, MOST_COLUMNS)),
        cycles=path.cycles._replace(multiply=0.8 * path.cycles.multiply + row_terms),
    )
