"""The libraries that matloom is timed against, and the thread count that all of them share."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import threadpoolctl

import matloom
from matloom.bench.cases import PYTORCH, Options


@functools.cache
def optional_module(name: str) -> Any:
    """The module, or None where it is absent or cannot load its libraries."""
    try:
        return importlib.import_module(name)
    except (ImportError, OSError):
        return None


def invited_torch(options: Options) -> Any:
    """torch, if it takes part, on as many threads as matloom has now."""
    threads = matloom.get_threads()
    torch = optional_module("torch") if PYTORCH in options.libraries else None
    if torch:
        torch.set_num_threads(threads)
    return torch


def as_tensor(array: np.ndarray) -> Any:
    """A torch tensor on the array's memory, with its strides, in bfloat16 and float8 too."""
    torch = optional_module("torch")
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


@functools.cache
def _blas() -> Any:
    return threadpoolctl.ThreadpoolController().select(internal_api=["openblas", "mkl", "blis", "flexiblas"])


def blas_threads(count: int) -> AbstractContextManager[Any]:
    return _blas().limit(limits=count)


@contextlib.contextmanager
def own_threads(count: int) -> Iterator[None]:
    before = matloom.get_threads()
    matloom.set_threads(count)
    try:
        yield
    finally:
        matloom.set_threads(before)


@contextlib.contextmanager
def equal_threads(count: int) -> Iterator[None]:
    """Give matloom, NumPy's BLAS and PyTorch `count` threads each."""
    before = matloom.get_threads()
    with blas_threads(count), own_threads(count):
        if torch := sys.modules.get("torch"):
            before = torch.get_num_threads()
            torch.set_num_threads(count)
        try:
            yield
        finally:
            # A case may have been the first to import it.
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(before)
