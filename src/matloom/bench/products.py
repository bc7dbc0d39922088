"""A contest over one product `a @ b`, as the `matmul` and `sweep` suites hold it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import matloom
from matloom.bench import limits, operands, peers, timing
from matloom.bench.cases import NUMPY, PYTORCH, Contest, Options, Shape
from matloom.bench.checks import ExactProduct, tolerance_for
from matloom.bench.timing import Entrant

SAME_DTYPE_PEERS = (NUMPY, PYTORCH)
FLOAT32_PEERS = (f"{NUMPY} float32", f"{PYTORCH} float32")

# Some peers multiply some dtypes in a plain loop, and would take minutes. Their rate is found on a few rows.
_TRIAL_ROWS = 32
_PLAIN_LOOP_FLOPS_PER_S = 6e9  # on one thread; a tuned kernel is well above it, even on the trial
_WORTH_A_TRIAL_FLOPS = 1e8
_AFFORDABLE_SECONDS = 0.3


@dataclass(frozen=True)
class _Library:
    name: str
    multiply: Callable[[Any, Any], Any]
    adopt: Callable[[np.ndarray], Any] = lambda array: array


def label_of(dtype: str, shape: Shape, layout: str = "NN") -> str:
    return f"{dtype} {'x'.join(map(str, shape))} {layout}"


def make_operands(
    dtype: str, shape: Shape, layout: str = "NN", stack: Sequence[int] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """`layout` has a letter for each operand: N for row by row in memory, T for transposed."""

    def operand(rows: int, columns: int, letter: str, seed: int) -> np.ndarray:
        if letter == "N":
            return operands.random_array((*stack, rows, columns), dtype, seed)
        return operands.random_array((*stack, columns, rows), dtype, seed).swapaxes(-1, -2)

    m, k, n = shape
    return operand(m, k, layout[0], seed=1), operand(k, n, layout[1], seed=2)


def product_contest(
    a: np.ndarray, b: np.ndarray, options: Options, *, cold: bool = False, others: Sequence[Entrant] = ()
) -> Contest:
    """matloom against each peer in the operands' dtype, and in float32 where that is narrower.

    Narrow integers are summed in int32. With `cold`, copies of `b` are rotated.
    """
    exact = ExactProduct(a, b)
    flops = 2.0 * math.prod(exact.shape) * a.shape[-1]
    narrow = a.itemsize < 4
    widening = narrow and a.dtype.kind in "iu"
    multiply = functools.partial(matloom.matmul, dtype=np.int32) if widening else matloom.matmul
    result_dtype = multiply(a[..., :1, :1], b[..., :1, :1]).dtype

    @functools.cache
    def operands_in(dtype: np.dtype) -> tuple[np.ndarray, list[np.ndarray]]:
        right = b.astype(dtype, copy=False)
        count = operands.copies_to_rotate(right.nbytes, flops) if cold else 1
        return a.astype(dtype, copy=False), [right, *(right.copy("K") for _ in range(count - 1))]

    def entrant(library: _Library, dtype: np.dtype, tolerance: float, rows: int | None = None) -> Entrant:
        left, copies = operands_in(dtype)
        if library.name == NUMPY and narrow:  # it converts far more slowly than memory delivers
            copies = copies[:1]
        reference, work = exact, float(len(copies))
        if rows:
            left, copies, work = left[..., :rows, :], copies[:1], rows / a.shape[-2]
            reference = ExactProduct(left, b)
        x, adopted = library.adopt(left), [library.adopt(copy) for copy in copies]
        call = functools.partial(library.multiply, x, adopted[0])
        rotation = operands.in_rotation(library.multiply, x, adopted)
        return Entrant(
            library.name, rotation if work > 1 else call, _then_clearing(reference.within(tolerance)), work
        )

    entrants = [entrant(_Library("matloom", multiply), a.dtype, tolerance_for(result_dtype)), *others]
    for library in _same_dtype_libraries(a, b, options):
        # A peer may round its result, and its partial sums too, to the operands' dtype.
        tolerance = tolerance_for(a.dtype) * (8 if narrow else 1)
        plain = a.dtype not in (np.float32, np.float64) and flops > _WORTH_A_TRIAL_FLOPS
        rows = _rows_worth_timing(library, a, b) if plain else None
        entrants.append(entrant(library, a.dtype, tolerance, rows))
    if narrow:
        for library in _same_dtype_libraries(*(np.empty((1, 1), np.float32),) * 2, options):
            wide = _Library(f"{library.name} float32", library.multiply, library.adopt)
            entrants.append(entrant(wide, np.dtype(np.float32), tolerance_for(np.float32)))
    return Contest(
        entrants=entrants,
        check=exact.within(tolerance_for(result_dtype)),
        flops=flops,
        bytes=a.nbytes + b.nbytes + math.prod(exact.shape) * result_dtype.itemsize,
        precision=limits.arithmetic_for(a.dtype.name),
        cold=cold and operands.outgrows_caches(b.nbytes * len(operands_in(a.dtype)[1])),
    )


def _then_clearing(check: Callable[[Any], float]) -> Callable[[Any], float]:
    """A peer that writes nothing must not find a right result in memory that another has freed."""

    def check_and_clear(result: Any) -> float:
        error = check(result)
        result[...] = 0
        return error

    return check_and_clear


def _same_dtype_libraries(a: np.ndarray, b: np.ndarray, options: Options) -> Iterator[_Library]:
    """Each peer's fastest way to this product, where it has one."""
    widening = a.dtype.kind in "iu" and a.itemsize < 4
    if NUMPY in options.libraries:
        yield _Library(NUMPY, functools.partial(np.matmul, dtype=np.int32) if widening else np.matmul)
    torch = peers.invited_torch(options)
    if not torch or min(*a.strides, *b.strides) < 0:
        return
    if a.dtype == np.int8 and a.ndim == b.ndim == 2:
        yield _Library(PYTORCH, torch._int_mm, peers.as_tensor)
    elif a.dtype.name in ("float64", "float32", "float16", "bfloat16", "int32", "int64"):
        plain = {2: torch.mm, 3: torch.bmm}.get(a.ndim) if a.shape[:-2] == b.shape[:-2] else None
        yield _Library(PYTORCH, plain or torch.matmul, peers.as_tensor)


def _rows_worth_timing(library: _Library, a: np.ndarray, b: np.ndarray) -> int | None:
    """How many of `a`'s rows to give a library that turns out to run a plain loop; None for all."""
    stack = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    row_flops = 2 * stack * a.shape[-1] * b.shape[-1]
    if library.name == NUMPY:
        if a.dtype.isbuiltin != 1:  # ml_dtypes' floats are copied to float32, and go to the BLAS
            return None
    else:
        if a.shape[-2] <= _TRIAL_ROWS:
            return None
        left, right = library.adopt(a[..., :_TRIAL_ROWS, :]), library.adopt(b[..., :512])
        try:
            with peers.equal_threads(1):  # A pool that has just woken can make a tuned kernel look plain.
                seconds = timing.fastest_call(lambda: library.multiply(left, right), 0.02)
        except RuntimeError:
            return None  # the harness meets the error again, and notes it
        rate = row_flops * _TRIAL_ROWS * right.shape[-1] / b.shape[-1] / seconds
        tuned = rate > _PLAIN_LOOP_FLOPS_PER_S
        if tuned or row_flops * a.shape[-2] / rate < _AFFORDABLE_SECONDS:
            return None
    rows = max(math.ceil(_WORTH_A_TRIAL_FLOPS / 4 / row_flops), 1 if library.name == NUMPY else 8)
    return rows if rows < a.shape[-2] else None
