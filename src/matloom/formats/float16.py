"""float16: each code is the bits of one weight."""

import numpy as np

from matloom.formats.layout import Format, Parts, by_row


def decode(parts: Parts) -> np.ndarray:
    return by_row(parts["codes"]).view(np.float16).astype(np.float32)


FORMAT = Format("float16", np.int16, columns_per_code=1, decode=decode)
