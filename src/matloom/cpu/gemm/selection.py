"""Choosing how to multiply strided matrices: of the paths that apply, the one with the fewest cycles."""

from collections.abc import Iterator

from matloom.cpu.gemm import blocked, direct
from matloom.cpu.gemm.costs import with_output
from matloom.cpu.gemm.kernels.arithmetic import LOGIC, PAIRS, densest
from matloom.cpu.gemm.problem import GemmProblem
from matloom.cpu.gemm.schedule import Path
from matloom.cpu.targets import Target

_WIDE = 64
_SHALLOW = 32  # Up to this depth, taking a bias off can cost more than the products do.


def _ways(target: Target, problem: GemmProblem) -> Iterator[Path | None]:
    left, right = problem.left, problem.right
    arithmetic = densest(target, left.dtype, right.dtype, problem.compute_dtype)
    yield blocked.blocked(target, problem, arithmetic)
    if arithmetic.biased and problem.depth <= _SHALLOW:
        yield blocked.blocked(target, problem, PAIRS)
    # Sums of two operands fit 16 bits, or only that many of their bits count.
    sums_fit = problem.compute_dtype.size <= 2 or left.dtype.size == right.dtype.size == 1
    if target.has_one_multiplier and arithmetic == PAIRS and sums_fit and problem.rows >= direct.FEW_ROWS:
        yield blocked.winograd_inner(target, problem)
    if (right.column == right.dtype.size or problem.columns == 1) and arithmetic != LOGIC:
        if problem.depth == 1:
            yield direct.outer(target, problem)
        else:
            yield direct.small(target, problem) or direct.gemv_axpy(target, problem)
    if right.row == right.dtype.size and min(problem.rows, problem.columns) <= 2 * direct.FEW_ROWS:
        yield direct.gemv_dot(target, problem, arithmetic)


def candidates(target: Target, problem: GemmProblem) -> list[Path]:
    paths = filter(None, _ways(target, problem))
    return [with_output(blocked.with_left(path, target, problem), target, problem) for path in paths]


def choose(target: Target, problem: GemmProblem) -> tuple[GemmProblem, Path]:
    """The cheapest path, for the GEMM or for its transpose."""
    ways = [problem, problem.transposed]
    # Long adjacent rows of `out` settle it, which halves the time that choosing takes.
    wide = [each for each in ways if each.columns >= _WIDE and each.out.column == each.out.dtype.size]
    options = [(each, path) for each in wide[:1] or ways for path in candidates(target, each)]
    return min(options, key=lambda option: sum(option[1].cycles))


def for_any_size(target: Target, problem: GemmProblem) -> Path:
    """A path whose kernels follow from the formats and from which strides are adjacent, but from no size."""
    arithmetic = densest(target, problem.left.dtype, problem.right.dtype, problem.compute_dtype)
    path = blocked.blocked(
        target, problem._replace(rows=max(problem.rows, target.shapes.gemm.rows)), arithmetic
    )
    return with_output(blocked.with_packed_left(path, target, problem), target, problem)
