"""A packer for matrices that exist only as a way to walk through an image, such as a convolution's patches.

Its settings are a `Frame`, the digits that count lines, and the digits that count along a line. A line is
what vectors are read along. The rest of its contract is that of `packing`.
"""

from typing import Any, Literal, NamedTuple

from matloom.cpu.kernels import ENTRY
from matloom.cpu.kernels.access import LINE, load
from matloom.cpu.kernels.convert import Element, cast
from matloom.cpu.kernels.digits import INDEX_BYTES, Counter, Place
from matloom.cpu.kernels.packing import PACKER, panel_address
from matloom.cpu.targets import Target
from matloom.jit import I32, I64, U32, U64, Builder, Operand, Pointer, Value, Variable, vectors

Spacing = Literal["adjacent", "alternate", "apart"]


class Frame(NamedTuple):
    """Where the first element is, and the image outside which elements are padding."""

    offset: Any
    y: Any
    x: Any
    height: Any
    width: Any
    low: Any  # Bytes from the source: memory from `low` up to `high` can be read.
    high: Any


class Gathering(NamedTuple):
    element: Element
    packed: Element
    is_right: bool
    along_depth: bool
    spacing: Spacing  # Of the elements along a line.
    padding: float = 0.0


class _Gatherer:
    """It works on squares: one vector from each of as many lines as a vector has lanes."""

    def __init__(self, code: Builder, target: Target, spec: Gathering, arguments: list[Any]) -> None:
        settings, _, source, first, count, start, depth, destination, self.stride = arguments
        self.code, self.target, self.spec = code, target, spec
        self.lanes = lanes = target.lanes(spec.packed.storage)
        self.source = source.pointer(spec.element.storage)
        self.destination = destination.pointer(spec.packed.storage)
        self.frame = settings.fields(Frame)
        ranges = [(first, count), (start, depth)]
        (first_line, self.line_count), (position, self.length) = ranges if spec.along_depth else ranges[::-1]
        indices = settings + 8 * len(Frame._fields)
        self.lines, self.along = (
            Counter(code, indices, first_line),
            Counter(code, indices + INDEX_BYTES, position),
        )
        self.starts = Place(*(code.buffer(I64, lanes) for _ in Place._fields))
        self.square = code.buffer(spec.packed.storage, lanes * lanes)
        self.padding = code.constant(spec.packed.storage.vector(lanes), spec.padding)
        self.numbers = code.constant(I32, range(lanes))
        # How far before and after its first lane reading a vector reaches, and the bounds that leaves to it.
        inner, size = self.along.inner, spec.element.size
        reach = inner.stride * (lanes - 1) + size * (spec.spacing == "alternate")
        limits = ((self.frame.low, self.frame.high - size + 1), (0, self.frame.height), (0, self.frame.width))
        self.limits = [
            (low - code.minimum(span, 0), high - code.maximum(span, 0))
            for (low, high), span in zip(
                limits, (reach, inner.y * (lanes - 1), inner.x * (lanes - 1)), strict=True
            )
        ]

    def locate(self, line: Value) -> list[tuple[Value, Value]]:
        """Note where the next lines start, and give the places along them where none needs a check.

        Those are a lowest value and a count for each part of a `Place`. The last line stands in for any beyond it.
        """
        code, lanes, lines = self.code, self.lanes, self.lines
        first = [origin + part for origin, part in zip(self.frame, lines.place, strict=False)]
        least, most = ([code.variable(I64, part) for part in first] for _ in range(2))
        for is_even in code.either((lines.run >= lanes) & (line + lanes <= self.line_count)):
            if is_even:
                for start, part, step, low, high in zip(
                    self.starts, first, lines.inner[1:], least, most, strict=True
                ):
                    start[0] = part + step * code.constant(I64, range(lanes))
                    low.value += code.minimum(step * (lanes - 1), 0)
                    high.value += code.maximum(step * (lanes - 1), 0)
                lines.advance(lanes)
                continue
            with code.loop(lanes) as index:
                for start, origin, part, low, high in zip(
                    self.starts, self.frame, lines.place, least, most, strict=False
                ):
                    start[index] = at = origin + part
                    low.value, high.value = code.minimum(low.value, at), code.maximum(high.value, at)
                with code.when(line + index + 1 < self.line_count):
                    lines.advance(1)
        return [
            (low - first.value, code.maximum(high - last.value - (low - first.value), 0))
            for (low, high), first, last in zip(self.limits, least, most, strict=True)
        ]

    def read(self, at: Pointer) -> Value:
        spec, lanes = self.spec, self.lanes
        if spec.spacing == "alternate":
            return self.widened(at.vector(0, 2 * lanes), range(0, 2 * lanes, 2))
        gap = self.along.inner.stride if spec.spacing == "apart" else None
        return self.widened(load(self.code, self.target, at, lanes, gap=gap))

    def widened(self, stored: Value, picks: range | None = None) -> Value:
        stored = stored.shuffle(picks) if picks else stored
        return cast(self.code, self.target, stored, self.spec.element, self.spec.packed)

    def read_lanes(self, at: Pointer, wanted: Value) -> Value:
        """Just these lanes, one by one: the others may lie outside the array."""
        code, room = self.code, self.code.buffer(at.element, self.lanes)
        room[0] = code.constant(at.element.vector(self.lanes), 0)
        flags = code.buffer(I32, self.lanes)
        flags[0] = wanted.to(I32)
        with code.loop(self.lanes) as lane, code.when(flags[lane] != 0):
            room[lane] = at.offset(lane * self.along.inner.stride)[0]
        return self.widened(room.vector(0, self.lanes))

    def add_checked(self, rows: list[Variable], place: Place, wanted: Value) -> None:
        """Put the `wanted` lanes from this place on into the rows, where they are inside the image."""
        code, lanes, inner, (low, high) = self.code, self.lanes, self.along.inner, self.limits[0]
        ys, xs = (
            part.to(I32) + step.to(I32) * self.numbers
            for part, step in zip(place[1:], inner[2:], strict=True)
        )
        bounds = [each.to(U32).splat(lanes) for each in (self.frame.height, self.frame.width)]
        for index, row in enumerate(rows):
            self.square[index * lanes] = row.value
        with code.loop(lanes) as index:
            inside = wanted
            for parts, start, bound in zip((ys, xs), self.starts[1:], bounds, strict=True):
                inside &= (parts + start[index].to(I32)).to(U32) < bound
            offset = self.starts.offset[index] + place.offset
            at, cell = self.source.offset(offset), self.square + index * lanes
            for is_safe in code.either((offset >= low) & (offset < high)):
                if is_safe:
                    cell[0] = code.select(inside, self.read(at), cell.vector(0, lanes))
                    continue
                with code.when(code.intrinsic(f"vector.reduce.or.v{lanes}i1", inside.type.scalar, inside)):
                    cell[0] = code.select(inside, self.read_lanes(at, inside), cell.vector(0, lanes))
        for index, row in enumerate(rows):
            row.value = self.square.vector(index * lanes, lanes)

    def write(self, line: Value, position: Value, rows: list[Value]) -> None:
        spec, size = self.spec, self.spec.packed.size
        if spec.along_depth == spec.is_right:
            line, position, rows = position, line, vectors.transpose(rows)
        step: Operand = self.stride
        at = self.destination.offset(line * self.stride + position * size)
        if spec.is_right:
            at = panel_address(self.destination, self.stride, position, line)
            step = LINE
        for row in rows:
            at[0] = row
            at = at.offset(step)

    def block(self) -> None:
        code, lanes, along = self.code, self.lanes, self.along
        ahead = self.lines.inner.stride * lanes
        with code.loop(0, self.line_count, lanes) as line:
            ranges = self.locate(line)

            def needs_no_check(place: Place) -> Value:
                a, b, c = (
                    (part - low).to(U64) < count.to(U64)
                    for part, (low, count) in zip(place, ranges, strict=True)
                )
                return a & b & c

            def sources(place: Place) -> list[Pointer]:
                at = self.source.offset(place.offset)
                return [at.offset(self.starts.offset[index]) for index in range(lanes)]

            along.restart()
            with code.loop(0, self.length, lanes) as position:
                rows = [code.variable(self.padding.type, self.padding) for _ in range(lanes)]
                for is_whole in code.either((along.run >= lanes) & needs_no_check(along.place)):
                    if is_whole:
                        for row, at in zip(rows, sources(along.place), strict=True):
                            row.value = self.read(at)
                            at.offset(ahead).prefetch(2)
                        along.advance(lanes)
                        continue
                    # A piece from each run that the vector meets, read as if that run began in lane 0.
                    filled, last = code.variable(I64, 0), code.minimum(lanes, self.length - position)
                    with code.repeat() as stop_if:
                        lane, count = filled.value, code.minimum(along.run, last - filled.value)
                        place = Place(
                            *(
                                part - lane * step
                                for part, step in zip(along.place, along.inner[1:], strict=True)
                            )
                        )
                        wanted = (self.numbers >= lane.to(I32)) & (self.numbers < (lane + count).to(I32))
                        for is_inside in code.either(needs_no_check(place)):
                            if is_inside:
                                for row, at in zip(rows, sources(place), strict=True):
                                    row.value = code.select(wanted, self.read(at), row.value)
                            else:
                                self.add_checked(rows, place, wanted)
                        along.advance(count)
                        filled.value += count
                        stop_if(filled.value >= last)
                self.write(line, position, [row.value for row in rows])


def emit_gatherer(code: Builder, target: Target, spec: Gathering) -> None:
    with code.function(ENTRY, PACKER) as arguments:
        _Gatherer(code, target, spec, arguments).block()
