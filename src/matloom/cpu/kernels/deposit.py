"""From a tile's registers to the block of sums."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from matloom.cpu.kernels.access import load, store
from matloom.cpu.kernels.arithmetic import Arithmetic
from matloom.cpu.targets import Target
from matloom.jit import I32, Builder, Operand, Pointer, Value


class Edge(NamedTuple):
    """A last vector, in which only `columns` lanes from `first_lane` on are the tile's own.

    If it `is_inside` the block, the lanes before them belong to the tile on the left, or there are none.
    """

    columns: Value
    first_lane: Value
    is_inside: Value


def deposit(
    code: Builder,
    target: Target,
    arithmetic: Arithmetic,
    totals: list[list[Value]],
    corner: Pointer,
    stride: Value,
    adds: Value,
    edge: Edge | None = None,
    offsets: Sequence[Operand] = (0,),
) -> None:
    """Store each row's vectors at these `offsets` from its start, or if `adds` add them to what is there."""
    lanes = totals[0][0].type.lanes

    def write(cells: list[tuple[Pointer, Value]], count: Value | None) -> None:
        results = [code.variable(total.type, total) for _, total in cells]
        with code.when(adds):
            for (at, total), result in zip(cells, results, strict=True):
                old = load(code, target, at, lanes, count)
                result.value = arithmetic.combine(total, old)
                if edge and count is None:
                    # The tile on the left has added its share already.
                    is_own = code.constant(I32, range(lanes)) >= edge.first_lane.to(I32)
                    result.value = code.select(is_own, result.value, old)
        for (at, _), result in zip(cells, results, strict=True):
            store(code, target, at, result.value, count)

    for is_whole in code.either(edge.is_inside) if edge else [True]:
        if is_whole or not edge:
            first = corner + -edge.first_lane if edge else corner
            rows = zip(
                accumulate([stride] * (len(totals) - 1), Pointer.offset, initial=first), totals, strict=True
            )
            write([(at + j, total) for at, row in rows for j, total in zip(offsets, row, strict=True)], None)
            continue
        # A loop, since partial stores are long.
        room = code.buffer(corner.element, (len(totals) + 1) * lanes)
        for i, (total,) in enumerate(totals):
            room[i * lanes] = total
        with code.loop(len(totals)) as row_number:
            own = room.vector(row_number * lanes + edge.first_lane, lanes)
            write([(corner.offset(row_number * stride), own)], edge.columns)
