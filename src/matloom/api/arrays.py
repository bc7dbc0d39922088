"""What the public functions share in handling NumPy arrays."""

from types import ModuleType

import numpy as np

from matloom.cpu.kernels.convert import element_of
from matloom.cpu.product import Layout

_OVERLAP_EFFORT = 1000


def torch_side() -> ModuleType:
    """The functions for tensors. Whoever holds a tensor has imported torch already."""
    from matloom.torch import functional

    return functional


def layout_of(array: np.ndarray) -> Layout:
    element = element_of(array.dtype)
    if element is None:
        raise TypeError(f"matloom has no kernel for dtype {array.dtype}")
    return Layout(array.shape, array.strides, element)


def check_floats(operation: str, **dtypes: np.dtype | None) -> None:
    for name, dtype in dtypes.items():
        if dtype is not None and not ((element := element_of(dtype)) and element.is_float):
            raise TypeError(f"{operation}: {name} must have a float dtype of at most 64 bits, not {dtype}")


def check_out(operation: str, out: object) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{operation}: out must be a NumPy array, not {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError(f"{operation}: the output array of shape {out.shape} is read-only")


def overlaps(out: np.ndarray, operand: np.ndarray) -> bool:
    """Whether they share memory, or it is too hard to tell."""
    return np.may_share_memory(out, operand, _OVERLAP_EFFORT)


def overlaps_itself(array: np.ndarray) -> bool:
    """Whether two of its elements may share memory, as after `as_strided`."""
    reach = array.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1
    ):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False
