"""The ladder's kernels, to be read from the top: each adds one idea to the one before it.

All compute `rows` rows of C = A·B, for row-major float32 matrices that are `n` wide. C starts as zeros,
and `n` is a power of two, from 32 up. A Python loop unrolls while the kernel is built; `code.loop` runs.
"""

from __future__ import annotations

from typing import NamedTuple

from matloom.jit import F32, Builder, Pointer, Value

TILE_ROWS, TILE_VECTORS = 4, 2
BLOCK_ROWS, BLOCK_DEPTH = 64, 256


class Matrices(NamedTuple):
    a: Pointer
    b: Pointer
    c: Pointer
    scratch: Pointer  # room for BLOCK_DEPTH rows of B


def textbook(code: Builder, matrices: Matrices, rows: Value, n: int, lanes: int) -> None:
    """Each element is a row of A times a column of B. Each step down a column misses the cache."""
    a, b, c, _ = matrices
    with code.loop(rows) as i, code.loop(n) as j:
        total = code.variable(F32, 0)
        with code.loop(n) as k:
            total.value += a[i * n + k] * b[k * n + j]
        c[i * n + j] = total.value


def loop_order(code: Builder, matrices: Matrices, rows: Value, n: int, lanes: int) -> None:
    """With the inner two loops swapped, B and C are read along their rows, as they lie in memory."""
    a, b, c, _ = matrices
    with code.loop(rows) as i, code.loop(n) as k:
        left = a[i * n + k]
        with code.loop(n) as j:
            c[i * n + j] += left * b[k * n + j]


def simd(code: Builder, matrices: Matrices, rows: Value, n: int, lanes: int) -> None:
    """One instruction multiplies and adds a whole vector of neighbouring elements."""
    a, b, c, _ = matrices
    with code.loop(rows) as i, code.loop(n) as k:
        left = a[i * n + k]
        with code.loop(0, n, lanes) as j:
            c[i * n + j] = code.fma(left, b.vector(k * n + j, lanes), c.vector(i * n + j, lanes))


def _add_tile(
    code: Builder, a: Pointer, b: Pointer, b_width: int, c: Pointer, depth: int, n: int, lanes: int
) -> None:
    """Add to a tile of C, whose sums stay in registers: 6 loads feed 8 multiply-adds, where 2 fed 1."""
    places = [(i, j * lanes) for i in range(TILE_ROWS) for j in range(TILE_VECTORS)]
    sums = {(i, j): code.variable(F32.vector(lanes), c.vector(i * n + j, lanes)) for i, j in places}
    with code.loop(depth) as k:
        for (i, j), total in sums.items():
            total.value = code.fma(a[i * n + k], b.vector(k * b_width + j, lanes), total.value)
    for (i, j), total in sums.items():
        c[i * n + j] = total.value


def register_tiles(code: Builder, matrices: Matrices, rows: Value, n: int, lanes: int) -> None:
    """C is computed a tile at a time, so that each value loaded is used several times."""
    a, b, c, _ = matrices
    step = 16  # rows of B at a time: more, a power of two apart, would evict each other from the cache
    with code.loop(0, rows, TILE_ROWS) as i, code.loop(0, n, step) as k:
        with code.loop(0, n, TILE_VECTORS * lanes) as j:
            _add_tile(code, a + (i * n + k), b + (k * n + j), n, c + (i * n + j), step, n, lanes)


def cache_blocks(code: Builder, matrices: Matrices, rows: Value, n: int, lanes: int) -> None:
    """A strip of B is copied into one run of memory, and stays in the nearest cache for a block of rows."""
    a, b, c, strips = matrices
    width, depth = TILE_VECTORS * lanes, min(BLOCK_DEPTH, n)
    with code.loop(0, n, depth) as top:
        with code.loop(depth) as k, code.loop(0, n, width) as j:
            strips[j * depth + k * width] = b.vector((top + k) * n + j, width)
        with code.loop(0, rows, BLOCK_ROWS) as first, code.loop(0, n, width) as j:
            with code.loop(first, code.minimum(first + BLOCK_ROWS, rows), TILE_ROWS) as i:
                _add_tile(
                    code, a + (i * n + top), strips + j * depth, width, c + (i * n + j), depth, n, lanes
                )
