import math
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.gpu import ACTIVATIONS, assert_rounds_to, torch

import matloom

pytest.importorskip("triton")

from matloom.gpu import operations
from matloom.gpu.plans.hopper_linear import TILES

BFLOAT16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32
PAIRS = [(format, dtype) for format in TILES for dtype in (BFLOAT16, FLOAT16) if "float16" not in format]
PAIRS += [("bfloat16", BFLOAT16), ("float16", FLOAT16)]


def random_tensor(device, shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).to(device.place)


@cache
def packed(format, columns, depth):
    """Weights whose rows and groups differ in size."""
    generator = np.random.default_rng(0)
    sizes = generator.normal(size=(columns, 1)) + generator.normal(size=depth // 32 + 1).repeat(32)[:depth]
    return matloom.pack(
        (generator.normal(size=(columns, depth)) * np.exp(sizes) / 16).astype(np.float32), format
    )


def layer(device, x, w, bias=None, activation=None, out_dtype=FLOAT32):
    """The result, and the variant and the number of blocks in a cluster that gave it."""
    operation = operations.linear(x, w.to(device.place), bias, activation, out_dtype)
    plan = operation.plan(device)
    assert "CUDA C" in plan.summary
    (launch,) = plan.launches
    return operation.by_plan(plan, operation.tensors), launch.kernel, launch.problem.splits


def check_layer(device, x, w, bias=None, activation=None, out_dtype=FLOAT32):
    values = torch.from_numpy(w.unpack()).double().to(device.place)
    shift = 0 if bias is None else bias.double()
    result, *how = layer(device, x, w, bias, activation, out_dtype)
    exact = ACTIVATIONS[activation](x.double() @ values.T + shift)
    assert_rounds_to(result, exact, x.double().abs() @ values.abs().T + abs(shift))
    return result, *how


@pytest.mark.parametrize(("format", "dtype"), PAIRS, ids=str)
def test_a_row_is_exact_and_has_the_same_bits_on_every_tile(hopper, format, dtype):
    """The emulator takes a second to compile a variant, so it leaves most tiles to one format."""
    w, bias = packed(format, 19, 1543), random_tensor(hopper, (19,), dtype, seed=1)
    x = random_tensor(hopper, (3 * TILES[format][-1].rows + 1, 1543), dtype)
    whole, variant, _ = check_layer(hopper, x, w, bias, "gelu")
    assert variant.segmented
    has_every_tile = hopper.place != "cpu" or (format, dtype) == PAIRS[0]
    for tile in TILES[format][: None if has_every_tile else 1]:
        some, variant, splits = layer(hopper, x[: tile.rows - 1], w, bias, "gelu")
        assert splits > 1 and torch.equal(some, whole[: tile.rows - 1])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 4),
    depth=st.integers(1, 150) | st.sampled_from([1024, 4608]),
    columns=st.integers(1, 150),
    view=st.sampled_from(["whole", "turned", "offset", "repeated"]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    out_dtype=st.sampled_from([FLOAT32, FLOAT16, BFLOAT16]),
    bias_dtype=st.sampled_from([None, FLOAT32, FLOAT16, BFLOAT16]),
)
def test_any_shape_strides_and_epilogue(
    hopper, rows, depth, columns, view, activation, out_dtype, bias_dtype
):
    fenced = torch.full((2, rows, depth + 8), math.nan, dtype=BFLOAT16, device=hopper.place)
    x = fenced[..., view == "offset" :][..., :depth].copy_(random_tensor(hopper, (2, rows, depth), BFLOAT16))
    x = {"turned": x.transpose(0, 1), "repeated": x[0, :1].expand(rows, depth)}.get(view, x)
    bias = bias_dtype and random_tensor(hopper, (columns,), bias_dtype, seed=1)
    check_layer(hopper, x, packed("int4", columns, depth), bias, activation, out_dtype)


def test_tiles_in_several_bands_each_find_their_place(hopper):
    rows = 9 * TILES["int4"][-1].rows + 1
    check_layer(hopper, random_tensor(hopper, (rows, 8), BFLOAT16), packed("int4", 260, 8))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_every_float8_weight_is_read_exactly(hopper, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    w = matloom.pack(torch.stack([values, values.flip(0), values * 0 + 448], dim=1).numpy(), "float8_e4m3fn")
    result, *_ = layer(hopper, torch.eye(3, dtype=dtype, device=hopper.place), w)
    assert result.tolist() == w.unpack().T.tolist()


@pytest.mark.parametrize("format", ["int4", "float8_e4m3fn", "bfloat16"])
def test_what_is_not_finite_spoils_its_own_row_alone(hopper, format):
    x = torch.ones(4, 33, dtype=BFLOAT16, device=hopper.place)
    x[0, 32], x[1, 0], x[2] = math.nan, math.inf, 2.0**100
    result, *_ = layer(hopper, x, matloom.pack(np.full((5, 33), 7, np.float32), format), activation="relu")
    assert result[0].isnan().all() and result[1].isposinf().all()
    assert result[2:, 0].tolist() == pytest.approx([231 * 2.0**100, 231], rel=0.005)
