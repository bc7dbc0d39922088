"""Operations on GPU tensors, by our kernel or by torch's, whichever is right and faster.

Gradients and autocast are the caller's business. Results are new contiguous tensors.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from matloom.formats import Weights
from matloom.gpu import operations
from matloom.gpu.choices import Choice, choose, describe_error, warn_once
from matloom.gpu.devices import GpuUnavailableError, device_of
from matloom.gpu.operations import Operation
from matloom.gpu.rules import UnsupportedError

if TYPE_CHECKING:
    from matloom.gpu.plans.base import Plan

__all__ = ["Choice", "attention", "explain", "linear", "matmul", "route"]


def route(operation: Operation) -> tuple[Choice, Plan | None]:
    """The choice, with the plan to run if it is ours."""
    try:
        plan = operation.plan(device_of(operation.tensors[0]))
    except UnsupportedError as error:
        return Choice("torch", str(error)), None
    except (ImportError, GpuUnavailableError) as error:
        warn_once("kernels", str(error))
        return Choice("torch", str(error)), None
    choice = choose(operation, plan)
    return choice, plan if choice.library == "matloom" else None


def _run(operation: Operation) -> torch.Tensor:
    _, plan = route(operation)
    if plan is not None:
        try:
            return operation.by_plan(plan, operation.tensors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"it did not compile or launch: {describe_error(error)}"
            plan.choices[operation.name] = Choice(
                "torch", f"our kernel is not used, since {fault}", plan.summary
            )
            warn_once(operation.name, fault)
    kind = "cuda" if operation.tensors[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return operation.by_torch(operation.tensors).contiguous()
    return operation.by_torch(operation.tensors).contiguous()


def matmul(a: torch.Tensor, b: torch.Tensor, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """`torch.matmul`, with float8 (giving float32) and int8 besides. `dtype` casts the inputs."""
    if dtype is None and a.dtype == torch.float64:
        return torch.matmul(a, b).contiguous()  # common enough to be spared a failed plan on every call
    try:
        return _run(operations.Matmul(a, b, dtype))
    except ValueError as error:
        raise RuntimeError(str(error)) from None  # as torch does for shapes


def linear(
    x: torch.Tensor,
    w: torch.Tensor | Weights,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
    input_format: str = "auto",
) -> torch.Tensor:
    """activation(x @ w.T + bias). `Weights` always get our kernel, which is the same at any batch size."""
    return _run(operations.linear(x, w, bias, activation, out_dtype, input_format))


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    mask: torch.Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> torch.Tensor:
    """`matloom.attention` on GPU tensors."""
    return _run(operations.Attention(q, k, v, mask, causal, scale))


def explain(a: torch.Tensor, b: torch.Tensor | Weights, *, dtype: torch.dtype | None = None) -> Choice:
    """Whose kernel `matmul(a, b)` gets, or `linear(a, b)` on `Weights`. It settles the choice if need be."""
    operation = operations.linear(a, b) if isinstance(b, Weights) else operations.Matmul(a, b, dtype)
    return route(operation)[0]
