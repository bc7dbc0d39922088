"""Hopper's kernel as NVRTC compiles it. MATLOOM_TEST_EVERY_KERNEL=1 takes every tile in every format."""

import os

import pytest

pytest.importorskip("cuda.bindings.nvrtc")

from support.gpu_compiling import layer, sass, torch

from matloom.gpu import cuda, hopper
from matloom.gpu.architectures import SM_90
from matloom.gpu.devices import Device
from matloom.gpu.plans import hopper_linear

_SHARED_BYTES = 228 * 1024  # of a multiprocessor
_RESERVED_BYTES = 1024  # for each block


def variants():
    for index, (format, tiles) in enumerate(hopper_linear.TILES.items()):
        dtype = torch.float16 if format in ("float16", "int8") else torch.bfloat16
        for place, tile in enumerate(tiles):
            if os.getenv("MATLOOM_TEST_EVERY_KERNEL") or (place + index) % 2 == 0:
                yield pytest.param(hopper.Variant(format, dtype, tile, segmented=True), id=f"{format} {tile}")


@pytest.mark.parametrize("variant", list(variants()))
def test_each_tile_fits_and_has_no_race_and_no_spill(variant):
    code = sass.disassemble(cuda.compile_source(hopper.sources(), hopper.TARGET, variant.options())[1])
    assert variant.tile.blocks * (variant.shared_bytes + _RESERVED_BYTES) <= _SHARED_BYTES
    assert not sass.wgmma_hazards(code)
    assert not any(each.opcode.startswith(("LDL", "STL")) for each in sass.inner_loop(code))


def test_without_nvrtc_triton_takes_the_layer(monkeypatch):
    monkeypatch.setattr(hopper_linear, "_has_nvrtc", lambda: False)
    assert "CUDA C" not in layer(1, "int4", "bfloat16").plan(Device("meta", "", SM_90, 132)).summary
