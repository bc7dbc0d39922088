import ctypes
import operator

import llvmlite.binding as llvm
import numpy as np
import pytest

from matloom.jit import F32, I32, I64, PTR, U8, Builder, Machine, load, vectors

HOST = Machine(llvm.get_process_triple())


def apply(body, source, result):
    """Run `body(code, source pointer, result pointer)` as a kernel."""
    code = Builder()
    with code.function("kernel", [PTR, PTR]) as pointers:
        body(code, *pointers)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(load(code.text(), HOST, "kernel"))
    kernel(source.ctypes.data, result.ctypes.data)
    return result


def test_loops_branches_and_cases_run():
    def body(code, source, result):
        total = code.variable(I64, 0)
        with code.loop(1, 10, 2) as i:
            item = source.pointer(I64)[i]
            for large in code.either(item > 4):
                total.value += item * (100 if large else 1)
            for option in code.cases(item, [3, 9]):
                total.value += option * 10_000
        result.pointer(I64)[0] = total.value

    assert apply(body, np.arange(10), np.zeros(1, np.int64))[0] == 4 + 2100 + 120_000


def test_unsigned_values_widen_without_a_sign():
    def body(code, source, result):
        result.pointer(F32)[0] = (source.pointer(U8).vector(0, 4) >> 1).to(F32) * 0.5

    assert apply(body, np.uint8([255, 128, 2, 0]), np.zeros(4, np.float32)).tolist() == [63.5, 32, 0.5, 0]


@pytest.mark.parametrize(("element", "dtype"), [(I32, np.int32), (I64, np.int64)])
@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
def test_transpose_and_fold_each(element, dtype, lanes):
    counts = [count for count in (1, 2, 4, 8) if count <= lanes]

    def body(code, source, result):
        rows = [source.pointer(element).vector(i * lanes, lanes) for i in range(lanes)]
        totals = [vectors.fold_each(rows[:count], operator.add) for count in counts]
        for i, row in enumerate(vectors.transpose(rows) + totals):
            result.pointer(element)[i * lanes] = row

    square = np.random.default_rng(0).integers(0, 1000, (lanes, lanes)).astype(dtype)
    result = apply(body, square, np.zeros((lanes + len(counts), lanes), dtype))
    assert (result[:lanes] == square.T).all()
    for row, count in zip(result[lanes:], counts, strict=True):
        assert (row[:count] == square.sum(axis=1)[:count]).all()


def test_mistakes_are_caught_while_building():
    code = Builder()
    with code.function("kernel", [I64, F32]) as (count, number):
        with pytest.raises(TypeError, match="expected"):
            count + number
        with pytest.raises(TypeError, match="unknown until it runs"):
            bool(count > 0)
