"""Every path gives the right product on every target's tiles, and stays inside its operands."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.products import assert_product, is_float, laid_out, random_matrix
from support.targets import SHAPES, using_target

import matloom
from matloom.api.arrays import layout_of
from matloom.cpu.gemm import selection
from matloom.cpu.gemm.kernels.gemv_axpy import emit_gemv_axpy
from matloom.cpu.gemm.kernels.gemv_dot import emit_gemv_dot
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.winograd_inner import emit_winograd_inner
from matloom.cpu.gemm.problem import problem_of
from matloom.cpu.gemm.schedule import Schedule
from matloom.cpu.runtime import host, threads
from matloom.cpu.runtime.dispatch import current_target, runnable
from matloom.cpu.runtime.program import single
from matloom.cpu.simd.dtypes import dtype_of

# Each height of tile, edges on both sides of a vector, and more than one block in each dimension.
SIZES = [
    (3, 1, 1),
    (20, 1, 43),
    (40, 3, 50),
    (4, 8, 8),
    (5, 33, 15),
    (29, 9, 5),
    (7, 17, 65),
    (13, 300, 31),
    (55, 1100, 70),
    (6, 40, 1100),
]


def check_every_path(target, sizes, dtypes, compute_dtype, layouts):
    rng, names = np.random.default_rng(1), set()
    for rows, depth, columns in sizes:
        a = laid_out(random_matrix(rng, (rows, depth), dtypes[0]), layouts[0])
        b = laid_out(random_matrix(rng, (depth, columns), dtypes[1]), layouts[1])
        out = laid_out(np.empty((rows, columns), compute_dtype), "rows")
        problem = problem_of(layout_of(a), layout_of(b), layout_of(out), dtype_of(np.dtype(compute_dtype)))
        for path in selection.candidates(target, problem):
            out[...] = np.nan if is_float(compute_dtype) else 1
            single([Schedule(problem, path, 3).stage()], 3, threads.Workers(3), target)(a, b, out)
            assert_product(out, a, b)
            names.add(path.multiply.emit)
    return names


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "compute_dtype"),
    [(np.float32, np.float32), (ml_dtypes.bfloat16, np.float32), (np.int8, np.int32)],
)
def test_each_targets_tiles(name, dtype, compute_dtype):
    used = check_every_path(runnable(name), SIZES, (dtype, dtype), compute_dtype, ("rows", "columns"))
    assert {emit_macro_kernel, emit_gemv_dot} <= used


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_ragged_tiles_and_squares_write_nothing_beside_their_result(name, layout):
    rng, target = np.random.default_rng(2), runnable(name)
    for rows, depth, columns in rng.integers(1, (40, 600, 140), (25, 3)).tolist():
        a, b = (np.float32(rng.integers(-3, 4, shape)) for shape in ((rows, depth), (depth, columns)))
        expected = np.pad(np.float64(a) @ b, 17, constant_values=-1)
        whole = laid_out(np.float32(expected), layout)
        out = whole[17:-17, 17:-17]
        problem = problem_of(*map(layout_of, (a, b, out)), dtype_of(out.dtype))
        for path in selection.candidates(target, problem):
            out[...] = np.nan
            single([Schedule(problem, path, 2).stage()], 3, threads.Workers(2), target)(a, b, out)
            assert np.array_equal(whole, expected)


@pytest.mark.parametrize("dtypes", [(np.int8, np.uint8, np.int32), (np.int16, np.int16, np.int16)])
def test_half_the_multiplies_is_exact(dtypes):
    target = replace(runnable("avx2"), has_one_multiplier=True)
    sizes = [(33, 1, 5), (34, 6, 16), (35, 519, 41), (99, 1024, 600)]
    assert emit_winograd_inner in check_every_path(target, sizes, dtypes[:2], dtypes[2], ("rows", "columns"))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("rows", [1, 2])
def test_each_targets_low_tiles(name, rows):
    sizes = [(rows, depth, columns) for _, depth, columns in SIZES] + [(rows, 700, 333)]
    check_every_path(runnable(name), sizes, (np.float16,) * 2, np.float16, ("columns", "rows"))


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("layout", "macro_kernel"), [("rows", emit_gemv_axpy), ("columns", emit_gemv_dot)])
def test_a_few_rows_against_a_matrix_larger_than_the_cache(name, layout, macro_kernel, monkeypatch):
    monkeypatch.setattr(host, "caches", lambda: host.Caches(8 << 10, 64 << 10, 1 << 20))
    sizes = [(1, 531, 4203), (1, 3, 9000), (2, 2051, 77), (7, 263, 1201), (13, 519, 611), (32, 130, 301)]
    target = runnable(name)
    assert macro_kernel in check_every_path(target, sizes, (np.float32,) * 2, np.float32, ("rows", layout))


@pytest.mark.parametrize("layout", ["rows", "columns", "reversed"])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.int8, np.int64])
def test_a_few_rows_in_other_dtypes(dtype, layout):
    sizes = [(1, 1031, 1203), (5, 1031, 1203), (11, 517, 2500)]
    check_every_path(current_target(), sizes, (dtype, dtype), dtype, ("rows", layout))


@pytest.mark.parametrize("name", ["avx512_vnni", "avx2"])
@pytest.mark.parametrize("rows", [1, 40])
def test_no_integer_instruction_saturates(name, rows):
    with using_target(name):
        for left, right, expected in [
            (np.uint8(255), np.int8(127), 2072640),
            (np.uint8(255), np.int8(-128), -2088960),
            (np.int8(-128), np.uint8(255), -2088960),
            (np.int8(-128), np.int8(-128), 1048576),
        ]:
            result = matloom.matmul(np.full((rows, 64), left), np.full((64, 50), right), dtype=np.int32)
            assert (result == expected).all()


@pytest.mark.parametrize("layouts", [("columns", "rows"), ("spaced", "spaced"), ("reversed", "sliced")])
@pytest.mark.parametrize("dtype", [np.float64, np.int16, np.bool_])
def test_layouts(dtype, layouts):
    check_every_path(current_target(), SIZES, (dtype, dtype), dtype, layouts)


def test_the_reference_notices_a_nan_an_infinity_and_one_wrong_element():
    a = random_matrix(np.random.default_rng(0), (9, 9), np.float32)
    assert_product(a @ a, a, a)
    for fault in (np.nan, np.inf, 1e-4):
        wrong = a @ a
        wrong[4, 5] += fault
        with pytest.raises(AssertionError):
            assert_product(wrong, a, a)
