"""The macro-kernel: the loops that take the micro-kernel over one block, and its edges."""

from collections.abc import Iterator
from typing import Any

from matloom.cpu.gemm.contract import Block, BlockParams
from matloom.cpu.gemm.kernels.addressing import PREFETCHERS, LeftRows, RightPanels
from matloom.cpu.gemm.kernels.arithmetic import SIGN_BITS
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.readers import Cursor
from matloom.cpu.gemm.kernels.store import Edge, store_tile
from matloom.cpu.runtime.params import kernel_function
from matloom.cpu.simd.access import LINE, load
from matloom.cpu.targets import Target
from matloom.jit import I64, Builder, Operand, Pointer, Value, vectors

_UNROLL = 4
_STEPS_WORTH_PREFETCHING = 32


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


class MacroKernel:
    """Writes the loops over a block: spans of columns, chunks of depth, strips of rows, tiles."""

    def __init__(
        self, code: Builder, target: Target, micro: MicroKernel, params: BlockParams, block: Block
    ) -> None:
        self.code, self.target, self.micro, self.params, self.block = code, target, micro, params, block
        self.accumulators = block.accumulators.pointer(micro.arithmetic.accumulator_dtype.storage)
        self.lanes = target.lanes(self.accumulators.element)
        self.left_step = params.left_step if micro.is_left_transposed else micro.left_step_bytes
        # An array's own, and not panels. A panel of a single step has that stride too, but a row is one line.
        self.is_row = (params.panel_stride == micro.reader.step_bytes) & (micro.reader.lines == 1)
        self.can_slide = self.is_row | (self.lanes < micro.reader.width)  # No vector lies across two panels.

    def run(self) -> None:
        code, params, block, step_depth = self.code, self.params, self.block, self.micro.step_depth
        for first, last in self.spans():
            with code.loop(0, code.maximum(block.depth, 1), params.chunk) as self.offset:
                depth = code.minimum(params.chunk, block.depth - self.offset)
                self.steps = (depth + step_depth - 1) // step_depth
                leaves_span = (params.prefetch.next_span != 0) & (self.offset + params.chunk >= block.depth)
                next_span = params.prefetch.next_span - self.offset // step_depth * params.step_stride
                distance = code.select(leaves_span, next_span, params.prefetch.distance)
                for number, row, height in row_tiles(code, block.rows, self.micro.rows):
                    self.row = row
                    self.prefetch_distance = distance + number * params.prefetch.per_tile
                    self.strip(height, first, last)

    def spans(self) -> Iterator[tuple[Value, Value]]:
        """Loop over spans: first column and last."""
        code, span, columns, width = self.code, self.params.span, self.block.columns, self.micro.reader.width
        self.panel_spacing: Operand = 1  # From one of a tile's panels to the next.
        with code.loop(0, columns, span) as first:
            count = code.minimum(span, columns - first)
            if self.micro.spreads:
                panels = self.micro.vectors * self.lanes // width
                self.panel_spacing = code.select(count == span, columns // (panels * width), 1)
                first = code.select(count == span, first // panels, first)
            yield first, first + count

    def strip(self, height: int, first: Value, last: Value) -> None:
        """One row of tiles."""
        code, micro, stride = self.code, self.micro, self.params.left_stride
        skipped = self.offset // micro.step_depth
        top = code.opaque(self.block.left + self.row * stride + skipped * self.left_step)
        if micro.is_left_transposed:
            self.left = [top + micro.arithmetic.word.size * i for i in range(height)]
        else:
            self.left = [code.opaque(top + stride * i) for i in range(height)]
        self.row_starts: list[Any] = [self.row_start(row) for row in self.left]
        # A tile of one vector waits on itself, so there are sizes in between.
        narrower = [width for width in (4, 2) if width < micro.vectors]
        # A tile's last vector ends with the last column by sliding back, or else by a mask on its stores.
        slides = self.can_slide & micro.slides
        masks = self.target.has("store_partial") and micro.vectors > 1 and micro.streams != "rows"
        for width in (micro.vectors, *narrower):
            size = width * self.lanes
            slack = code.select(slides | masks, self.lanes - 1, 0)
            end = first + (last - first + slack & -size)
            with code.loop(first, end, size) as column:
                excess = code.minimum(last - column - size, 0)
                slide = code.select(slides, excess, 0) if micro.slides else None
                kept = self.lanes + code.select(slides, 0, excess) if masks else None
                self.tile(column, width, slide=slide, kept=kept)
            first = end
        with code.loop(first, last, self.lanes) as column:
            self.tile(column, 1, count=code.minimum(last - column, self.lanes))

    def initial_value(self, row_start: Operand, column: Value) -> Operand:
        """Of the vector of accumulators at this column."""
        return row_start

    def row_start(self, row: Pointer) -> Operand:
        """What a row's accumulators start from: minus what the right operand's bias, if it has one, adds to each."""
        code, arithmetic = self.code, self.micro.arithmetic
        if not arithmetic.biased:
            return 0
        total = code.variable(arithmetic.word.vector(self.lanes), 0)
        bias = code.constant(total.value.type, SIGN_BITS)
        with code.loop(0, self.steps, self.lanes) as step:
            count = code.minimum(self.steps - step, self.lanes)
            words = load(code, self.target, row.pointer(arithmetic.word) + step, self.lanes, count)
            total.value = arithmetic.multiply_add(code, self.target, total.value, words, bias)
        return -vectors.fold(total.value, arithmetic.combine)

    def tile(
        self,
        column: Value,
        width: int,
        count: Value | None = None,
        slide: Value | None = None,
        kept: Value | None = None,
    ) -> None:
        """`width` vectors, the last moved by `slide` columns and cut to `kept`, or one vector of `count` columns."""
        code, params, micro, height = self.code, self.params, self.micro, len(self.left)
        corner = self.accumulators.offset(self.row * params.accumulator_stride) + column
        vector = self.accumulators.element.vector(self.lanes)
        columns = [column + j * self.lanes for j in range(width)]
        initial = [
            [code.coerce(self.initial_value(start, at), vector) for at in columns]
            for start in self.row_starts
        ]
        tile = micro.new_tile(code, initial)
        edge, present = (None, None) if count is None else self.edge(column, count)
        panels, offsets = self.panels(column, width, edge, present, slide)
        left = LeftRows(code, self.left, self.left_step)
        right_step = micro.reader.step_bytes if micro.streams == "panels" else params.step_stride
        right = RightPanels(code, micro.reader, panels, right_step)
        distance = self.prefetch_distance + column * params.prefetch.per_column
        prefetcher = PREFETCHERS[micro.streams](code, right, distance, params.prefetch.per_step)
        if count is None and micro.rows > 2:
            self.prefetch_rows(corner, column)
        if count is None and (height, width) == (micro.rows, micro.vectors) and micro.reader.words <= 2:
            whole = self.steps & -_UNROLL
            micro.multiply_tile(code, self.target, tile, left, right, prefetcher, whole, _UNROLL)
        micro.multiply_tile(code, self.target, tile, left, right, prefetcher, self.steps, 1)
        totals = [[total.value for total in row] for row in tile]
        place = corner, params.accumulator_stride, self.block.accumulate | self.offset != 0
        store_tile(code, self.target, micro.arithmetic, totals, *place, edge, offsets, kept)

    def panels(
        self, column: Value, width: int, edge: Edge | None, present: Value | None, slide: Value | None
    ) -> tuple[list[Cursor], list[Operand]]:
        """A tile's first step in each of its panels, and the column of each of its vectors."""
        code, params, block, reader, lanes = self.code, self.params, self.block, self.micro.reader, self.lanes
        taken = min(reader.width, width * lanes)  # A whole tile starts at a panel's start, or is narrower.
        first = reader.cursor(block.right, block.extra, params, block.column + column, taken)
        skipped = (block.start + self.offset) // self.micro.step_depth
        first = reader.advance(first, skipped, params.step_stride)
        first = first._replace(codes=first.codes + (-edge.first_lane if edge else 0), present=present)
        places = [index * self.panel_spacing for index in range(width * lanes // taken)]
        offsets = [place * taken + lane for place in places for lane in range(0, taken, lanes)]
        if self.micro.streams == "rows":
            start = code.opaque(first.codes)
            return [first._replace(codes=start + index * taken) for index in range(len(places))], offsets
        parts = list(zip(first.group_parts, reader.panel_lengths(params.panel_steps), strict=True))
        panels = [
            first._replace(
                codes=code.opaque(first.codes.offset(place * params.panel_stride)),
                group_parts=tuple(part + place * length for part, length in parts),
            )
            for place in places
        ]
        if slide is not None:
            panels = [vector for panel in panels for vector in panel.split(lanes)]
            panels[-1] = panels[-1]._replace(codes=code.opaque(panels[-1].codes + slide))
            offsets[-1] += slide
        return panels, offsets

    def edge(self, column: Value, count: Value) -> tuple[Edge, Value | None]:
        """The last `count` columns, and how many lanes to read for them. Whole vectors are faster than parts.

        Panels are padded, and an array's own row can be read from further back unless it is too short.
        """
        code, block, lanes = self.code, self.block, self.lanes
        if self.micro.streams == "panels":
            return Edge(count, code.constant(I64, 0), count == lanes), None
        is_short = self.is_row & (block.column + column + count < lanes)
        back = code.select(self.is_row & ~is_short, lanes - count, 0)
        is_inside = (count + back == lanes) & (back <= column)
        # Short rows that lie end to end are stored whole too, as long as later rows overwrite the excess.
        row_bytes = count * self.accumulators.element.size
        is_dense = (self.params.accumulator_stride == row_bytes) & (count == block.columns)
        is_covered = (block.rows - self.row - len(self.left) + 1) * count >= lanes
        overruns = is_dense & is_covered & (block.accumulate | self.offset | back == 0)
        return Edge(count, back, is_inside | overruns), code.select(is_short, count, lanes)

    def prefetch_rows(self, corner: Pointer, column: Value) -> None:
        """This tile's accumulators, and a share of the rows that the next strip will need."""
        code, params, height = self.code, self.params, len(self.left)
        size = self.micro.vectors * self.target.vector_bytes
        with code.when(self.steps >= _STEPS_WORTH_PREFETCHING), code.loop(height) as i:
            for offset in (*range(0, size, LINE), size - 1):
                corner.offset(i * params.accumulator_stride + offset).prefetch()
            if not (self.micro.streams or self.micro.is_left_transposed):
                following = self.left[0] + (i + height) * params.left_stride + column * corner.element.size
                for offset in range(0, size, LINE):
                    following.offset(offset).prefetch(2)


def emit_macro_kernel(code: Builder, target: Target, micro: MicroKernel) -> None:
    with kernel_function(code, BlockParams, Block) as (params, block):
        MacroKernel(code, target, micro, params, block).run()
