"""The dense product: one kernel for any strides, and one that streams large matrices with the copy engine."""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import (
    await_previous_kernel,
    epilogue,
    grouped_position,
    multiply_add,
    read_float8,
    wait_for_dot,
    widen,
)


@triton.jit(do_not_specialize=["inner_stack"])
def matmul_kernel(
    out, a, b, bias,
    rows, columns, depth, segment_depth, inner_stack,
    a_outer_step, a_inner_step, a_row_step, a_step, b_outer_step, b_inner_step, b_step, b_column_step,
    A_BYTES: tl.constexpr, B_BYTES: tl.constexpr, DTYPE: tl.constexpr, MODE: tl.constexpr,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    WAITS: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """`out` is contiguous (segments, outer stack, inner stack, rows, columns); the grid is (tiles, segments).

    A_BYTES and B_BYTES name the float8 format of an operand that comes as plain bytes.
    WAITS is for an `a` that is widened in registers.
    """
    tiles_down, tiles_across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    tiles = tiles_down * tiles_across
    matrix = tl.program_id(0) // tiles
    outer, inner = (matrix // inner_stack).to(tl.int64), (matrix % inner_stack).to(tl.int64)
    down, across = grouped_position(tl.program_id(0) % tiles, tiles_down, tiles_across)
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = across.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = tl.arange(0, STEP)
    start = tl.program_id(1).to(tl.int64) * segment_depth
    length = tl.minimum(depth - start, segment_depth).to(tl.int32)

    a += outer * a_outer_step + inner * a_inner_step + row * a_row_step + (start + k[None, :]) * a_step
    b += outer * b_outer_step + inner * b_inner_step + column * b_column_step + (start + k[:, None]) * b_step
    sums = tl.zeros((ROWS, COLUMNS), tl.int32 if tl.int8 == DTYPE else tl.float32)
    await_previous_kernel(DEPENDENT)
    for step in range(tl.cdiv(length, STEP)):
        within = k < length - step * STEP
        left = tl.load(a, mask=(row < rows) & within[None, :], other=0.0)
        right = tl.load(b, mask=(column < columns) & within[:, None], other=0.0)
        left, right = widen(read_float8(left, A_BYTES), DTYPE), widen(read_float8(right, B_BYTES), DTYPE)
        sums = multiply_add(left, right, sums, MODE)
        if WAITS:
            sums = wait_for_dot(sums)
        a += STEP * tl.cast(a_step, tl.int64)
        b += STEP * tl.cast(b_step, tl.int64)

    result = epilogue(sums, column, columns, None, bias, ACTIVATION, out.dtype.element_ty)
    place = tl.program_id(1).to(tl.int64) * (tl.num_programs(0) // tiles) + matrix
    tl.store(out + (place * rows + row) * columns + column, result, mask=(row < rows) & (column < columns))


@triton.jit
def _streamed_sums(
    a, b, top, left, depth,
    A_TURNED: tl.constexpr, B_TURNED: tl.constexpr, MODE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    if MODE == "flushed":
        # Half the rows at a time, so that a step's own sums fit in the registers beside the running ones.
        upper = tl.zeros((ROWS // 2, COLUMNS), tl.float32)
        lower = tl.zeros((ROWS // 2, COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, STEP)):
            b_tile = widen(b.load([left, step * STEP]).T, b.dtype)
            upper_tile, lower_tile = a.load([top, step * STEP]), a.load([top + ROWS // 2, step * STEP])
            upper = multiply_add(widen(upper_tile, a.dtype), b_tile, upper, MODE)
            lower = multiply_add(widen(lower_tile, a.dtype), b_tile, lower, MODE)
        sums = tl.join(upper, lower).permute(2, 0, 1).reshape(ROWS, COLUMNS)
    else:
        sums = tl.zeros((ROWS, COLUMNS), tl.int32 if a.dtype == tl.int8 else tl.float32)
        for step in range(tl.cdiv(depth, STEP)):
            k = step * STEP
            a_tile = a.load([k, top]).T if A_TURNED else a.load([top, k])
            b_tile = b.load([left, k]).T if B_TURNED else b.load([k, left])
            sums = multiply_add(widen(a_tile, a.dtype), widen(b_tile, b.dtype), sums, MODE)
    return sums


@triton.jit
def _store_block(out, sums, top, left, rows, columns, bias, ACTIVATION: tl.constexpr, COPIED: tl.constexpr):
    column = left + tl.arange(0, sums.shape[1])[None, :]
    if COPIED:
        out.store([top, left], epilogue(sums, column, columns, None, bias, ACTIVATION, out.dtype))
    else:
        row = top + tl.arange(0, sums.shape[0])[:, None]
        result = epilogue(sums, column, columns, None, bias, ACTIVATION, out.dtype.element_ty)
        tl.store(out + row.to(tl.int64) * columns + column, result, mask=(row < rows) & (column < columns))


@triton.jit
def _store_halves(out, sums, top, left, rows, columns, bias, ACTIVATION: tl.constexpr, COPIED: tl.constexpr):
    """Half a tile at a time, which frees the shared memory for one more stage of loads."""
    HALF: tl.constexpr = sums.shape[1] // 2
    first, second = tl.split(sums.reshape(sums.shape[0], 2, HALF).permute(0, 2, 1))
    _store_block(out, first, top, left, rows, columns, bias, ACTIVATION, COPIED)
    _store_block(out, second, top, left + HALF, rows, columns, bias, ACTIVATION, COPIED)


@triton.jit(do_not_specialize=["rows", "depth"])
def streamed_matmul_kernel(
    out, a, b, bias, rows, columns, depth,
    A_TURNED: tl.constexpr, B_TURNED: tl.constexpr, MODE: tl.constexpr, ACTIVATION: tl.constexpr,
    COPIED: tl.constexpr, PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """`a` and `b` are tensor descriptors, of the transposed operand if TURNED; so is `out` if COPIED.

    The copy engine fills with zeros what lies outside a matrix, so there are no masks. With PROGRAMS, that
    many programs take all the tiles in turn, and one tile's loads overlap the previous one's stores.
    """
    tiles_down, tiles_across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    await_previous_kernel(DEPENDENT)
    if PROGRAMS is None:
        down, across = grouped_position(tl.program_id(0), tiles_down, tiles_across)
        top, left = down * ROWS, across * COLUMNS
        sums = _streamed_sums(a, b, top, left, depth, A_TURNED, B_TURNED, MODE, ROWS, COLUMNS, STEP)
        _store_halves(out, sums, top, left, rows, columns, bias, ACTIVATION, COPIED)
    else:
        # The stores count tiles for themselves: a value shared with the loads would stall the pipeline.
        stored = tl.program_id(0) - PROGRAMS
        for tile in tl.range(tl.program_id(0), tiles_down * tiles_across, PROGRAMS, flatten=True):
            down, across = grouped_position(tile, tiles_down, tiles_across)
            top, left = down * ROWS, across * COLUMNS
            sums = _streamed_sums(a, b, top, left, depth, A_TURNED, B_TURNED, MODE, ROWS, COLUMNS, STEP)
            stored += PROGRAMS
            down, across = grouped_position(stored, tiles_down, tiles_across)
            _store_halves(out, sums, down * ROWS, across * COLUMNS, rows, columns, bias, ACTIVATION, COPIED)


@triton.jit
def copy_kernel(
    out, source, rows, columns, out_row_step, row_step, column_step,
    BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Copy a strided matrix into rows that start `out_row_step` apart, filling each up with zeros."""
    tiles_across = tl.cdiv(columns, BLOCK)
    row = (tl.program_id(0) // tiles_across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = (tl.program_id(0) % tiles_across).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    within = (row < rows) & (column < columns)
    await_previous_kernel(DEPENDENT)
    values = tl.load(source + row * row_step + column * column_step, mask=within, other=0.0)
    tl.store(out + row * out_row_step + column, values, mask=(row < rows) & (column < out_row_step))
