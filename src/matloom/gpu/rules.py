"""What the operations accept, and the shapes and dtypes of their results. It does not need Triton."""

from typing import Any, NamedTuple

import numpy as np
import torch

from matloom.formats import Weights, get_format

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
INPUT_FORMATS = ("auto", "exact", "int8")


class UnsupportedError(TypeError):
    """The operands are valid, but none of our kernels takes them."""


class Layout(NamedTuple):
    """All that a plan may know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # to 16 bytes

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 == 0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tf32_allowed() -> bool:
    """torch's own setting, however it was made."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def check_one_device(first: torch.Tensor, *others: torch.Tensor | None) -> None:
    for other in others:
        if other is not None and other.device != first.device:
            raise RuntimeError(
                f"expected all tensors on the same device, but found {first.device} and {other.device}"
            )


def product_dtype(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """torch's rule, and float32 for float8, which `torch.matmul` lacks."""
    if a in FLOAT8S and b in FLOAT8S:
        return torch.float32
    if a != b:
        raise RuntimeError(
            f"matmul expected operands of the same dtype, not {dtype_name(a)} and {dtype_name(b)}"
        )
    return a


def cast_for(operand: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`operand` as `dtype`, unless that would only widen it, which the kernels do in registers."""
    if dtype == torch.float32:
        widens = operand.dtype in (*FLOATS, *FLOAT8S)
    else:
        widens = (
            operand.dtype in FLOAT8S
            if dtype in FLOATS
            else (operand.dtype, dtype) == (torch.int8, torch.int32)
        )
    return operand if widens else operand.to(dtype)


def product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    shapes = f"{tuple(a)} @ {tuple(b)}"
    if not a or not b:
        raise ValueError(f"matmul needs operands of at least one dimension, not {shapes}")
    if a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(f"matmul: the inner dimensions of {shapes} differ")
    try:
        stack = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"matmul: the stacks of {shapes} do not broadcast") from None
    return (*stack, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def check_linear(
    x: torch.Tensor, w: Any, bias: torch.Tensor | None, activation: str | None, input_format: str
) -> None:
    packed = isinstance(w, Weights)
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
    if input_format not in INPUT_FORMATS:
        raise ValueError(f"unknown input_format {input_format!r}; choose from {', '.join(INPUT_FORMATS)}")
    if input_format == "int8" and not (packed and get_format(w.format).group_size):
        raise ValueError("input_format 'int8' needs weights packed as int8 or int4")
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[1:]:
        raise ValueError(f"linear takes x (..., K) and w (N, K), not {tuple(x.shape)} and {tuple(w.shape)}")
    if bias is not None and bias.shape != w.shape[:1]:
        raise ValueError(
            f"weights of shape {tuple(w.shape)} need a bias of {w.shape[0]}, not {tuple(bias.shape)}"
        )
    if packed and w.device != str(x.device):
        raise RuntimeError(f"x is on {x.device} and the weights on {w.device}: move them with .to(x.device)")
    check_one_device(x, bias, None if packed else w)


def with_heads(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1, *shape) if len(shape) == 2 else tuple(shape)


def attention_shape(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], mask: tuple[int, ...] | None
) -> tuple[int, ...]:
    """The result's shape, or a ValueError that names the operands'."""
    shapes = f"q {tuple(q)}, k {tuple(k)} and v {tuple(v)}"
    if min(len(q), len(k), len(v)) < 2:
        raise ValueError(f"attention takes (..., heads, tokens, width), not {shapes}")
    axes = max(len(q), len(k), len(v))
    q, k, v = with_heads(q), with_heads(k), with_heads(v)
    if q[-1] != k[-1] or k[-3:-1] != v[-3:-1]:
        raise ValueError(
            f"attention needs q and k of one width, k and v of the same heads and tokens: {shapes}"
        )
    if q[-3] % k[-3] if k[-3] else q[-3]:
        raise ValueError(f"attention: the key heads do not divide the query heads in {shapes}")
    try:
        rows = (*np.broadcast_shapes(q[:-3], k[:-3], v[:-3]), *q[-3:-1])[1 - axes :]
    except ValueError:
        raise ValueError(f"attention: the leading dimensions of {shapes} do not broadcast") from None
    scores = (*rows, k[-2])
    if mask is not None and (
        len(mask) > len(scores)
        or any(m not in (1, s) for m, s in zip(mask[::-1], scores[::-1], strict=False))
    ):
        raise ValueError(f"attention: a mask of {tuple(mask)} does not broadcast to the scores, {scores}")
    return (*rows, v[-1])
