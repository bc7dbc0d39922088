"""What suites on a GPU share: operands there, checks, timing by events, and the device's limits."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from matloom.bench.cases import Case, Contest
from matloom.bench.checks import Check, WrongResult
from matloom.bench.results import Roof
from matloom.bench.timing import fastest_call
from matloom.gpu import trials
from matloom.gpu.devices import current_device

OURS, DISPATCH = "matloom.gpu", "matloom's choice"

_PROBE_SECONDS = 0.05

gpu_case = functools.partial(Case, threads=1, device="cuda")
gpu_contest = functools.partial(Contest, stopwatch=trials.seconds_on_stream)


def vendor_library() -> str:
    return "rocBLAS" if torch.version.hip else "cuBLAS"


def random_tensor(shape: Sequence[int], dtype: str, seed: int, scale: float = 1.0) -> torch.Tensor:
    place = current_device().place
    generator = torch.Generator(place).manual_seed(seed)
    if dtype == "int8":
        return torch.randint(-128, 128, tuple(shape), dtype=torch.int8, device=place, generator=generator)
    return torch.randn(tuple(shape), device=place, generator=generator).mul_(scale).to(getattr(torch, dtype))


def copies_to_rotate(nbytes: int) -> int:
    """How many copies of some weights outgrow the L2 cache."""
    return min(max(1, math.ceil(4 * current_device().cache_bytes / nbytes)), 256)


@contextlib.contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    """`tf32` or `ieee`, for torch's products and for ours."""
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = precision
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def against(expected: torch.Tensor, tolerance: float) -> Check:
    """A check of every element, made on the device."""

    def check(result: torch.Tensor) -> float:
        if fault := trials.find_fault(result.to(expected.dtype), expected, tolerance):
            raise WrongResult(fault)
        return float((result.to(expected.dtype) - expected).norm() / expected.norm().clamp(min=1e-30))

    return check


def against_product(a: torch.Tensor, b: torch.Tensor, tolerance: float) -> Check:
    """Freivalds's check of `a @ b`: random mixtures of its rows, in float64. Every element counts."""
    mixer = random_tensor((8, a.shape[-2]), "float64", seed=0).sign()
    mixed = mixer @ a.double()
    check = against(torch.cat([mixed @ block.double() for block in b.split(4096, dim=-1)], dim=-1), tolerance)
    return lambda result: check(mixer @ result.double())


def vendor_product(a: torch.Tensor, b: torch.Tensor, *, fast_sums: bool = False) -> Callable[..., Any] | None:
    """torch's fastest call for such operands, where it has one. Floats of 8 bits give float32, as ours do."""
    if a.dtype.itemsize > 1:
        return torch.matmul
    if a.ndim != 2 or b.ndim != 2:
        return None
    if a.dtype == torch.int8:
        return torch._int_mm
    one = torch.ones((), device=a.device)
    return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=fast_sums)


def measure_limits(threads: int) -> Roof:
    """The vendor's library on large matrices of zeros, which draw the least power; and a large copy."""
    device = current_device()
    side = min(8192, 64 * device.processors // 256 * 256)

    def seconds(call: Callable[[], Any]) -> float:
        call()
        return fastest_call(call, _PROBE_SECONDS, trials.seconds_on_stream)

    peaks = {}
    for name in ("float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "int8"):
        dtype = torch.float32 if name == "tf32" else getattr(torch, name)
        a = torch.zeros(side, side, device=device.place).to(dtype)
        multiply = vendor_product(a, a.T, fast_sums=True)
        assert multiply is not None
        # A device may lack a format, and then it has no peak for it.
        with (
            contextlib.suppress(RuntimeError, ValueError),
            float32_precision("tf32" if name == "tf32" else "ieee"),
        ):
            peaks[name] = 2 * side**3 / seconds(functools.partial(multiply, a, a.T))
    source = torch.zeros(max(4 * device.cache_bytes, 2**20), device=device.place)
    bandwidth = 2 * source.nbytes / seconds(functools.partial(torch.empty_like(source).copy_, source))
    return Roof(threads=threads, peaks=peaks, bandwidth=bandwidth, device="cuda")
