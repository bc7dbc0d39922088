"""Results are compared with float64 before they are timed. NaN fails, and so does one wrong element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

Check = Callable[[Any], float]

_PROBES = 8
_BLOCK_ELEMENTS = 1 << 18
_WORST_OVER_TYPICAL = 8  # how far one element's error may exceed the tolerance, which is for the mean


class WrongResult(Exception):
    pass


def tolerance_for(dtype: Any) -> float:
    """The relative error allowed in a result of this dtype: its rounding, or a long sum's."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iub" or dtype == np.float64:
        return 1e-12
    return max(float(ml_dtypes.finfo(dtype).eps), 2e-5)


def as_float64(result: Any) -> np.ndarray:
    """A NumPy array or a torch tensor, on any device, as float64."""
    if hasattr(result, "detach"):
        result = result.detach().cpu().double().numpy()
    return np.asarray(result, dtype=np.float64)


def compare(result: Any, expected: np.ndarray, tolerance: float, *, least_size: float = 0.0) -> float:
    """The relative error of `result`, or WrongResult. `least_size` stands in where `expected` cancels."""
    actual = as_float64(result)
    if actual.shape != expected.shape:
        raise WrongResult(f"its shape is {actual.shape}, not {expected.shape}")
    if not np.isfinite(actual).all():
        raise WrongResult("it holds NaN or infinity")
    misses = np.abs(actual - expected)
    size = max(_root_mean_square(expected), least_size, np.finfo(np.float64).tiny)
    error = _root_mean_square(misses) / size
    if not (
        error <= tolerance and np.all(misses / _WORST_OVER_TYPICAL <= tolerance * (size + abs(expected)))
    ):
        worst = misses.max() / size
        raise WrongResult(
            f"its error is {error:.2g} ({worst:.2g} at worst), where {tolerance:.2g} is allowed"
        )
    return error


def against(expected: Any, tolerance: float) -> Check:
    """A check that compares every element with `expected`."""
    exact = as_float64(expected)
    return lambda result: compare(result, exact, tolerance)


class ExactProduct:
    """`a @ b` in float64, kept as a few random mixtures of its rows (Freivalds's check).

    Every element of a result takes part, and the error of the mixtures estimates the error of the whole,
    at the cost of reading the operands once.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        rows = a.shape[-2]
        self.shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, b.shape[-1])
        self._mixer = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, rows))
        if rows <= _PROBES:
            self._mixer = np.eye(rows)
        mixed = _product_in_blocks(self._mixer, a)
        self._expected = _product_in_blocks(mixed, b)
        # A handful of sums may cancel by chance; errors still scale with the terms.
        self._least_size = 0.0
        if self._expected.size < 64:
            terms = _root_mean_square(mixed) * _root_mean_square(as_float64(b))
            self._least_size = terms * a.shape[-1] ** 0.5

    def error(self, result: Any, tolerance: float) -> float:
        if tuple(result.shape) != self.shape:
            raise WrongResult(f"its shape is {tuple(result.shape)}, not {self.shape}")
        array = result if isinstance(result, np.ndarray) else as_float64(result)
        with np.errstate(invalid="ignore", over="ignore"):
            mixed = _product_in_blocks(self._mixer, array)
        return compare(mixed, self._expected, tolerance, least_size=self._least_size)

    def within(self, tolerance: float) -> Check:
        return lambda result: self.error(result, tolerance)


def _product_in_blocks(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`left @ right`, widening `right` to float64 a block at a time, along its memory."""
    depth, columns = right.shape[-2:]
    if abs(right.strides[-1]) > abs(right.strides[-2]):
        step = max(1, _BLOCK_ELEMENTS // depth)
        blocks = [left @ as_float64(right[..., j : j + step]) for j in range(0, columns, step)]
        return np.concatenate(blocks, axis=-1)
    step = max(1, _BLOCK_ELEMENTS // columns)
    parts = (left[..., k : k + step] @ as_float64(right[..., k : k + step, :]) for k in range(0, depth, step))
    return sum(parts, start=np.zeros(()))


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
