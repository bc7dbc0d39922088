"""What flash attention's two passes share: a plan, and the loops of a task.

An entry of the batch is one head of keys and values, with the `shared` query heads that read it together. Its
rows are its queries, token by token and within a token head by head. Blocks of keys and strips of rows lie on
a fixed grid, so no bit depends on the tasks.

A plan holds for any number of keys, since a decoder's cache grows with every call. What changes is an operand:
the dynamic params, which are the words (keys, diagonal, *k's strides, *v's strides, *the mask's strides).
"""

import struct
from collections.abc import Hashable, Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

from matloom.cpu.attention.softmax import RowState, Softmax, Strip, StripParams, emit_reach, row_state
from matloom.cpu.gemm.blocked import CHUNK, ROW_BLOCK
from matloom.cpu.gemm.contract import BlockParams, PackBlock
from matloom.cpu.gemm.kernels.arithmetic import Arithmetic, plain
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.readers import Words
from matloom.cpu.gemm.packing import Packing, Strides, emit_packer
from matloom.cpu.gemm.problem import Layout
from matloom.cpu.gemm.subkernels import Scratch
from matloom.cpu.runtime.dispatch import current_target
from matloom.cpu.runtime.params import Address, Kernel, ScratchRows, SubKernel, Table, Task, read_record
from matloom.cpu.simd.access import LINE, clamp
from matloom.cpu.simd.dtypes import DType, accumulator_for, cast_chain
from matloom.cpu.targets import Target
from matloom.jit import I64, Builder, Operand, Pointer, Value
from matloom.shapes.sizes import even_block

_MOST_SHARED = 16
_BLOCK_ROWS, _BLOCK_BYTES = 384, 1 << 20  # Each block of rows has the keys and values packed anew.


class Problem(NamedTuple):
    """Operands whose shapes agree. If `counts_elements`, the dynamic strides do, as torch's; else bytes."""

    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    out: Layout
    scale: float
    counts_elements: bool = False
    out_gradient: Layout | None = None


def cache_key(shape: Sequence[int], strides: Sequence[int], keys: int) -> Hashable:
    """What a plan depends on, of the layout of k or v."""
    return shape[:-2], shape[-2:-1] == (keys,), shape[-1:], strides[-2:]


def mask_key(shape: Sequence[int], strides: Sequence[int], keys: int) -> Hashable:
    return shape[:-1], shape[-1:] == (keys,), shape[-1:] == (1,), strides[-1:]


class _DynamicParams(NamedTuple):
    keys: Any
    diagonal: Any  # Query i sees the keys up to i + diagonal.


class _Strided(NamedTuple):
    """A word for each operand that moves with the batch."""

    q: Any
    k: Any
    v: Any
    mask: Any
    out: Any
    out_gradient: Any


class _Axis(NamedTuple):
    size: Any
    factors: _Strided
    words: _Strided  # A stride is its factor times this word of the dynamic params, or for 0 just the factor.


class Geometry(NamedTuple):
    axes: Table  # The tokens, the shared heads, and then those of the batch.
    queries: Any
    shared: Any
    width: Any
    value_width: Any
    token_block: Any
    key_block: Any
    strip_rows: Any
    states: ScratchRows
    reach: SubKernel


class Plan:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.target = problem, current_target()
        self.accumulator_dtype = accumulator_for(problem.q.dtype, problem.k.dtype, problem.v.dtype)
        self.plain = plain(self.accumulator_dtype)
        self.scratch = Scratch(self.accumulator_dtype.size)
        shape = (1, *problem.out.shape) if len(problem.out.shape) < 3 else problem.out.shape
        *self.leading, self.heads, self.queries, self.value_width = shape
        self.width = problem.q.shape[-1]
        self.key_heads = (1, *problem.k.shape)[-3]
        self.group = self.heads // self.key_heads
        self.shared = max(count for count in range(1, _MOST_SHARED + 1) if self.group % count == 0)
        self.batch = prod(self.leading) * self.heads // self.shared
        self.rows = self.queries * self.shared
        self.cycles_per_key = self.batch * (self.rows + 4) * (self.width + self.value_width + 32) / 12
        self.row_bytes = max(self.width + self.value_width, 1) * self.accumulator_dtype.size
        self.block_rows = max(min(_BLOCK_ROWS, _BLOCK_BYTES // self.row_bytes), ROW_BLOCK)
        self._strides_end, words = {}, len(_DynamicParams._fields)
        for name in ("k", "v", "mask"):
            if layout := getattr(problem, name):
                self._strides_end[name] = words = words + len(layout.shape)
        self.pack_dynamic = struct.Struct(f"{words}q").pack

    def _stride(self, name: str, axis: int, steps: int) -> tuple[int, int]:
        """The factor and the word for so many steps of an operand, along an axis counted from the end."""
        layout: Layout | None = getattr(self.problem, name)
        if layout is None or len(layout.shape) < -axis or layout.shape[axis] == 1:
            return 0, 0
        if name not in self._strides_end:
            return steps * layout.strides[axis], 0
        unit = layout.dtype.size if self.problem.counts_elements else 1
        return steps * unit, self._strides_end[name] + axis

    def _axis(self, size: int, axis: int, steps: int = 1, key_steps: int = 0) -> _Axis:
        counts = _Strided(q=steps, k=key_steps, v=key_steps, mask=steps, out=steps, out_gradient=steps)
        pairs = (self._stride(name, axis, count) for name, count in counts._asdict().items())
        return _Axis(size, *map(_Strided._make, zip(*pairs, strict=True)))

    def geometry(self, token_block: int, key_block: int, strip_rows: int) -> Geometry:
        """The batch is in C order: leading axes, key heads, sets of shared heads."""
        batch = [
            self._axis(self.group // self.shared, -3, self.shared),
            self._axis(self.key_heads, -3, self.group, key_steps=1),
            *(self._axis(size, -4 - index, key_steps=1) for index, size in enumerate(reversed(self.leading))),
        ]
        axes = [self._axis(self.queries, -2), self._axis(self.shared, -3)]
        axes += (axis for axis in batch if axis.size != 1)
        sizes = self.queries, self.shared, self.width, self.value_width
        states = self.scratch.take(token_block * self.shared, 8 * len(RowState._fields))
        reach = self.problem.mask and self.strip_kernel(emit_reach)
        return Geometry(axes, *sizes, token_block, key_block, strip_rows, states, reach)

    def token_block(self, most_rows: int, strip_rows: int) -> int:
        """Tokens whose rows are whole strips."""
        return even_block(self.queries, most_rows // self.shared, strip_rows // gcd(strip_rows, self.shared))

    def strip_kernel(
        self, emit: Any, scores_stride: int = 0, other_stride: int = 0, rounds: bool = False
    ) -> Kernel:
        mask = self.problem.mask
        gap = mask.broadcast_strides(1)[-1] if mask else 0
        spec = Softmax(
            self.accumulator_dtype, mask and mask.dtype, not mask or gap == mask.dtype.size, rounds
        )
        params = StripParams(float(self.problem.scale), gap, scores_stride, other_stride, self.value_width)
        return Kernel(emit, spec, params)

    def depth_packer(self, layout: Layout, arithmetic: Arithmetic) -> Kernel:
        """Packs a right operand whose tokens are the depth."""
        casts, adjacent = cast_chain(layout.dtype, arithmetic.right), layout.has_adjacent_columns
        spec = Packing(casts, arithmetic, is_right=True, along_depth=False, adjacent=adjacent)
        return Kernel(emit_packer, spec, Strides(layout.strides[-1], layout.strides[-2]))

    def tiles(self, arithmetic: Arithmetic, left: ScratchRows, right: ScratchRows, stride: int) -> Kernel:
        """The macro-kernel for packed operands, and accumulators whose rows are `stride` apart."""
        micro = MicroKernel(arithmetic, Words(arithmetic.word), *self.target.tile_shape(ROW_BLOCK))
        params = BlockParams(left.stride, stride, right.stride, LINE, chunk=CHUNK * arithmetic.run)
        return Kernel(emit_macro_kernel, micro, params)


class AttentionTask:
    """It works on one block of the rows of one entry of the batch at a time."""

    def __init__(
        self, code: Builder, target: Target, dtype: DType, params: Any, task: Task, operands: Any
    ) -> None:
        self.code, self.target, self.params, self.task = code, target, params, task
        self.number, self.lanes = dtype.storage, target.lanes(dtype.storage)
        self.operands = read_record(task.operands, operands)
        self.dynamic = read_record(self.operands.dynamic, _DynamicParams)
        self.geometry: Geometry = params.geometry
        self.blocks = (self.geometry.queries + self.geometry.token_block - 1) // self.geometry.token_block

    def _axis(self, index: Operand) -> tuple[Value, _Strided]:
        axis, dynamic = self.geometry.axes.read(index, _Axis), self.operands.dynamic.pointer(I64)
        units = (self.code.select(word == 0, 1, dynamic[word]) for word in axis.words)
        return axis.size, _Strided(*(factor * unit for factor, unit in zip(axis.factors, units, strict=True)))

    def locate(self, entry: Value) -> None:
        code, self.entry = self.code, entry
        origins = [code.variable(I64, getattr(self.operands, name, 0)) for name in _Strided._fields]
        rest = code.variable(I64, entry)
        with code.loop(2, self.geometry.axes.length) as index:
            size, strides = self._axis(index)
            position, rest.value = rest.value % size, rest.value // size
            for origin, stride in zip(origins, strides, strict=True):
                origin.value += position * stride
        self.origins = _Strided(*(origin.value for origin in origins))
        self.token_strides, self.head_strides = self._axis(0)[1], self._axis(1)[1]

    def take_block(self, block: Value) -> None:
        geometry = self.geometry
        self.token = block * geometry.token_block
        self.tokens = self.code.minimum(geometry.token_block, geometry.queries - self.token)
        self.rows = self.tokens * geometry.shared
        self.first_row = (self.entry * geometry.queries + self.token) * geometry.shared  # In the whole batch.
        self.end = self.code.minimum(self.dynamic.keys, self.token + self.tokens + self.dynamic.diagonal)

    def row(self, buffer: ScratchRows, index: Operand = 0) -> Pointer:
        return buffer.row(self.task, index).pointer(self.number)

    def state(self, row: Value) -> RowState:
        return row_state(self.row(self.geometry.states), row, self.number)

    def statistics(self, row: Value) -> Pointer:
        """Where the passes keep a row's max, and then one over its sum."""
        return self.operands.statistics.pointer(self.number) + 2 * (self.first_row + row)

    def new_states(self) -> Iterator[tuple[Value, RowState]]:
        """Loop over the block's rows, and give each its limit and mask."""
        with self.code.loop(self.tokens) as offset, self.code.loop(self.geometry.shared) as head:
            token, row = self.token + offset, offset * self.geometry.shared + head
            state = self.state(row)
            state.limit[0] = token + self.dynamic.diagonal + 1
            token_mask = self.origins.mask + token * self.token_strides.mask
            state.mask[0] = token_mask + head * self.head_strides.mask
            yield row, state

    def pack_rows(self, packer: SubKernel, operand: str, width: Value, into: ScratchRows) -> None:
        """The block's rows of the operand of this name."""
        with self.code.loop(self.geometry.shared) as head:
            source = getattr(self.origins, operand) + head * getattr(self.head_strides, operand)
            stride = self.geometry.shared * into.stride
            packer(PackBlock(source, self.token, self.tokens, 0, width, self.row(into, head), stride))

    def pack_columns(self, packer: SubKernel, source: Address, width: Value, into: ScratchRows) -> None:
        """The block of keys or values, as a right operand with a column for each."""
        packer(PackBlock(source, self.key, self.keys, 0, width, self.row(into), into.stride))

    def pack_depths(self, packer: SubKernel, source: Address, width: Value, into: ScratchRows) -> None:
        """The same, with a depth for each."""
        packer(PackBlock(source, 0, width, self.key, self.keys, self.row(into), into.stride))

    def strips(self, key: Value) -> Iterator[tuple[Value, Strip, Value]]:
        """Loop over the strips that see the block of keys from `key`: (first row, strip, whether first)."""
        code, geometry = self.code, self.geometry
        self.key, self.keys = key, code.minimum(geometry.key_block, self.end - key)
        seen = code.variable(I64, 0)
        with code.loop(0, self.rows, geometry.strip_rows) as row:
            rows = code.minimum(geometry.strip_rows, self.rows - row)
            visible = clamp(code, self.state(row + rows - 1).limit[0] - key, self.keys)
            strip = Strip(self.row(geometry.states, row), rows, key, visible, self.row(self.params.scores))
            keys = code.variable(I64, visible)
            with code.when(geometry.reach.exists):
                keys.value = geometry.reach(strip, returns=I64)
            with code.when(keys.value > 0):
                yield row, strip._replace(keys=keys.value), seen.value == 0
                seen.value = 1
