"""Operands that change the compiled code in ways that the tiles' own tests do not reach."""

import re
from pathlib import Path

import pytest
from support.gpu_compiling import (
    attention,
    compile_within_limits,
    empty,
    layer,
    meta_weights,
    needs_compiler,
    operations,
    product,
    sass,
    torch,
)

from matloom.cli import main
from matloom.gpu.architectures import ARCHITECTURES, SM_90, nearest_architecture

pytestmark = needs_compiler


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


@pytest.mark.parametrize(
    "operation",
    [
        layer(1, "float16", "float16"),
        layer(2048, "float16", "float16"),
        layer(2048, "bfloat16", "bfloat16"),
        layer(2048, "float8_e4m3fn", "bfloat16"),
        operations.Matmul(empty("float8_e4m3fn", 2048, 2048), empty("bfloat16", 2048, 2048), torch.bfloat16),
    ],
    ids=["float16 skinny", "float16", "bfloat16", "float8", "float8 with bfloat16"],
)
def test_no_register_operand_is_overwritten_while_hopper_reads_it(operation):
    assert re.search(r"wgmma\.mma_async\S+ \{[^}]+\}, \{", compile_within_limits(operation, SM_90))


@pytest.mark.parametrize(("pending", "hazards"), [(0, []), (1, [0x0])])
def test_the_search_for_races_follows_a_loop(pending, hazards):
    listing = f"""
        /*0000*/ LDS.64 R6, [R2] ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    assert [each.address for each in sass.wgmma_hazards(sass.parse(listing))] == hazards


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_the_copy_engine_feeds_a_large_tf32_product(target):
    code = compile_within_limits(product("tf32", 4096, 4096, 4096), ARCHITECTURES[target])
    assert "cp.async.bulk.tensor" in code and re.search(r"mma\S*tf32", code)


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


def test_every_architecture_has_its_file():
    assert {f"test_{name}" for name in ARCHITECTURES} <= {
        path.stem for path in Path(__file__).parent.iterdir()
    }
