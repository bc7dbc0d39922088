"""Multiplying one block: tiles of sums stay in registers while rows of the left meet columns of the right.

A multiplier is `multiply(settings, left, right, scales, sums, rows, column, columns, start, depth, adds)`.
It sets `sums[i, j]`, or if `adds` adds to it, the product of `left`'s row i with `right`'s column
`column + j` over the depths from `start`. `left` and `sums` point at the block; `right` at its operand.
docs/architecture.md has the whole contract.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matloom.cpu.kernels import ENTRY
from matloom.cpu.kernels.access import LINE, load, store
from matloom.cpu.kernels.arithmetic import SIGN_BITS, Arithmetic
from matloom.cpu.kernels.readers import Cursor, Reader
from matloom.cpu.targets import Target
from matloom.jit import I64, PTR, Builder, Pointer, Value, Variable, vectors

MULTIPLIER = (PTR, PTR, PTR, PTR, PTR, I64, I64, I64, I64, I64, I64)

_UNROLL = 4
_STEPS_WORTH_PREFETCHING = 32


class Walk(NamedTuple):
    """A multiplier's settings. Strides are in bytes."""

    left_stride: Any
    sums_stride: Any
    panel_stride: Any
    step_stride: Any
    scales_stride: Any
    span: Any  # Columns that are finished before the next begin.
    chunk: Any  # Depth that is summed in registers. It alone decides the order of additions.
    # When streaming, row tile t at step s asks for the right operand `ahead + t * lead + s * pace` bytes on.
    ahead: Any = 0
    lead: Any = 0
    pace: Any = 0
    turn: Any = 0  # If set, bytes to the next span, whose start is what the last chunk asks for.


@dataclass(frozen=True)
class Tiling:
    """Tiles of up to `rows` by `vectors`, and what one step along the depth adds to them."""

    arithmetic: Arithmetic
    reader: Reader
    rows: int
    vectors: int
    streams: bool  # The right operand comes from memory, not from a cache.

    @property
    def step_depth(self) -> int:
        return self.reader.words * self.arithmetic.run

    @property
    def left_step_bytes(self) -> int:
        return self.reader.words * self.arithmetic.word.size

    def step(
        self,
        code: Builder,
        target: Target,
        sums: list[list[Variable]],
        left: list[Pointer],
        right: list[Cursor],
    ) -> None:
        columns = zip(*(self.reader.read(code, target, cursor) for cursor in right), strict=True)
        for word, numbers in enumerate(columns):
            for row, pointer in zip(sums, left, strict=True):
                factor = pointer.pointer(self.arithmetic.word)[word].splat(right[0].lanes)
                for total, vector in zip(row, numbers, strict=True):
                    total.value = self.arithmetic.accumulate(code, target, total.value, factor, vector)


def row_tiles(code: Builder, rows: Value, most: int) -> Iterator[tuple[Value, Value, int]]:
    """Loop over tiles, with a body for each height: (tile's number, first row, height)."""
    first, number = code.variable(I64, 0), code.variable(I64, 0)
    with code.repeat() as stop_if:
        left = rows - first.value
        stop_if(left <= 0)
        # The last two share their rows evenly: a very low tile cannot keep the multipliers busy.
        height = code.select(left <= most, left, code.minimum(most, left + 1 >> 1))
        for option in code.cases(height, range(1, most + 1)):
            yield number.value, first.value, option
        first.value += height
        number.value += 1


def deposit(
    code: Builder,
    target: Target,
    arithmetic: Arithmetic,
    cells: Sequence[tuple[Pointer, Variable]],
    adds: Value,
    count: Value | None,
) -> None:
    """Store totals, or add them to what is there. What is there is not read otherwise."""
    with code.when(adds):
        for at, total in cells:
            total.value = arithmetic.combine(
                total.value, load(code, target, at, total.value.type.lanes, count)
            )
    for at, total in cells:
        store(code, target, at, total.value, count)


class _Multiplier:
    def __init__(self, code: Builder, target: Target, tiling: Tiling, arguments: list[Any]) -> None:
        settings, self.left, self.right, self.scales, sums, *extents = arguments
        self.rows, self.column, self.columns, self.start, self.depth, self.adds = extents
        self.code, self.target, self.tiling, self.walk = code, target, tiling, settings.fields(Walk)
        self.sums = sums.pointer(tiling.arithmetic.total.storage)
        self.lanes = target.lanes(self.sums.element)

    def block(self) -> None:
        code, walk, tiling = self.code, self.walk, self.tiling
        with code.loop(0, self.columns, walk.span) as first:
            last = code.minimum(first + walk.span, self.columns)
            with code.loop(0, code.maximum(self.depth, 1), walk.chunk) as self.offset:
                depth = code.minimum(walk.chunk, self.depth - self.offset)
                self.steps = (depth + tiling.step_depth - 1) // tiling.step_depth
                turns = (walk.turn != 0) & (self.offset + walk.chunk >= self.depth)
                self.ahead = code.select(
                    turns, walk.turn - self.offset // tiling.step_depth * walk.step_stride, walk.ahead
                )
                for self.number, self.row, height in row_tiles(code, self.rows, tiling.rows):
                    self.strip(height, first, last)

    def strip(self, height: int, first: Value, last: Value) -> None:
        """One row of tiles."""
        code, tiling, width = self.code, self.tiling, self.tiling.vectors * self.lanes
        top = (
            self.left
            + self.row * self.walk.left_stride
            + self.offset // tiling.step_depth * tiling.left_step_bytes
        )
        left = [top + self.walk.left_stride * i for i in range(height)]
        starts = [self.excess(row) if tiling.arithmetic.biased else 0 for row in left]
        edge = last - (last - first & width - 1)
        with code.loop(first, edge, width) as column:
            self.tile(left, starts, column, tiling.vectors, None)
        with code.loop(edge, last, self.lanes) as column:
            self.tile(left, starts, column, 1, code.minimum(last - column, self.lanes))

    def excess(self, row: Pointer) -> Value:
        """Minus what the right operand's bias adds to each sum of this row."""
        code, arithmetic = self.code, self.tiling.arithmetic
        total = code.variable(arithmetic.word.vector(self.lanes), 0)
        bias = code.constant(total.value.type, SIGN_BITS)
        with code.loop(0, self.steps, self.lanes) as step:
            count = code.minimum(self.steps - step, self.lanes)
            words = load(code, self.target, row.pointer(arithmetic.word) + step, self.lanes, count)
            total.value = arithmetic.accumulate(code, self.target, total.value, words, bias)
        return -vectors.fold(total.value, arithmetic.combine)

    def tile(
        self, left: list[Pointer], starts: list[Any], column: Value, width: int, count: Value | None
    ) -> None:
        code, walk, tiling, reader, lanes = self.code, self.walk, self.tiling, self.tiling.reader, self.lanes
        corner = self.sums.offset(self.row * walk.sums_stride) + column
        cells = [
            [corner.offset(walk.sums_stride * i) + j * lanes for j in range(width)] for i in range(len(left))
        ]
        sums = [
            [code.variable(self.sums.element.vector(lanes), start) for _ in range(width)] for start in starts
        ]
        # A whole tile starts at a panel's start, or is narrower than a panel.
        per_panel, skipped = max(1, reader.width // lanes), (self.start + self.offset) // tiling.step_depth
        strides = walk.panel_stride, walk.scales_stride
        codes, scales = reader.locate(self.right, self.scales, strides, self.column + column)
        panels = [
            (
                codes.offset(walk.panel_stride * p + skipped * walk.step_stride),
                scales.offset(walk.scales_stride * p) + skipped * reader.width,
            )
            for p in range(-(-width // per_panel))
        ]
        wanted = code.variable(I64, self.ahead + self.number * walk.lead)
        reached = code.variable(I64, 0)

        def advance(step: Value) -> None:
            right = []
            for j in range(width):
                (codes, scales), lane = panels[j // per_panel], j % per_panel * lanes
                right.append(
                    Cursor(
                        codes.offset(reached.value) + lane, scales + step * reader.width + lane, lanes, count
                    )
                )
            for codes, scales in panels if tiling.streams else ():
                for line in range(reader.lines):
                    codes.offset(wanted.value + line * LINE).prefetch(_LEVEL)
                if reader.lines > 1:
                    (scales + (step + 16) * reader.width).prefetch()
            wanted.value += walk.pace
            reached.value += walk.step_stride
            tiling.step(code, self.target, sums, [row + step * tiling.left_step_bytes for row in left], right)

        is_main = len(left) == tiling.rows and count is None
        if count is None and tiling.rows > 2:
            self.prefetch(left, cells, column)
        unrolled = self.steps & -_UNROLL if is_main and reader.words <= 2 else code.constant(I64, 0)
        if is_main and reader.words <= 2:
            with code.loop(0, unrolled, _UNROLL) as step:
                for extra in range(_UNROLL):
                    advance(step + extra)
        with code.loop(unrolled, self.steps) as step:
            advance(step)
        pairs = [pair for row in zip(cells, sums, strict=True) for pair in zip(*row, strict=True)]
        deposit(code, self.target, tiling.arithmetic, pairs, self.adds | self.offset != 0, count)

    def prefetch(self, left: list[Pointer], cells: list[list[Pointer]], column: Value) -> None:
        """Ask for this tile's sums, and for a share of the rows that the next strip will need."""
        size = self.tiling.vectors * self.target.vector_bytes
        with self.code.when(self.steps >= _STEPS_WORTH_PREFETCHING):
            for row, row_cells in zip(left, cells, strict=True):
                for offset in (*range(0, size, LINE), size - 1):
                    row_cells[0].offset(offset).prefetch()
                for offset in () if self.tiling.streams else range(0, size, LINE):
                    (
                        row + self.walk.left_stride * len(left) + column * self.sums.element.size + offset
                    ).prefetch(2)


_LEVEL = 1


def emit_tiles(code: Builder, target: Target, tiling: Tiling) -> None:
    with code.function(ENTRY, MULTIPLIER) as arguments:
        _Multiplier(code, target, tiling, arguments).block()
