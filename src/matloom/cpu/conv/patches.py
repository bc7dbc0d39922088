"""Convolution with filters that are `Weights`: a `linear` whose rows are the patches of channels-last images.

A patch has the channels of each tap in turn, and its taps row by row.
"""

from typing import Any, NamedTuple

from matloom.cpu.conv.problem import Slide
from matloom.cpu.gemm.contract import OVERRUN, PackBlock
from matloom.cpu.gemm.schedule import Schedule
from matloom.cpu.quantized import linear
from matloom.cpu.runtime.dispatch import current_target
from matloom.cpu.runtime.params import Kernel, kernel_function
from matloom.cpu.runtime.program import Stage
from matloom.cpu.simd.access import LINE, load, odd_lines, runs
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.targets import Target
from matloom.jit import Builder, Pointer, Value
from matloom.shapes.sizes import round_up


class Side(NamedTuple):
    """The height or the width."""

    pixels: Any
    results: Any
    taps: Any
    first: Any  # These three are a `Slide`.
    stride: Any
    dilation: Any

    @classmethod
    def of(cls, pixels: Any, results: Any, taps: int, slide: Slide) -> "Side":
        return cls(pixels, results, taps, *slide)


class Patches(NamedTuple):
    """Of dense images."""

    channels: Any
    down: Side
    across: Side


class _Packer:
    """It writes a row from left to right in whole vectors, each of which may run into the next one's place."""

    def __init__(
        self, code: Builder, target: Target, casts: tuple[DType, DType], patches: Patches, block: PackBlock
    ) -> None:
        self.code, self.target, self.casts, self.patches, self.block = code, target, casts, patches, block
        self.lanes = target.lanes(casts[1].storage)
        self.zeros = code.constant(casts[1].storage.vector(self.lanes), 0)

    def copy(self, source: Pointer, is_inside: Value, row: Pointer, place: Value, length: Value) -> None:
        """The block's part of the `length` numbers from this `place` in a patch."""
        code, block = self.code, self.block
        first = code.maximum(place, block.start)
        length = code.maximum(code.minimum(place + length, block.start + block.depth) - first, 0)
        source, into = source + (first - place), row + (first - block.start)
        for has_pixels in code.either(is_inside):
            if not has_pixels:
                with code.loop(0, length, self.lanes) as at:
                    into[at] = self.zeros
                continue
            for at, count in runs(code, length, self.lanes):
                stored = load(code, self.target, source + at, self.lanes, count)
                into[at] = cast(code, self.target, stored, *self.casts)

    def row(self, patch: Value) -> Pointer:
        block = self.block
        return block.destination.offset((patch - block.first) * block.stride).pointer(self.casts[1].storage)

    def copy_taps(
        self, pixels: Pointer, is_inside: Value, place: Value, first: Value, columns: tuple[Value, Value]
    ) -> None:
        """One row of taps, from one row of pixels, for these columns of results. Column 0 is the `first` patch."""
        code, (channels, _, across) = self.code, self.patches
        # Between these, a row of taps is one run of pixels.
        inner = code.maximum((across.stride - 1 - across.first) // across.stride, columns[0])
        outer = (across.pixels - across.taps - across.first + across.stride) // across.stride
        outer = code.select(across.dilation == 1, code.minimum(outer, columns[1]), inner)
        with code.loop(inner, outer) as column:
            source = pixels + (across.first + column * across.stride) * channels
            self.copy(source, is_inside, self.row(first + column), place, across.taps * channels)
        skipped = code.maximum(outer - inner, 0)
        with code.loop(columns[0], columns[1] - skipped) as index, code.loop(across.taps) as j:
            column = code.select(index < inner, index, index + skipped)
            x = across.first + column * across.stride + j * across.dilation
            has_pixel = is_inside & (x >= 0) & (x < across.pixels)
            self.copy(
                pixels + x * channels, has_pixel, self.row(first + column), place + j * channels, channels
            )

    def run(self) -> None:
        code, block, (channels, down, across) = self.code, self.block, self.patches
        images, line = block.source.pointer(self.casts[0].storage), across.taps * channels
        first_tap, last_tap = block.start // line, (block.start + block.depth + line - 1) // line
        end = block.first + block.count
        with code.loop(block.first // across.results, (end + across.results - 1) // across.results) as rest:
            image, top = rest // down.results, down.first + rest % down.results * down.stride
            first = rest * across.results
            columns = code.maximum(block.first - first, 0), code.minimum(end - first, across.results)
            with code.loop(first_tap, last_tap) as i:
                y = top + i * down.dilation
                pixels = images + (image * down.pixels + y) * across.pixels * channels
                self.copy_taps(pixels, (y >= 0) & (y < down.pixels), i * line, first, columns)
        with code.loop(block.first, end) as patch:
            self.row(patch)[block.depth] = self.zeros


def _emit_patches(code: Builder, target: Target, casts: tuple[DType, DType]) -> None:
    with kernel_function(code, Patches, PackBlock) as (patches, block):
        _Packer(code, target, casts, patches, block).run()


def stages(problem: linear.LinearProblem, patches: Patches, threads: int) -> list[Stage]:
    """For weights in a float format. The operands are those of `linear.stages`, with the images for x."""
    gemm = problem.gemm
    if gemm.is_empty:
        return []
    path = linear.schedule(current_target(), problem, threads).path
    packed = path.arithmetic.left
    path = path._replace(
        pack_left=Kernel(_emit_patches, (gemm.left.dtype, packed), patches),
        left_row_bytes=odd_lines(round_up(path.block.depth, OVERRUN) * packed.size + LINE),
        left_overrun=0,
        cycles=path.cycles._replace(left=gemm.rows * (gemm.depth * packed.size / 24 + 60)),
    )
    return [Schedule(gemm, path, threads).stage()._replace(operands=linear.operands_of(problem.codec))]
