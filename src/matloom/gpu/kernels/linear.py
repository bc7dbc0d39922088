"""activation(x @ W.T + bias) on packed weights.

The kernel computes the transposed product, W @ x.T. Tensor cores take their left operand from registers,
where the weights are unpacked, and accept as few as 8 columns on the right, where the batch is.

A row's sums are the same in any batch: the depth is cut into segments that depend on the weights alone,
each is summed from zero, and their sums are added in order, here or by `finish_kernel`.
"""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import (
    await_previous_kernel,
    epilogue,
    fma_in_order,
    grouped_position,
    multiply_add,
    wait_for_dot,
    widen,
)
from matloom.gpu.kernels.unpack import (
    float_values,
    from_register_order,
    group_scales,
    int4_levels,
    int4_offsets,
    int8_levels,
    level_unit,
    quarters,
    to_register_order,
)


@triton.jit
def _top_bits(x):
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _multiply(weights, x, sums, DTYPE: tl.constexpr):
    """sums + weights @ x. A float32 `x` meets bfloat16 weights as three pieces that add up to it."""
    if x.dtype == tl.float32 and tl.bfloat16 == DTYPE:
        high = tl.where(x == x, _top_bits(x), x)
        rest = tl.where(high == x, 0.0, x - high)
        middle = _top_bits(rest)
        # Tensor cores cut sums off rather than round them, so the pieces are summed apart from `sums`.
        part = multiply_add(weights, widen(rest - middle, DTYPE), tl.zeros_like(sums), "ieee")
        part = multiply_add(weights, widen(middle, DTYPE), part, "ieee")
        return tl.fma(multiply_add(weights, widen(high, DTYPE), part, "ieee"), 1.0, sums)
    else:
        return multiply_add(weights, widen(x, DTYPE), sums, "ieee")


@triton.jit
def _load(pointers, index, count, RAGGED: tl.constexpr):
    return tl.load(pointers, mask=index < count, other=0) if RAGGED else tl.load(pointers)


@triton.jit(do_not_specialize=["rows", "codes_per_row", "groups", "segment_steps"])
def linear_kernel(
    out, x, codes, scales, row_scales, bias,
    rows, columns, depth, codes_per_row, groups, segment_steps, x_row_step, x_step,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, PAIRED: tl.constexpr,
    SPLIT: tl.constexpr, SEGMENTED: tl.constexpr, RAGGED: tl.constexpr, DEPENDENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    STEP_CODES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With SPLIT, a program sums one segment and `out` is (segments, rows, columns) of partial sums."""
    down, across = grouped_position(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    first, stop = 0, tl.cdiv(depth, STEP)
    if SPLIT:
        first = tl.program_id(1) * segment_steps
        stop = tl.minimum(stop, first + segment_steps)
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    # Rows and columns past the end read the last ones again, which spares the loop a mask.
    first_panel, last_panel = across * (COLUMNS // 16), (columns - 1) // 16
    LANES: tl.constexpr = 4 if FORMAT == "float8_e4m3fn" else 16
    if FORMAT == "float8_e4m3fn":
        codes = codes.to(tl.pointer_type(tl.int32))
    lane = tl.arange(0, COLUMNS // 16 * LANES)[:, None]
    code = tl.arange(0, STEP_CODES)[None, :]
    panel = tl.minimum(first_panel + lane // LANES, last_panel).to(tl.int64)
    codes += (panel * codes_per_row + first * STEP_CODES + code) * LANES + lane % LANES
    x_step = tl.cast(x_step, tl.int64)
    k = tl.arange(0, STEP if scales is None else 32)[:, None]
    x += tl.minimum(row, rows - 1) * x_row_step + (first * STEP + k) * x_step
    if scales is not None:
        pair, group = tl.arange(0, COLUMNS // 2)[:, None], tl.arange(0, 4)[None, :]
        pair_panel = tl.minimum(first_panel + pair // 8, last_panel).to(tl.int64)
        scales = scales.to(tl.pointer_type(tl.int32))
        scales += (pair_panel * groups + first * 4 + group) * 8 + pair % 8

    await_previous_kernel(DEPENDENT)
    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    segment_end = segment_steps
    for step in tl.range(first, stop, num_stages=STAGES):
        words = _load(codes, code, codes_per_row - step * STEP_CODES, RAGGED)
        codes += STEP_CODES * LANES
        if scales is not None:
            scale_words = _load(scales, group, groups - step * 4, RAGGED)
            scales += 4 * 8
            group_codes = quarters(to_register_order(words))
            factors = quarters(group_scales(scale_words, FORMAT))
            if FORMAT == "int4":
                offsets = quarters(int4_offsets(scale_words, DTYPE, PAIRED))
            for index in tl.static_range(4):
                inputs = _load(x + index * 32 * x_step, k, depth - step * STEP - index * 32, RAGGED)
                if FORMAT == "int4":
                    levels = int4_levels(group_codes[index], offsets[index], DTYPE, PAIRED)
                else:
                    levels = int8_levels(group_codes[index], DTYPE, PAIRED)
                part = _multiply(levels, inputs, tl.zeros_like(sums), DTYPE)
                sums = (
                    fma_in_order(part, factors[index], sums) if PAIRED else tl.fma(part, factors[index], sums)
                )
        else:
            inputs = _load(x, k, depth - step * STEP, RAGGED)
            sums = _multiply(float_values(words, FORMAT, DTYPE, PAIRED), inputs, sums, DTYPE)
            if PAIRED:
                sums = wait_for_dot(sums)
        x += STEP * x_step
        if SEGMENTED and step + 1 == segment_end:
            total += sums
            sums = tl.zeros_like(sums)
            segment_end += segment_steps
    if SEGMENTED:
        sums += total

    if FORMAT != "float16" and FORMAT != "float32":
        sums = from_register_order(sums)
    column = across * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    # A power of two changes no bit of a sum, whether it comes before the segments are added or after.
    if scales is not None:
        sums *= level_unit(DTYPE, PAIRED)
    elif FORMAT == "float8_e4m3fn":
        sums *= 256.0
    within = (row < rows) & (column < columns)
    if not SPLIT:
        sums = epilogue(sums, column, columns, row_scales, bias, ACTIVATION, out.dtype.element_ty)
    out += row * columns + column
    tl.store(out + tl.program_id(1).to(tl.int64) * rows * columns, sums, mask=within)
