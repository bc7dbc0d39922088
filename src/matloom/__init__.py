"""Matrix multiplication at the hardware's limit, in every precision."""

__version__ = "0.1.0"
