"""Plans for `linear` on packed weights by Hopper's own kernel."""

import math
from functools import cache
from typing import Any

import torch

from matloom.formats.layout import ceil_divide
from matloom.gpu import cuda
from matloom.gpu.devices import Device
from matloom.gpu.hopper import TYPES, Tile, Variant
from matloom.gpu.hopper.launch import ClusterLaunch, Problem
from matloom.gpu.plans.base import Plan, check_dimensions, merge_axes
from matloom.gpu.rules import Layout, dtype_name

# For each format, by the rows that they take.
TILES = {
    "int4": (
        Tile(8, 4, 2, 128, 4, 4),
        Tile(16, 4, 2, 128, 4, 4),
        Tile(32, 8, 1, 128, 4, 2, 32, 2),
        Tile(64, 8, 1, 128, 4, 1, 64),
        Tile(128, 8, 1, 128, 4, 1, 128),
    ),
    "int8": (
        Tile(8, 4, 2, 128, 3, 3),
        Tile(16, 4, 2, 128, 3, 3),
        Tile(32, 8, 1, 128, 4, 2, 32, 2),
        Tile(64, 8, 1, 128, 4, 1, 64),
        Tile(128, 8, 1, 128, 4, 1, 128),
    ),
    "bfloat16": (
        Tile(8, 4, 2, 64, 3, 3),
        Tile(16, 4, 2, 64, 3, 3),
        Tile(32, 8, 1, 64, 4, 2, 32, 2),
        Tile(64, 8, 1, 64, 4, 2, 64, 2),
        Tile(128, 8, 1, 64, 6, 1, 128, 2),
    ),
}
TILES |= {"float8_e4m3fn": TILES["int8"], "float16": TILES["bfloat16"]}

_SEGMENT_UNIT = 256  # whole steps of every tile
_LEAST_SEGMENT = 512
_MOST_SEGMENTS = 8  # the largest portable cluster
_BLOCKS_PER_PROCESSOR = 4
_DEEPEST = 2**28  # for the TMA's coordinates to have 31 bits
_X_ALIGNMENT = 8  # elements


@cache
def _has_nvrtc() -> bool:
    try:
        cuda.nvrtc()
    except ImportError:
        return False
    return True


def serves(x: torch.dtype, format: str, depth: int, dtype: torch.dtype, device: Device) -> bool:
    """Whether a layer gets this kernel. The batch has no say, since Triton's sums in another order."""
    multiplies = x in TYPES[1:] and format in ("int4", "int8", "float8_e4m3fn", dtype_name(x))
    return (
        device.architecture.has_cuda_linear
        and multiplies
        and dtype in TYPES
        and 0 < depth <= _DEEPEST
        and _has_nvrtc()
    )


def _segment_depth(columns: int, depth: int, format: str, device: Device) -> int:
    """How the depth is cut, so that a few rows keep every multiprocessor busy."""
    wanted = ceil_divide(
        _BLOCKS_PER_PROCESSOR * device.processors, ceil_divide(columns, TILES[format][0].columns)
    )
    segments = max(1, min(wanted, _MOST_SEGMENTS, depth // _LEAST_SEGMENT))
    return ceil_divide(depth, segments * _SEGMENT_UNIT) * _SEGMENT_UNIT


def _choose_tile(rows: int, columns: int, format: str, segments: int, device: Device) -> tuple[Tile, int]:
    """The tile, and how many blocks share out its segments."""
    tile = next((tile for tile in TILES[format] if rows <= tile.rows), TILES[format][-1])
    tiles = ceil_divide(rows, tile.rows) * ceil_divide(columns, tile.columns)
    return tile, segments if tiles < 0.7 * tile.blocks * device.processors else 1


class HopperLinearPlan(Plan):
    """activation(x @ W.T + bias), called with (x, the weights' parts as tensors, bias)."""

    def __init__(
        self,
        x: Layout,
        format: str,
        weights_shape: tuple[int, int],
        bias: Layout | None,
        activation: str | None,
        dtype: torch.dtype,
        device: Device,
    ) -> None:
        columns, depth = weights_shape
        super().__init__(device, (*x.shape[:-1], columns), dtype)
        if 0 in self.shape:
            return
        rows = math.prod(x.shape[:-1])
        check_dimensions(rows, columns, depth)
        self.sizes = (rows, depth, columns)
        pitch = ceil_divide(depth, _X_ALIGNMENT) * _X_ALIGNMENT
        (_, row_step), *more_axes = merge_axes(x.shape[:-1], x.strides[:-1]) or [(1, pitch)]
        in_place = (
            x.aligned
            and x.strides[-1] == 1
            and not more_axes
            and row_step >= depth
            and row_step % _X_ALIGNMENT == 0
        )
        self._copy_shape = None if in_place else (*x.shape[:-1], pitch)

        segment_depth = _segment_depth(columns, depth, format, device)
        segments = ceil_divide(depth, segment_depth)
        tile, splits = _choose_tile(rows, columns, format, segments, device)
        problem = Problem(
            rows=rows,
            columns=columns,
            depth=depth,
            x_row_step=row_step if in_place else pitch,
            segment_depth=segment_depth,
            splits=splits,
            activation=activation,
            dtype=dtype,
            bias_dtype=bias and bias.dtype,
        )
        launch = ClusterLaunch(Variant(format, x.dtype, tile, segmented=splits < segments), problem)
        self.launches = [launch]
        self.summary = f"{format} kernel in CUDA C, {tile}, {launch.blocks} blocks"
        if splits > 1:
            self.summary += f", the depth in {splits} segments"

    def _run(self, out: torch.Tensor, *operands: Any) -> None:
        x, parts, bias = operands
        if self._copy_shape:  # into aligned rows, for the TMA
            x = x.new_empty(self._copy_shape)[..., : x.shape[-1]].copy_(x)
        self.launches[0](out, x, parts["codes"], parts.get("scales"), parts.get("row_scales"), bias)
