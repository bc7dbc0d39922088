"""The ways to multiply and add. Operands are cut into words: `run` consecutive numbers along the depth."""

from collections.abc import Callable
from typing import NamedTuple

from matloom.cpu.simd.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, DType
from matloom.cpu.targets import Target
from matloom.jit import Builder, Type, Value

SIGN_BITS = 0x80808080  # Flipping them adds 128 to each int8 of a word.


class Arithmetic(NamedTuple):
    """`multiply_add(code, target, sums, left words, right words)` adds their products to `accumulator_dtype`s.

    If `biased`, packing adds 128 to the right operand's numbers, and the tile takes the excess off.
    """

    name: str
    left: DType
    right: DType
    accumulator_dtype: DType
    multiply_add: Callable[[Builder, Target, Value, Value, Value], Value]
    biased: bool = False

    @property
    def run(self) -> int:
        return self.accumulator_dtype.size // self.left.size

    @property
    def word(self) -> Type:
        return self.accumulator_dtype.storage if self.run == 1 else INT32.storage

    def combine(self, a: Value, b: Value) -> Value:
        """Join two partial totals."""
        return a | b if self.left == BOOL else a + b


def _plain(dtype: DType) -> Arithmetic:
    name = f"{dtype.name} multiply-add"
    return Arithmetic(name, dtype, dtype, dtype, lambda code, _, sums, a, b: code.fma(a, b, sums))


def _primitive(name: str) -> Callable[..., Value]:
    return lambda code, target, *words: getattr(target, name)(code, *words)


PLAIN = {dtype: _plain(dtype) for dtype in (FLOAT32, FLOAT64, INT32, INT64)}
LOGIC = Arithmetic("and-or of bytes", BOOL, BOOL, INT32, lambda code, target, sums, a, b: sums | a & b)
PAIRS = Arithmetic("int16 dot product", INT16, INT16, INT32, _primitive("pair_dot"))
BFLOAT_PAIRS = Arithmetic("bfloat16 dot product", BFLOAT16, BFLOAT16, FLOAT32, _primitive("bfloat_dot"))
_SIGNED_QUADS = Arithmetic("int8 dot product", INT8, INT8, INT32, _primitive("signed_quad_dot"))
_UNSIGNED_LEFT = _SIGNED_QUADS._replace(left=UINT8, multiply_add=_primitive("mixed_quad_dot"))
_UNSIGNED_RIGHT = _SIGNED_QUADS._replace(
    right=UINT8, multiply_add=lambda code, target, sums, a, b: target.mixed_quad_dot(code, sums, b, a)
)
_MIXED_QUADS = {
    ("uint8", "int8"): _UNSIGNED_LEFT,
    ("int8", "uint8"): _UNSIGNED_RIGHT,
    ("int8", "int8"): _UNSIGNED_RIGHT._replace(biased=True),
}
_FITS_BFLOAT16 = {"bfloat16", "float8_e4m3fn", "float8_e5m2"}
_FITS_INT16 = {"bool", "int8", "uint8", "int16"}


def plain(compute_dtype: DType) -> Arithmetic:
    """One number to a word, for a product in this dtype."""
    if compute_dtype.is_float:
        return PLAIN[FLOAT64 if compute_dtype.size == 8 else FLOAT32]
    return PLAIN[INT64 if compute_dtype.size == 8 else INT32]


def densest(target: Target, left: DType, right: DType, compute_dtype: DType) -> Arithmetic:
    """The fastest exact way to multiply these operands after casting them to `compute_dtype`."""
    names = {left.name, right.name}
    if compute_dtype == BOOL:
        return LOGIC
    if compute_dtype.size == 8:
        return plain(compute_dtype)
    if compute_dtype.is_float:
        fits = compute_dtype == BFLOAT16 or (compute_dtype == FLOAT32 and names <= _FITS_BFLOAT16)
        return BFLOAT_PAIRS if fits and target.has("bfloat_dot") else plain(compute_dtype)
    # Integers wrap, so only as many bits of an operand count as the result has.
    as_bytes = ("int8", "uint8") if compute_dtype.size == 1 else (left.name, right.name)
    if target.has("signed_quad_dot") and (compute_dtype.size == 1 or names == {"int8"}):
        return _SIGNED_QUADS
    if target.has("mixed_quad_dot") and as_bytes in _MIXED_QUADS:
        return _MIXED_QUADS[as_bytes]
    fits = compute_dtype.size <= 2 or names <= _FITS_INT16
    return PAIRS if fits and target.has("pair_dot") else plain(compute_dtype)
