"""How micro-kernels read the right operand where it lies: packed, as an array's own rows, or as `Weights`.

The operand is panels of `width` columns, each a sequence of steps along the depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import add
from typing import Any, ClassVar, NamedTuple

from matloom.cpu.gemm.kernels.arithmetic import Arithmetic
from matloom.cpu.simd.access import LINE, load
from matloom.cpu.simd.casts import cast, is_round_trip
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.targets import Target
from matloom.jit import I64, Builder, Operand, Pointer, Type, Value


class Cursor(NamedTuple):
    """One step of `lanes` columns of a panel. If `present` is given, only that many exist."""

    codes: Pointer
    group_parts: tuple[Pointer, ...]
    lanes: int
    present: Value | None = None
    ahead: Pointer | None = None  # What a reader of several lines prefetches.

    def line(self, index: int) -> Value:
        if self.ahead is not None:
            self.ahead.offset(index * LINE).prefetch()
        return self.codes.offset(index * LINE).vector(0, self.lanes)

    def split(self, lanes: int) -> list["Cursor"]:
        """A cursor for each vector. The first prefetches for them all."""
        return [
            Cursor(self.codes + lane, tuple(part + lane for part in self.group_parts), lanes, None, ahead)
            for lane in range(0, self.lanes, lanes)
            for ahead in [None if lane else self.ahead]
        ]


@dataclass(frozen=True)
class Reader:
    words: ClassVar[int] = 1  # Of the arithmetic, per column and step.
    lines: ClassVar[int] = 1  # Of codes, per step.
    group_parts: ClassVar[dict[str, Type]] = {}  # Beside the codes, each with an element per column and step.
    # Those of them with one element for several steps, and for how many: a power of two, of 256 columns at most.
    shared_parts: ClassVar[dict[str, int]] = {}

    @property
    def periods(self) -> list[int]:
        """For each part, the steps that share an element."""
        return [self.shared_parts.get(name, 1) for name in self.group_parts]

    def panel_lengths(self, panel_steps: Value) -> list[Value]:
        """For each part, the elements of a panel."""
        return [(panel_steps + (n - 1) >> n.bit_length() - 1) * self.width for n in self.periods]

    def part_offsets(self, elements: Any) -> list[Operand]:
        """How far each part moves while one that is not shared moves by `elements`, from a shared one's start."""
        return [elements if n == 1 else elements >> n.bit_length() - 1 & -self.width for n in self.periods]

    @property
    def storage(self) -> Type:
        raise NotImplementedError

    @property
    def width(self) -> int:
        return 16

    @property
    def step_bytes(self) -> int:
        return self.lines * self.width * self.storage.size

    def read(self, code: Builder, target: Target, at: Cursor) -> Iterator[Value]:
        """A vector for each word of the step."""
        raise NotImplementedError

    def cursor(self, codes: Pointer, part_table: Pointer, params: Any, column: Any, lanes: int) -> Cursor:
        """A column's first step. `params` has the `panel_stride` of the codes, and the `panel_steps`."""
        panel, lane = column >> self.width.bit_length() - 1, column & self.width - 1
        lengths = self.panel_lengths(params.panel_steps)
        parts = tuple(
            part_table.pointer(I64)[index].pointer(storage) + panel * lengths[index] + lane
            for index, storage in enumerate(self.group_parts.values())
        )
        return Cursor(codes.pointer(self.storage).offset(panel * params.panel_stride) + lane, parts, lanes)

    def advance(self, at: Cursor, steps: Operand, step_stride: Value | None = None) -> Cursor:
        codes = at.codes.offset(steps * (self.step_bytes if step_stride is None else step_stride))
        parts = tuple(map(add, at.group_parts, self.part_offsets(steps * self.width)))
        return at._replace(codes=codes, group_parts=parts)


@dataclass(frozen=True)
class Words(Reader):
    """What a packer wrote, or an array whose rows already are such words."""

    word: Type

    @property
    def storage(self) -> Type:
        return self.word

    @property
    def width(self) -> int:
        return LINE // self.word.size

    def read(self, code: Builder, target: Target, at: Cursor) -> Iterator[Value]:
        yield load(code, target, at.codes, at.lanes, at.present)


@dataclass(frozen=True)
class Widened(Reader):
    """Numbers that are cast along `casts` in registers."""

    casts: tuple[DType, ...]

    @property
    def storage(self) -> Type:
        return self.casts[0].storage

    def read(self, code: Builder, target: Target, at: Cursor) -> Iterator[Value]:
        yield cast(code, target, load(code, target, at.codes, at.lanes, at.present), *self.casts)


def is_ready(casts: tuple[DType, ...], packed: DType) -> bool:
    """Whether casting along the chain and to `packed` changes no bit."""
    if packed.is_float:
        return is_round_trip(*casts, packed)
    return all(it.size == packed.size and "int" in it.name and not it.swapped for it in (*casts, packed))


def in_place(casts: tuple[DType, ...], arithmetic: Arithmetic) -> Reader:
    """The reader for an array's own rows."""
    right = arithmetic.right
    return Words(arithmetic.word) if is_ready(casts, right) else Widened((*casts, right))
