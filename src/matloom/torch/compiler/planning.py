"""Stages for steps whose sizes are known.

Where a size is dynamic, the choice of kernels must not follow from its value, or a new shape would compile one.
"""

from functools import lru_cache
from math import prod

import numpy as np

from matloom.cpu.attention.forward import Forward
from matloom.cpu.attention.plan import Problem
from matloom.cpu.conv import convolution, patches
from matloom.cpu.conv.windows_kernel import Reduction
from matloom.cpu.conv.winograd import Winograd
from matloom.cpu.gemm import matmul, selection
from matloom.cpu.gemm.problem import GemmProblem, Layout, problem_of
from matloom.cpu.gemm.schedule import Schedule
from matloom.cpu.quantized import linear
from matloom.cpu.quantized.codecs import codec_of
from matloom.cpu.runtime.dispatch import current_target
from matloom.cpu.runtime.params import pack_params
from matloom.cpu.runtime.program import Stage
from matloom.cpu.runtime.threads import Workers
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.targets import Target
from matloom.shapes.images import Pair, Sliding

_WINOGRAD_SHARE = 0.68


def product(gemm: GemmProblem, is_dynamic: bool, threads: int) -> list[Stage]:
    if gemm.is_empty or not is_dynamic:
        return matmul.stages(gemm, threads)
    return [Schedule(gemm, selection.for_any_size(current_target(), gemm), threads).stage()]


def batched_product(
    left: Layout, right: Layout, out: Layout, compute_dtype: DType, is_dynamic: bool, threads: int
) -> list[Stage]:
    return product(problem_of(left, right, out, compute_dtype, result=out.dtype), is_dynamic, threads)


@lru_cache(1024)
def _compile_for_any_rows(gemm: GemmProblem, format: str, rounds: bool, target: Target) -> None:
    """`Weights` have kernels for two rows, for a few and for many."""
    for rows in (2, 16, 4096):
        for stage in packed_product(gemm._replace(rows=rows), format, rounds, None, False, 1):
            pack_params(target, stage.kernel.params)


def packed_product(
    gemm: GemmProblem,
    format: str,
    rounds: bool,
    windows: patches.Patches | None,
    is_dynamic: bool,
    threads: int,
) -> list[Stage]:
    if is_dynamic:
        _compile_for_any_rows(gemm._replace(rows=0), format, rounds, current_target())
    problem = linear.LinearProblem(gemm, codec_of(format), rounds)
    return patches.stages(problem, windows, threads) if windows else linear.stages(problem, threads)


def attention(problem: Problem, is_causal: bool, is_dynamic: bool, threads: int) -> list[Stage]:
    """Their operands are q, k, v, the mask and the result."""
    if 0 in problem.out.shape:
        return []
    forward = Forward(problem, Workers(threads), may_decode=not is_dynamic, may_round=True)
    keys = problem.k.shape[-2]
    strides = *problem.k.strides, *problem.v.strides, *(problem.mask.strides if problem.mask else ())
    dynamic = np.array([keys, 0 if is_causal else keys, *strides], np.int64)
    return [stage.bound([dynamic, *range(5)]) for stage in forward.stages(1 << keys.bit_length() >> 1)]


def convolution_in_place(
    x: Layout, w: Layout, out: Layout, bias: Layout | None, sliding: Sliding, groups: int, threads: int
) -> list[Stage]:
    problem = convolution.convolution_of(x, w, out, sliding, groups, bias)
    return convolution.stages(problem, threads, may_transform=False)


def gains_by_winograd(x: Layout, w: Layout, out: Layout, sliding: Sliding) -> bool:
    """Enough to repay transforming the filters at each call, and a pass of its own for what follows."""
    problem = convolution.convolution_of(x, w, out, sliding, groups=1)
    if not Winograd.applies(problem) or sliding.dilation != (1, 1):
        return False
    target, (images, filters, height, width) = current_target(), out.shape
    rows = Layout((images * height * width, prod(w.shape[1:])), (0, x.dtype.size), x.dtype)
    results = Layout((rows.shape[0], filters), (filters * out.dtype.size, out.dtype.size), out.dtype)
    direct = linear.problem_of(rows, w.dtype.name, results, None, None, rounds=False)
    return Winograd(target, problem).cycles < _WINOGRAD_SHARE * linear.schedule(target, direct, 1).cycles


def winograd(
    x: Layout, w: Layout, out: Layout, bias: Layout | None, sliding: Sliding, threads: int
) -> list[Stage]:
    problem = convolution.convolution_of(x, w, out, sliding, 1, bias)
    return Winograd(current_target(), problem).stages(threads)


def pooling(
    x: Layout, out: Layout, size: Pair, sliding: Sliding, reduction: Reduction, threads: int
) -> list[Stage]:
    return convolution.pooling_stages(convolution.pooling_of(x, out, size, sliding), reduction, threads)
