"""Trying a plan against torch: whether it is right, and how long each takes."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from matloom.gpu.rules import FLOAT8S, tf32_allowed

_CHUNK = 2**24
_ROUNDS = 3
_ROUND_SECONDS = 2e-3
_MOST_CALLS = 50


def stand_ins(tensors: Sequence[Any], first_scale: float, *, positive: bool) -> tuple[Any, ...]:
    """Random tensors of the same layouts. The caller's own may be zeros or NaN, which would prove nothing."""
    generator = torch.Generator(tensors[0].device).manual_seed(0)

    def stand_in(tensor: torch.Tensor, scale: float) -> torch.Tensor:
        offset = tensor.data_ptr() % 16 // tensor.element_size()
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.new_empty(offset + reach + 1 if tensor.numel() else offset)
        largest = {torch.int8: 127.0, **dict.fromkeys(FLOAT8S, 1.0)}.get(tensor.dtype, scale)
        for chunk in memory.split(_CHUNK):
            values = torch.empty_like(chunk, dtype=torch.float32)
            values.uniform_(0 if positive else -largest, largest, generator=generator)
            chunk.copy_(values > -0.5 if tensor.dtype == torch.bool else values)
        return memory.as_strided(tensor.shape, tensor.stride(), offset)

    others = (None if tensor is None else stand_in(tensor, 1.0) for tensor in tensors[1:])
    return stand_in(tensors[0], first_scale), *others


def tolerance(result: torch.dtype, tensors: Sequence[torch.Tensor | None]) -> float:
    """The relative error that two correct kernels stay well within."""
    if not result.is_floating_point:
        return 0.0
    coarse = tf32_allowed() or any(tensor is not None and tensor.dtype in FLOAT8S for tensor in tensors)
    return max(4 * torch.finfo(result).eps, 4e-3 if coarse else 1e-3)


def find_fault(ours: torch.Tensor, theirs: torch.Tensor, allowed: float) -> str | None:
    """How two results differ, typically or in any one element, by more than `allowed`."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"it gave {ours.dtype} {tuple(ours.shape)}, not {theirs.dtype} {tuple(theirs.shape)}"
    for own, other in zip(ours.flatten().split(_CHUNK), theirs.flatten().split(_CHUNK), strict=True):
        # Packed weights are the caller's own, and may hold NaN.
        same = (own == other) | (own.isnan() & other.isnan())
        misses = torch.where(same, 0.0, own.double() - other.double()).abs()
        sizes = other.double().abs().nan_to_num(0.0, 0.0)
        if not (misses.norm() <= allowed * sizes.norm() and misses.max() <= allowed * sizes.max()):
            return f"it differs from torch by up to {misses.max():.3g}, in results of up to {sizes.max():.3g}"
    return None


def seconds_on_stream(call: Callable[[], Any], count: int) -> float:
    """How long `count` calls in a row keep the current stream, or Python if that is the slower."""
    if not torch.cuda.is_available():
        began = time.perf_counter()
        for _ in range(count):
            call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the device busy while the first timed call is launched
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def race(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """Each call's seconds in its best of a few short rounds, taken in turns."""
    for call in calls:
        call()
    counts = [
        min(math.ceil(_ROUND_SECONDS / max(seconds_on_stream(call, 1), 1e-9)), _MOST_CALLS) for call in calls
    ]
    rounds = [
        [seconds_on_stream(call, count) / count for call, count in zip(calls, counts, strict=True)]
        for _ in range(_ROUNDS)
    ]
    return [min(times) for times in zip(*rounds, strict=True)]
