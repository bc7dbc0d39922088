"""Choosing between a plan and torch: the first-use check, the race, and the memory of both."""

from __future__ import annotations

import contextlib
import hashlib
import math
import struct
import threading
import warnings
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from matloom import __version__
from matloom.gpu import trials
from matloom.gpu.operations import Operation, Tensors
from matloom.jit import cache

if TYPE_CHECKING:
    from matloom.gpu.plans.base import Plan

# Our kernel must win by more than timings wander, or torch's stays.
_MARGIN = 0.97
_TIMES = struct.Struct("<dd")
# So few sums might all cancel by chance, and leave nothing to measure an error against.
_FEW_RESULTS = 16

_lock = threading.RLock()
_faults: dict[tuple[Any, ...], str | None] = {}
_times: dict[str, tuple[float, float]] = {}
_warned: set[str] = set()


@dataclass(frozen=True)
class Choice:
    """Whose kernel a GPU operation gets, `matloom` or `torch`, and why."""

    library: str
    reason: str
    kernel: str = ""  # ours, whether or not it was chosen
    lasts: bool = True  # False if the next call may choose otherwise

    def __str__(self) -> str:
        return f"{self.library}: {self.reason}" + (
            f"\nmatloom's kernel: {self.kernel}" if self.kernel else ""
        )


def warn_once(subject: str, fault: str) -> None:
    """`subject` is an operation's name, or `kernels` for what befalls them all."""
    with _lock:
        if subject in _warned:
            return
        _warned.add(subject)
    warnings.warn(
        f"matloom: torch takes the place of our GPU {subject}: {fault}", RuntimeWarning, stacklevel=2
    )


def describe_error(error: Exception) -> str:
    """Triton's errors quote the kernel first, and give their cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return f"{type(error).__name__}: {lines[-1][:200]}" if lines else type(error).__name__


class _NotNowError(Exception):
    """A trial is needed, and cannot be held during this call."""


class _Trial:
    """What is known of one plan, found out on first need."""

    def __init__(self, operation: Operation, plan: Plan) -> None:
        self._operation, self._plan = operation, plan
        layouts = [
            None if tensor is None else (str(tensor.dtype), tensor.data_ptr() % 16 == 0)
            for tensor in operation.tensors
        ]
        self._code = (*(launch.variant() for launch in plan.launches), *layouts, str(plan.dtype))

    @cached_property
    def _tensors(self) -> Tensors:
        if self._operation.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise _NotNowError("a CUDA graph is being captured, and no warm-up call came before it")
        tensors = self._operation.tensors
        # Sums of about 1 keep an activation on its slope, where it does not magnify their errors.
        scale = max(tensors[0].shape[-1], 1) ** -0.5 if self._operation.name == "linear" else 1.0
        return trials.stand_ins(tensors, scale, positive=math.prod(self._plan.shape) < _FEW_RESULTS)

    def _ours(self) -> torch.Tensor:
        return self._operation.by_plan(self._plan, self._tensors)

    def _theirs(self) -> torch.Tensor:
        return self._operation.by_torch(self._tensors)

    def fault(self) -> str | None:
        """What is wrong with the plan's compiled code. It is checked once in each process, on each device."""
        key = (self._plan.device.place, *self._code)
        if key not in _faults:
            theirs = self._theirs()
            try:
                fault = trials.find_fault(self._ours(), theirs, trials.tolerance(theirs.dtype, self._tensors))
                _faults[key] = fault and f"it failed its first-use check: {fault}"
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                _faults[key] = f"it did not compile or launch: {describe_error(error)}"
        return _faults[key]

    @cached_property
    def _class_of_shape(self) -> str:
        """Plans that run the same code, on sizes within about 40% of each other, share one race."""
        sizes = [round(2 * math.log2(size + 1)) for size in self._plan.sizes]
        versions = (__version__, str(torch.__version__), import_module("triton").__version__)
        facts = (versions, self._plan.device.name, self._operation.name, self._code, sizes)
        return "race-" + hashlib.sha256(repr(facts).encode()).hexdigest()

    def remembered_times(self) -> tuple[float, float] | None:
        key = self._class_of_shape
        if key not in _times and (stored := cache.read(key)) and len(stored) == _TIMES.size:
            _times[key] = _TIMES.unpack(stored)
        return _times.get(key)

    def race(self) -> tuple[float, float]:
        ours, theirs = trials.race([self._ours, self._theirs])
        _times[self._class_of_shape] = ours, theirs
        cache.write(self._class_of_shape, _TIMES.pack(ours, theirs))
        return ours, theirs


def _by_times(times: tuple[float, float], plan: Plan) -> Choice:
    ours, theirs = times
    reason = f"on shapes of this class matloom took {ours * 1e6:,.1f} µs and torch {theirs * 1e6:,.1f} µs"
    return Choice("matloom" if ours < _MARGIN * theirs else "torch", reason, plan.summary)


def _decide(operation: Operation, plan: Plan) -> Choice:
    if not plan.launches:
        return Choice("matloom", "the result is empty")
    trial = _Trial(operation, plan)
    times = trial.remembered_times() if operation.has_rival else None
    if times and (choice := _by_times(times, plan)).library == "torch":
        return choice
    if fault := trial.fault():
        warn_once(operation.name, fault)
        return Choice("torch", f"our kernel is not used, since {fault}", plan.summary)
    if not operation.has_rival:
        return Choice("matloom", "torch has no kernel for these formats", plan.summary)
    return _by_times(times or trial.race(), plan)


def choose(operation: Operation, plan: Plan) -> Choice:
    """The choice for a plan. It is kept on the plan, unless it holds for this call alone."""
    if operation.has_rival and torch.are_deterministic_algorithms_enabled():
        return Choice("torch", "with deterministic algorithms on, nothing is chosen by timing", plan.summary)
    if operation.name in plan.choices:
        return plan.choices[operation.name]
    first = operation.tensors[0]
    place = torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext()
    with _lock, place, torch.no_grad(), torch.autocast(first.device.type, enabled=False):
        try:
            plan.choices[operation.name] = _decide(operation, plan)
        except _NotNowError as obstacle:
            return Choice("torch", str(obstacle), plan.summary, lasts=False)
        except torch.OutOfMemoryError:
            return Choice(
                "torch", "there is no memory to spare for checking our kernel", plan.summary, lasts=False
            )
    return plan.choices[operation.name]
