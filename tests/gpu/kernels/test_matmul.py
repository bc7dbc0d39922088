import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.gpu import ACTIVATIONS, PLACE, assert_rounds_to, fenced, needs_gpu, random_tensor, torch

from matloom import gpu
from matloom.gpu.operations import Matmul

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
DTYPES = [torch.float32, torch.float16, torch.bfloat16, E4M3, E5M2, torch.int8]


def check_product(a, b, sum_error=2e-6):
    exact = a.double() @ b.double()
    if a.dtype == torch.int8:
        assert torch.equal(gpu.matmul(a, b, dtype=torch.int32), exact.int())
        return
    result = gpu.matmul(a, b)
    assert result.dtype == (torch.float32 if a.dtype in (E4M3, E5M2) else a.dtype)
    if a.dtype in (E4M3, E5M2) and PLACE == "cuda":
        sum_error = 2**-11  # within one step, float8 tensor cores keep about 14 bits
    assert_rounds_to(result, exact, a.double().abs() @ b.double().abs(), sum_error)


def operands(dtype, m, k, n, layout="NN"):
    def operand(rows, columns, letter, seed):
        if letter == "T":
            return fenced(random_tensor((columns, rows), dtype, seed)).T
        return fenced(random_tensor((rows, columns), dtype, seed))

    return operand(m, k, layout[0], 1), operand(k, n, layout[1], 2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("shape", "layout", "kernel"),
    [
        ((1, 1, 1), "NN", "strided kernel, 16×64"),
        ((3, 4301, 65), "NT", "segments"),
        ((67, 131, 33), "TN", "strided kernel, 64×64"),
        ((129, 70, 131), "TT", "strided kernel, 128×128"),
        ((513, 133, 259), "NN", "streamed kernel, 128×128"),
        ((500, 144, 496), "NT", "streamed kernel"),
    ],
)
def test_each_kernel_matches_float64(as_on, dtype, shape, layout, kernel):
    if dtype == torch.float32:
        shape = tuple(map(min, shape, (70, 301, 70)))  # it has one tile, a small one
    a, b = operands(dtype, *shape, layout)
    device = as_on()
    if dtype != torch.float32 and device.architecture.name == "sm_90":
        assert kernel in Matmul(a, b).plan(device).summary
    check_product(a, b)


@pytest.mark.parametrize("layout", ["NN", "TN", "TT"])
def test_aligned_16_bit_operands_are_streamed_where_they_lie(as_on, layout):
    a, b = operands(torch.bfloat16, 896, 72, 264, layout)
    assert "copying" not in Matmul(a, b).plan(as_on()).summary
    check_product(a, b)


@pytest.mark.parametrize(("architecture", "dtype"), [("sm_80", E4M3), ("gfx942", E5M2), ("sm_100", E4M3)])
def test_other_architectures_agree(as_on, architecture, dtype):
    as_on(architecture)
    check_product(*operands(dtype, 500, 70, 257))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_float8_code_is_widened_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=PLACE).view(dtype)[:, None]
    result = gpu.matmul(codes, torch.ones(1, 1, dtype=torch.float16, device=PLACE), dtype=torch.float32)
    torch.testing.assert_close(result, codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(33, 70, 20), (256, 40, 260)])
def test_tf32_is_used_only_when_torch_allows_it(as_on, shape):
    a, b = operands(torch.float32, *shape)
    assert "ieee" in Matmul(a, b).plan(as_on()).launches[0].constants.values()
    torch.set_float32_matmul_precision("high")
    try:
        assert "tf32" in Matmul(a, b).plan(as_on()).launches[0].constants.values()
        check_product(a, b, sum_error=2**-9)
    finally:
        torch.set_float32_matmul_precision("highest")


@st.composite
def stacked_views(draw):
    stack = draw(st.lists(st.integers(1, 3), max_size=3))
    m, k, n = (draw(st.integers(0, 20)) for _ in range(3))

    def view(rows, columns, seed):
        own = [size if draw(st.booleans()) else 1 for size in stack[draw(st.integers(0, len(stack))) :]]
        shape = [*own, rows, columns] if own or draw(st.booleans()) else [k]
        order, step = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
        memory = random_tensor([shape[axis] * step for axis in order], torch.float16, seed)
        return memory[(slice(step - 1, None, step),) * len(shape)].permute(
            [order.index(i) for i in range(len(shape))]
        )

    return view(m, k, 1), view(k, n, 2)


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(stacked_views())
def test_any_stacks_and_strides(views):
    check_product(*views)


def test_a_stack_that_does_not_merge_into_two_axes():
    check_product(random_tensor((2, 1, 3, 4, 5), torch.float16), random_tensor((2, 1, 5, 3), torch.float16))


def test_a_stack_is_split_along_its_depth_too(as_on):
    a, b = random_tensor((2, 3, 2100), torch.float16), random_tensor((2, 2100, 5), torch.float16)
    assert "segments" in Matmul(a, b).plan(as_on()).summary
    check_product(a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, E4M3], ids=str)
@pytest.mark.parametrize("rows", [1, 33])
def test_sums_are_kept_in_32_bits(dtype, rows):
    a, b = (torch.ones(shape, device=PLACE).to(dtype) for shape in ((rows, 4096), (4096, 17)))
    assert (gpu.matmul(a, b) == 4096).all()


def test_int8_wraps_and_never_saturates(as_on):
    depth = 2**17 + 128
    a = torch.full((1, depth), -128, dtype=torch.int8, device=PLACE)
    assert Matmul(a, a.T).plan(as_on()).launches[0].numbers[3] * 128**2 < 2**31
    if PLACE == "cuda":
        assert gpu.matmul(a, a.T, dtype=torch.int32).item() == depth * 128**2 - 2**32
    hundred, two = (torch.tensor([[value]], dtype=torch.int8, device=PLACE) for value in (100, 2))
    assert gpu.matmul(hundred, two).item() == -56


def test_infinities_meet_zeros_but_not_padding():
    infinities = torch.full((5, 19), math.inf, device=PLACE)
    assert gpu.matmul(torch.zeros(3, 5, device=PLACE), infinities).isnan().all()
    assert gpu.matmul(torch.ones(3, 5, device=PLACE), infinities).isposinf().all()


def test_offsets_have_64_bits():
    pitch = 2**30 + 64
    a = torch.empty(2 * pitch + 64, dtype=torch.int8, device=PLACE).as_strided((3, 64), (pitch, 1))
    a.copy_(torch.arange(1, 4)[:, None])
    ones = torch.ones(64, 3, dtype=torch.int8, device=PLACE)
    assert gpu.matmul(a, ones, dtype=torch.int32)[:, 0].tolist() == [64, 128, 192]
    assert (gpu.matmul(ones, a, dtype=torch.int32) == 6).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_from_tiny_to_huge(activation):
    sizes = torch.cat([torch.logspace(-20, 20, 21), torch.linspace(0, 6, 49)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan])]).to(PLACE)[:, None]
    result = gpu.linear(x, torch.ones(1, 1, device=PLACE), activation=activation)
    exact = ACTIVATIONS[activation](x.double())
    floor = 3e-7 if activation == "gelu" else 1e-30  # 1 + erf cancels, as in torch
    torch.testing.assert_close(result.double(), exact, rtol=1e-5, atol=floor, equal_nan=True)


@pytest.mark.parametrize("shape", [(5, 2100, 19), (70, 40, 19), (500, 40, 496)])
def test_dense_linear_applies_its_epilogue(as_on, shape):
    x, w = operands(torch.bfloat16, *shape, "NT")
    bias = random_tensor((2 * shape[2],), torch.bfloat16)[::2]
    exact = ACTIVATIONS["silu"](x.double() @ w.double() + bias.double())
    result = gpu.linear(x, w.T, bias, activation="silu", out_dtype=torch.float32)
    assert_rounds_to(result, exact, x.double().abs() @ w.double().abs() + 1)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3, torch.int8], ids=str)
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4099, 1031, 4093), (1, 8192, 8192)])
def test_full_size(dtype, shape):
    check_product(*operands(dtype, *shape))
