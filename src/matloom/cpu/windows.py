"""Depthwise convolution and pooling, cut into blocks of channels and bands of pixels."""

from math import inf

from matloom.cpu import host, native
from matloom.cpu.images import Convolution
from matloom.cpu.kernels.digits import Digit
from matloom.cpu.kernels.windows import Reduction, Settings, Side, emit_windows
from matloom.cpu.schedule import OVERRUN, even_block, even_share, odd_lines
from matloom.cpu.targets import Target
from matloom.cpu.threads import Stage
from matloom.cpu.views import View, gatherer, plugged, scatterer
from matloom.formats.layout import ceil_divide

_MOST_CHANNELS = 256  # In a block. Where they are last, memory is read best a whole pixel at a time.
_CYCLES_PER_THREAD = 10_000
_MOST_SPAN = 1 << 16  # Pixels that one window of a convolution may span: all of them are staged.


def applies(convolution: Convolution) -> bool:
    """Whether it is depthwise, with enough channels to fill vectors."""
    _, w, _, down, across = convolution[:5]
    span = down.span(w.height.size) * across.span(w.width.size)
    return w.channels.size == 1 and w.groups.size > 3 and span <= _MOST_SPAN


def cycles(target: Target, convolution: Convolution) -> float:
    x, w, out = convolution[:3]
    vectors = ceil_divide(w.groups.size * w.batch.size, target.lanes(convolution.total.storage))
    return vectors * (4 * x.pixels + out.pixels * (4 + 0.6 * w.height.size * w.width.size))


def _sides(convolution: Convolution, room: int) -> tuple[Side, Side]:
    """Bands that stage about `room` pixels: whole rows, unless a few of those are too many."""
    _, w, out, *slides = convolution[:5]
    down, across = (
        Side(
            size,
            size,
            (size - 1) * slide.stride + slide.span(taps),
            slide.stride,
            taps,
            slide.dilation,
            slide.span(taps),
        )
        for size, taps, slide in zip(
            (out.height.size, out.width.size), (w.height.size, w.width.size), slides, strict=True
        )
    )

    def within(side: Side, pixels: int) -> Side:
        return side._replace(band=even_block(side.size, max(pixels - side.span, 0) // side.stride + 1, 1))

    # The pixels that bands share are staged twice, so bands are a few windows high and wide.
    rows = min(down.padded, 4 * down.span - 3)
    across = within(across, max(4 * room // rows, 4 * across.span))
    return within(down, max(room // across.reach(across.band), rows)), across


def stage(
    target: Target, convolution: Convolution, reduction: Reduction, threads: int, first_operand: int = 0
) -> Stage:
    """Its operands are (x, w, out, bias), but (x, out, w) to correlate. Pooling reads no `w`."""
    (x, w, out), total = convolution[:3], convolution.total
    channels, work = w.groups.size * w.batch.size, cycles(target, convolution)
    is_channels_last = abs(x.groups.stride) < abs(x.width.stride)
    most = _MOST_CHANNELS if is_channels_last and reduction != "correlate" else OVERRUN
    if w.height.size * w.width.size > 9 * convolution.down.stride * convolution.across.stride:
        most = min(most, 3 * OVERRUN)  # Large windows are bound by the cache that their band is staged in.
    block = even_block(channels, most, OVERRUN)
    pixel = odd_lines(block * total.size)
    down, across = _sides(convolution, host.caches().l2 // 8 // pixel)
    bands = x.batch.size * ceil_divide(down.size, down.band) * ceil_divide(across.size, across.band)
    blocks, threads = ceil_divide(channels, block), max(1, min(threads, int(work / _CYCLES_PER_THREAD)))
    # A gradient is summed by one task, and so in one order.
    shares = 1 if reduction == "correlate" or threads == 1 else ceil_divide(8 * threads, blocks)
    band_share = even_share(bands, shares, 1)
    results = (down.reach(down.band) * across.reach(across.band) + OVERRUN) * pixel
    taps = results + (down.band * across.band + OVERRUN) * pixel
    settings = Settings(channels, block, pixel, bands, band_share, results, taps)

    image = convolution.padded_image(down.padded, across.padded, (Digit(w.batch.size, 0), x.groups))
    weights = View.of(w.element, (w.width, w.height), (w.batch, w.groups), w.offset)
    second, written = (out.by_pixel(), weights) if reduction == "correlate" else (weights, out.by_pixel())
    has_weights = reduction in ("convolve", "correlate")
    kernels = [
        gatherer(target, image, total, is_right=False, padding=-inf if reduction == "max" else 0.0)[0],
        gatherer(target, second, total, is_right=False)[0] if has_weights else None,
        scatterer(target, written, convolution.finish, pixel)[0],
    ]
    return Stage(
        native.address(emit_windows, target, total, reduction),
        [down, across, plugged(target, settings, kernels)],
        blocks * ceil_divide(bands, band_share),
        taps + (down.taps * across.taps * has_weights + OVERRUN) * pixel,
        threads,
        first_operand=first_operand,
    )
