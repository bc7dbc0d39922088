from contextlib import nullcontext
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.products import LAYOUTS, assert_product, laid_out, random_matrix
from support.references import activation_reference
from support.targets import SHAPES, using_target, using_threads

from matloom import linear, pack
from matloom.cpu.runtime import host
from matloom.cpu.targets import TARGETS
from matloom.formats import FORMATS
from matloom.shapes import ACTIVATIONS

MODES = [(format, "exact") for format in FORMATS] + [(f"int{bits}", "int8") for bits in (8, 6, 5, 4)]
SCALED_MODES = [mode for mode in MODES if FORMATS[mode[0]].has_row_scales]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)


def normal(*shape, seed=0, dtype=np.float32):
    return random_matrix(np.random.default_rng([seed, *shape]), shape, dtype)


def rounded_to_int8(x):
    padded = np.pad(x.astype(np.float32), ((0, 0), (0, -x.shape[1] % 32)))
    groups = padded.reshape(len(x), -1, 32)
    largest = np.abs(groups).max(axis=2, keepdims=True)
    levels = np.rint(groups * (np.float32(127) / largest))
    return (levels * (largest.astype(np.float64) / 127)).reshape(padded.shape)[:, : x.shape[1]]


def assert_linear(result, x, weights, input_format):
    assert_product(result, rounded_to_int8(x) if input_format == "int8" else x, weights.unpack().T)


@pytest.mark.parametrize(("format", "input_format"), MODES)
@seeded
@given(
    st.integers(1, 70), st.integers(1, 1300), st.integers(1, 300), st.integers(1, 5), st.sampled_from(LAYOUTS)
)
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(
    format, input_format, rows, depth, columns, threads, layout
):
    x, weights = normal(rows, depth), pack(normal(columns, depth, seed=1), format)
    with using_threads(threads):
        together = linear(laid_out(x, layout), weights, input_format=input_format)
    assert_linear(together, x, weights, input_format)
    for part in (slice(-1, None), slice(2), slice(7)):
        assert linear(x[part], weights, input_format=input_format).tobytes() == together[part].tobytes()


@pytest.mark.parametrize("name", [target.name for target in TARGETS])
@pytest.mark.parametrize(("format", "input_format"), MODES)
def test_every_format_and_input_mode_on_every_target(name, format, input_format):
    x, weights = normal(101, 1031, dtype=ml_dtypes.bfloat16), pack(normal(57, 1031), format)
    with using_target(name):
        together, few, alone = (
            linear(rows, weights, out_dtype=np.float32, input_format=input_format)
            for rows in (x, x[:9], x[0])
        )
    assert_linear(together, x, weights, input_format)
    assert few.tobytes() == together[:9].tobytes()
    assert alone.tobytes() == together[0].tobytes()


def test_a_large_batch_keeps_each_rows_bits():
    x = normal(700, 1031)
    for format in ("float32", "float16", "int4"):
        weights = pack(normal(257, 1031), format)
        together = linear(x, weights)
        assert all(linear(x[row], weights).tobytes() == together[row].tobytes() for row in (0, 333, 699))


def test_the_size_of_the_cache_changes_no_bits(monkeypatch):
    x, weights, results = normal(400, 1031), pack(normal(257, 1031), "float32"), set()
    for l2 in (256 << 10, 2 << 20):
        monkeypatch.setattr(host, "caches", partial(host.Caches, 32 << 10, l2, 32 << 20))
        with using_threads(2):  # It makes new plans.
            result = linear(x, weights)
        assert_linear(result, x, weights, "exact")
        results.add(result.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_bias_and_activation(activation):
    x, w, bias = normal(2, 5, 40), normal(19, 40) / 4, normal(19)
    expected = activation_reference(activation, x.astype(np.float64) @ w.T + bias)
    for weights in (w, pack(w)):
        assert np.abs(linear(x, weights, bias, activation=activation) - expected).max() < 3e-6


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_the_result_has_xs_dtype_and_one_rounding(dtype):
    x, w = normal(3, 4, 70, dtype=dtype).transpose(1, 0, 2)[:3], normal(21, 70)
    for weights in (w, pack(w)):
        result = linear(x, weights)
        assert result.dtype == dtype
        assert_product(result, x, w.T)


def test_out_lists_and_float8():
    x, w = normal(6, 6), normal(6, 6, seed=1)
    expected, strided = linear(x, pack(w)), np.zeros((6, 12), np.float32)[:, ::2]
    assert linear(x, pack(w), out=strided) is strided
    assert (strided == expected).all()
    assert (linear(x, pack(w), out=x) == expected).all()
    assert linear([1.0, 2.0], [[3.0, 4.0]], [0.5]).tolist() == [11.5]
    small = linear(np.ones(2, ml_dtypes.float8_e4m3fn), np.float32([[3, 4]]))
    assert (small.dtype, small.tolist()) == (ml_dtypes.float8_e4m3fn, [7])


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 300, 45), (70, 300, 131), (3, 9000, 5)])
def test_a_float8_result_is_the_exact_sum_rounded_once(dtype, rows, depth, columns):
    x, w, bias = (np.rint(normal(*shape)) for shape in ((rows, depth), (columns, depth), (columns,)))
    expected = np.maximum(x.astype(np.float64) @ w.T + bias, 0).astype(dtype).astype(np.float64)
    for weights in (w, pack(w, "bfloat16")):
        for out in (None, np.empty((columns, rows), dtype).T):
            result = linear(x, weights, bias, activation="relu", out=out, out_dtype=dtype)
            assert result.dtype == dtype
            np.testing.assert_array_equal(result.astype(np.float64), expected)


@pytest.mark.parametrize("format", ["float32", "int4"])
def test_empty_sizes(format):
    assert linear(normal(0, 5), pack(normal(3, 5), format)).shape == (0, 3)
    assert linear(normal(4, 5), pack(normal(0, 5), format)).shape == (4, 0)
    assert (linear(normal(4, 0), pack(normal(3, 0), format), normal(3)) == normal(3)).all()


@pytest.mark.parametrize(("format", "input_format"), MODES)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_bad_input_spoils_its_row_and_no_other(format, input_format, fault):
    x, weights = normal(7, 100), pack(normal(20, 100), format)
    clean = linear(x, weights, input_format=input_format)
    x[3, 40] = fault
    result = linear(x, weights, input_format=input_format)
    assert not np.isfinite(result[3]).any()
    assert (np.delete(result, 3, 0) == np.delete(clean, 3, 0)).all()


@pytest.mark.parametrize(("format", "input_format"), SCALED_MODES)
@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [(1e37, 1e-10, 1.024e30), (-3e38, 1e-38, -3072), (1e-38, 1e10, 1.024e-25), (1e37, 1, np.inf)],
)
def test_only_the_result_has_to_fit_float32(format, input_format, x, w, expected):
    weights = pack(np.full((3, 1024), w, np.float32), format)
    result = linear(np.full((2, 1024), x, np.float32), weights, input_format=input_format)
    np.testing.assert_allclose(result, expected, rtol=0.005)


@pytest.mark.parametrize(
    ("format", "input_format", "dtype", "name"),
    [(*mode, np.float32, None) for mode in SCALED_MODES]
    + [("int8", "exact", np.float64, None), ("int4", "int8", np.float64, None)]
    + [("int4", "int8", ml_dtypes.bfloat16, name) for name in SHAPES],
)
@pytest.mark.parametrize("end", ["huge", "tiny"])
def test_rows_at_the_ends_of_the_range_among_others(format, input_format, dtype, name, end):
    """Rescued sums take x as it is, whatever the input format."""
    limits = np.finfo(np.float64 if (dtype, input_format) == (np.float64, "exact") else np.float32)
    size, w_size = (limits.max / 8, 2.0**-40) if end == "huge" else (limits.tiny, 2.0**60)
    x, w = abs(normal(2, 7, 333, dtype=np.float64)), abs(normal(301, 333))
    w[:, 0] = 8  # With a power of two for a row's scale, `unpack` rounds nothing.
    weights = pack(w * w_size, format)
    x[:, 1::3] *= size
    x[0, 0], x[0, 2, 5] = 0, np.nan
    x = x.astype(dtype)
    run = partial(linear, w=weights, input_format=input_format, out_dtype=limits.dtype)
    with using_target(name) if name else nullcontext(), using_threads(3):
        together = run(laid_out(x, "rows"))
        assert run(np.repeat(x, 2, axis=2)[:, :5, ::2]).tobytes() == together[:, :5].tobytes()
        for row in (1, 3):
            assert run(x[1, row]).tobytes() == together[1, row].tobytes()
    assert_product(together[:, 1::3], x[:, 1::3], weights.unpack().T)
    assert not together[0, 0].any() and np.isnan(together[0, 2]).all()


@pytest.mark.parametrize("columns", [5, 32, 300])
def test_a_lone_overflow_is_found_in_any_column(columns):
    x = np.full((3, 64), 2.0**126, np.float32)
    for column in {0, 1, columns // 2, columns - 1}:
        w = np.zeros((columns, 64), np.float32)
        w[:, 0] = w[column] = 2.0**-100
        weights = pack(w, "int8")
        assert_product(linear(x, weights, input_format="exact"), x, weights.unpack().T)


def test_a_rescued_sum_gets_its_bias_and_activation():
    x, w = np.full(64, 2.0**126, np.float32), np.float32([[2.0**-126] * 64, [-(2.0**-126)] * 64, [0] * 64])
    weights, bias = pack(w * np.float32(448), "float8_e4m3fn"), np.float32([1, 2, 3])
    result = linear(x, weights, bias, activation="relu", out_dtype=np.float64)
    assert result.tolist() == [64 * 448 + 1, 0, 3]


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_weights_and_inputs(format):
    def sevens(depth):
        memory = np.full((5, depth + 40), np.nan, np.float32)
        memory[:, :depth] = 7
        return pack(memory[:, :depth], format)

    for depth in (1, 33, 65, 127):
        np.testing.assert_allclose(linear(np.ones(depth, np.float32), sevens(depth)), 7 * depth, rtol=0.005)
    for size, expected in ((4096, 1835008), (1e7, 4.48e9), (1e-25, 4.48e-23), (0, 0)):
        np.testing.assert_allclose(
            linear(np.full((3, 64), size, np.float32), sevens(64)), expected, rtol=0.005
        )
    w = np.float32([[0] * 64, [0] * 32 + [7] * 32, [1e-40] * 64, [0] + [7] * 31 + [0] * 32])
    result = linear(np.ones(64, np.float32), pack(w, format))
    np.testing.assert_allclose(result, [0, 224, 0, 217], rtol=0.005, atol=1e-37)
    outlier = np.float32([1000] + [1] * 63)
    np.testing.assert_allclose(linear(outlier, pack(w, format), input_format="exact")[3], 217, rtol=0.005)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"activation": "swish"}, ValueError, "'swish'.*relu, gelu"),
        ({"activation": ["relu"]}, ValueError, "relu, gelu"),
        ({"input_format": "int4"}, ValueError, "auto, exact, int8"),
        ({"input_format": "int8"}, ValueError, "int8, int6, int5 or int4 weights"),
        ({"x": normal(2, 5)}, ValueError, r"\(2, 5\) and \(3, 4\)"),
        ({"x": np.float32(1)}, ValueError, r"\(\)"),
        ({"x": np.ones((2, 4), int)}, TypeError, "x must have a float dtype.*int64"),
        ({"x": np.ma.masked_less(normal(2, 4), 0)}, TypeError, "mask"),
        ({"bias": normal(4)}, ValueError, r"\(3,\), not \(4,\)"),
        ({"out": normal(3, 2)}, ValueError, r"\(3, 2\)"),
        ({"out": normal(2, 3), "out_dtype": np.float16}, TypeError, "float16.*float32"),
        ({"out_dtype": np.int8}, TypeError, "int8"),
    ],
)
def test_bad_input_is_named(changes, error, words):
    with pytest.raises(error, match=words):
        linear(**{"x": normal(2, 4), "w": pack(normal(3, 4)), **changes})


@pytest.mark.parametrize("format", ["bfloat16", "float8_e4m3fn", "int4"])
def test_a_lone_row_against_several_blocks_of_spread_panels(format):
    x, weights = normal(7, 70), pack(normal(4219, 70, seed=1), format)
    assert_linear(linear(x[:1], weights, input_format="exact"), x[:1], weights, "exact")
    assert (linear(x[0], weights) == linear(x, weights)[0]).all()
