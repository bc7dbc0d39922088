"""activation(x @ W.T + bias) on packed weights.

The kernel computes the transposed product, W @ x.T. Tensor cores take their left operand from registers,
where the weights are unpacked, and accept as few as 8 columns on the right, where the batch is.

A row's sums are the same in any batch: the depth is cut into segments that depend on the weights alone,
each is summed from zero, and their sums are added in order, here or by `finish_kernel`.
"""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import epilogue, grouped_position, multiply_add, widen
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
def _four_groups(
    sums, words, scale_words, x, x_step, wanted, depth_left,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, PAIRED: tl.constexpr,
):  # fmt: skip
    """Add four groups of 32. Integer levels are multiplied exactly, and each sum is scaled in float32."""
    codes = quarters(words)
    scales = quarters(group_scales(scale_words, FORMAT))
    if FORMAT == "int4":
        offsets = quarters(int4_offsets(scale_words, DTYPE, PAIRED))
    k = tl.arange(0, 32)[:, None]
    for group in tl.static_range(4):
        inputs = tl.load(x + group * 32 * x_step, mask=wanted & (k < depth_left - group * 32), other=0.0)
        if FORMAT == "int4":
            levels = int4_levels(codes[group], offsets[group], DTYPE, PAIRED)
        else:
            levels = int8_levels(codes[group], DTYPE, PAIRED)
        sums = tl.fma(_multiply(levels, inputs, tl.zeros_like(sums), DTYPE), scales[group], sums)
    return sums


@triton.jit
def _segment_sums(
    x, codes, scale_pairs, wanted, first, stop, depth, codes_per_row, groups, x_step,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, PAIRED: tl.constexpr, STEP: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The sums over the steps from `first` to `stop`, with the weights' rows in register order."""
    STEP_CODES: tl.constexpr = codes.shape[1]
    start = first.to(tl.int64)
    x += start * STEP * x_step
    codes += start * STEP_CODES * 16
    if scale_pairs is not None:
        scale_pairs += start * 4 * 8
    sums = tl.zeros((codes.shape[0], x.shape[1]), tl.float32)
    for step in tl.range(first, stop, num_stages=STAGES):
        within = tl.arange(0, STEP_CODES)[None, :] < codes_per_row - step * STEP_CODES
        words = tl.load(codes, mask=within, other=0)
        if FORMAT != "float16" and FORMAT != "float32":
            words = to_register_order(words)
        depth_left = depth - step * STEP
        if scale_pairs is not None:
            scale_words = tl.load(scale_pairs, mask=tl.arange(0, 4)[None, :] < groups - step * 4, other=0)
            sums = _four_groups(
                sums, words, scale_words, x, x_step, wanted, depth_left, FORMAT, DTYPE, PAIRED
            )
            scale_pairs += 4 * 8
        else:
            inputs = tl.load(x, mask=wanted & (tl.arange(0, STEP)[:, None] < depth_left), other=0.0)
            sums = _multiply(float_values(words, FORMAT, DTYPE), inputs, sums, DTYPE)
        codes += STEP_CODES * 16
        x += STEP * x_step
    return sums


@triton.jit(do_not_specialize=["rows", "codes_per_row", "groups", "segment_steps"])
def linear_kernel(
    out, x, codes, scales, row_scales, bias,
    rows, columns, depth, codes_per_row, groups, segment_steps, x_row_step, x_step,
    FORMAT: tl.constexpr, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, PAIRED: tl.constexpr,
    SPLIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
    STEP_CODES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With SPLIT, a program sums one segment and `out` is (segments, rows, columns) of partial sums."""
    down, across = grouped_position(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    row = down.to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    lane = tl.arange(0, COLUMNS)[:, None]
    # Columns past the end read the last panel again, which spares the loop a mask.
    first_panel, last_panel = across * (COLUMNS // 16), (columns - 1) // 16
    panel = tl.minimum(first_panel + lane // 16, last_panel).to(tl.int64)
    codes += (panel * codes_per_row + tl.arange(0, STEP_CODES)[None, :]) * 16 + lane % 16
    x_step = tl.cast(x_step, tl.int64)
    x += row * x_row_step + tl.arange(0, STEP if scales is None else 32)[:, None] * x_step
    if scales is not None:
        pair = tl.arange(0, COLUMNS // 2)[:, None]
        pair_panel = tl.minimum(first_panel + pair // 8, last_panel).to(tl.int64)
        scales = scales.to(tl.pointer_type(tl.int32))
        scales += (pair_panel * groups + tl.arange(0, 4)[None, :]) * 8 + pair % 8

    steps = tl.cdiv(depth, STEP)
    if SPLIT:
        first = tl.program_id(1) * segment_steps
        sums = _segment_sums(
            x, codes, scales, row < rows, first, tl.minimum(steps, first + segment_steps),
            depth, codes_per_row, groups, x_step, FORMAT, DTYPE, PAIRED, STEP, STAGES,
        )  # fmt: skip
    else:
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for segment in range(tl.cdiv(steps, segment_steps)):
            first = segment * segment_steps
            sums += _segment_sums(
                x, codes, scales, row < rows, first, tl.minimum(steps, first + segment_steps),
                depth, codes_per_row, groups, x_step, FORMAT, DTYPE, PAIRED, STEP, STAGES,
            )  # fmt: skip

    if FORMAT != "float16" and FORMAT != "float32":
        sums = from_register_order(sums)
    column = across * COLUMNS + lane
    if SPLIT:
        out += tl.program_id(1).to(tl.int64) * rows * columns
    # A power of two changes no bit of a sum, whether it comes before the segments are added or after.
    if scales is not None:
        sums *= level_unit(DTYPE, PAIRED)
    elif FORMAT == "float8_e4m3fn":
        sums *= 256.0
    if not SPLIT:
        sums = epilogue(sums, column, columns, row_scales, bias, ACTIVATION, out.dtype.element_ty)
    tl.store(out + row * columns + column, sums, mask=(row < rows) & (column < columns))
