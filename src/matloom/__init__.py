"""Matrix multiplication at the hardware's limit, in every precision."""

from matloom.api.pack import pack
from matloom.formats import Weights, load, save

__all__ = ["Weights", "load", "pack", "save"]
__version__ = "0.1.0"
