import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matloom.bench.checks import ExactProduct, WrongResult, against, tolerance_for
from matloom.bench.products import make_operands

SIDES = st.integers(1, 70)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.tuples(SIDES, SIDES, SIDES), st.sampled_from(["NN", "NT", "TN", "TT"]), st.data())
def test_a_right_product_passes_and_one_wrong_element_fails(shape, layout, data):
    a, b = make_operands("float32", shape, layout)
    check, result = ExactProduct(a, b).within(tolerance_for(np.float32)), a @ b
    assert check(result) < 1e-6
    place = tuple(data.draw(st.integers(0, side - 1)) for side in result.shape)
    result[place] += data.draw(st.sampled_from([0.5, np.nan, np.inf]))
    with pytest.raises(WrongResult):
        check(result)


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_one_wrong_element_in_a_large_narrow_result_fails(dtype):
    a, b = make_operands(dtype, (700, 600, 500), "NT")
    result = (a.astype(float) @ b.astype(float)).astype(np.int32 if dtype == "int8" else dtype)
    check = ExactProduct(a, b).within(tolerance_for(result.dtype))
    check(result)
    result[699, 499] += 1 if dtype == "int8" else 25
    with pytest.raises(WrongResult):
        check(result)


def test_the_error_of_the_mixtures_estimates_that_of_the_whole():
    a, b = make_operands("float32", (300, 200, 100), stack=(3,))
    exact = a.astype(float) @ b.astype(float)
    rounded = exact.astype("bfloat16")
    whole = np.linalg.norm(rounded.astype(float) - exact) / np.linalg.norm(exact)
    assert ExactProduct(a, b).error(rounded, 0.01) == pytest.approx(whole, rel=0.1)


def test_a_result_of_another_shape_fails():
    a, b = make_operands("float32", (4, 4, 4))
    for check in (ExactProduct(a, b).within(1e-5), against(a @ b, 1e-5)):
        with pytest.raises(WrongResult, match="shape"):
            check((a @ b)[None])
