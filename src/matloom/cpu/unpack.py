"""Unpacking `Weights` at the speed of memory, for those who need their values again and again."""

from collections.abc import Callable
from functools import partial

from matloom.cpu import native, targets, threads
from matloom.cpu.kernels.unpack import TASK_PANELS, Extent, emit_unpack
from matloom.cpu.kernels.weights import READERS
from matloom.formats.layout import ceil_divide


def prepare(format: str, panels: int, columns: int, workers: threads.Workers) -> Callable[..., None]:
    """`unpack(codes, scales, row_scales, out)`, for `out` float32 of (columns, rows), padding included."""
    settings = Extent(panels, columns // READERS[format].words)
    kernel = native.address(emit_unpack, targets.current(), format)
    stage = threads.Stage(kernel, settings, ceil_divide(panels, TASK_PANELS))
    return partial(threads.runner(), threads.job([stage], workers))
