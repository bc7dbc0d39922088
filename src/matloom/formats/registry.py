"""The formats, by name."""

import numpy as np

from matloom.formats import bfloat16, float8, float16, float32, int4, int8
from matloom.formats.layout import Format

FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT for module in (float32, float16, bfloat16, float8, int8, int4)
}


def get_format(name: object) -> Format:
    """The format of this name. A NumPy or torch dtype stands for its name."""
    is_scalar_type = isinstance(name, type) and issubclass(name, np.generic)
    text = getattr(name, "__name__", "") if is_scalar_type else str(name).removeprefix("torch.")
    if text not in FORMATS:
        raise ValueError(f"unknown format {name!r:.80}; the formats are {', '.join(FORMATS)}")
    return FORMATS[text]
