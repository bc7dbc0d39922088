import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from support.guard import guarded
from support.sequences import assert_close, lstm_operands, lstm_reference, lstm_sizes
from support.targets import SHAPES, using_target, using_threads

import matloom

TOLERANCES = {np.float64: 1e-14, np.float32: 3e-6, np.float16: 6e-4, bfloat16: 4e-3}
# Weights that are read where they lie, and packed ones for one row and for many.
KINDS = pytest.mark.parametrize(("tokens", "batch"), [(3, 2), (40, 1), (6, 27)])


def check(x, w_ih, w_hh, bias=None, h=None, c=None):
    state = None if h is None else (h, c)
    y, last = matloom.lstm(x, w_ih, w_hh, bias, state)
    for actual, expected in zip((y, *last), lstm_reference(x, w_ih, w_hh, bias, state), strict=True):
        assert actual.dtype == x.dtype
        assert_close(actual, expected, TOLERANCES[x.dtype.type])
    return y, last


@settings(max_examples=40, deadline=None, derandomize=True)
@given(lstm_sizes, st.sampled_from([3, 4, 6]))
def test_agrees_with_the_definition(sizes, count):
    check(*lstm_operands(*sizes)[:count])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_state_stays_wide_from_step_to_step(dtype):
    check(*lstm_operands(300, 3, 20, 35, dtype))


@KINDS
@pytest.mark.parametrize("target", SHAPES)
def test_every_target_is_right_and_stays_inside_its_operands(tokens, batch, target):
    with using_target(target):
        for at_end in (True, False):
            check(*(guarded(each, at_end) for each in lstm_operands(tokens, batch, 19, 77)))


@KINDS
def test_the_bits_do_not_depend_on_the_threads(tokens, batch):
    *layer, h, c = lstm_operands(tokens, batch, 30, 300)
    results = set()
    for count in (1, 2, 3, 16):
        with using_threads(count):
            results.add(check(*layer, h, c)[0].tobytes())
    assert len(results) == 1


def test_any_strides_will_do_and_the_operands_are_left_alone():
    operands = lstm_operands(6, 27, 19, 40)
    check(*(np.asfortranarray(each) for each in operands))
    check(*(np.flip(each) for each in operands))
    assert all(map(np.array_equal, operands, lstm_operands(6, 27, 19, 40)))


def test_a_sequence_can_be_continued():
    x, *layer = lstm_operands(20, 7, 5, 33)[:4]
    first, state = matloom.lstm(x[:12], *layer)
    assert_close(
        np.concatenate([first, matloom.lstm(x[12:], *layer, state)[0]]), lstm_reference(x, *layer)[0], 3e-6
    )


def test_saturated_gates_give_no_nan_and_nan_stays_in_its_row():
    x, *layer = lstm_operands(9, 7, 1, 33)[:4]
    check(np.sign(x) * np.float32(1e30), *layer)
    x[4, 2] = np.nan
    spoiled = np.isnan(matloom.lstm(x, *layer)[0])
    assert spoiled[4:, 2].all() and spoiled.sum() == spoiled[4:, 2].size


@pytest.mark.parametrize("sizes", [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)])
def test_empty_operands_are_fine(sizes):
    check(*lstm_operands(*sizes))
    check(*lstm_operands(*sizes)[:3])


@pytest.mark.parametrize(
    ("index", "shape"), [*enumerate([(5, 3), (16, 2), (12, 4), (4,), (1, 2, 4), (3, 4)])]
)
def test_shapes_that_do_not_agree_are_named(index, shape):
    operands = lstm_operands(5, 2, 3, 4)
    operands[index] = np.ones(shape, np.float32)
    with pytest.raises(ValueError, match=re.escape(f"not {shape}")):
        matloom.lstm(*operands[:4], operands[4:])


def test_other_bad_arguments_are_named():
    x, w_ih, w_hh, bias, h, _ = lstm_operands(5, 2, 3, 4)
    for state in (h, (h,), (h, None)):
        with pytest.raises(TypeError, match="must be a pair"):
            matloom.lstm(x, w_ih, w_hh, bias, state)
    with pytest.raises(TypeError, match="x must have a float dtype"):
        matloom.lstm(x.astype(int), w_ih, w_hh)
    with pytest.raises(TypeError, match="unpack"):
        matloom.lstm(x, w_ih, matloom.pack(w_hh))
