"""Reading torch tensors as NumPy arrays, without importing torch for those who have none."""

import sys
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np


def is_tensor(value: object) -> bool:
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise ImportError("devices other than the CPU need PyTorch: pip install 'matloom[gpu]'") from error
    return torch


def dtype_name(value: Any) -> str:
    """The name that NumPy and torch share for the dtype of an array or a tensor."""
    dtype = value.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def as_array(value: Any) -> np.ndarray:
    """`value` as a NumPy array, which shares the memory of an array or of a tensor on the CPU."""
    if not is_tensor(value):
        return np.asarray(value)
    torch = import_torch()
    if value.is_meta or value.is_quantized or value.is_nested or value.layout != torch.strided:
        raise TypeError("a meta, sparse, nested or quantized tensor has no plain values to read")
    name = dtype_name(value)
    if not hasattr(ml_dtypes, name):
        return value.numpy(force=True)
    bits = torch.int16 if value.element_size() == 2 else torch.uint8
    return value.detach().resolve_neg().view(bits).numpy(force=True).view(getattr(ml_dtypes, name))
