import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import LAYOUTS, assert_near, convolutions, convolved, laid_out, pairs, random, windows
from support.processes import run
from support.references import activation_reference

from matloom import avg_pool2d, conv2d, max_pool2d

layouts = st.sampled_from(LAYOUTS)
POOLS = {max_pool2d: (np.max, -np.inf), avg_pool2d: (np.mean, 0.0)}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(convolutions(), layouts, layouts, st.booleans())
def test_convolution_agrees_with_its_definition(case, x_layout, w_layout, at_end):
    x, w, bias = random(*case.x), random(*case.w, seed=1), random(case.w[0])
    result = conv2d(laid_out(x, x_layout, at_end), laid_out(w, w_layout, at_end), bias, **case.options)
    assert_near(result, convolved(x, w, bias, **case.options))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(POOLS)),
    st.sampled_from([1, 3, 16, 70]),
    pairs(1, 5),
    pairs(1, 4),
    layouts,
    st.data(),
)
def test_pooling_agrees_with_its_definition(pool, channels, size, stride, layout, data):
    padding = tuple(data.draw(st.integers(0, side // 2)) for side in size)
    image = [
        max(1, side - 2 * pad) + data.draw(st.integers(0, 25))
        for side, pad in zip(size, padding, strict=True)
    ]
    x, (reduce, fill) = random(2, channels, *image) - 3, POOLS[pool]
    result = pool(laid_out(x, layout, data.draw(st.booleans())), size, stride=stride, padding=padding)
    assert_near(result, reduce(windows(x, size, stride, padding, fill=fill), axis=(4, 5)))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_results_are_rounded_once_to_the_dtype_of_x(dtype, layout):
    x = laid_out(random(2, 48, 13, 18, dtype=dtype), layout)
    for shape, stride, groups in (((40, 48, 3, 3), 1, 1), ((40, 48, 3, 3), 2, 1), ((48, 1, 3, 3), 1, 48)):
        w, bias = laid_out(random(*shape, dtype=dtype), layout), random(shape[0], dtype=dtype)
        result = conv2d(x, w, bias, stride=stride, padding=1, groups=groups)
        assert result.dtype == x.dtype
        assert_near(result, convolved(x, w, bias, (stride, stride), (1, 1), groups=groups))
    assert_near(avg_pool2d(x, 3), windows(x, (3, 3), (3, 3), (0, 0)).mean(axis=(4, 5)))


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_float8_result_is_the_exact_sum_rounded_once(dtype, layout):
    x = laid_out(np.rint(random(2, 20, 13, 18)).astype(dtype), layout)
    for shape, groups in (((21, 20, 3, 2), 1), ((20, 1, 3, 3), 20)):
        w = np.rint(random(*shape))
        assert np.array_equal(conv2d(x, w, groups=groups), convolved(x, w, groups=groups).astype(dtype))
    means = windows(x, (4, 4), (4, 4), (0, 0)).mean(axis=(4, 5))
    assert np.array_equal(avg_pool2d(x, 4), means.astype(dtype))


def test_sums_are_not_kept_in_sixteen_bits():
    ones = np.ones((1, 4096, 2, 2), ml_dtypes.bfloat16)
    assert conv2d(ones, ones[..., :1, :1]).tolist() == [[[[4096] * 2] * 2]]
    assert avg_pool2d(np.ones((1, 70, 70), ml_dtypes.bfloat16), 70).item() == 1


@pytest.mark.parametrize(("activation", "layout"), [("relu", "first"), ("gelu", "last"), ("silu", "first")])
def test_bias_and_activation_are_fused_on_every_path(activation, layout):
    x = laid_out(random(2, 48, 16, 16), layout)
    for shape, groups in (((40, 48, 3, 3), 1), ((40, 24, 1, 2), 2), ((96, 1, 3, 3), 48)):
        w, bias = random(*shape) / 8, random(2 * shape[0])[::2]
        expected = activation_reference(activation, convolved(x, w, bias, groups=groups))
        assert_near(conv2d(x, w, bias, groups=groups, activation=activation), expected)


@pytest.mark.parametrize(("size", "dilation"), [((3, 3), 1), ((2, 4), 1), ((4, 1), 3)])
def test_same_padding_keeps_the_size_and_puts_an_odd_pixel_after(size, dilation):
    x, w = random(1, 3, 6, 7), random(4, 3, *size)
    margins = [((taps - 1) * dilation // 2, ((taps - 1) * dilation + 1) // 2) for taps in size]
    expected = convolved(np.pad(x, [(0, 0), (0, 0), *margins]), w, dilation=(dilation,) * 2)
    assert_near(conv2d(x, w, padding="same", dilation=dilation), expected)
    assert_near(conv2d(x, w, padding="valid"), convolved(x, w))


def test_the_result_keeps_the_layout_of_x_and_an_image_needs_no_batch():
    x, w = random(2, 5, 8, 9), random(4, 5, 3, 3)
    for function in (lambda x: conv2d(x, w), lambda x: max_pool2d(x, 2)):
        assert function(x).flags.c_contiguous
        assert function(laid_out(x, "last")).transpose(0, 2, 3, 1).flags.c_contiguous
        assert function(laid_out(x, "last")[1]).transpose(1, 2, 0).flags.c_contiguous
        assert_near(function(x[1]), function(x)[1])


def test_unusual_arrays_are_read_as_their_values():
    x, w = random(1, 4, 6, 6), random(5, 4, 2, 2)
    assert_near(conv2d(x.astype(">f4"), w.astype(np.float64)), convolved(x, w))
    assert_near(conv2d(x.tolist(), w.tolist()), convolved(x, w))
    spread = np.broadcast_to(x[:, :1, :1], (3, 4, 6, 6))
    assert_near(conv2d(spread, w), convolved(spread, w))
    small = x.astype(ml_dtypes.float8_e4m3fn)
    assert np.array_equal(max_pool2d(small, 2), max_pool2d(small.astype(np.float32), 2).astype(small.dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_mean_of_millions_loses_no_bits(dtype):
    for number in random(3, dtype=dtype):
        x = np.broadcast_to(number, (1, 5000, 5000))
        assert avg_pool2d(x, 5000).item() == number


def test_huge_steps_cost_nothing():
    x, w = random(1, 8, 3, 3), random(8, 1, 3, 3)
    result = conv2d(x, w, padding=10**8, dilation=10**8, groups=8)
    assert_near(result, x.astype(np.float64) * w[:, :, 1:2, 1])
    x = random(40, 8, 3, 3)  # Its padded pixels are more than 64 bits count.
    result = conv2d(x, w, padding=10**9, stride=10**9, groups=8)
    assert_near(result[..., 1:2, 1:2], convolved(x, w, groups=8))
    assert np.count_nonzero(result) == 40 * 8
    assert np.array_equal(max_pool2d(x, 1, stride=2**31 - 1), x[..., :1, :1])


def test_empty_operands_give_empty_results_or_the_bias():
    w, bias = random(4, 3, 3, 3), random(4)
    assert conv2d(random(0, 3, 8, 8), w, bias).shape == (0, 4, 6, 6)
    assert conv2d(random(2, 3, 8, 8), w[:0]).shape == (2, 0, 6, 6)
    assert max_pool2d(random(0, 3, 8, 8), 2).shape == avg_pool2d(random(0, 3, 8, 8), 2).shape == (0, 3, 4, 4)
    assert avg_pool2d(random(2, 0, 8, 8), 2).shape == (2, 0, 4, 4)
    for x, filters in ((random(2, 0, 3, 3), w[:, :0]), (random(2, 3, 0, 3), w)):
        result = conv2d(x, filters, bias, padding=2)
        assert result.size and np.array_equal(result, np.broadcast_to(bias[:, None, None], result.shape))


@pytest.mark.parametrize("layout", ["first", "last"])
def test_pooling_keeps_nan_and_infinities(layout):
    x = np.full((1, 9, 4, 4), -np.inf, np.float32)
    x[0, 0, 0, 0], x[0, 1, 3, 3], x[0, 2, 1, 1] = np.nan, np.nan, np.inf
    expected = windows(x, (3, 3), (1, 1), (1, 1), fill=-np.inf).max(axis=(4, 5))
    assert np.array_equal(max_pool2d(laid_out(x, layout), 3, stride=1, padding=1), expected, equal_nan=True)


@pytest.mark.parametrize(
    ("x", "w", "options", "words"),
    [
        ((1, 3, 8, 8), (4, 2, 3, 3), {}, "3 channels"),
        ((1, 6, 8, 8), (4, 2, 3, 3), {"groups": 3}, "does not divide"),
        ((1, 6, 8, 8), (4, 1, 3, 3), {"groups": 4}, "does not divide"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"groups": 0}, "does not divide"),
        ((1, 3, 2, 8), (4, 3, 5, 3), {"padding": 1}, "larger than the padded image"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": 4}, "larger than the padded image"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": 0}, "stride"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"stride": (1, 1, 1)}, "stride"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"dilation": (1, 0)}, "dilation"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": -1}, "padding"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": "full"}, "padding"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": 2**30}, "a side of more than"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"padding": "same", "stride": 2}, "stride of 1"),
        ((1, 3, 8, 8), (4, 3, 3, 3), {"bias": np.ones(3)}, "bias"),
        ((1, 3, 8, 8), (4, 3, 0, 3), {}, "w must be"),
        ((1, 3, 8, 8), (4, 3, 3), {}, "w must be"),
        ((8, 8), (4, 1, 3, 3), {}, "x must be"),
    ],
)
def test_bad_convolutions_name_the_shapes(x, w, options, words):
    with pytest.raises(ValueError, match=words) as raised:
        conv2d(random(*x), random(*w), **options)
    assert str(x) in str(raised.value) and str(w) in str(raised.value)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize(
    ("x", "size", "options"),
    [
        ((1, 3, 8, 8), 0, {}),
        ((1, 3, 8, 8), 9, {}),
        ((1, 3, 8, 8), 2, {"stride": 0}),
        ((1, 3, 8, 8), 3, {"padding": 2}),
        ((1, 3, 0, 8), 2, {"padding": 1}),
        ((8, 8), 2, {}),
    ],
)
def test_bad_pooling_names_the_shape(pool, x, size, options):
    with pytest.raises(ValueError, match=pool.__name__) as raised:
        pool(random(*x), size, **options)
    assert str(x) in str(raised.value)


def test_wrong_types_are_refused():
    x, w = random(1, 3, 8, 8), random(4, 3, 3, 3)
    for call in (
        lambda: conv2d(x.astype(np.uint8), w),
        lambda: conv2d(x, w.astype(complex)),
        lambda: conv2d(x, w, stride=1.5),
        lambda: conv2d(x, w, groups=1.0),
        lambda: max_pool2d(x.astype(int), 2),
        lambda: avg_pool2d(x, "2"),
    ):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(ValueError, match="activation"):
        conv2d(x, w, activation="swish")


@pytest.mark.parametrize("stride", [1, 2])
def test_no_matrix_of_patches_is_made(stride):
    pytest.importorskip("resource")
    script = f"""
import resource
x, w = np.ones((4, 64, 224, 224), np.float16), np.ones((16, 64, 3, 3), np.float16)
matloom.conv2d(x[:1, :, :64], w, stride={stride})
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
before = peak()
result = matloom.conv2d(x, w, stride={stride})
print(peak() - before - result.nbytes < x.nbytes)
"""
    assert run(script) == "True"
