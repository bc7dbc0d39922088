"""One kernel launch, worked out ahead of the call, and the plans that are made of them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from matloom.formats.layout import ceil_divide
from matloom.gpu.architectures import Architecture, Tile
from matloom.gpu.devices import Device
from matloom.gpu.kernels.common import finish_kernel
from matloom.gpu.rules import Layout, UnsupportedError, dtype_name

# Plans hold no tensors, so this many take a few megabytes at most.
PLANS_KEPT = 1024

# Kernels count rows, columns and depth in 32 bits, a tile past the end included. Offsets have 64.
LARGEST_DIMENSION = 2**31 - 2**16

# Left to itself, the compiler might fuse a multiplication and an addition in one kernel and not in another.
UNFUSED: dict[str, Any] = {"enable_fp_fusion": False}

_recording: ContextVar[list[tuple[Launch, tuple[Any, ...]]] | None] = ContextVar("recording", default=None)


def check_dimensions(*sizes: int) -> None:
    if max(sizes) > LARGEST_DIMENSION:
        raise UnsupportedError(f"the GPU kernels take dimensions up to {LARGEST_DIMENSION}, not {max(sizes)}")


def contiguous_layout(shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
    """The layout of a new tensor."""
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype, True)


def merge_axes(sizes: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """The fewest axes, each as (size, a stride per tensor), that walk the tensors in the same order."""
    merged: list[tuple[int, ...]] = []
    for size, *steps in zip(sizes, *strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1:] == tuple(size * step for step in steps):
            size *= merged.pop()[0]
        merged.append((size, *steps))
    return merged


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], axes: int) -> list[int]:
    """Strides over `axes` axes, 0 along those that are missing or of size 1."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (axes - len(own)) + own


def triton_dtype(dtype: torch.dtype) -> Any:
    names = {"float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
    return getattr(triton.language, names.get(dtype_name(dtype), dtype_name(dtype)))


class Launch:
    """A kernel with everything but its tensors, which must have the same `Layout` on every call."""

    def __init__(
        self,
        kernel: Any,
        architecture: Architecture,
        grid: tuple[int, int],
        numbers: tuple[int | float, ...],
        constants: dict[str, Any],
        tile: Tile | None = None,
        **options: Any,
    ) -> None:
        self.kernel = kernel
        self.architecture = architecture
        self.grid = (*grid, 1)
        self.numbers = numbers
        self.constants = constants
        self.options = options | ({"num_warps": tile.warps, "num_stages": tile.stages} if tile else {})
        self._trailing: tuple[Any, ...] = ()
        self._compiled: Callable[..., None] | None = None

    def variant(self) -> tuple[Any, ...]:
        """Launches that agree in this, and in their tensors' dtypes and alignment, run the same code."""
        names = self.kernel.arg_names[-len(self.numbers) - len(self.constants) :]
        fixed = getattr(self.kernel, "do_not_specialize", ())
        classes = [
            (name not in fixed and (number == 1, number % 16 == 0), number >= 2**31)
            for name, number in zip(names, self.numbers, strict=False)
            if isinstance(number, int)
        ]
        return (self.kernel.fn.__name__, *classes, *map(str, self.constants.values()))

    def __call__(self, *tensors: Any) -> None:
        if self._compiled is not None:
            self._compiled(*tensors, *self._trailing)
        elif (recorded := _recording.get()) is not None:
            recorded.append((self, tensors))
        else:
            compiled = self._through_triton(tensors)
            # Triton's search for the right variant takes longer than many kernels. On AMD the variant also
            # depends on the size of the memory behind a view, which a layout does not tell.
            if compiled is not None and self.architecture.backend == "cuda":
                names = self.kernel.arg_names[-len(self.constants) :]
                self._trailing = (*self.numbers, *(self.constants[name] for name in names))
                self._compiled = compiled[self.grid]

    def _through_triton(self, tensors: tuple[Any, ...]) -> Any:
        while True:
            try:
                return self.kernel[self.grid](*tensors, *self.numbers, **self.constants, **self.options)
            except OutOfResources:
                # A device or compiler that the tables do not know may need a shorter pipeline.
                if self.options.get("num_stages", 1) == 1:
                    raise
                self.options["num_stages"] -= 1
                if "STAGES" in self.constants:
                    self.constants["STAGES"] = self.options["num_stages"]


def finishing_launch(
    architecture: Architecture, size: int, columns: int, segments: int, activation: str | None
) -> Launch:
    """The launch that adds up the segments of a product of `size` elements, and applies its epilogue."""
    block = 256
    constants = {"ACTIVATION": activation, "BLOCK": block}
    grid = (ceil_divide(size, block), 1)
    return Launch(finish_kernel, architecture, grid, (size, columns, segments), constants, **UNFUSED)


class Plan(ABC):
    """How one operation runs on tensors of given layouts. Calling it with such tensors returns the result."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.device = device
        self.shape = shape
        self.dtype = dtype
        self.launches: list[Launch] = []
        self.sizes: tuple[int, ...] = ()  # those that decide how long it takes
        self.summary = "nothing to compute"
        self.choices: dict[str, Any] = {}  # what dispatch has decided about it, by operation

    def __call__(self, first: torch.Tensor, *others: Any) -> torch.Tensor:
        out = first.new_empty(self.shape, dtype=self.dtype)
        if not self.launches:
            return out
        # Triton launches on the current device, whichever the tensors lie on.
        if first.is_cuda and first.get_device() != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                self._run(out, first, *others)
        else:
            self._run(out, first, *others)
        return out

    @abstractmethod
    def _run(self, out: torch.Tensor, *operands: Any) -> None: ...


@contextmanager
def recording() -> Iterator[list[tuple[Launch, tuple[Any, ...]]]]:
    """Collect launches and their tensors instead of running them."""
    recorded: list[tuple[Launch, tuple[Any, ...]]] = []
    token = _recording.set(recorded)
    try:
        yield recorded
    finally:
        _recording.reset(token)
