"""float8_e4m3fn: a weight is its code's value times its row's scale. No code is a NaN."""

import ml_dtypes
import numpy as np

from matloom.formats.layout import Format, Parts, by_row, scale_rows

LARGEST = 448.0
NAN_BITS = 0x7F

_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def decode(parts: Parts) -> np.ndarray:
    return scale_rows(_VALUES.take(by_row(parts["codes"])), parts)


def find_fault(parts: Parts) -> str | None:
    return "a code is a NaN" if (parts["codes"] & NAN_BITS).max(initial=0) == NAN_BITS else None


FORMAT = Format(
    "float8_e4m3fn", np.uint8, columns_per_code=1, decode=decode, find_fault=find_fault, has_row_scales=True
)
