import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.weights import FORMATS, bits_of, normal

from matloom import Weights, pack


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(19, 45), (0, 5), (5, 0)])
def test_copies_are_equal_separate_and_aligned(format, shape):
    weights = pack(normal(*shape), format)
    pickles = [pickle.loads(pickle.dumps(weights, protocol)) for protocol in (2, 5)]
    for twin in (copy.deepcopy(weights), *pickles):
        assert bits_of(twin) == bits_of(weights)
        for name, part in twin._parts.items():
            assert part.ctypes.data % 64 == 0
            assert not np.shares_memory(part, weights._parts[name])


def test_attributes():
    weights = pack(normal(19, 45), "int4")
    assert (weights.shape, weights.format, weights.device) == ((19, 45), "int4", "cpu")
    assert weights.nbytes == 32 * 64 * 4.5 / 8 + 32 * 4
    assert weights.to("cpu") is weights
    assert repr(weights) == "Weights(shape=(19, 45), format='int4', device='cpu')"
    with pytest.raises(AttributeError):
        weights.shape = (1000, 1000)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"version": 2}, "newer matloom"),
        ({"shape": [64, 45]}, "need codes of"),
        ({"shape": [18, 45]}, "outside the shape"),
        ({"group_size": 64}, "group size"),
        ({"format": "int2"}, "unknown format"),
        ({"parts": {}}, "consist of"),
    ],
)
def test_a_pickle_is_checked(change, complaint):
    state = pack(normal(19, 45), "int4").__getstate__() | change
    with pytest.raises(ValueError, match=f"pickled Weights: .*{complaint}"):
        Weights.__new__(Weights).__setstate__(state)


def test_tensors_share_memory_both_ways():
    pytest.importorskip("torch")
    weights = pack(normal(19, 45), "int8")
    rebuilt = Weights(weights.format, weights.shape, weights._tensors())
    assert all(np.shares_memory(part, weights._parts[name]) for name, part in rebuilt._parts.items())


def test_moving_between_devices():
    torch = pytest.importorskip("torch")
    weights = pack(normal(19, 45), "int4")
    assert weights.to(torch.device("cpu")) is weights
    moved = weights.to("meta")
    for each in (moved, copy.deepcopy(moved), pickle.loads(pickle.dumps(moved))):
        assert (each.device, each.shape, each.nbytes) == ("meta", weights.shape, weights.nbytes)
    with pytest.raises(ValueError, match="cannot move weights to 'moon'"):
        weights.to("moon")
    if torch.cuda.is_available():
        assert bits_of(pickle.loads(pickle.dumps(weights.to("cuda"))).to("cpu")) == bits_of(weights)


def test_torch_is_needed_for_other_devices_only():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import copy, pickle, numpy, matloom\n"
        "weights = copy.deepcopy(matloom.pack(numpy.ones((2, 2), 'f')).to('cpu'))\n"
        "print(pickle.loads(pickle.dumps(weights)).unpack().sum())\n"
        "weights.to('cuda')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "4.0\n"
    assert "pip install 'matloom[gpu]'" in result.stderr
