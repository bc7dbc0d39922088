"""One kernel launch, worked out ahead of the call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import triton
from triton.runtime.errors import OutOfResources

from matloom.gpu.architectures import Architecture, Tile

_recording: ContextVar[list[tuple[TritonLaunch, tuple[Any, ...]]] | None] = ContextVar(
    "recording", default=None
)


@contextmanager
def recording() -> Iterator[list[tuple[TritonLaunch, tuple[Any, ...]]]]:
    """Collect launches and their tensors instead of running them."""
    recorded: list[tuple[TritonLaunch, tuple[Any, ...]]] = []
    token = _recording.set(recorded)
    try:
        yield recorded
    finally:
        _recording.reset(token)


class TritonLaunch:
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
        self.constants = constants | {"DEPENDENT": architecture.has_dependent_launch}
        self.options = options | ({"num_warps": tile.warps, "num_stages": tile.stages} if tile else {})
        if architecture.has_dependent_launch:
            self.options["launch_pdl"] = True
        self._start: Callable[..., None] | None = None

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
        if self._start is not None:
            self._start(self._stream(), *self._leading, *tensors, *self._trailing)
        elif (recorded := _recording.get()) is not None:
            recorded.append((self, tensors))
        else:
            compiled = self._through_triton(tensors)
            # Triton's search for the right variant takes longer than many kernels. On AMD the variant also
            # depends on the size of the memory behind a view, which a layout does not tell.
            if compiled is not None and self.architecture.backend == "cuda":
                self._bind(compiled)

    def _bind(self, compiled: Any) -> None:
        driver = triton.runtime.driver.active
        names = self.kernel.arg_names[-len(self.constants) :]
        self._stream = partial(driver.get_current_stream, driver.get_current_device())
        self._leading = (compiled.function, compiled.packed_metadata, None, None, None)  # no profiler's hooks
        self._trailing = (*self.numbers, *(self.constants[name] for name in names))
        self._start = partial(compiled.run, *self.grid)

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
