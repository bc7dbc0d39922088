"""Number formats as kernels see them."""

from typing import NamedTuple

import numpy as np

from matloom.jit import F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, Type

# Floats narrower than float32 are stored as their bits.
_STORAGE = {
    "float64": F64, "float32": F32, "float16": U16, "bfloat16": U16, "float8_e4m3fn": U8, "float8_e5m2": U8,
    "int8": I8, "int16": I16, "int32": I32, "int64": I64,
    "uint8": U8, "uint16": U16, "uint32": U32, "uint64": U64, "bool": U8,
}  # fmt: skip


class DType(NamedTuple):
    """A dtype by NumPy's name for it, and whether its bytes lie in the other order."""

    name: str
    swapped: bool = False
    saturates: bool = False  # For e4m3, which has no infinity: whether overflow gives ±448 and not NaN.
    flushes: bool = False  # For bfloat16: whether rounding to it may take subnormals for zero.

    @property
    def storage(self) -> Type:
        return _STORAGE[self.name]

    @property
    def size(self) -> int:
        return _STORAGE[self.name].bits // 8

    @property
    def is_float(self) -> bool:
        return "float" in self.name


FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = map(DType, ("float64", "float32", "float16", "bfloat16"))
BOOL, INT8, UINT8, INT16, INT32, INT64 = map(DType, ("bool", "int8", "uint8", "int16", "int32", "int64"))
_dtypes: dict[np.dtype, DType | None] = {}


def dtype_of(dtype: np.dtype) -> DType | None:
    """None for a dtype that kernels cannot read."""
    if dtype not in _dtypes:
        if dtype.name not in _STORAGE:
            return None
        _dtypes[dtype] = DType(dtype.name, not dtype.isnative and dtype.itemsize > 1)
    return _dtypes[dtype]


def accumulator_for(*dtypes: DType) -> DType:
    """What products of these floats are summed in."""
    return FLOAT64 if any(each.name == "float64" for each in dtypes) else FLOAT32


def cast_chain(source: DType, to: DType) -> tuple[DType, ...]:
    return (source,) if source == to else (source, to)


def can_cast(source: DType, to: DType) -> bool:
    """Floats do not become integers here (what NumPy gives out of range is up to the processor)."""
    return to.is_float or to.name == "bool" or not source.is_float
