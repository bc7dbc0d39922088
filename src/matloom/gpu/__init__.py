"""matloom's own GPU kernels, always: on tensors where they lie, and on NumPy arrays copied there and back.

`matloom.matmul`, `linear` and `attention` on GPU tensors take the faster of these and torch's instead.
Importing this package needs neither torch nor Triton; calling it says which is missing.
"""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from matloom.gpu.devices import current_device

__all__ = ["attention", "linear", "matmul"]


@cache
def _direct() -> ModuleType:
    current_device()
    return import_module("matloom.gpu.direct")


def matmul(a: Any, b: Any, /, *, dtype: Any = None) -> Any:
    """`a @ b` in float32, float16, bfloat16, float8 or int8, summed in 32 bits. `dtype` casts the inputs."""
    return _direct().matmul(a, b, dtype)


def linear(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    out: Any = None,
    out_dtype: Any = None,
    input_format: str = "auto",
) -> Any:
    """activation(x @ w.T + bias), where `w` is a `Weights` or a matrix of (out_features, in_features)."""
    return _direct().linear(x, w, bias, activation, out, out_dtype, input_format)


def attention(
    q: Any, k: Any, v: Any, *, mask: Any = None, causal: bool = False, scale: float | None = None
) -> Any:
    """Fused attention on (..., heads, tokens, width). `causal` lines the last query up with the last key."""
    return _direct().attention(q, k, v, mask, causal, scale)
