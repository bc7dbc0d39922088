"""int8: a weight is ((byte − 128) · its group's scale) · its row's scale, with bytes from 1 to 255.

A code holds four consecutive columns, as integer dot-product instructions take them. Group scales are
bfloat16, and relative to the row's largest magnitude, which is the row's scale.
"""

import numpy as np

from matloom.formats.layout import GROUP_SIZE, Format, Parts, by_row, scale_groups

ZERO = 128
LARGEST = 127

_BITS_OF_TWO = 0x4000


def decode(parts: Parts) -> np.ndarray:
    scales = by_row(parts["scales"])
    levels = (by_row(parts["codes"]).view(np.uint8) ^ ZERO).view(np.int8)
    return scale_groups(levels.reshape(*scales.shape, GROUP_SIZE), scales, parts)


def find_fault(parts: Parts) -> str | None:
    if parts["codes"].view(np.uint8).min(initial=ZERO) < ZERO - LARGEST:
        return f"a code is below −{LARGEST}"
    if parts["scales"].view(np.uint16).max(initial=0) >= _BITS_OF_TWO:
        return "a group's scale is not between 0 and 2"
    return None


FORMAT = Format(
    "int8",
    np.int32,
    columns_per_code=4,
    decode=decode,
    find_fault=find_fault,
    group_size=GROUP_SIZE,
    has_row_scales=True,
)
