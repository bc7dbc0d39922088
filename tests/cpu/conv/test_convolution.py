"""Each path of convolution, on every shape of vector and at any number of threads."""

import numpy as np
import pytest
from support.images import assert_near, convolved, laid_out, random, windows
from support.targets import using_target, using_threads

from matloom import conv2d, max_pool2d
from matloom.cpu.conv import winograd

# x, w, stride and groups. All are padded by 1.
PATHS = {
    "implicit": ((2, 35, 21, 38), (37, 35, 3, 3), 2, 1),
    "few channels": ((1, 3, 40, 45), (24, 3, 5, 5), 2, 1),
    "few pixels": ((3, 70, 4, 5), (150, 70, 2, 2), 1, 1),
    "grouped": ((2, 18, 17, 19), (24, 6, 3, 3), 1, 3),
    "depthwise": ((2, 83, 45, 37), (83, 1, 3, 3), 1, 83),
    "groups of 2": ((2, 22, 9, 19), (22, 2, 3, 2), 1, 11),
    "groups of 4": ((2, 300, 12, 21), (300, 4, 3, 3), 2, 75),
    "groups of 8": ((1, 40, 7, 30), (40, 8, 5, 5), 1, 5),
    "groups of 16": ((3, 144, 6, 7), (144, 16, 3, 3), 1, 9),
    "long depthwise": ((1, 5, 14, 3000), (10, 1, 3, 4), 2, 5),
    "winograd, many tiles": ((3, 141, 29, 34), (75, 141, 3, 3), 1, 1),
    "winograd, few tiles": ((2, 141, 10, 13), (150, 141, 3, 3), 1, 1),
}


@pytest.fixture
def transformed(monkeypatch):
    """For each job prepared from now on that uses Winograd's method, whether its tasks share the filters."""
    seen, stages = [], winograd.Winograd.stages
    monkeypatch.setattr(
        winograd.Winograd,
        "stages",
        lambda self, *rest: seen.append(self.shares_filters) or stages(self, *rest),
    )
    with using_threads(2):
        yield seen


def convolve(name, layout):
    x, w, stride, groups = PATHS[name]
    operands = laid_out(random(*x), layout), laid_out(random(*w), layout), random(w[0])
    return operands, {"stride": (stride, stride), "padding": (1, 1), "groups": groups}


@pytest.mark.parametrize("target", ["portable", "avx2", "avx512"])
@pytest.mark.parametrize("layout", ["first", "last"])
def test_every_path_is_right_on_every_width_of_vector(target, layout):
    with using_target(target):
        for name in PATHS:
            operands, options = convolve(name, layout)
            assert_near(conv2d(*operands, **options), convolved(*operands, **options))
        x = laid_out(random(2, 21, 19, 35), layout)
        expected = windows(x, (3, 3), (2, 2), (1, 1), fill=-np.inf).max(axis=(4, 5))
        assert np.array_equal(max_pool2d(x, 3, stride=2, padding=1), expected)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize(("group", "taps", "stride"), [(1, 3, 1), (1, 7, 2), (4, 2, 1), (16, 3, 2)])
def test_windows_that_share_their_loads_are_exact_at_any_width(target, group, taps, stride):
    rng = np.random.default_rng(group + taps)
    for width in range(taps, 34, 2):
        height, padding = rng.integers(1, 13), (int(rng.integers(3)), int(rng.integers(5)))
        shapes = (2, 5 * group, height + 2, width), (5 * group, group, height, taps)
        x, w = (laid_out(np.float32(rng.integers(-4, 5, shape)), "last") for shape in shapes)
        options = {"stride": (1, stride), "padding": padding, "groups": 5}
        with using_target(target):
            assert np.array_equal(conv2d(x, w, **options), convolved(x, w, None, **options))


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_the_bits_are_the_same_at_any_number_of_threads(name, layout):
    operands, options = convolve(name, layout)
    results = []
    for count in (1, 2, 7):
        with using_threads(count):
            results.append(conv2d(*operands, **options).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize(
    ("x", "filters", "shares_filters"), [((2, 64, 40, 40), 64, True), ((3, 520, 24, 24), 160, False)]
)
def test_winograd_stays_within_its_error(transformed, x, filters, shares_filters):
    x, w = random(*x), random(filters, x[1], 3, 3)
    for image in (x, np.maximum(x, 0), x + 100):
        expected = convolved(image, w)
        assert np.linalg.norm(conv2d(image, w) - expected) < 3e-6 * np.linalg.norm(expected)
    assert transformed == [shares_filters]


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("operand", ["x", "w"])
def test_what_is_not_finite_reaches_only_the_sums_that_it_is_in(transformed, bad, operand):
    x, w = random(1, 64, 22, 22) / 64, random(64, 64, 3, 3) / 64
    (x if operand == "x" else w)[0, 63, 2, 2] = bad
    result, expected = conv2d(x, w, activation="relu"), np.maximum(convolved(x, w), 0)
    assert transformed
    finite = np.isfinite(expected)
    assert np.array_equal(result[~finite], expected[~finite], equal_nan=True)
    assert_near(result[finite], expected[finite])


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_dilated_convolution_is_transformed_in_parts(transformed, layout):
    x, w, bias = laid_out(random(2, 64, 33, 38), layout), random(64, 64, 3, 3), random(64)
    options = {"padding": (1, 4), "dilation": (2, 2)}
    assert_near(conv2d(x, w, bias, **options), convolved(x, w, bias, **options))
    assert len(transformed) == 4


def test_patches_are_gathered_in_pairs_for_bfloat16_instructions():
    with using_target("avx512_bf16"):
        for x, w in (((2, 34, 21, 38), (37, 34, 3, 3)), ((1, 34, 5, 6), (160, 34, 3, 2))):
            x, w = random(*x, dtype="bfloat16"), random(*w, dtype="bfloat16")
            for layout in ("first", "last"):
                result = conv2d(laid_out(x, layout), laid_out(w, layout), stride=2, padding=1)
                assert_near(result, convolved(x, w, stride=(2, 2), padding=(1, 1)))
