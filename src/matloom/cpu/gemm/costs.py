"""Rough counts of cycles. They only rank paths and size tasks, so proportions matter and not exact figures."""

from typing import NamedTuple

from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.packing import Packing
from matloom.cpu.gemm.problem import GemmProblem
from matloom.cpu.gemm.schedule import Cycles, Path, accumulates_in_out, stores_transposed
from matloom.cpu.runtime import host
from matloom.cpu.runtime.params import Kernel
from matloom.cpu.targets import Target, TileShape
from matloom.shapes.sizes import ceil_divide, round_up

LATENCY = 4.5  # From one multiply-add to the next that needs its result.

_CALL = 60
_TILE = 25
_PARTIAL_STORE = 12


class Costed(NamedTuple):
    kernel: Kernel
    cycles: float


def cached_bytes() -> int:
    """An operand up to this size may well be in a cache, from where prefetching gains nothing."""
    return min(host.caches().l3 // 2, 4 << 20)


def crowding(stride: int) -> int:
    """How many times smaller the caches seem to lines this far apart, which fall into a few of their sets."""
    return max(1, min(stride & -stride, 4096) // 256)


def fetch_cycles(size: int) -> float:
    """To read so many bytes from the nearest cache that holds them."""
    l1, l2, l3 = host.caches()
    return size / (64 if size <= l1 else 32 if size <= l2 // 2 else 16 if size <= l3 // 2 else 5)


def overlapped(multiply: float, right_bytes: int) -> Cycles:
    """For a right operand that is fetched while it is multiplied."""
    fetch = fetch_cycles(right_bytes)
    return Cycles(max(multiply - fetch / 2, multiply / 2), 0, fetch)


def tile_cycles(rows: int, steps: float, vectors: int, shape: TileShape, widening: float = 0) -> float:
    """To multiply `rows` by `vectors` in tiles of `shape`, if `widening` a vector takes so many operations."""
    strips = ceil_divide(rows, shape.rows)
    height, cycles = rows / strips, 0.0
    for width in (shape.vectors, min(shape.vectors, 2), 1):
        tiles, vectors = divmod(vectors, width)
        step = max(LATENCY, (height + widening) * width / 2)
        cycles += tiles * (steps * step + _TILE + height * width)
    return strips * (cycles + _TILE)


def pack_cycles(target: Target, spec: Packing, count: int, depth: int) -> float:
    lanes, words = target.lanes(spec.arithmetic.word), ceil_divide(depth, spec.arithmetic.run)
    lines, length = (count, words) if spec.along_depth else (words, count)
    height, each = (lanes, 4.5) if spec.along_depth == spec.is_right else (1, 2)
    vectors = round_up(lines, height) * ceil_divide(length, lanes)
    whole = (lines - lines % height) * (ceil_divide(length, lanes) if spec.is_loose else length // lanes)
    gathering = 0 if spec.adjacent else 1.2 * count * depth
    fetch = fetch_cycles(count * depth * spec.casts[0].size)
    partial = lines * ceil_divide(length, lanes) - whole
    return vectors * each + 8 * partial + 4 * lines + gathering + fetch + _CALL


def with_output(path: Path, target: Target, problem: GemmProblem) -> Path:
    """Add the cycles to call the kernels, and to get the sums into `out`."""
    out, accumulator, per_row = problem.out, path.arithmetic.accumulator_dtype, 0.0
    lanes = target.lanes(accumulator.storage)
    # Tiles store whole vectors unless their rows are short and lie apart, or are added to.
    is_dense = out.row == problem.columns * accumulator.size and problem.depth <= path.block.depth
    is_tiled = path.multiply.emit is emit_macro_kernel
    is_whole = is_dense and is_tiled and accumulates_in_out(problem, accumulator)
    if problem.columns % min(lanes, path.tile.columns) and not is_whole:
        per_row += ceil_divide(problem.depth, path.block.depth) * _PARTIAL_STORE
    if stores_transposed(problem):
        per_row += (
            problem.columns * 5 * ceil_divide(problem.rows, lanes) / problem.rows
            + 2 * problem.columns / lanes
        )
    elif out.column != out.dtype.size and problem.columns > 1:
        per_row += problem.columns * (2 if abs(out.column) < 1024 else 5) + 10
    elif not accumulates_in_out(problem, accumulator) or problem.bias or problem.activation:
        per_row += ceil_divide(problem.columns, lanes) * (12 if problem.activation else 2) + 6
    multiply = path.cycles.multiply + problem.rows * per_row + 2 * _CALL
    return path._replace(cycles=path.cycles._replace(multiply=multiply))
