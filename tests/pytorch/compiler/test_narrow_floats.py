"""The ways that only 16-bit graphs take, against float64 and against eager."""

import copy

import pytest
from support.compiling import compiled, torch, traced
from support.targets import using_target
from torch import nn
from torch.nn import functional

from matloom.cpu.conv.winograd import Winograd
from matloom.torch.compiler import segment


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def test_gelu_is_rounded_as_the_exact_one_for_nearly_every_bfloat16():
    x = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    (ours,) = traced(lambda x: [functional.gelu(x)], x)([x])
    exact = x.double() * torch.erfc(x.double() * -(0.5**0.5)) / 2
    torch.testing.assert_close(ours.double(), exact, rtol=2**-8 + 1e-5, atol=1e-15, equal_nan=True)
    usual = (x.abs() > 1e-3) & (x > -5)
    assert (ours != exact.bfloat16())[usual].sum() <= 5


@pytest.mark.parametrize("target", ["avx2", "avx512_bf16", "neon_bf16"])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked"])
def test_attention_errs_as_little_as_eagers(target, kind):
    for queries, keys, width in [(40, 1, 16), (70, 70, 32), (29, 333, 24), (131, 515, 65)]:
        q, k, v = (torch.randn(2, 3, count, width).bfloat16() for count in (queries, keys, keys))
        masks = [(torch.rand(2, 1, queries, keys) < 0.7).index_fill(-1, torch.tensor(0), True)]

        def attend(*operands):
            return [functional.scaled_dot_product_attention(*operands, is_causal=kind == "causal")]

        masks = masks if kind == "masked" else []
        with using_target(target):
            (ours,) = traced(attend, q, k, v, *masks)([q, k, v, *masks])
        (exact,), (eager,) = attend(q.double(), k.double(), v.double(), *masks), attend(q, k, v, *masks)
        # Both round the same probabilities, though from other maxima, so either may be a little luckier.
        assert error(ours, exact) <= 1.03 * error(eager, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_winograds_method_rounds_only_its_result(monkeypatch, dtype):
    taken, stages = [], Winograd.stages
    monkeypatch.setattr(Winograd, "stages", lambda *arguments: taken.append(1) or stages(*arguments))
    layer, x = nn.Conv2d(64, 64, 3, padding=1).to(dtype), torch.randn(4, 64, 40, 40).to(dtype)
    exact = copy.deepcopy(layer).double()(x.double())
    assert error(compiled(layer)(x), exact) <= 1.001 * error(exact.to(dtype), exact)
    assert taken


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 40, 1), nn.BatchNorm2d(40)) for _ in range(2)
        )
        for _, norm in self.branches:
            for numbers in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                numbers.uniform_(0.5, 2)

    def forward(self, x):
        return (self.branches[0](x) + self.branches[1](x)).relu()


def test_both_norms_of_a_residual_block_join_one_epilogue(monkeypatch):
    model = TwoBranches().eval().to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(2, 8, 9, 7).to(torch.bfloat16, memory_format=torch.channels_last)
    stages, start = [], segment.native_entry()
    monkeypatch.setattr(
        segment, "native_entry", lambda: lambda job, *rest: (stages.append(job[0]), start(job, *rest))
    )
    exact = copy.deepcopy(model).double()(x.double())
    assert error(compiled(model)(x), exact) <= error(model(x), exact)
    assert stages == [6]  # Each branch's scales, shifts and product.
