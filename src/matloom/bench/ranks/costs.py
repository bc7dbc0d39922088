"""What a step costs a rank: time, time spent communicating, and memory."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def combined(values: list[float], how: Any) -> list[float]:
    """Each value, reduced over all ranks. They leave this call together."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, how)
    return tensor.tolist()


def timed(call: Callable[[], Any], device: str) -> tuple[float, float]:
    """The seconds that it takes, and for how many of them this thread runs.

    A thread that waits for gloo sleeps, and so does one whose core gloo's threads have taken.
    """
    start, used = time.perf_counter(), time.thread_time()
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start, time.thread_time() - used


def computing_seconds_on_gpu(call: Callable[[], Any], seconds: float) -> float:
    """`seconds` less the time of NCCL's kernels, which include their waits."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        timed(call, "cuda")
    kernels = (each for each in profile.key_averages() if each.key.startswith("ncclDevKernel"))
    return seconds - sum(each.device_time_total for each in kernels) / 1e6


class _Storages(TorchDispatchMode):
    """The most bytes alive at once, among the tensors that operators have read or made."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # It comes back with this rank's parts.
        result = function(*arguments, **options or {})
        for each in tree_leaves((arguments, result)):
            if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_meta:
                self.seen.add(each.untyped_storage())
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.seen))
        return result


def peak_bytes(step: Callable[[], Any], resident: list[torch.Tensor]) -> int:
    """Of the tensors in a step. `resident` are there from its start, though it reads them only later."""
    storages = _Storages()
    storages.seen.update(
        (each._local_tensor if isinstance(each, DTensor) else each).untyped_storage() for each in resident
    )
    with storages:
        step()
    return storages.peak
