"""Compiling the GPU kernels with no GPU, and the tests that each architecture must pass.

A tile serves several formats. Each architecture takes another of them, so that the formats are spread over all;
with MATLOOM_TEST_EVERY_KERNEL=1, each takes them all, which lasts some twenty minutes.
"""

# ruff: noqa: E402
import os
import re

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from matloom.gpu import operations
from matloom.gpu.architectures import ARCHITECTURES
from matloom.gpu.compiling import compile_operation, meta_weights
from matloom.gpu.devices import Device, interpreting
from support import sass

needs_compiler = pytest.mark.skipif(
    interpreting(), reason="Triton cannot compile and interpret in one process"
)

HALVES = ("bfloat16", "float16")
PRODUCTS = (*HALVES, "float8_e4m3fn", "int8", "tf32", "float8_e5m2")

INSTRUCTIONS = {
    "sm_80": r"mma\.sync",
    "sm_89": r"mma\.sync",
    "sm_90": r"wgmma\.mma_async",
    "sm_100": r"tcgen05\.mma",
    "gfx942": r"v_mfma",
}
# The operands' type, as the instruction names it.
SPELLINGS = {
    "bfloat16": "bf16|kind::f16",
    "float16": "[._:]f16",
    "float8_e4m3fn": "e4m3|kind::f8",
    "int8": "s8|i8",
}


def empty(dtype, *shape):
    return torch.empty(shape, dtype=getattr(torch, dtype.replace("tf32", "float32")), device="meta")


def product(dtype, rows, depth, columns, stack=()):
    a, b = empty(dtype, *stack, rows, depth), empty(dtype, *stack, columns, depth).mT
    return operations.Matmul(a, b, torch.int32 if dtype == "int8" else None, tf32=dtype == "tf32")


def layer(rows, format, dtype):
    return operations.linear(empty(dtype, rows, 4096), meta_weights(format, 4096, 4096), empty(dtype, 4096))


def attention(queries, width, dtype, mask=None):
    q, k = empty(dtype, 32, queries, width), empty(dtype, 8, 4096, width)
    return operations.Attention(q, k, k, mask and empty(mask, queries, 4096), causal=True)


def pairs(*formats, dtypes=HALVES):
    return [(format, dtype) for dtype in dtypes for format in formats]


def masks(*dtypes):
    return [(dtype, mask) for mask in (None, "bool", "float32") for dtype in dtypes]


FLOAT_LAYERS = [("bfloat16", "bfloat16"), ("float16", "float16"), *pairs("float8_e4m3fn")]
MIXED_LAYERS = [*pairs("float32", "float16", "bfloat16", dtypes=["float32"]), ("float32", "bfloat16")]
FINITE_FORMATS = ("int4", "int8", "float8_e4m3fn")

# For each kind of tile, the operations that get it.
USES = {
    "matmul streamed": [(product, dtype, 4096, 4096, 4096) for dtype in HALVES[::-1]],
    "matmul large": [(product, dtype, 1024, 1024, 1024, (8,)) for dtype in PRODUCTS],
    "matmul medium": [(product, dtype, 512, 512, 512) for dtype in PRODUCTS],
    "matmul skinny": [(product, dtype, 1, 4096, 4096) for dtype in PRODUCTS[::-1]],
    "matmul scalar": [(product, "float32", 512, 512, 512)],
    "linear large": [(layer, 2048, *pair) for pair in FLOAT_LAYERS],
    "linear skinny": [(layer, 1, *pair) for pair in [*FLOAT_LAYERS, ("float8_e4m3fn", "float32")]],
    **{
        f"linear grouped{suffix}": [(layer, rows, *pair) for pair in pairs("int4", "int8")]
        for suffix, rows in ((" 32", 32), ("", 256), (" 128", 2048))
    },
    "linear grouped skinny": [
        (layer, 1, *pair) for pair in pairs("int4", "int8", dtypes=("float16", "bfloat16", "float32"))
    ],
    "linear pieces": [(layer, 2048, format, "float32") for format in FINITE_FORMATS],
    "linear scalar": [(layer, 2048, *pair) for pair in MIXED_LAYERS],
    "linear scalar skinny": [(layer, 1, *pair) for pair in MIXED_LAYERS],
    **{
        f"attention {width}": [(attention, 192, width, *use) for use in masks(*HALVES)]
        for width in (64, 128, 256)
    },
    **{
        f"attention streamed {width}": [(attention, 4096, width, dtype, None) for dtype in HALVES]
        for width in (64, 128)
    },
    "attention skinny": [(attention, 1, width, *use) for use in masks("bfloat16") for width in (128, 256)],
    "attention scalar": [
        (attention, 4096, width, *use) for use in masks("float32") for width in (32, 64, 128, 256)
    ],
}


def configurations(architecture):
    index = list(ARCHITECTURES).index(architecture.name)
    for kind in architecture.tiles:
        uses = USES[kind]
        if not os.getenv("MATLOOM_TEST_EVERY_KERNEL"):
            # A masked kernel takes several times as long to compile, and has a test of its own.
            uses = [use for use in uses if use[0] is not attention or use[-1] is None]
            uses = [uses[index % len(uses)]]
        for make, *arguments in uses:
            yield pytest.param(kind, make, arguments, id="-".join(map(str, [kind, *arguments])))


def compile_within_limits(operation, architecture):
    kernels = compile_operation(operation, architecture)
    needed = max(kernel.shared_bytes for kernel in kernels)
    assert needed <= architecture.shared_bytes, f"it needs {needed} bytes of shared memory"
    if architecture.name == "sm_90":
        for kernel in kernels:
            assert not sass.wgmma_hazards(sass.disassemble(kernel.binary)), f"{kernel.name} has a data race"
    return "\n".join(kernel.assembly for kernel in kernels)


@needs_compiler
class Compiles:
    """Each architecture derives its tests from this in a file of its own, so that workers can share them out."""

    architecture = None

    def pytest_generate_tests(self, metafunc):
        if "kind" in metafunc.fixturenames:
            metafunc.parametrize(("kind", "make", "arguments"), list(configurations(self.architecture)))

    def test_each_tile_compiles_and_fits(self, kind, make, arguments):
        architecture, operation = self.architecture, make(*arguments)
        tile, instruction = architecture.tiles[kind], INSTRUCTIONS[architecture.name]
        summary = operation.plan(Device("meta", "", architecture, architecture.processors)).summary
        # Attention halves its block of keys for a mask or a wide head.
        assert f" {tile.rows}×{'' if make is attention else f'{tile.columns} '}" in summary, summary
        code = compile_within_limits(operation, architecture)
        if "scalar" in kind:
            assert "tf32" not in code and "xf32" not in code, "float32 is multiplied as TF32"
            return
        if kind in ("matmul skinny", "attention skinny") or "int8" in arguments[:1]:
            instruction += r"|mma\.sync"  # the newer ones need 64 rows
        assert re.search(instruction, code), f"there is no {instruction}"

    @pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
    def test_a_large_product_multiplies_in_its_own_format(self, dtype):
        code = compile_within_limits(product(dtype, 4096, 4096, 4096), self.architecture)
        widened = "float8" in dtype and self.architecture.float8 == "widened"
        instruction = rf"(mma|mfma)\S*({SPELLINGS['float16' if widened else dtype]})"
        assert re.search(instruction, code), f"there is no {instruction}"
        assert ("cp.async.bulk.tensor" in code) == self.architecture.has_copy_engine
