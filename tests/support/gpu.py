"""Operands on the GPU, or on the CPU under Triton's interpreter, and their comparison with float64."""

import math

import pytest

from matloom.gpu.devices import interpreting

torch = pytest.importorskip("torch")

PLACE = "cpu" if interpreting() else "cuda"
needs_gpu = pytest.mark.skipif(interpreting(), reason="needs a real GPU")

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: x.clamp(min=0),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + torch.exp(-x)),
    "tanh": torch.tanh,
}


def random_tensor(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, generator=generator).to(PLACE)
    return torch.randn(shape, generator=generator).to(dtype).to(PLACE)


def fenced(tensor, margin=16):
    """The same values, as a view of a buffer that holds NaN after the end of each axis."""
    filler = 99 if tensor.dtype == torch.int8 else math.nan
    sizes = [*tensor.shape[:-2], *(size + margin for size in tensor.shape[-2:])]
    view = torch.full(sizes, filler, device=PLACE).to(tensor.dtype)[
        tuple(slice(size) for size in tensor.shape)
    ]
    return view.copy_(tensor)


def assert_rounds_to(result, exact, terms, sum_error=2e-6):
    """`result` is `exact` but for one rounding, and `sum_error` of `terms`, the sum of its terms' sizes."""
    assert result.shape == exact.shape
    kind = torch.finfo(result.dtype)
    allowed = kind.eps / 2 * exact.abs().clamp(min=kind.tiny) + sum_error * terms
    misses = (result.double() - exact).abs()
    assert (misses <= allowed).all(), f"off by up to {(misses / allowed).max():.3g} times what is allowed"
