"""Direct GEMM and GEMV read the right operand where it lies: it is small, or too few rows use it to repay packing."""

from math import lcm

from matloom.cpu.gemm.blocked import CHUNK, ROW_BLOCK, depth_block
from matloom.cpu.gemm.contract import OVERRUN, BlockParams, Prefetch
from matloom.cpu.gemm.costs import LATENCY, cached_bytes, crowding, overlapped, tile_cycles
from matloom.cpu.gemm.kernels.arithmetic import PAIRS, Arithmetic, plain
from matloom.cpu.gemm.kernels.gemv_axpy import AxpyGemv, emit_gemv_axpy
from matloom.cpu.gemm.kernels.gemv_dot import DotGemv, emit_gemv_dot
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.outer import OuterProduct, emit_outer
from matloom.cpu.gemm.kernels.readers import in_place, is_ready
from matloom.cpu.gemm.problem import GemmProblem
from matloom.cpu.gemm.schedule import BlockShape, Cycles, Extent, Path
from matloom.cpu.runtime import host
from matloom.cpu.runtime.params import Kernel
from matloom.cpu.simd.access import LINE, STREAM_AHEAD, odd_lines
from matloom.cpu.targets import Target
from matloom.shapes.sizes import ceil_divide, even_block, round_up

FEW_ROWS = 32

_RESTART_CYCLES = 300
_LONGEST_ROW_BYTES = 64 << 10  # In a block. Every thread may pack a copy.


def _widening(problem: GemmProblem, arithmetic: Arithmetic) -> float:
    """Operations for a vector of the right operand."""
    is_word = is_ready(problem.right_casts, arithmetic.right)
    dtype = problem.right.dtype
    return 0 if is_word else 1 if not dtype.is_float else 1.5 if dtype.size > 1 else 3


def _effort(problem: GemmProblem, lanes: int) -> float:
    """Partial loads are slower, and so are 32-bit multiplies than the dot products that packing would allow."""
    is_dense = problem.compute_dtype.is_float or problem.right.dtype.size >= 4
    return (1.5 if problem.columns < lanes else 1) * (1 if is_dense else 2)


def small(target: Target, problem: GemmProblem) -> Path | None:
    """Tiles on a right operand whose columns are adjacent, if it fits in cache or is one tile wide."""
    right, arithmetic, caches = problem.right, plain(problem.compute_dtype), host.caches()
    lanes, shape = target.lanes(arithmetic.word), target.tile_shape(problem.rows)
    vectors = ceil_divide(problem.columns, lanes)
    is_wide = vectors > shape.vectors or abs(right.row) > 4 * LINE
    passes_seldom = 2 < problem.rows <= 2 * shape.rows and problem.batch_size == 1
    if is_wide and problem.right_bytes * crowding(right.row) > caches.l2 // (1 if passes_seldom else 4):
        return None
    reader = in_place(problem.right_casts, arithmetic)
    chunk = depth_block(problem.depth, arithmetic)
    params = BlockParams(panel_stride=reader.step_bytes, step_stride=right.row, chunk=chunk)
    multiply = Kernel(emit_macro_kernel, MicroKernel(arithmetic, reader, *shape), params)

    effort = _effort(problem, lanes) * (1.03 if problem.right_bytes > caches.l1 else 1)
    steps = min(chunk, problem.depth)
    each = tile_cycles(problem.rows, effort * steps, vectors, shape, _widening(problem, arithmetic))
    cycles = overlapped(each * problem.depth / max(steps, 1), problem.right_bytes)
    tile = Extent(shape.rows, shape.vectors * lanes)
    return Path("small", arithmetic, multiply, tile, BlockShape(ROW_BLOCK, chunk, 1024), cycles)


def gemv_axpy(target: Target, problem: GemmProblem) -> Path | None:
    """A few rows against a larger right operand whose columns are adjacent."""
    rows, right, arithmetic, caches = problem.rows, problem.right, plain(problem.compute_dtype), host.caches()
    if rows > FEW_ROWS:
        return None
    lanes, piece = target.lanes(arithmetic.word), target.axpy_shape(rows)
    unit = lcm(piece.vectors * lanes, OVERRUN)
    column_bytes = rows * arithmetic.word.size
    # Long streams matter most while memory binds. With more rows, it is that the sums stay in the nearest cache.
    spreads = rows <= 8 or problem.columns * column_bytes <= 2 * caches.l1
    most_bytes = min(caches.l2, 512 << 10) // 4 if spreads else caches.l1 * 3 // 4
    columns = round_up(min(most_bytes // column_bytes, problem.columns), unit)
    pieces_ahead = ceil_divide(1024, columns * right.dtype.size)
    ahead = STREAM_AHEAD if spreads else pieces_ahead * piece.rows * right.row
    block = BlockShape(rows, CHUNK - CHUNK % piece.rows, columns)
    stride = odd_lines(columns * arithmetic.word.size)
    params = BlockParams(panel_stride=stride, step_stride=right.row, prefetch=Prefetch(ahead))
    spec = AxpyGemv(arithmetic, problem.right_casts, piece, rows == 1, spreads)

    pieces, singles = divmod(ceil_divide(problem.columns, lanes), piece.vectors)
    each = 0.58 * rows + (0.5 + _widening(problem, arithmetic)) / 2
    step = (pieces * piece.vectors + 2 * singles) * each + 12 / piece.rows
    staging = 4 * rows * ceil_divide(problem.columns, lanes)  # Sums are cleared first, and copied out last.
    cycles = overlapped(_effort(problem, lanes) * step * problem.depth + staging, problem.right_bytes)
    if spreads:
        # Each task that takes a share of the columns starts a stream anew on every row.
        restarts = min(cycles.right / 2, _RESTART_CYCLES * problem.depth)
        cycles = Cycles(cycles.multiply, restarts, cycles.right - restarts)
    multiply = Kernel(emit_gemv_axpy, spec, params)
    return Path(
        "skinny", arithmetic, multiply, Extent(rows, unit), block, cycles, scratch_bytes=rows * stride
    )


def outer(target: Target, problem: GemmProblem) -> Path:
    """For a depth of 1 and adjacent columns."""
    arithmetic = plain(problem.compute_dtype)
    lanes = target.lanes(arithmetic.word)
    multiply = Kernel(emit_outer, OuterProduct(arithmetic, problem.right_casts), BlockParams())
    cycles = Cycles(problem.rows * (2 * problem.columns / lanes + 8), 0, 0)
    return Path("small", arithmetic, multiply, Extent(1, lanes), BlockShape(ROW_BLOCK // 3, 1, 2048), cycles)


def _dot_cycles(problem: GemmProblem, arithmetic: Arithmetic, tile: Extent, run: int) -> Cycles:
    strips = ceil_divide(problem.rows, tile.rows)
    height = problem.rows / strips
    widening = 0 if is_ready(problem.right_casts, arithmetic.right) else 1.5
    latency = LATENCY / (2 if problem.rows * tile.columns <= 4 else 1)
    step = max(latency, (height + widening) * tile.columns * 0.55)
    if (
        problem.rows > FEW_ROWS // 2
        and problem.rows * problem.depth * arithmetic.left.size > host.caches().l1
    ):
        step *= 1.12  # The rows come from the second-level cache.
    edges = tile.columns * (3 * height + 6 * (problem.depth % run > 0))
    each = ceil_divide(problem.depth, run) * step + 20 + edges
    return overlapped(strips * ceil_divide(problem.columns, tile.columns) * each, problem.right_bytes)


def gemv_dot(target: Target, problem: GemmProblem, arithmetic: Arithmetic) -> Path:
    """A few rows against a right operand whose depths are adjacent."""
    arithmetic = PAIRS if arithmetic.biased else arithmetic
    lanes, size, caches = target.lanes(arithmetic.word), problem.right.dtype.size, host.caches()
    run = lanes * arithmetic.run
    tile = Extent(target.shapes.dot_rows, min(4, lanes))
    if problem.rows == 1:
        tile = Extent(1, min(8 if problem.columns > 4 else 4, lanes))

    # The columns of a tile stay in the first-level cache while every row passes, and the rows in the second.
    block_rows = min(problem.rows, ROW_BLOCK)
    chunk = min(128 * run, caches.l1 // 2 // (4 * size) // LINE * LINE)
    # Rows that lie side by side are packed a whole vector of them at a time.
    packed_rows = block_rows + OVERRUN * (0 < abs(problem.left.row) < abs(problem.left.column))
    row_bytes = min(min(caches.l2, 1 << 20) // 2 // packed_rows, _LONGEST_ROW_BYTES)
    depth = even_block(problem.depth, max(chunk, row_bytes // arithmetic.left.size), LINE)
    chunk = even_block(depth, chunk, LINE)
    spreads = problem.right_bytes > caches.l2 and problem.depth >= 8 * run
    prefetch = Prefetch()
    if spreads and problem.rows <= tile.rows:
        prefetch = Prefetch(STREAM_AHEAD, per_step=LINE * size)
    elif problem.batch_size * problem.right_bytes > cached_bytes():
        strips = ceil_divide(block_rows, tile.rows)
        prefetch = Prefetch(chunk * size, per_step=ceil_divide(LINE * size, strips))
    params = BlockParams(panel_stride=problem.right.column, chunk=chunk, prefetch=prefetch)
    multiply = Kernel(emit_gemv_dot, DotGemv(arithmetic, problem.right_casts, *tile, spreads), params)
    block = BlockShape(ROW_BLOCK, depth, 1024 if problem.rows <= ROW_BLOCK else 64)
    return Path("skinny", arithmetic, multiply, tile, block, _dot_cycles(problem, arithmetic, tile, run))
