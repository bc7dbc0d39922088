"""From a tile's registers to the block of accumulators."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from matloom.cpu.gemm.kernels.arithmetic import Arithmetic
from matloom.cpu.simd.access import load, store
from matloom.cpu.targets import Target
from matloom.jit import I32, Builder, Operand, Pointer, Value


class Edge(NamedTuple):
    """A last vector, in which only `columns` lanes from `first_lane` on are the tile's own.

    If it `is_inside` the block it is stored whole: any lanes before them belong to the tile on the left.
    """

    columns: Value
    first_lane: Value
    is_inside: Value


def store_tile(
    code: Builder,
    target: Target,
    arithmetic: Arithmetic,
    totals: list[list[Value]],
    corner: Pointer,
    stride: Value,
    accumulate: Value,
    edge: Edge | None = None,
    offsets: Sequence[Operand] = (0,),
    kept: Value | None = None,
) -> None:
    """Store each row's vectors at these `offsets` from its start, or if `accumulate` add them to what is there.

    Of each row's last vector, only `kept` lanes are the tile's own, if that is given.
    """
    lanes = totals[0][0].type.lanes

    def write(cells: list[tuple[Pointer, Value, Value | None]]) -> None:
        results = [code.variable(total.type, total) for _, total, _ in cells]
        with code.when(accumulate):
            for (at, total, count), result in zip(cells, results, strict=True):
                old = load(code, target, at, lanes, count)
                result.value = arithmetic.combine(total, old)
                if edge and count is None:
                    # The tile on the left has added its share already.
                    is_own = code.constant(I32, range(lanes)) >= edge.first_lane.to(I32)
                    result.value = code.select(is_own, result.value, old)
        for (at, _, count), result in zip(cells, results, strict=True):
            store(code, target, at, result.value, count)

    def write_rows(first: Pointer, last_count: Value | None) -> None:
        starts = itertools.accumulate([stride] * (len(totals) - 1), Pointer.offset, initial=first)
        counts = [*[None] * (len(offsets) - 1), last_count]
        write(
            [
                (at + j, total, count)
                for at, row in zip(starts, totals, strict=True)
                for j, total, count in zip(offsets, row, counts, strict=True)
            ]
        )

    def write_parts(edge: Edge) -> None:
        # A loop, since partial stores are long where they are not one instruction.
        staged = code.buffer(corner.element, (len(totals) + 1) * lanes)
        for i, (total,) in enumerate(totals):
            staged[i * lanes] = total
        with code.loop(len(totals)) as row_number:
            own = staged.vector(row_number * lanes + edge.first_lane, lanes)
            write([(corner.offset(row_number * stride), own, edge.columns)])

    if not edge:
        write_rows(corner, kept)
        return
    for is_whole in code.either(edge.is_inside):
        if is_whole:
            write_rows(corner + -edge.first_lane, None)
            continue
        for is_masked in code.either(edge.first_lane == 0) if target.has("store_partial") else [False]:
            if is_masked:
                write_rows(corner, edge.columns)
            else:
                write_parts(edge)
