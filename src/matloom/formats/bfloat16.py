"""bfloat16: a code holds two weights, the even column in its low half, so a shift or a mask widens each."""

import numpy as np

from matloom.formats.layout import Format, Parts, by_row, widen_bfloat16


def decode(parts: Parts) -> np.ndarray:
    return widen_bfloat16(by_row(parts["codes"]))


FORMAT = Format("bfloat16", np.int32, columns_per_code=2, decode=decode)
