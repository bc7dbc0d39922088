"""The types of values in a kernel. Unlike LLVM's, integers know their sign."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from typing import Literal

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}
_types: dict[tuple[str, int, int], Type] = {}


@dataclass(frozen=True, eq=False)
class Type:
    """A scalar, or with `lanes` a vector of them. There is one object for each, which `of` gives."""

    kind: Literal["float", "int", "uint", "pointer"]
    bits: int
    lanes: int
    spelling: str = field(repr=False)

    @staticmethod
    def of(kind: Literal["float", "int", "uint", "pointer"], bits: int, lanes: int, /) -> Type:
        if known := _types.get((kind, bits, lanes)):
            return known
        element = "ptr" if kind == "pointer" else _FLOAT_NAMES[bits] if kind == "float" else f"i{bits}"
        new = Type(kind, bits, lanes, f"<{lanes} x {element}>" if lanes else element)
        return _types.setdefault((kind, bits, lanes), new)

    def vector(self, lanes: int) -> Type:
        return self if lanes == self.lanes else Type.of(self.kind, self.bits, lanes)

    @property
    def scalar(self) -> Type:
        return self.vector(0)

    @property
    def size(self) -> int:
        """Bytes in memory."""
        return self.bits * (self.lanes or 1) // 8

    @property
    def suffix(self) -> str:
        """How the names of intrinsics spell this type."""
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.kind == 'float' else 'i'}{self.bits}"

    def __str__(self) -> str:
        return self.spelling

    def literal(self, number: float) -> str:
        """A scalar constant of this type's element."""
        if self.kind == "pointer":
            return f"inttoptr (i64 {number} to ptr)"
        if self.kind == "float":
            # LLVM spells every float as the bits of the double that equals it.
            form = {16: "e", 32: "f", 64: "d"}[self.bits]
            rounded = struct.unpack(form, struct.pack(form, number))[0]
            return "0x" + struct.pack(">d", rounded).hex().upper()
        if type(number) is int and 0 <= number < 1 << self.bits - 1:
            return str(number)
        if number != int(number):
            raise TypeError(f"{number} is no value of {self}")
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


BOOL = Type.of("uint", 1, 0)
I8, I16, I32, I64 = (Type.of("int", bits, 0) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type.of("uint", bits, 0) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type.of("float", bits, 0) for bits in (16, 32, 64))
PTR = Type.of("pointer", 64, 0)
