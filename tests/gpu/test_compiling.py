"""Every tile of every architecture compiles, fits its shared memory and uses its matrix instruction.

A tile serves several formats. Each architecture takes another of them, so that all are compiled somewhere;
with MATLOOM_TEST_EVERY_KERNEL=1, each takes them all, which lasts some twenty minutes.
"""

# ruff: noqa: E402
import os
import re

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from matloom.cli import main
from matloom.gpu import operations
from matloom.gpu.architectures import ARCHITECTURES, SM_90, nearest_architecture
from matloom.gpu.compiling import compile_operation, meta_weights
from matloom.gpu.devices import Device, interpreting

pytestmark = pytest.mark.skipif(interpreting(), reason="Triton cannot compile and interpret in one process")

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


@pytest.fixture(autouse=True)
def _no_line_tables(monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")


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
    "matmul streamed": [
        (product, dtype, 4096, 4096, 4096) for dtype in ("bfloat16", "float16", "int8", "tf32")
    ],
    "matmul large": [(product, dtype, 1024, 1024, 1024, (8,)) for dtype in PRODUCTS],
    "matmul medium": [(product, dtype, 512, 512, 512) for dtype in PRODUCTS],
    "matmul skinny": [(product, dtype, 1, 4096, 4096) for dtype in PRODUCTS[::-1]],
    "matmul scalar": [(product, "float32", 512, 512, 512)],
    "linear large": [(layer, 2048, *pair) for pair in FLOAT_LAYERS],
    "linear skinny": [(layer, 1, *pair) for pair in [*FLOAT_LAYERS, ("float8_e4m3fn", "float32")]],
    "linear grouped": [(layer, 2048, *pair) for pair in pairs("int4", "int8")],
    "linear grouped skinny": [
        (layer, 1, *pair) for pair in pairs("int4", "int8", dtypes=("float16", "bfloat16", "float32"))
    ],
    "linear pieces": [(layer, 2048, format, "float32") for format in FINITE_FORMATS],
    "linear scalar": [(layer, 2048, *pair) for pair in MIXED_LAYERS],
    "linear scalar skinny": [(layer, 1, *pair) for pair in MIXED_LAYERS],
    **{
        f"attention {width}": [(attention, 4096, width, *use) for use in masks(*HALVES)]
        for width in (64, 128, 256)
    },
    "attention skinny": [(attention, 1, width, *use) for use in masks("bfloat16") for width in (128, 256)],
    "attention scalar": [
        (attention, 4096, width, *use) for use in masks("float32") for width in (32, 64, 128, 256)
    ],
}


def configurations():
    for index, architecture in enumerate(ARCHITECTURES.values()):
        for kind in architecture.tiles:
            uses = USES[kind]
            if not os.getenv("MATLOOM_TEST_EVERY_KERNEL"):
                # A masked kernel takes several times as long to compile, and has a test of its own.
                uses = [use for use in uses if use[0] is not attention or use[-1] is None]
                uses = [uses[index % len(uses)]]
            for make, *arguments in uses:
                name = "-".join(map(str, [architecture.name, kind, *arguments]))
                yield pytest.param(architecture, kind, make, arguments, id=name)


def compile_within_limits(operation, architecture):
    kernels = compile_operation(operation, architecture)
    assert kernels and all(kernel.shared_bytes <= architecture.shared_bytes for kernel in kernels)
    return "\n".join(kernel.assembly for kernel in kernels)


@pytest.mark.parametrize(("architecture", "kind", "make", "arguments"), list(configurations()))
def test_each_tile_compiles_and_fits(architecture, kind, make, arguments):
    operation, tile = make(*arguments), architecture.tiles[kind]
    plan = operation.plan(Device("meta", "", architecture, architecture.processors))
    assert f"{tile.rows}×" in plan.summary
    code = compile_within_limits(operation, architecture)
    if "scalar" in kind:
        assert "tf32" not in code and "xf32" not in code
    elif kind in ("matmul skinny", "attention skinny") or "int8" in arguments[:1]:
        assert re.search(rf"mma\.sync|{INSTRUCTIONS[architecture.name]}", code)  # the newer ones need 64 rows
    else:
        assert re.search(INSTRUCTIONS[architecture.name], code)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_a_large_product_multiplies_in_its_own_format(architecture, dtype):
    code = compile_within_limits(product(dtype, 4096, 4096, 4096), architecture)
    widened = "float8" in dtype and architecture.float8 == "widened"
    assert re.search(rf"(mma|mfma)\S*({SPELLINGS['float16' if widened else dtype]})", code)
    assert ("cp.async.bulk.tensor" in code) == architecture.has_copy_engine


@pytest.mark.parametrize(
    "operation",
    [
        operations.linear(empty("float16", 1, 1), empty("float16", 1, 1), empty("float16", 1), "gelu"),
        operations.linear(empty("float16", 1, 1), meta_weights("float16", 1, 1), None, "tanh"),
        operations.Attention(*[empty("float16", 1, 1)] * 3),
        operations.Matmul(empty("bfloat16", 4093, 4099).T, empty("bfloat16", 4093, 4095)),
        operations.Matmul(empty("int8", 3, 2**31 + 64)[:, :64], empty("int8", 64, 3)),
    ],
    ids=["dense ones", "packed ones", "attention ones", "odd sizes", "long strides"],
)
def test_sizes_that_triton_specializes_on(operation):
    compile_within_limits(operation, SM_90)


def test_a_mask_fits_the_smallest_shared_memory():
    compile_within_limits(attention(4096, 128, "float16", "float32"), ARCHITECTURES["sm_89"])


def test_float32_beside_a_narrow_operand_is_not_multiplied_as_tf32():
    operation = operations.linear(empty("bfloat16", 512, 512), empty("float32", 512, 512))
    assert "tf32" not in compile_within_limits(operation, ARCHITECTURES["sm_100"])


def test_unlisted_devices_take_a_relatives_tiles():
    assert nearest_architecture("sm_86").float8 == "widened"
    assert not nearest_architecture("sm_120").has_copy_engine
    assert nearest_architecture("sm_103").tiles == ARCHITECTURES["sm_100"].tiles
    assert nearest_architecture("gfx90a").backend == "hip"


def test_asm_prints_a_gpu_targets_code(capsys):
    assert main(["asm", "matmul", "--dtype", "bfloat16", "--target", "sm_90"]) == 0
    assert "wgmma" in capsys.readouterr().out
    assert main(["asm", "attention", "--dtype", "int8", "--target", "gfx942"]) == 2
    assert "choose from float32, float16, bfloat16" in capsys.readouterr().err
