"""Comparing tensors, and seeing whose products a piece of code runs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

torch = pytest.importorskip("torch")

# One rounding of the result, and a margin for float32 sums.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 6e-4, torch.bfloat16: 4e-3}
TORCH_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_transformer_encoder_layer_fwd"}


def random(*shape: int, dtype: Any = torch.float32, grad: bool = False) -> Any:
    if not dtype.is_floating_point:
        return torch.randint(-100, 100, shape).to(dtype)
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def assert_near(actual: Any, expected: Any, tolerance: float | None = None) -> None:
    """Every element is within `tolerance` of the largest expected one. A NaN fails."""
    assert actual.shape == expected.shape
    if actual.numel():
        bound = (tolerance or TOLERANCES[actual.dtype]) * expected.detach().double().abs().max()
        error = (actual.detach().double() - expected.detach().double()).abs().max()
        assert error <= bound, f"off by {error:.3g}, and {bound:.3g} is allowed"


@contextmanager
def products() -> Iterator[Counter[str]]:
    """Once the block ends: how many products were `matloom`'s operators, and how many `torch`'s."""
    counts = Counter[str]()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    for event in profile.function_events:
        library, _, name = event.name.partition("::")
        if library == "matloom":
            counts["matloom"] += 1
        elif library == "aten" and name in TORCH_PRODUCTS:
            counts["torch"] += 1


@contextmanager
def using_torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
