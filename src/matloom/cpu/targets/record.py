"""What a kernel may know about an instruction set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matloom.cpu.targets import fallbacks
from matloom.jit import F16, F32, I32, U16, Builder, Machine, Pointer, Type, Value

_VECTOR_REGISTERS = {"x86_64": "v", "aarch64": "w", "arm64": "w"}  # As inline assembly names them.


class TileShape(NamedTuple):
    rows: int
    vectors: int


class Shapes(NamedTuple):
    """The micro-kernels' shapes, which fill the vector registers."""

    gemm: TileShape  # Three quarters of the registers hold accumulators.
    integer: TileShape  # For integer `Weights`, where each accumulator has a group's dot product beside it.
    centred: TileShape  # Likewise, once the weights are decoded.
    spills_floats: bool  # Whether the accumulators of those two are better kept in memory.
    integer_vectors: int  # The most vectors of a row whose dot products are in registers at once.
    axpy: TileShape  # The piece of the right operand that the axpy-form GEMV holds.
    even_axpy: TileShape  # Likewise, in a width that divides those of attention's heads.
    dot_rows: int  # Of the dot-form GEMV.
    wide_dot_rows: int  # Likewise, where each row takes two registers more.

    @property
    def registers(self) -> int:
        return self.gemm.rows * self.gemm.vectors * 4 // 3


SIXTEEN_REGISTERS = Shapes(
    TileShape(6, 2), TileShape(4, 2), TileShape(6, 2), True, 2, TileShape(4, 3), TileShape(5, 2), 3, 2
)
THIRTY_TWO_REGISTERS = Shapes(
    TileShape(6, 4), TileShape(6, 2), TileShape(6, 2), False, 4, TileShape(6, 4), TileShape(6, 4), 6, 4
)


@dataclass(frozen=True, eq=False)
class Target:
    """An instruction set.

    `primitives` replaces fallbacks, by name, with its own instructions. An `emulated` target keeps its
    tiles and layouts, but runs the fallbacks on another `machine`.
    """

    name: str
    machine: Machine
    vector_bytes: int
    shapes: Shapes
    primitives: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    emulated: bool = False
    has_one_multiplier: bool = False  # For vectors of integers.

    def lanes(self, element: Type) -> int:
        return self.vector_bytes // element.size

    def tile_shape(self, rows: int) -> TileShape:
        """For a GEMM of so many rows. One or two need more vectors, to hide latency."""
        return TileShape(rows, 8 // rows) if rows <= 2 else self.shapes.gemm

    def axpy_shape(self, rows: int, *, prefers_even: bool = False) -> TileShape:
        return TileShape(8, 4) if rows == 1 else self.shapes.even_axpy if prefers_even else self.shapes.axpy

    def has(self, primitive: str) -> bool:
        return primitive in self.primitives

    def scheduling_barrier(self, code: Builder, *vectors: Value) -> None:
        """Have these vectors computed before any later load. LLVM would load far ahead, and run out of registers."""
        if self._register:
            constraints = ",".join([self._register] * len(vectors) + ["~{memory}"])
            code.inline_assembly("", constraints, None, *vectors)

    def opaque(self, code: Builder, vector: Value) -> Value:
        """The same vector, made by the instruction that its type asks for, whatever is done with it next."""
        if not self._register:
            return vector
        return code.inline_assembly("", f"={self._register},0", vector.type, vector)

    @property
    def _register(self) -> str | None:
        return None if self.emulated else _VECTOR_REGISTERS.get(self.machine.triple.split("-")[0])

    def __getattr__(self, primitive: str) -> Callable[..., Any]:
        """`target.pair_dot(code, ...)`, and likewise for every function of `fallbacks`."""
        fallback = getattr(fallbacks, primitive)
        if self.emulated and primitive.endswith("_dot"):
            # These fallbacks are long, and hundreds of copies would take a minute to compile.
            return lambda code, *words: code.outlined(fallback, *words)
        return fallback if self.emulated else self.primitives.get(primitive, fallback)


def _widen_half(code: Builder, bits: Value) -> Value:
    return bits.view(F16).to(F32)


def _narrow_half(code: Builder, numbers: Value) -> Value:
    return numbers.to(F16).view(U16)


# For processors that convert float16 themselves; on others LLVM would call a library that may be absent.
HALF_CONVERSIONS = {"widen_half": _widen_half, "narrow_half": _narrow_half}


def _first_lanes(code: Builder, count: Value, lanes: int) -> Value:
    return code.constant(I32, range(lanes)) < count.to(I32)


def masked_load(code: Builder, source: Pointer, count: Value, lanes: int) -> Value:
    result = source.element.vector(lanes)
    arguments = source, code.constant(I32, 1), _first_lanes(code, count, lanes), code.constant(result, 0)
    return code.intrinsic(f"masked.load.{result.suffix}.p0", result, *arguments)


def masked_store(code: Builder, destination: Pointer, vector: Value, count: Value) -> None:
    arguments = vector, destination, code.constant(I32, 1), _first_lanes(code, count, vector.type.lanes)
    code.intrinsic(f"masked.store.{vector.type.suffix}.p0", None, *arguments)
