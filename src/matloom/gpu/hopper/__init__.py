"""`linear` on packed weights for Hopper, in CUDA C: its source, and the variants that it is compiled for.

Triton keeps a block's warps in step, so its tensor cores idle while weights are decoded, and it has no clusters.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

import torch

from matloom import shapes
from matloom.formats import PANEL_ROWS, get_format
from matloom.formats.layout import ceil_divide

KERNEL = "packed_linear"
TARGET = "sm_90a"

# In the order of `epilogue.cuh`'s enumerations.
ACTIVATIONS = (None, *shapes.ACTIVATIONS)
TYPES = (torch.float32, torch.float16, torch.bfloat16)

_FILES = ("linear.cu", "ptx.cuh", "codecs.cuh", "epilogue.cuh")
# A multiplication and an addition must not be fused in one variant and apart in another.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")

_STAGE_ALIGNMENT = 1024
_REGISTERS = 65536  # of a multiprocessor
_PRODUCER_REGISTERS = 24


class Tile(NamedTuple):
    """A block's share of the result, and how it is computed."""

    rows: int  # of x
    warps: int  # that multiply
    panels: int  # of weights, for each warp
    step: int  # the depth of a stage
    stages: int
    blocks: int  # on a multiprocessor at once
    wgmma_rows: int = 0  # of x in one instruction; 0 for `mma`
    pipeline: int = 1  # products that a warp has in flight
    prefetch: int = 0
    evict: int = 0
    fence: int = 1

    @property
    def columns(self) -> int:
        return self.warps * self.panels * PANEL_ROWS

    @property
    def producer_warps(self) -> int:
        """One would do, but only whole warpgroups can hand their registers to the others."""
        return 4 if self.rows * self.panels >= 128 and self.warps >= 8 else 1

    @property
    def threads(self) -> int:
        return 32 * (self.warps + self.producer_warps)

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns} tiles, {self.warps} warps, {self.stages} stages"


class Variant(NamedTuple):
    """All that the kernel is compiled for."""

    format: str
    dtype: torch.dtype
    tile: Tile
    segmented: bool  # whether a block adds up several segments

    def panel_bytes(self, depth: int) -> tuple[int, int]:
        """Of one panel's codes and of its scales."""
        layout = get_format(self.format).layout(PANEL_ROWS, depth)
        sizes = {
            name: spec.shape[1] * PANEL_ROWS * spec.dtype.itemsize
            for name, spec in layout.items()
            if name != "row_scales"
        }
        return sizes["codes"], sizes.get("scales", 0)

    @property
    def shared_bytes(self) -> int:
        tile = self.tile
        stage = 2 * tile.rows * tile.step + tile.warps * tile.panels * sum(self.panel_bytes(tile.step))
        sums = 4 * tile.rows * (tile.columns + 4)
        barriers = 16 * tile.stages
        return max(_aligned(stage) * tile.stages, _aligned(sums)) + barriers

    def definitions(self) -> dict[str, Any]:
        tile = self.tile
        at_launch = _REGISTERS // (tile.blocks * tile.threads) // 8 * 8
        spare = (at_launch - _PRODUCER_REGISTERS) * tile.producer_warps // tile.warps
        return {
            "CODEC": f"Codec_{self.format}",
            "FLOAT16": int(self.dtype == torch.float16),
            "SEGMENTED": int(self.segmented),
            **{name.upper(): value for name, value in tile._asdict().items()},
            "PRODUCER_WARPS": tile.producer_warps,
            "PRODUCER_REGISTERS": _PRODUCER_REGISTERS,
            "CONSUMER_REGISTERS": min(at_launch + spare, 255) // 8 * 8,
            "SHARED_BYTES": self.shared_bytes,
        }

    def options(self) -> list[str]:
        return [*_OPTIONS, *(f"-D{name}={value}" for name, value in self.definitions().items())]


def _aligned(size: int) -> int:
    return ceil_divide(size, _STAGE_ALIGNMENT) * _STAGE_ALIGNMENT


@cache
def sources() -> Mapping[str, str]:
    return {name: resources.files(__name__).joinpath(name).read_text(encoding="utf-8") for name in _FILES}
