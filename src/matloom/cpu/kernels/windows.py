"""Windows that slide over each channel alone: depthwise convolution, its weights' gradient, and pooling.

A band of the padded image is staged with its channels side by side, so that whatever the layout in memory,
vectors run along channels and the loops meet no border. A task is a block of channels and a range of bands.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, Literal, NamedTuple

from matloom.cpu.kernels import ENTRY
from matloom.cpu.kernels.convert import Element
from matloom.cpu.kernels.plugs import read_plugs
from matloom.cpu.targets import Target
from matloom.cpu.threads import TASK
from matloom.jit import I64, Builder, Pointer, Value

# "correlate" sums the products of the image with a second one, for each tap.
Reduction = Literal["convolve", "correlate", "max", "average"]

_STRIP = 8  # Pixels at a time: enough independent sums to hide their latency.


class Operands(NamedTuple):
    x: Any
    second: Any  # The weights, or the second image.
    out: Any
    bias: Any


class Side(NamedTuple):
    """One direction of the image, in pixels. The padded image is just what windows reach."""

    size: Any  # Of the result.
    band: Any
    padded: Any
    stride: Any
    taps: Any
    dilation: Any
    span: Any

    def reach(self, results: Any) -> Any:
        """The pixels under so many windows."""
        return (results - 1) * self.stride + self.span


class Settings(NamedTuple):
    """Followed by the plugs (gatherers of `x` and `second`, and a scatterer), and preceded by two `Side`s."""

    channels: Any
    channel_block: Any
    pixel: Any  # Bytes from one to the next in scratch memory.
    bands: Any
    band_share: Any
    # Offsets into scratch memory, where the staged band comes first.
    results: Any
    taps: Any


class _Band(NamedTuple):
    image: Value
    top: Value
    left: Value
    rows: Value
    columns: Value


class _Task:
    def __init__(self, code: Builder, target: Target, total: Element, arguments: list[Any]) -> None:
        sides, self.addresses, task, scratch, _ = arguments
        self.code, self.lanes, self.word = code, target.lanes(total.storage), total.storage
        self.down, self.across = (sides.offset(8 * len(Side._fields) * n).fields(Side) for n in range(2))
        base = sides + 16 * len(Side._fields)
        self.settings = s = base.fields(Settings)
        self.gather, self.gather_second, self.scatter = read_plugs(code, base, Settings, 3)
        self.operands, self.pixel = self.addresses.fields(Operands), s.pixel
        self.staged, self.results, self.taps = (
            scratch.pointer(self.word).offset(at) for at in (0, s.results, s.taps)
        )
        blocks = (s.channels + s.channel_block - 1) // s.channel_block
        self.first_band, self.channel = task // blocks * s.band_share, task % blocks * s.channel_block
        self.channels = code.minimum(s.channel_block, s.channels - self.channel)
        self.tap_count = self.down.taps * self.across.taps
        self.staged_width = self.across.reach(self.across.band)

    @contextmanager
    def rectangle(
        self, first: Value, rows: Value, columns: Value, width: Value, pitch: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Runs of pixels in an image of `width`: the first, the count, and the offset in rows of `pitch`."""
        is_whole = (columns == width) & (pitch == width)
        with self.code.loop(self.code.select(is_whole, 1, rows)) as row:
            yield (
                first + row * width,
                self.code.select(is_whole, rows * width, columns),
                row * pitch * self.pixel,
            )

    def result_runs(self, band: _Band) -> Any:
        first = (band.image * self.down.size + band.top) * self.across.size + band.left
        return self.rectangle(first, band.rows, band.columns, self.across.size, self.across.band)

    @contextmanager
    def bands(self) -> Iterator[_Band]:
        """Loop over this task's bands, each of them staged."""
        code, s, down, across = self.code, self.settings, self.down, self.across
        high, wide = ((side.size + side.band - 1) // side.band for side in (down, across))
        with code.loop(self.first_band, code.minimum(self.first_band + s.band_share, s.bands)) as number:
            top, left = number // wide % high * down.band, number % wide * across.band
            rows, columns = (
                code.minimum(down.band, down.size - top),
                code.minimum(across.band, across.size - left),
            )
            band = _Band(number // wide // high, top, left, rows, columns)
            first = (band.image * down.padded + top * down.stride) * across.padded + left * across.stride
            height, width = down.reach(rows), across.reach(columns)
            with self.rectangle(first, height, width, across.padded, self.staged_width) as (
                start,
                count,
                offset,
            ):
                into = self.staged.offset(offset)
                self.gather(
                    self.addresses,
                    self.operands.x,
                    start,
                    count,
                    self.channel,
                    self.channels,
                    into,
                    self.pixel,
                )
            yield band

    def tap_steps(self) -> tuple[Pointer, Value, Value]:
        """Where the first window's first tap is staged, and the bytes to the next tap down, and across."""
        code, corner, steps = self.code, self.staged, []
        for side, unit in ((self.down, self.staged_width * self.pixel), (self.across, self.pixel)):
            corner = corner.offset(code.select(side.dilation < 0, (side.span - 1) * unit, 0))
            steps.append(side.dilation * unit)
        return corner, steps[0], steps[1]

    def slide(self, reduction: Reduction) -> None:
        code, lanes, pixel, (_, second, out, bias) = self.code, self.lanes, self.pixel, self.operands
        if reduction == "convolve":
            self.gather_second(
                self.addresses, second, 0, self.tap_count, self.channel, self.channels, self.taps, pixel
            )
        corner, tap_down, tap_across = self.tap_steps()
        row_step, step = self.down.stride * self.staged_width * pixel, self.across.stride * pixel
        with self.bands() as band:
            with code.loop(band.rows) as row, code.loop(0, band.columns, _STRIP) as column:
                # Past the end of its row a strip repeats the last pixel, and the next row overwrites that.
                windows = [
                    code.opaque(
                        corner.offset(row * row_step + code.minimum(column + i, band.columns - 1) * step)
                    )
                    for i in range(_STRIP)
                ]
                results = self.results.offset((row * self.across.band + column) * pixel)
                with code.loop(0, self.channels, lanes) as channel:
                    totals = [
                        code.variable(self.word.vector(lanes), -inf if reduction == "max" else 0)
                        for _ in windows
                    ]
                    weights = code.variable(I64, (self.taps + channel).to(I64))
                    with code.loop(self.down.taps) as i:
                        offset = code.variable(I64, i * tap_down + channel * self.word.size)
                        with code.loop(self.across.taps):
                            weight = weights.value.pointer(self.word).vector(0, lanes)
                            for total, window in zip(totals, windows, strict=True):
                                value = window.offset(offset.value).vector(0, lanes)
                                total.value = _reduce(code, reduction, total.value, value, weight)
                            offset.value = code.opaque(offset.value + tap_across)
                            weights.value += pixel
                    at = results + channel
                    for total in totals:
                        at[0] = (
                            total.value / self.tap_count.to(self.word)
                            if reduction == "average"
                            else total.value
                        )
                        at = at.offset(pixel)
            with self.result_runs(band) as (start, count, offset):
                self.scatter(
                    self.results.offset(offset), out, bias, 0, start, count, self.channel, self.channels
                )

    def correlate(self) -> None:
        code, lanes, pixel, (_, second, out, _) = self.code, self.lanes, self.pixel, self.operands
        zeros = code.constant(self.word.vector(lanes), 0)
        with code.loop(0, self.tap_count * pixel // self.word.size, lanes) as index:
            self.taps[index] = zeros
        corner, tap_down, tap_across = self.tap_steps()
        row_step, step = self.down.stride * self.staged_width * pixel, self.across.stride * pixel
        with self.bands() as band:
            with self.result_runs(band) as (start, count, offset):
                into = self.results.offset(offset)
                self.gather_second(
                    self.addresses, second, start, count, self.channel, self.channels, into, pixel
                )
            whole = band.columns & -4
            with code.loop(0, self.channels, lanes) as channel, code.loop(self.down.taps) as i:
                with code.loop(self.across.taps) as j:
                    totals = [code.variable(zeros.type, 0) for _ in range(4)]
                    with code.loop(band.rows) as row:
                        image = (corner + channel).offset(i * tap_down + j * tap_across + row * row_step)
                        other = (self.results + channel).offset(row * self.across.band * pixel)
                        for first, last, some in ((0, whole, totals), (whole, band.columns, totals[:1])):
                            with code.loop(first, last, len(some)) as column:
                                a, b = image.offset(column * step), other.offset(column * pixel)
                                for total in some:
                                    total.value = code.fma(
                                        a.vector(0, lanes), b.vector(0, lanes), total.value
                                    )
                                    a, b = a.offset(step), b.offset(pixel)
                    at = (self.taps + channel).offset((i * self.across.taps + j) * pixel)
                    at[0] = at.vector(0, lanes) + sum((total.value for total in totals), zeros)
        self.scatter(self.taps, out, 0, 0, 0, self.tap_count, self.channel, self.channels)


def _reduce(code: Builder, reduction: Reduction, total: Value, value: Value, weight: Value) -> Value:
    if reduction == "max":
        return code.select(value != value, value, code.maximum(value, total))
    return code.fma(value, weight, total) if reduction == "convolve" else total + value


def emit_windows(code: Builder, target: Target, total: Element, reduction: Reduction) -> None:
    with code.function(ENTRY, TASK) as arguments:
        task = _Task(code, target, total, arguments)
        if reduction == "correlate":
            task.correlate()
        else:
            task.slide(reduction)
