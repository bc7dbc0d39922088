"""int4: a weight is ((nibble − its group's zero point) · its group's scale) · its row's scale.

A code holds eight consecutive columns: the first four in the low nibbles of its bytes, the others in the high
ones. A group's scale is relative to the row's largest magnitude, so it lies between 2^−31 and 2 and the top
four bits of its bfloat16 are always the same. The zero point is stored in their place.
"""

import numpy as np

from matloom.formats.layout import GROUP_SIZE, Format, Parts, by_row, scale_groups

LARGEST = 15
ZERO_SHIFT = 12
SCALE_MASK = 0x0FFF
SCALE_PREFIX = 0x3000


def decode(parts: Parts) -> np.ndarray:
    words = by_row(parts["scales"]).view(np.uint16)
    codes = by_row(parts["codes"])
    nibbles = np.stack([codes & 0x0F0F0F0F, (codes >> 4) & 0x0F0F0F0F], axis=-1).view(np.int8)
    levels = nibbles.reshape(*words.shape, GROUP_SIZE) - (words >> ZERO_SHIFT).astype(np.int8)[..., None]
    return scale_groups(levels, words & SCALE_MASK | SCALE_PREFIX, parts)


FORMAT = Format(
    "int4", np.int32, columns_per_code=8, decode=decode, group_size=GROUP_SIZE, has_row_scales=True
)
