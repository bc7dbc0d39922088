"""From a path, which fixes the arithmetic, to tasks and scratch memory for some number of threads."""

from collections.abc import Iterator
from math import isqrt, prod
from typing import NamedTuple

from matloom.cpu.gemm.contract import MOST_FUSED, OVERRUN, Operands
from matloom.cpu.gemm.driver import IN_OUT, BlockBuffer, Cut, DriverParams, emit_driver
from matloom.cpu.gemm.epilogue import Epilogue, EpilogueInput, EpilogueParams, Steps, emit_epilogue
from matloom.cpu.gemm.kernels.arithmetic import Arithmetic
from matloom.cpu.gemm.problem import Axis, GemmProblem, Matrix
from matloom.cpu.runtime.params import Kernel
from matloom.cpu.runtime.program import Stage, useful_threads
from matloom.cpu.simd.access import LINE, odd_lines
from matloom.cpu.simd.dtypes import BFLOAT16, DType
from matloom.shapes.sizes import ceil_divide, even_block, even_share, round_up

_CYCLES_PER_TASK = 600
_LEAST_SQUARE = 4
_SHARED_LINE_CYCLES = 100
_SCRATCH_BYTES, _SCRATCH_BYTES_PER_THREAD = 32 << 20, 6 << 20


class Cycles(NamedTuple):
    """Rough times for one item of the batch: to multiply, and to fetch or pack each operand once."""

    multiply: float
    left: float
    right: float


class Extent(NamedTuple):
    rows: int
    columns: int


class BlockShape(NamedTuple):
    rows: int
    depth: int
    columns: int


class Path(NamedTuple):
    """How a GEMM is computed. It follows from shapes, formats and the processor, and never from threads."""

    name: str
    arithmetic: Arithmetic
    multiply: Kernel  # The schedule fills in the strides of the left operand and of the accumulators.
    tile: Extent
    block: BlockShape
    cycles: Cycles
    pack_left: Kernel | None = None
    left_row_bytes: int = 0  # Of one packed row of a block.
    left_overrun: int = OVERRUN  # Rows that `pack_left` may write beyond those that it is given.
    pack_right: Kernel | None = None
    scratch_bytes: int = 0  # For the macro-kernel's own use.
    most_rows: int | None = None  # In a task.
    scale: float | None = None  # See `Epilogue`.
    split_k: int | None = None  # If set, `out` has a matrix of partial sums for each such share of the depth.
    epilogue: Kernel | None = None  # In place of the usual one. The schedule fills in `accumulator_stride`.
    rescue: Kernel | None = None  # In front of the epilogue. The schedule fills in that too, and `epilogue`.


class _Scratch(NamedTuple):
    left: BlockBuffer
    right: BlockBuffer
    accumulators: BlockBuffer
    nbytes: int


def accumulates_in_out(problem: GemmProblem, accumulator: DType) -> bool:
    """Whether tiles can keep their accumulators in `out` itself."""
    out, result = problem.out, problem.result
    wraps_alike = result.size == accumulator.size and "int" in result.name and not accumulator.is_float
    is_adjacent = out.column == accumulator.size or problem.columns == 1
    return out.dtype == result and (result == accumulator or wraps_alike) and is_adjacent


def stores_transposed(problem: GemmProblem) -> bool:
    """Whether the epilogue turns squares of accumulators, to store whole vectors down the columns of `out`."""
    out = problem.out
    return out.row == out.dtype.size != out.column and min(problem.rows, problem.columns) >= _LEAST_SQUARE


def _usual_epilogue(problem: GemmProblem, path: Path) -> Kernel | None:
    accumulator, out, bias, fusion = (
        path.arithmetic.accumulator_dtype,
        problem.out,
        problem.bias,
        problem.fusion,
    )
    if accumulates_in_out(problem, accumulator) and not (bias or problem.activation or fusion or path.scale):
        return None

    def as_input(matrix: Matrix) -> EpilogueInput:
        return EpilogueInput.at_stride(
            matrix.dtype, matrix.column if problem.columns > 1 else matrix.dtype.size
        )

    fused = fusion.sources if fusion else ()
    # Dot products of bfloat16 flush subnormals, so the rounding may too, even those of a bias.
    result = problem.result._replace(flushes=path.arithmetic.left == BFLOAT16)
    spec = Epilogue(
        casts=(accumulator, result, out.dtype),
        adjacent=out.column == out.dtype.size or problem.columns == 1,
        bias=bias and as_input(bias),
        activation=problem.activation,
        scale=path.scale,
        fusion=fusion and fusion.expression,
        fused=tuple(map(as_input, fused)),
        transposes=stores_transposed(problem),
    )
    strides = (Steps(each.row, each.column) if each else Steps() for each in (bias, *fused))
    return Kernel(emit_epilogue, spec, EpilogueParams(0, out.row, out.column, *strides))


def _factorings(count: int) -> Iterator[tuple[int, int]]:
    for low in range(1, isqrt(count) + 1):
        if count % low == 0:
            yield from ((low, count // low), (count // low, low))


class Schedule:
    """A GEMM cut into tasks."""

    def __init__(self, problem: GemmProblem, path: Path, threads: int) -> None:
        self.problem, self.path = problem, path
        self.splits = ceil_divide(problem.depth, path.split_k) if path.split_k else 1
        self.cycles = sum(path.cycles) * problem.batch_size
        self.threads = useful_threads(threads, self.cycles)
        self.in_out = not path.epilogue and accumulates_in_out(problem, path.arithmetic.accumulator_dtype)
        self.keeps_accumulators = not self.in_out and (path.split_k or problem.depth) > path.block.depth
        self.column_unit = max(path.tile.columns, OVERRUN)
        # Tasks take ranges of the longest axis, and single positions on the others.
        self.batch, *self.outer = sorted(problem.batch, reverse=True) or [Axis(1)]
        self.share = self._share()
        others = self.splits * prod(axis.size for axis in self.outer) * self._pieces(self.share)
        wanted = 1 if self.threads == 1 else min(8 * self.threads, int(self.cycles / _CYCLES_PER_TASK / 8))
        self.batch_share = even_share(self.batch.size, ceil_divide(max(wanted, self.threads), others), 1)
        self.tasks = others * ceil_divide(self.batch.size, self.batch_share)
        self.threads = min(self.threads, self.tasks)

    def _pieces(self, share: Extent) -> int:
        return ceil_divide(self.problem.rows, share.rows) * ceil_divide(self.problem.columns, share.columns)

    def _within_memory(self, row_cuts: int, column_cuts: int) -> Extent:
        """A task's rows and columns with at least so many cuts."""
        problem, path = self.problem, self.path
        budget = min(_SCRATCH_BYTES_PER_THREAD, _SCRATCH_BYTES // self.threads)
        rows = even_share(problem.rows, row_cuts, path.tile.rows)
        columns = even_share(problem.columns, column_cuts, self.column_unit)
        most_rows, most_columns = min(rows, path.most_rows or rows), columns
        if path.pack_left and columns > path.block.columns:
            most_rows = min(most_rows, max(budget // 3 // path.left_row_bytes, path.tile.rows))
        if self.keeps_accumulators:
            cells = budget * 2 // 3 // path.arithmetic.accumulator_dtype.size
            most_rows = min(most_rows, max(isqrt(cells) + path.tile.rows, cells // columns))
            most_columns = cells // most_rows
        if most_rows < rows:
            rows = even_block(problem.rows, most_rows, path.tile.rows)
        if most_columns < columns:
            columns = even_block(problem.columns, most_columns, self.column_unit)
        return Extent(rows, columns)

    def _share(self) -> Extent:
        """The cut that should finish soonest: each task fetches its own share of both operands."""
        problem, cycles = self.problem, self.path.cycles
        items = problem.batch_size * self.splits
        if self.threads == 1 or items >= 8 * self.threads:
            return self._within_memory(1, 1)
        writes = ceil_divide(problem.depth, self.path.block.depth) if self.in_out else self.splits

        def duration(share: Extent) -> float:
            height, width = min(1, share.rows / problem.rows), min(1, share.columns / problem.columns)
            task = cycles.multiply * height * width + cycles.left * height + cycles.right * width
            # Neighbours within a row fight over the cache line between them, each time that they write it.
            task += _SHARED_LINE_CYCLES * share.rows * writes * (width < 1)
            rounds = ceil_divide(items * self._pieces(share), self.threads)
            # Some thread is always slower, and the others wait for a part of its last task.
            return (task / self.splits + _CYCLES_PER_TASK) * (rounds + 0.08)

        counts = sorted({ceil_divide(rounds * self.threads, items) for rounds in (1, 2, 4, 8)})
        shares = (self._within_memory(*cuts) for count in counts for cuts in _factorings(count))
        return min(shares, key=duration)

    @property
    def block(self) -> BlockShape:
        most = self.path.block
        columns = even_block(min(self.share.columns, self.problem.columns), most.columns, self.column_unit)
        return BlockShape(min(most.rows, self.share.rows), most.depth, columns)

    def _scratch(self) -> _Scratch:
        problem, path, block, share = self.problem, self.path, self.block, self.share
        left, right = BlockBuffer(0, problem.left.row), BlockBuffer(0, 0)
        accumulators = BlockBuffer(IN_OUT, problem.out.row)
        size = path.scratch_bytes
        if path.pack_right:
            right = BlockBuffer(size, path.multiply.params.panel_stride)
            size += round_up(block.columns, OVERRUN) * path.arithmetic.word.size // LINE * right.stride
        if path.pack_left:
            left = BlockBuffer(size, path.left_row_bytes, keeps=int(share.columns > block.columns))
            size += round_up(((share if left.keeps else block).rows + path.left_overrun) * left.stride, LINE)
        if not self.in_out:
            held = share if self.keeps_accumulators else block
            stride = odd_lines(held.columns * path.arithmetic.accumulator_dtype.size)
            accumulators = BlockBuffer(size, stride, keeps=int(self.keeps_accumulators))
            size += held.rows * stride
        return _Scratch(left, right, accumulators, size)

    def stage(self) -> Stage:
        """Its operands are (a, b, out, bias), and then the sources of a fusion."""
        problem, path, block, scratch = self.problem, self.path, self.block, self._scratch()
        stride, size = scratch.accumulators.stride, path.arithmetic.accumulator_dtype.size
        epilogue = path.epilogue or _usual_epilogue(problem, path)
        epilogue = epilogue and epilogue.with_params(accumulator_stride=stride)
        if path.rescue:
            epilogue = path.rescue.with_params(accumulator_stride=stride, epilogue=epilogue)
        params = DriverParams(
            rows=Cut(problem.rows, self.share.rows, block.rows),
            columns=Cut(problem.columns, self.share.columns, block.columns),
            depth=Cut(problem.depth, path.split_k or max(problem.depth, 1), block.depth),
            batch=self.batch,
            batch_share=self.batch_share,
            outer_axes=self.outer,
            pack_left=path.pack_left,
            pack_right=path.pack_right,
            multiply=path.multiply.with_params(left_stride=scratch.left.stride, accumulator_stride=stride),
            epilogue=epilogue,
            left=scratch.left,
            right=scratch.right,
            accumulators=scratch.accumulators,
            left_step=problem.left.column,
            takes_scratch=int(path.scratch_bytes > 0),
            accumulator_size=size,
            split_k_stride=problem.batch_size * problem.rows * problem.columns * size,
        )
        operands = Operands(0, 1, 2, 3, None, None, *(range(4, 4 + MOST_FUSED) if problem.fusion else ()))
        if problem.is_transposed:
            operands = operands._replace(left=operands.right, right=operands.left)
        driver = Kernel(emit_driver, params=params, is_portable=True)
        return Stage(driver, self.tasks, scratch.nbytes, self.threads, cycles=self.cycles, operands=operands)
