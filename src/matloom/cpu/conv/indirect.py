"""Indirect convolution and pooling of channels-last images: small windows over single channels, or narrow groups.

A table points at the pixels under a strip of windows, or at a pixel of padding. So the image is read where it lies,
vectors run along channels, and the loops meet no border. A task is a block of channels and a range of rows.
"""

from functools import partial
from itertools import product
from typing import Any, NamedTuple

from matloom.cpu.conv.problem import Convolution, Images
from matloom.cpu.conv.windows_kernel import STRIP, Reduction, identity, pooled
from matloom.cpu.gemm.contract import Operands
from matloom.cpu.gemm.epilogue import Epilogue, EpilogueInput
from matloom.cpu.runtime import host
from matloom.cpu.runtime.params import Kernel, Task, kernel_function, read_record
from matloom.cpu.runtime.program import Stage, useful_threads
from matloom.cpu.simd.access import load, runs
from matloom.cpu.simd.casts import cast
from matloom.cpu.simd.dtypes import FLOAT32, DType
from matloom.cpu.targets import Target
from matloom.jit import F32, I64, Builder, Pointer, Value
from matloom.shapes.images import MOST_SIDE
from matloom.shapes.sizes import ceil_divide, even_block, round_up

_MOST_TAPS = 25  # Of those that share no loads. With more, a staged band serves better.
_MOST_SHARING_TAPS, _MOST_SHARING_ROWS = 7, 9
_WEIGHT_BYTES = 36 << 10  # Of a block, which should stay near the first-level cache.
_TASKS_PER_THREAD = 4


class _Strip(NamedTuple):
    """Windows side by side, and the taps of a row that are taken together so that the windows share each load."""

    windows: int = STRIP
    taps: int = 1
    stride: int = 1
    dilation: int = 1

    @classmethod
    def of(cls, target: Target, convolution: Convolution) -> "_Strip":
        taps, (_, stride, dilation) = convolution.w.width.size, convolution.across
        is_small = taps <= _MOST_SHARING_TAPS and convolution.w.height.size <= _MOST_SHARING_ROWS
        if not (is_small and stride < taps and stride <= 2 and abs(dilation) == 1):
            return cls()
        # Arithmetic binds where groups fill a vector, and windows past a row's end would be a loss.
        is_dense = convolution.w.channels.size == target.lanes(F32) and target.shapes.registers > 16
        widths = (14, 12, STRIP) if is_dense else (STRIP,)
        return cls(min(widths, key=partial(round_up, convolution.out.width.size)), taps, stride, dilation)

    @property
    def span(self) -> int:
        """The pixels under these taps."""
        return (self.windows - 1) * self.stride + self.taps

    @property
    def before(self) -> int:
        """How many of them lie before the first window's first tap."""
        return self.taps - 1 if self.dilation < 0 else 0

    @property
    def most_table_rows(self) -> int:
        return _MOST_TAPS if self.taps == 1 else _MOST_SHARING_ROWS

    def users(self, pixel: int) -> list[tuple[int, int]]:
        """The windows that see one of those pixels, and by which tap."""
        pairs = product(range(self.windows), range(self.taps))
        return [(i, j) for i, j in pairs if self.before + i * self.stride + j * self.dilation == pixel]


class _Spec(NamedTuple):
    strip: _Strip
    reduction: Reduction
    group: int  # Channels, and as many filters. A vector holds whole groups.
    x: DType
    w: DType
    epilogue: Epilogue


class _Side(NamedTuple):
    pixels: Any
    results: Any
    taps: Any
    x_step: Any  # These three are in bytes.
    w_step: Any
    out_step: Any
    first: Any  # And these are a `Slide`.
    stride: Any
    dilation: Any


class _Params(NamedTuple):
    down: _Side
    across: _Side
    channels: Any
    block: Any
    rows: Any  # In all images.
    row_share: Any
    x_offset: Any
    x_image: Any
    w_offset: Any
    w_filter: Any
    w_channel: Any
    out_offset: Any
    out_image: Any
    bias_stride: Any
    prefetches: Any  # For each vector of results, so many of the rows that the next row of windows adds.


class _Task:
    def __init__(self, code: Builder, target: Target, spec: _Spec, params: _Params, task: Task) -> None:
        self.code, self.target, self.spec, self.params = code, target, spec, params
        self.lanes = target.lanes(F32)
        self.entries = round_up(spec.strip.span, STRIP)  # In a row of the table.
        blocks = (params.channels + params.block - 1) // params.block
        first_channel = task.number % blocks * params.block
        self.channels = code.minimum(params.block, params.channels - first_channel)
        self.first_row = task.number // blocks * params.row_share
        x, w, out, bias, *_ = read_record(task.operands, Operands)
        self.x = x + params.x_offset + first_channel * spec.x.size
        self.w = w + params.w_offset + first_channel * params.w_filter
        self.out = out + params.out_offset + first_channel * spec.epilogue.casts[-1].size
        self.bias = bias + first_channel * params.bias_stride
        self.taps = params.down.taps * params.across.taps
        self.table = code.buffer(I64, spec.strip.most_table_rows * self.entries)
        self.padding = task.scratch.pointer(spec.x.storage)
        self.weights = task.scratch.pointer(F32) + params.block

    def fill_padding(self) -> None:
        numbers = self.code.constant(F32.vector(self.lanes), identity(self.spec.reduction))
        with self.code.loop(0, self.channels, self.lanes) as channel:
            self.padding[channel] = cast(self.code, self.target, numbers, FLOAT32, self.spec.x)

    def pack_weights(self) -> None:
        """For each vector of filters: by tap, and then by the channel in their group."""
        code, params, group = self.code, self.params, self.spec.group
        for first, count in runs(code, self.channels, self.lanes):
            with code.loop(params.down.taps) as i, code.loop(params.across.taps) as j, code.loop(group) as k:
                offset = i * params.down.w_step + j * params.across.w_step + k * params.w_channel
                at = (self.w + first * params.w_filter + offset).pointer(self.spec.w.storage)
                stored = load(code, self.target, at, self.lanes, count, params.w_filter)
                place = first * self.taps * group + ((i * params.across.taps + j) * group + k) * self.lanes
                self.weights[place] = cast(code, self.target, stored, self.spec.w, FLOAT32)

    def fill_table(self, image: Value, row: Value, left: Value) -> None:
        """A row for each set of taps that share."""
        code, down, across, strip = self.code, self.params.down, self.params.across, self.spec.strip
        start, sets = (self.x + image * self.params.x_image).to(I64), across.taps // strip.taps
        step = across.stride if strip.taps == 1 else 1
        with code.loop(sets) as j, code.loop(0, self.entries, STRIP) as entry:
            first = across.first + left * across.stride + j * across.dilation - strip.before
            x = (code.constant(I64, range(STRIP)) + entry) * step + first
            is_within, offsets = (x >= 0) & (x < across.pixels), x * across.x_step
            with code.loop(down.taps) as i:
                y = down.first + row * down.stride + i * down.dilation
                is_inside = is_within & ((y >= 0) & (y < down.pixels)).splat(STRIP)
                addresses = code.select(is_inside, offsets + (start + y * down.x_step), self.padding.to(I64))
                self.table[(i * sets + j) * self.entries + entry] = addresses

    def pixel(self, at: Pointer, count: Value | None) -> Value:
        stored = load(self.code, self.target, at, self.lanes, count)
        return cast(self.code, self.target, stored, self.spec.x, FLOAT32)

    def multiply(self, sums: list[Any], pixels: list[Pointer], weights: Pointer, count: Value | None) -> None:
        code, target, lanes = self.code, self.target, self.lanes
        group, strip = self.spec.group, self.spec.strip
        reads_lanes = group == lanes and self.spec.x == FLOAT32
        has_room = strip.span + strip.windows + strip.taps + 2 <= target.shapes.registers
        held = (
            [self.pixel(at, count) for at in pixels] if group > 1 and has_room and not reads_lanes else None
        )

        def spread(index: int, k: int) -> Value:
            """Channel k of each group, in all of the group's lanes."""
            if reads_lanes:
                return target.broadcast(code, pixels[index][k], lanes)
            pixel = held[index] if held else self.pixel(pixels[index], count)
            return pixel.shuffle(lane - lane % group + k for lane in range(lanes))

        for k in range(group):
            taps = [weights.vector((j * group + k) * lanes, lanes) for j in range(strip.taps)]
            for index in range(strip.span):
                value = spread(index, k)
                for i, j in strip.users(index):
                    sums[i].value = code.fma(value, taps[j], sums[i].value)
            if group > 1:
                target.scheduling_barrier(code, *(total.value for total in sums))

    def pool(self, sums: list[Any], pixels: list[Pointer], count: Value | None) -> None:
        for index, at in enumerate(pixels):
            value = self.pixel(at, count)
            for i, _ in self.spec.strip.users(index):
                sums[i].value = pooled(self.code, self.spec.reduction, sums[i].value, value)

    def reduce(self, channel: Value, count: Value | None) -> list[Value]:
        """One vector of channels in each window of the strip."""
        code, spec, strip = self.code, self.spec, self.spec.strip
        sums = [code.variable(F32.vector(self.lanes), identity(spec.reduction)) for _ in range(strip.windows)]
        with code.loop(self.taps // strip.taps) as row:
            addresses = self.table + row * self.entries
            pixels = [addresses[index].pointer(spec.x.storage) + channel for index in range(strip.span)]
            if spec.reduction == "convolve":
                weights = self.weights + (channel * self.taps + row * strip.taps * self.lanes) * spec.group
                self.multiply(sums, pixels, weights, count)
            else:
                self.pool(sums, pixels, count)
        divisor = self.taps.to(F32)
        return [total.value / divisor if spec.reduction == "average" else total.value for total in sums]

    def slide(self, row: Value) -> None:
        code, params, epilogue = self.code, self.params, self.spec.epilogue
        down, across, stride = params.down, params.across, params.bias_stride
        image, row = row // down.results, row % down.results
        line = self.out + image * params.out_image + row * down.out_step
        below = down.first + row * down.stride + (down.taps - 1) * down.dilation + 1
        ahead = code.variable(I64, (self.x + image * params.x_image + below * down.x_step).to(I64))
        windows = self.spec.strip.windows
        with code.loop(0, across.results, windows) as left:
            self.fill_table(image, row, left)
            # Windows past the end of the row go to its last pixel, whose own result is stored after theirs.
            columns = code.minimum(
                code.constant(I64, range(round_up(windows, STRIP))) + left, across.results - 1
            )
            places = code.buffer(I64, columns.type.lanes)
            places[0] = columns * across.out_step + line.to(I64)
            for channel, count in runs(code, self.channels, self.lanes):
                with code.loop(params.prefetches):
                    for _ in range(windows):
                        ahead.value.pointer().prefetch(2)
                        ahead.value += self.lanes * self.spec.x.size
                bias = self.bias + channel * stride
                sums = [
                    epilogue.add_bias(code, self.target, total, bias, stride, count)
                    for total in self.reduce(channel, count)
                ]
                for index, result in reversed(list(enumerate(epilogue.activate(code, sums)))):
                    at = places[index].pointer(epilogue.casts[-1].storage) + channel
                    epilogue.store(code, self.target, result, at, stride, count)


def _emit_indirect(code: Builder, target: Target, spec: _Spec) -> None:
    with kernel_function(code, _Params, Task) as (params, task):
        own = _Task(code, target, spec, params, task)
        own.fill_padding()
        if spec.reduction == "convolve":
            own.pack_weights()
        with code.loop(own.first_row, code.minimum(own.first_row + params.row_share, params.rows)) as row:
            own.slide(row)


def _has_channels_last(images: Images) -> bool:
    size, channels = images.dtype.size, images.channels
    return images.groups.stride == channels.size * size and (channels.size == 1 or channels.stride == size)


def applies(target: Target, convolution: Convolution) -> bool:
    x, w, out, group = convolution.x, convolution.w, convolution.out, convolution.w.channels.size
    strip = _Strip.of(target, convolution)
    return (
        convolution.compute_dtype == FLOAT32
        and x.dtype.size > 1  # float8 may have no infinity to pad with.
        and 0 < w.area <= strip.most_table_rows * strip.taps
        and 0 < group == w.batch.size
        and target.lanes(F32) % group == 0
        and w.groups.size > 3
        and (group == 1 or w.groups.stride == group * w.batch.stride)  # Not so in a gradient's.
        and _has_channels_last(x)
        and _has_channels_last(out)
        and max(map(abs, (*convolution.down, *convolution.across))) <= MOST_SIDE
    )


def stage(target: Target, convolution: Convolution, reduction: Reduction, threads: int) -> Stage:
    """Its operands are (x, w, out, bias). Pooling reads no `w`."""
    x, w, out, bias = convolution.x, convolution.w, convolution.out, convolution.bias
    lanes, group = target.lanes(F32), w.channels.size
    channels, rows, channel_bytes = (
        w.groups.size * group,
        out.batch.size * out.height.size,
        4 * w.area * group,
    )
    cycles = ceil_divide(channels, lanes) * out.pixels * (4 + 0.6 * w.area * group)
    threads = useful_threads(threads, cycles)
    block = round_up(even_block(channels, max(_WEIGHT_BYTES // channel_bytes, lanes), lanes), lanes)
    blocks = ceil_divide(channels, block)
    row_share = ceil_divide(rows, 1 if threads == 1 else ceil_divide(_TASKS_PER_THREAD * threads, blocks))
    heights, widths = (x.height, out.height, w.height), (x.width, out.width, w.width)
    down, across = (
        _Side(pixels.size, results.size, taps.size, pixels.stride, taps.stride, results.stride, *slide)
        for (pixels, results, taps), slide in ((heights, convolution.down), (widths, convolution.across))
    )
    is_streamed = blocks == 1 and x.size * x.dtype.size > threads * host.caches().l2
    params = _Params(
        down=down,
        across=across,
        channels=channels,
        block=block,
        rows=rows,
        row_share=row_share,
        x_offset=x.offset,
        x_image=x.batch.stride,
        w_offset=w.offset,
        w_filter=w.groups.stride // group,
        w_channel=w.channels.stride,
        out_offset=out.offset,
        out_image=out.batch.stride,
        bias_stride=bias.column if bias else 0,
        prefetches=min(down.stride * across.stride, w.area) if is_streamed else 0,
    )
    spaced = bias and EpilogueInput.at_stride(bias.dtype, bias.column)
    epilogue = Epilogue((FLOAT32, out.dtype), True, spaced, convolution.activation)
    kernel = Kernel(
        _emit_indirect,
        _Spec(_Strip.of(target, convolution), reduction, group, x.dtype, w.dtype, epilogue),
        params,
    )
    tasks = blocks * ceil_divide(rows, row_share)
    return Stage(kernel, tasks, block * (4 + channel_bytes), threads, cycles=cycles, operands=range(4))
