"""Copying a block of a strided matrix into the form that tiles read, casting it on the way.

`contract.PackBlock` has the layouts. The last word is padded with zeros.
A packer may write as far as the next multiple of 16 rows, columns or words.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from matloom.cpu.gemm.contract import PackBlock
from matloom.cpu.gemm.kernels.arithmetic import SIGN_BITS, Arithmetic
from matloom.cpu.runtime.params import kernel_function
from matloom.cpu.simd.access import LINE, clamp, load, runs_on
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.targets import Target
from matloom.jit import Builder, Operand, Pointer, Value, vectors

_LINES_AHEAD = 8


class Strides(NamedTuple):
    """Bytes from one row or column of the source to the next, and from one depth to the next."""

    across: Any
    depth: Any


class Packing(NamedTuple):
    """`casts` go from the source's dtype to the compute dtype."""

    casts: tuple[DType, ...]
    arithmetic: Arithmetic
    is_right: bool
    along_depth: bool  # Whether vectors are read along the depth, or across it.
    adjacent: bool  # Whether elements are adjacent in that direction.
    padding: int = 1  # Rows are zero up to a multiple of this many words.
    # Whether padding may take what follows a line in the source: whole vectors are far faster than parts.
    is_loose: bool = False


def panel_address(panels: Pointer, stride: Operand, column: Value, word: Operand) -> Pointer:
    """Where a packed right operand keeps a word of a column."""
    width = LINE // panels.element.size
    return panels.offset((column >> width.bit_length() - 1) * stride + word * LINE) + (column & width - 1)


class _Packer:
    """A source is read as lines of word vectors. A line is a row or column if along the depth, else a word."""

    def __init__(
        self, code: Builder, target: Target, spec: Packing, strides: Strides, block: PackBlock
    ) -> None:
        self.block = block
        self.code, self.target, self.spec = code, target, spec
        self.run, self.word = spec.arithmetic.run, spec.arithmetic.word
        self.lanes = target.lanes(self.word)
        corner = block.source + block.first * strides.across + block.start * strides.depth
        self.source = corner.pointer(spec.casts[0].storage)
        self.destination = block.destination.pointer(self.word)
        self.words = (self.block.depth + self.run - 1) // self.run + spec.padding - 1 & -spec.padding
        extents = (block.count, block.count), (self.words, block.depth // self.run)
        # Lines and positions: all, and whole ones.
        self.extents = extents if spec.along_depth else extents[::-1]
        self.line_stride, gap = strides if spec.along_depth else reversed(strides)
        self.gap = None if spec.adjacent else gap

    def elements(self, line: Value, position: Value, lanes: int, count: Value | None) -> Value:
        spec = self.spec
        at = self.source.offset(line * self.line_stride)
        at = at + position if self.gap is None else at.offset(position * self.gap)
        if count is None:
            at.offset(self.ahead).prefetch(2)
        stored = load(self.code, self.target, at, lanes, count, self.gap)
        packed = spec.arithmetic.right if spec.is_right else spec.arithmetic.left
        return cast(self.code, self.target, stored, *spec.casts, packed)

    def read(self, line: Value, position: Value, is_whole: bool) -> Value:
        """The words from `position` on. Unless the vector `is_whole`, what lies outside the block is zero."""
        code, run, lanes = self.code, self.run, self.lanes
        if self.spec.along_depth:
            left = code.select(line < self.block.count, self.block.depth - position * run, 0)
            count = None if is_whole else clamp(code, left, lanes * run)
            words = self.elements(line, position * run, lanes * run, count)
        else:
            parts = []
            for k in (line * run + offset for offset in range(run)):
                left = code.select(k < self.block.depth, self.block.count - position, 0)
                count = None if is_whole else clamp(code, left, lanes)
                parts.append(self.elements(k, position, lanes, count))
            words = vectors.interleave(parts)
        words = words.view(self.word)
        return words ^ SIGN_BITS if self.spec.is_right and self.spec.arithmetic.biased else words

    def write(self, line: Value, position: Value, words: Value) -> None:
        """A destination's lines are rows on the left, and words on the right."""
        if self.spec.is_right:
            panel_address(self.destination, self.block.stride, position, line)[0] = words
        else:
            self.destination.offset(line * self.block.stride)[position] = words

    def blocks(self, height: int) -> Iterator[tuple[Value, Value, bool]]:
        """Blocks of `height` lines by one vector: first line, first position, and whether all of it is there."""
        code, ((lines, whole_lines), (positions, whole_positions)) = self.code, self.extents
        distance = max(_LINES_AHEAD, self.lanes)
        with code.loop(0, lines, height) as line:
            # Not past the last line: asking for a page that is not mapped is slow.
            own_lines = distance * (1 if self.spec.along_depth else self.run)
            self.ahead = code.select(line + height + distance <= lines, self.line_stride * own_lines, 0)
            whole = code.select(line + height <= whole_lines, whole_positions & -self.lanes, 0)
            if self.spec.is_loose and self.spec.adjacent:
                reach = self.lanes * self.run * self.source.element.size
                is_safe = runs_on(self.line_stride, whole_lines - line - height, reach)
                whole = code.select(is_safe, positions + self.lanes - 1 & -self.lanes, whole)
            with code.loop(0, whole, self.lanes) as position:
                yield line, position, True
            with code.loop(whole, positions, self.lanes) as position:
                yield line, position, False

    def copy(self) -> None:
        for line, position, is_whole in self.blocks(1):
            self.write(line, position, self.read(line, position, is_whole))

    def stage(self, square: Pointer, line: Value, position: Value, is_whole: bool) -> None:
        """Read a block line by line. Most of a shallow operand's is zeros, and most of the rest whole vectors."""
        code, lanes = self.code, self.lanes
        (lines, whole_lines), (_, whole_positions) = self.extents
        has_all = position + lanes <= whole_positions
        whole = lanes if is_whole else code.select(has_all, clamp(code, whole_lines - line, lanes), 0)
        with code.loop(whole) as index:
            square[index * lanes] = self.read(line + index, position, True)
        if is_whole:
            return
        present = code.minimum(lines - line, lanes)
        with code.loop(whole, present) as index:
            square[index * lanes] = self.read(line + index, position, False)
        with code.loop(present, lanes) as index:
            square[index * lanes] = code.constant(self.word.vector(lanes), 0)

    def transpose(self) -> None:
        code, lanes = self.code, self.lanes
        square = code.buffer(self.word, lanes * lanes)
        for line, position, is_whole in self.blocks(lanes):
            if is_whole and self.spec.adjacent:
                rows = [self.read(line + index, position, True) for index in range(lanes)]
            else:
                self.stage(square, line, position, is_whole)
                rows = [square.vector(index * lanes, lanes) for index in range(lanes)]
            for offset, words in enumerate(vectors.transpose(rows)):
                self.write(position + offset, line, words)


def emit_packer(code: Builder, target: Target, spec: Packing) -> None:
    with kernel_function(code, Strides, PackBlock) as (strides, block):
        packer = _Packer(code, target, spec, strides, block)
        if spec.along_depth == spec.is_right:
            packer.transpose()
        else:
            packer.copy()
