"""A launch of Hopper's kernel: its tensor maps and its `Params`."""

import struct
from functools import cache
from typing import Any, NamedTuple

import torch

from matloom.formats import PANEL_ROWS
from matloom.formats.layout import ceil_divide
from matloom.gpu import cuda
from matloom.gpu.hopper import ACTIVATIONS, KERNEL, TARGET, TYPES, Variant, sources
from matloom.gpu.launches import Launch

# As in `linear.cu`.
_X_BOX = 64
_MAP_ELEMENT = 8

# `Params` after its tensor maps: the addresses, then the numbers.
_ADDRESSES = struct.Struct("3Q")
_NUMBERS = struct.Struct("5i4x3i4x")
_NO_MAP = bytes(cuda.TENSOR_MAP_BYTES)


@cache
def _load(variant: Variant, device: int) -> Any:
    code = cuda.machine_code(sources(), TARGET, variant.options())
    return cuda.load_function(code, KERNEL, variant.shared_bytes)


class Problem(NamedTuple):
    """What a launch knows before it sees its tensors."""

    rows: int
    columns: int
    depth: int
    x_row_step: int
    segment_depth: int
    splits: int  # blocks that share out a tile's segments
    activation: str | None
    dtype: torch.dtype
    bias_dtype: torch.dtype | None


class ClusterLaunch(Launch):
    """A variant with everything but its tensors, which lie on the current device."""

    def __init__(self, variant: Variant, problem: Problem) -> None:
        tile = variant.tile
        self.kernel = variant
        self.blocks = (
            ceil_divide(problem.rows, tile.rows) * ceil_divide(problem.columns, tile.columns) * problem.splits
        )
        self.problem = problem
        self._numbers = _NUMBERS.pack(
            problem.rows,
            problem.columns,
            ACTIVATIONS.index(problem.activation),
            TYPES.index(problem.dtype),
            TYPES.index(problem.bias_dtype or problem.dtype),
            ceil_divide(problem.depth, tile.step),
            problem.segment_depth // tile.step,
            problem.splits,
        )
        self._start: Any = None

    def variant(self) -> tuple[Any, ...]:
        problem = self.problem
        return (KERNEL, *map(str, self.kernel), problem.splits > 1, problem.activation)

    def _bind(self, device: int) -> None:
        variant, problem, tile = self.kernel, self.problem, self.kernel.tile
        self._x_map = cuda.tensor_maps(
            2, (problem.rows, problem.depth), 2 * problem.x_row_step, (tile.rows, _X_BOX), True
        )
        panels = ceil_divide(problem.columns, PANEL_ROWS)
        self._codes_map, self._scales_map = (
            cuda.tensor_maps(
                _MAP_ELEMENT,
                (panels, whole // _MAP_ELEMENT),
                whole,
                (tile.warps * tile.panels, staged // _MAP_ELEMENT),
                False,
            )
            for whole, staged in zip(
                variant.panel_bytes(problem.depth), variant.panel_bytes(tile.step), strict=True
            )
        )
        self._start = cuda.launcher(
            _load(variant, device), self.blocks, tile.threads, problem.splits, variant.shared_bytes, device
        )

    def __call__(self, out: Any, x: Any, codes: Any, scales: Any, row_scales: Any, bias: Any) -> None:
        if self._start is None and self.is_recorded((out, x, codes, scales, row_scales, bias)):
            return
        if not cuda.this_thread.has_context:
            cuda.enter_context(out.get_device())
        if self._start is None:
            self._bind(out.get_device())
        self._start(
            self._x_map(x.data_ptr())
            + self._codes_map(codes.data_ptr())
            + (_NO_MAP if scales is None else self._scales_map(scales.data_ptr()))
            + _ADDRESSES.pack(
                out.data_ptr(),
                0 if row_scales is None else row_scales.data_ptr(),
                0 if bias is None else bias.data_ptr(),
            )
            + self._numbers
        )
