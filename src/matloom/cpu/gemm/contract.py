"""What the three kinds of kernel around a block are given: packers, macro-kernels and epilogues.

Strides are in bytes. docs/architecture.md has the rules for edges, padding and the order of additions.
"""

from typing import Any, NamedTuple

from matloom.cpu.runtime.params import Address

OVERRUN = 16  # Packers write up to a multiple of this many rows, columns and words.
MOST_FUSED = 5  # Matrices that an epilogue reads beside the bias: a residual and two norms.
WHOLE = 1 << 40  # A span that takes all of a block's columns.


class Operands(NamedTuple):
    """The driver's. The first four move with the batch. The per-group parts of `Weights` follow the last."""

    left: Any
    right: Any
    out: Any
    bias: Any = None
    column_scales: Any = None
    row_range: Any = (
        None  # If given, two int64s: the first row to compute, and how many, up to the problem's.
    )
    first_fused: Any = None  # The sources of the problem's `Fusion`.
    second_fused: Any = None
    third_fused: Any = None
    fourth_fused: Any = None
    fifth_fused: Any = None

    @property
    def fused(self) -> tuple[Any, ...]:
        return self[-MOST_FUSED:]


class PackBlock(NamedTuple):
    """A packer takes `count` rows of the left operand from `first`, or columns of the right, at `depth` from `start`.

    Left: row i is its words in order, at `destination + i * stride`.
    Right: panel p is at `destination + p * stride`. Each of its 64-byte lines holds one word of each column.
    """

    source: Address
    first: Any
    count: Any
    start: Any
    depth: Any
    destination: Address
    stride: Any
    group_parts: Address = 0  # The table of their addresses.


class Block(NamedTuple):
    """A macro-kernel multiplies `left`'s rows by `right`'s columns from `column`, over the depth from `start`.

    `left` and `accumulators` point at the block, and `right` at its whole operand.
    """

    left: Address
    right: Address
    accumulators: Address
    rows: Any
    columns: Any
    depth: Any
    column: Any = 0
    start: Any = 0
    accumulate: Any = 0  # Whether to add to the accumulators, or else to set them.
    extra: Address = 0  # The table of `right`'s per-group parts, or scratch memory if the path asks for it.


class OutputBlock(NamedTuple):
    """An epilogue's `accumulators` point at the block, which may lie in `out`, and the others at whole matrices."""

    accumulators: Address
    out: Address
    row: Any
    rows: Any
    column: Any
    columns: Any
    bias: Address = 0
    left: Address = 0
    operands: Address = 0  # The driver's.


class Prefetch(NamedTuple):
    """A tile prefetches the right operand `distance` bytes ahead, and further by each of the others."""

    distance: Any = 0
    per_tile: Any = 0  # For each tile above it.
    per_step: Any = 0  # In place of the operand's own step.
    per_column: Any = 0  # For each column before it.
    next_span: Any = 0  # If set, bytes to the next span, whose start is what the last chunk prefetches.


class BlockParams(NamedTuple):
    """A macro-kernel's params."""

    left_stride: Any = 0
    accumulator_stride: Any = 0
    panel_stride: Any = 0
    step_stride: Any = 0  # From one step of the right operand to the next.
    chunk: Any = 0  # Depth that is summed in registers. It alone decides the order of additions.
    span: Any = WHOLE  # Columns that are finished before the next begin.
    panel_steps: Any = 0  # In a whole panel of `Weights`.
    left_step: Any = 0  # From one depth to the next, for a micro-kernel that `is_left_transposed`.
    prefetch: Prefetch = Prefetch()
