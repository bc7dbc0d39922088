"""Reading and writing runs of elements that may be short, or lie apart."""

from collections.abc import Iterator

from matloom.cpu.targets import Target
from matloom.jit import Builder, Operand, Pointer, Value
from matloom.shapes.sizes import ceil_divide

LINE = 64  # Bytes in a cache line, and in one step of a packed panel.
STREAM_AHEAD = 4 * LINE  # To prefetch along one of several long streams, which the processor follows itself.


def odd_lines(size: int) -> int:
    """A stride of at least `size` that spreads over all of a cache's sets."""
    return (ceil_divide(size, LINE) | 1) * LINE


def load(
    code: Builder,
    target: Target,
    source: Pointer,
    lanes: int,
    count: Value | None = None,
    gap: Value | None = None,
) -> Value:
    """`lanes` elements, or `count` and then zeros; adjacent, or `gap` bytes from one to the next."""
    if gap is None:
        return source.vector(0, lanes) if count is None else target.load_partial(code, source, count, lanes)
    vector = code.variable(source.element.vector(lanes), 0)
    if count is None:
        for lane in range(lanes):
            vector.value = vector.value.with_lane(lane, source.offset(gap * lane)[0])
        return vector.value
    staged = code.buffer(source.element, lanes)
    staged[0] = vector.value
    with code.loop(count) as index:
        staged[index] = source.offset(gap * index)[0]
    return staged.vector(0, lanes)


def store(
    code: Builder,
    target: Target,
    destination: Pointer,
    vector: Value,
    count: Value | None = None,
    gap: Value | None = None,
) -> None:
    """The reverse of `load`."""
    if gap is None and count is None:
        destination[0] = vector
    elif gap is None:
        target.store_partial(code, destination, vector, count)
    elif count is None:
        for lane in range(vector.type.lanes):
            destination.offset(gap * lane)[0] = vector.lane(lane)
    else:
        staged = code.buffer(destination.element, vector.type.lanes)
        staged[0] = vector
        with code.loop(count) as index:
            destination.offset(gap * index)[0] = staged[index]


def runs(code: Builder, length: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """`for first, count in runs(...)` writes its body twice: for whole runs (count None), and for a short last one."""
    whole = length & -lanes
    with code.loop(0, whole, lanes) as first:
        yield first, None
    with code.when(whole < length):
        yield whole, length - whole


def runs_on(stride: Value, lines_after: Value, reach: int) -> Value:
    """Whether `reach` bytes past a line's end still lie within its array, and in no page that the lines skip."""
    return (stride > 0) & (stride < 4096) & (lines_after * stride >= reach)


def clamp(code: Builder, count: Operand, most: Operand) -> Value:
    return code.maximum(code.minimum(count, most), 0)
