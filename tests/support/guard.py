"""Arrays that touch an unreadable page, so that a kernel which strays past an end crashes."""

import ctypes
import mmap
import sys

import numpy as np

PAGE = mmap.PAGESIZE


def guarded(array, at_end=True):
    """A copy of a C-ordered or Fortran-ordered array, whose last (or first) byte lies beside such a page."""
    if sys.platform == "win32":
        return array.copy(order="A")
    inner = -(-max(array.nbytes, 1) // PAGE) * PAGE
    memory = mmap.mmap(-1, inner + 2 * PAGE)
    start = np.frombuffer(memory, np.uint8).ctypes.data
    for page in (start, start + PAGE + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(PAGE), 0) == 0
    offset = PAGE + (inner - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, offset, order="F" if np.isfortran(array) else "C")
    copy[...] = array
    return copy
