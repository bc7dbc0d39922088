import ml_dtypes
import numpy as np
import pytest
from support.weights import FORMATS, bits_of, normal

from matloom import pack


@pytest.mark.parametrize("dtype", ["float64", "int8", "int32", "bool", "float8_e5m2"])
def test_a_dtype_that_is_no_format_needs_one(dtype):
    with pytest.raises(ValueError, match=f"{dtype} weights .* give a format .*int4"):
        pack(np.ones((2, 3), dtype))


@pytest.mark.parametrize("format", ["int3", "", "INT4", 4, ["int4"], np.float64])
def test_an_unknown_format_lists_the_known_ones(format):
    with pytest.raises(ValueError, match=", ".join(FORMATS)):
        pack(normal(2, 3), format)


def test_a_dtype_stands_for_its_name():
    for format in (ml_dtypes.bfloat16, np.dtype("bfloat16")):
        assert pack(normal(2, 3), format).format == "bfloat16"


@pytest.mark.parametrize("shape", [(), (4,), (2, 3, 4)])
def test_only_matrices_are_packed(shape):
    with pytest.raises(ValueError, match="out_features, in_features"):
        pack(np.ones(shape, np.float32))


@pytest.mark.parametrize("w", [np.ones((2, 2), complex), [["a"]], None, np.ma.ones((2, 2))])
def test_what_is_not_real_numbers_is_refused(w):
    with pytest.raises(TypeError):
        pack(w, "int8")


def test_a_side_too_long_is_refused_before_any_work():
    with pytest.raises(ValueError, match="2147483647"):
        pack(np.broadcast_to(np.float32(1), (1, 2**31)))


def test_the_source_is_copied_and_left_alone():
    w = normal(16, 1)
    weights = pack(w)
    w[:] = 0
    assert np.array_equal(weights.unpack(), normal(16, 1))


def test_weights_are_packed_again_only_for_another_format():
    weights = pack(normal(5, 40))
    assert pack(weights) is weights is pack(weights, "float32")
    assert bits_of(pack(weights, "int4")) == bits_of(pack(normal(5, 40), "int4"))


@pytest.mark.parametrize("dtype", FORMATS[:4])
def test_tensors_pack_like_arrays(dtype):
    torch = pytest.importorskip("torch")
    w = normal(40, 20).astype(dtype)
    tensor = torch.nn.Parameter(torch.from_numpy(w.astype(np.float32)).to(getattr(torch, dtype)))
    assert bits_of(pack(tensor.T)) == bits_of(pack(w.T)) == bits_of(pack(w.T, tensor.dtype))


def test_tensors_without_plain_values_are_refused():
    torch = pytest.importorskip("torch")
    for tensor in (torch.ones(2, 2, device="meta"), torch.ones(2, 2).to_sparse()):
        with pytest.raises(TypeError, match="meta, sparse"):
            pack(tensor)
