"""No layer computes with the numbers that a mask hides."""

import numpy as np
import pytest

import matloom

IMAGE, HEADS, STATE = (1, 2, 4, 4), (2, 3, 4), (1, 2)
LAYERS = {
    "linear": (matloom.linear, [(2, 4), (3, 4), (3,)]),
    "conv2d": (matloom.conv2d, [IMAGE, (3, 2, 1, 1), (3,)]),
    "max_pool2d": (lambda x: matloom.max_pool2d(x, 2), [IMAGE]),
    "avg_pool2d": (lambda x: matloom.avg_pool2d(x, 2), [IMAGE]),
    "attention": (lambda q, k, v, mask: matloom.attention(q, k, v, mask=mask), [HEADS] * 3 + [(3, 3)]),
    "lstm": (
        lambda *rest: matloom.lstm(*rest[:4], rest[4:]),
        [(3, 1, 4), (8, 4), (8, 2), (8,), STATE, STATE],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_masked_array_is_refused_as_any_operand(name):
    layer, shapes = LAYERS[name]
    for masked in range(len(shapes)):
        operands = [np.ones(shape, np.float32) for shape in shapes]
        operands[masked] = np.ma.masked_equal(operands[masked], 1)
        with pytest.raises(TypeError, match=f"{name}: .* mask would be lost"):
            layer(*operands)
