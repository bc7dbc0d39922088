"""What the kernels share: widening, the product of two tiles, block order and the epilogue."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

# Triton's interpreter computes wrongly in bfloat16 and in float8's subnormals, so there they are widened.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Rows of tiles that are walked together, so that a wave of programs shares its operands in the L2 cache.
GROUP_ROWS = tl.constexpr(8)


@triton.jit
def widen(values, DTYPE: tl.constexpr):
    """`values` in a type that holds them exactly."""
    if INTERPRETED and values.dtype == tl.bfloat16:
        values = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if INTERPRETED and values.dtype.is_fp8():
        FORMAT: tl.constexpr = "float8_e5m2" if values.dtype.is_fp8e5() else "float8_e4m3fn"
        return read_float8(values.to(tl.uint8, bitcast=True), FORMAT)
    elif INTERPRETED and tl.bfloat16 == DTYPE:
        return values.to(tl.float32)
    else:
        return values.to(DTYPE)


@triton.jit
def narrow(values, DTYPE: tl.constexpr):
    """`values` rounded to nearest, ties to even; integers wrap."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = values.to(tl.int32, bitcast=True)
        rounded = tl.where(values != values, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def e4m3_over_256(codes):
    """A 256th of the numbers that finite e4m3fn bytes stand for: their bits, moved into a float16."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def read_float8(codes, FORMAT: tl.constexpr):
    """Bytes of float8 as float16, with no instruction for it. With no FORMAT, `codes` as they are."""
    if FORMAT == "float8_e4m3fn":
        return tl.where((codes & 0x7F) == 0x7F, float("nan"), e4m3_over_256(codes) * 256.0).to(tl.float16)
    elif FORMAT == "float8_e5m2":
        return (codes.to(tl.int16) << 8).to(tl.float16, bitcast=True)
    else:
        return codes


@triton.jit
def fma_in_order(part, factor, sums):
    """part · factor + sums on NVIDIA, here and now. LLVM would put it off, and spill the parts that wait."""
    if INTERPRETED:
        return tl.fma(part, factor, sums)
    else:
        code: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [part, factor, sums], tl.float32, False, 1)


@triton.jit
def multiply_add(left, right, sums, MODE: tl.constexpr):
    """sums + left @ right, in 32 bits. MODE is `ieee`, `tf32`, or an architecture's way with float8."""
    if MODE == "flushed":
        return fma_in_order(tl.dot(left, right), tl.full((1, 1), 1.0, tl.float32), sums)
    elif MODE == "tf32":
        return tl.dot(left, right, sums, input_precision="tf32")
    else:
        return tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)


@triton.jit
def wait_for_dot(sums):
    """`sums`, once the tensor cores have finished them. It costs no instruction, and is for NVIDIA alone.

    Hopper reads a left operand from registers while later instructions run, and ptxas may give those
    registers to the next step's operand too early (triton-lang/triton#9433). A use of the sums forces a wait.
    """
    if INTERPRETED:
        return sums
    else:
        return tl.inline_asm_elementwise("", "=r,0", [sums], sums.dtype, is_pure=False, pack=1)


@triton.jit
def await_previous_kernel(DEPENDENT: tl.constexpr):
    """A DEPENDENT launch starts while the kernel before it still runs, and touches no memory before this."""
    if DEPENDENT and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def grouped_position(tile, tiles_down, tiles_across):
    """The row and column of the `tile`th tile, going down GROUP_ROWS rows before moving across."""
    per_group = GROUP_ROWS * tiles_across
    first = tile // per_group * GROUP_ROWS
    height = tl.minimum(tiles_down - first, GROUP_ROWS)
    return first + tile % per_group % height, tile % per_group // height


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _tanh(x):
    # Near zero the exponential form cancels, and the series is exact to float32.
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 2.0 * _sigmoid(2.0 * x) - 1.0)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "silu":
        x = x * _sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = _sigmoid(x)
    elif ACTIVATION == "tanh":
        x = _tanh(x)
    return x


@triton.jit
def epilogue(sums, column, columns, scales, bias, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr):
    """activation(sums · scales + bias), rounded once. `column` broadcasts against `sums`."""
    if scales is not None:
        sums = sums * tl.load(scales + column, mask=column < columns, other=0.0)
    if bias is not None:
        sums = sums + widen(tl.load(bias + column, mask=column < columns, other=0.0), tl.float32)
    return narrow(activate(sums, ACTIVATION), DTYPE)


@triton.jit(do_not_specialize=["size", "splits"])
def finish_kernel(
    out, partial, scales, bias, size, columns, splits,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Add up the partial sums (splits, size) of a product that was split along its depth, in order."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), partial.dtype.element_ty)
    source = partial + index
    await_previous_kernel(DEPENDENT)
    for first in range(0, splits, 8):
        for split in tl.static_range(8):  # so that their loads are in flight together
            sums += tl.load(source, mask=(index < size) & (first + split < splits), other=0)
            source += size
    result = epilogue(sums, index % columns, columns, scales, bias, ACTIVATION, out.dtype.element_ty)
    tl.store(out + index, result, mask=index < size)
