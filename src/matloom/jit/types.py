"""The types of values in a kernel. Unlike LLVM's, integers know their sign."""

from __future__ import annotations

import struct
from functools import cache
from typing import Literal, NamedTuple

_FLOAT_NAMES = {16: "half", 32: "float", 64: "double"}


class Type(NamedTuple):
    """A scalar, or with `lanes` a vector of them."""

    kind: Literal["float", "int", "uint", "pointer"]
    bits: int
    lanes: int = 0

    def vector(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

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
        return _spelling(self)

    def literal(self, number: float) -> str:
        """A scalar constant of this type's element."""
        if self.kind == "pointer":
            return f"inttoptr (i64 {number} to ptr)"
        if self.kind == "float":
            # LLVM spells every float as the bits of the double that equals it.
            form = {16: "e", 32: "f", 64: "d"}[self.bits]
            rounded = struct.unpack(form, struct.pack(form, number))[0]
            return "0x" + struct.pack(">d", rounded).hex().upper()
        if number != int(number):
            raise TypeError(f"{number} is no value of {self}")
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


@cache
def _spelling(of: Type) -> str:
    element = (
        "ptr" if of.kind == "pointer" else _FLOAT_NAMES[of.bits] if of.kind == "float" else f"i{of.bits}"
    )
    return f"<{of.lanes} x {element}>" if of.lanes else element


BOOL = Type("uint", 1)
I8, I16, I32, I64 = (Type("int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("float", bits) for bits in (16, 32, 64))
PTR = Type("pointer", 64)
