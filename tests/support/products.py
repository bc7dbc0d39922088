"""Operands in every dtype and layout, and the references that products are held to."""

import ml_dtypes
import numpy as np

from support.guard import guarded

NARROW_FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
DTYPES = [np.float32, np.float64, *NARROW_FLOATS, *INTEGERS, np.bool_]
LAYOUTS = ["rows", "columns", "sliced", "spaced", "reversed", "unaligned"]


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def random_matrix(rng, shape, dtype):
    """Integers cover their dtype's whole range."""
    if is_float(dtype):
        return rng.standard_normal(shape).astype(dtype)
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.1
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def laid_out(array, layout):
    """The same values with other strides, ending or starting beside a guard page."""
    *stack, rows, columns = array.shape
    match layout:
        case "rows":
            return guarded(np.ascontiguousarray(array))
        case "columns":
            return guarded(np.ascontiguousarray(array.mT)).mT
        case "reversed":
            return guarded(np.ascontiguousarray(array[..., ::-1, ::-1]), at_end=False)[..., ::-1, ::-1]
        case "sliced":
            view = guarded(_filler((*stack, rows, columns + 3), array.dtype))[..., 3:]
        case "spaced":
            view = guarded(_filler((*stack, 2 * rows, 3 * columns), array.dtype))[..., 1::2, 2::3]
        case "unaligned":
            view = guarded(np.zeros(array.nbytes + 1, np.uint8))[:-1].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def _filler(shape, dtype):
    """What lies between a view's elements spoils the result if it is used."""
    return np.full(shape, np.nan if is_float(dtype) else 1, dtype)


def assert_product(result, a, b):
    """Integers are exact. Floats are within the error of float32 or float64 sums, plus one rounding."""
    if not is_float(result.dtype):
        expected = np.matmul(a.astype(result.dtype), b.astype(result.dtype))
        assert result.shape == expected.shape
        assert (result == expected).all()
        return
    wide = np.longdouble if result.dtype == np.float64 else np.float64
    a, b = a.astype(np.float64).astype(wide), b.astype(np.float64).astype(wide)
    expected, limits = a @ b, ml_dtypes.finfo(result.dtype)
    sums = np.finfo(np.float64 if result.dtype == np.float64 else np.float32).eps * (np.abs(a) @ np.abs(b))
    bound = 4 * sums + float(limits.eps) / 2 * np.abs(expected) + float(limits.smallest_subnormal)
    assert result.shape == expected.shape
    assert (np.abs(result.astype(np.float64) - expected) <= bound).all()
