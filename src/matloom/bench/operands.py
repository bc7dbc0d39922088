"""Seeded operands, and the rotation of copies that keeps weights out of cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from matloom.bench import machine

_FLOATS = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")
_INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
DTYPES = _FLOATS + _INTEGERS

_SHORT_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f8": "float8_e4m3fn",
}
_ALIASES = {
    **_SHORT_NAMES,
    **{"fp" + short[1:]: name for short, name in _SHORT_NAMES.items() if short[0] == "f"},
    "float8": "float8_e4m3fn",
}

_FRESH_VALUES = 1_000_003  # a prime, so that repeating them lines up with no row length
_MOST_FLOPS_IN_A_PASS = 4e9


def full_name(dtype: str) -> str:
    name = dtype.strip().lower()
    return _ALIASES.get(name, name)


def numpy_dtype(name: str) -> np.dtype:
    if name not in DTYPES:
        raise ValueError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}")
    return np.dtype(getattr(ml_dtypes, name, name))


def random_array(shape: Sequence[int], dtype: str, seed: int) -> np.ndarray:
    """Normal floats; or integers so small that sums of their products are exact in 32 bits."""
    kind, generator, size = numpy_dtype(dtype), np.random.default_rng(seed), math.prod(shape)
    count = min(size, _FRESH_VALUES)
    values: np.ndarray
    if kind.kind in "iu":
        values = generator.integers(*((-128, 128) if kind.kind == "i" else (0, 16)), count)
    else:
        values = generator.standard_normal(count)
    array = np.empty(size, kind)
    array[:count] = values
    for start in range(count, size, count):
        array[start : start + count] = array[: min(count, size - start)]
    return array.reshape(shape)


def copies_to_rotate(nbytes: int, flops: float) -> int:
    """How many copies of some weights outgrow the caches.

    Fewer where each is used for so long that it no longer matters where it came from.
    """
    return math.ceil(min(machine.uncached_bytes() / nbytes, _MOST_FLOPS_IN_A_PASS / flops, 4096))


def outgrows_caches(nbytes: int) -> bool:
    """Whether so much data, read over and over, comes from main memory, whose bandwidth then applies."""
    return 2 * nbytes >= machine.uncached_bytes()


def in_rotation(function: Callable[[Any, Any], Any], x: Any, copies: Sequence[Any]) -> Callable[[], Any]:
    """A call that applies `function(x, copy)` to each copy, and returns the last result."""

    def one_pass() -> Any:
        for copy in copies:
            result = function(x, copy)
        return result

    return one_pass
