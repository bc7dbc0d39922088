"""Flash attention's forward pass: the loops around Q·Kᵀ, the online softmax and P·V.

A task takes a block of rows past a split of the keys. With several splits (split-KV), a second step joins them.
Keys and values are packed for many rows, and read where they lie for a few.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from matloom.cpu.attention.deinterleaved import DEINTERLEAVED, DeinterleavedColumns, reorder
from matloom.cpu.attention.plan import AttentionTask, Geometry, Plan, Problem
from matloom.cpu.attention.softmax import RUN, emit_softmax, exp_nonpositive, finite_max
from matloom.cpu.gemm.blocked import CHUNK
from matloom.cpu.gemm.contract import Block, BlockParams, OutputBlock, Prefetch
from matloom.cpu.gemm.epilogue import Epilogue, EpilogueParams, emit_epilogue
from matloom.cpu.gemm.kernels.arithmetic import BFLOAT_PAIRS, densest
from matloom.cpu.gemm.kernels.gemv_axpy import AxpyGemv, emit_gemv_axpy
from matloom.cpu.gemm.kernels.macro_kernel import emit_macro_kernel
from matloom.cpu.gemm.kernels.micro_kernel import MicroKernel
from matloom.cpu.gemm.kernels.readers import in_place
from matloom.cpu.gemm.subkernels import row_packer, streaming_gemv_dot
from matloom.cpu.runtime import host
from matloom.cpu.runtime.params import Address, Kernel, ScratchRows, SubKernel, Task, kernel_function
from matloom.cpu.runtime.program import Buffer, Stage, single, useful_threads
from matloom.cpu.runtime.threads import Workers
from matloom.cpu.simd.access import STREAM_AHEAD
from matloom.cpu.simd.dtypes import BFLOAT16, FLOAT32, DType, cast_chain
from matloom.cpu.targets import Target
from matloom.jit import I64, Builder, Pointer, Value
from matloom.shapes.sizes import ceil_divide, round_up

_STRIP_ROWS = 12  # Their scores stay in the first-level cache from one GEMM to the next.
_DECODING_ROWS = 16
_CHUNK_BYTES = 128  # In decoding, so much of each column of the values is finished before the rest is read.
_DEINTERLEAVED_WIDTH = 64  # Its multiples are whole tiles on every target.
_SPLIT_KV_ROWS = 96
_LEAST_SPLIT_KEYS = 512
_ENOUGH_TASKS = 64
_MOST_PARTIAL_BYTES = 32 << 20


class _Operands(NamedTuple):
    """The last two are dense, and of the accumulators' dtype."""

    dynamic: Address
    q: Any
    k: Any
    v: Any
    mask: Any
    out: Any
    statistics: Any  # Only for a backward pass.
    partials: Any  # For split-KV: each task's rows of accumulators, each followed by its row max and row sum.


class _Params(NamedTuple):
    geometry: Geometry
    pack_queries: SubKernel
    q_times_k: SubKernel
    softmax: SubKernel
    p_times_v: SubKernel
    epilogue: SubKernel
    queries: ScratchRows
    accumulators: ScratchRows
    scores: ScratchRows
    values: ScratchRows  # Packed, or else the axpy-form GEMV's scratch memory.
    keys: ScratchRows = ScratchRows()
    pack_keys: SubKernel = None  # Without the two of them, keys and values are read where they lie.
    pack_values: SubKernel = None
    deinterleaves: Any = False  # Whether the queries and the accumulators are deinterleaved.
    splits: Any = 1


class _ForwardTask(AttentionTask):
    params: _Params

    def run(self) -> None:
        code, splits = self.code, self.params.splits
        split, rest = self.task.number % splits, self.task.number // splits
        with code.when((self.task.step != 0) & (split != 0)):
            code.leave()
        self.locate(rest // self.blocks)
        # Later queries see more keys, and long tasks should start first.
        self.take_block(self.blocks - 1 - rest % self.blocks)
        for row, state in self.new_states():
            state.max[0], state.sum[0] = -math.inf, 0.0
            with code.loop(0, self.geometry.value_width, RUN) as column:
                self.row(self.params.accumulators, row)[column] = code.constant(self.number.vector(RUN), 0)
        for is_first_step in code.either(self.task.step == 0):
            if not is_first_step:
                self.join_partials()
                continue
            self.attend(split)
            with code.when(splits > 1):
                self.store_partials()
                code.leave()
        self.finish()

    def attend(self, split: Value) -> None:
        code, geometry, params = self.code, self.geometry, self.params
        width, value_width = geometry.width, geometry.value_width
        self.pack_rows(params.pack_queries, "q", width, params.queries)
        self.reorder(params.queries, width, deinterleaves=True)
        packs = params.pack_keys.exists
        scores, scratch = self.row(params.scores), self.row(params.values)
        keys = code.select(packs, self.row(params.keys).to(I64), self.origins.k)
        values = code.select(packs, scratch.to(I64), self.origins.v)
        blocks = (self.dynamic.keys + geometry.key_block - 1) // geometry.key_block
        first, last = (each * blocks // params.splits * geometry.key_block for each in (split, split + 1))
        with code.loop(first, code.minimum(last, self.end), geometry.key_block) as key:
            skipped = code.select(packs, 0, key)
            for row, strip, is_first in self.strips(key):
                with code.when(packs & is_first):
                    self.pack_columns(params.pack_keys, self.origins.k, width, params.keys)
                    self.pack_depths(params.pack_values, self.origins.v, value_width, params.values)
                queries, accumulators = self.row(params.queries, row), self.row(params.accumulators, row)
                # Whole tiles are quicker than ragged ones, and the softmax ignores the excess.
                columns = code.select(packs, strip.keys + RUN - 1 & -RUN, strip.keys)
                params.q_times_k(Block(queries, keys, scores, strip.rows, columns, width, column=skipped))
                params.softmax(strip._replace(other=accumulators))
                block = Block(scores, values, accumulators, strip.rows, value_width, strip.keys)
                params.p_times_v(block._replace(start=skipped, accumulate=1, extra=scratch))

    def reorder(self, buffer: ScratchRows, width: Value, deinterleaves: bool) -> None:
        with self.code.when(self.params.deinterleaves != 0), self.code.loop(self.rows) as row:
            reorder(self.code, self.row(buffer, row), width, self.lanes, deinterleaves=deinterleaves)

    def partial(self, task: Value, row: Value) -> tuple[Pointer, Pointer, Pointer]:
        """A row's accumulators, max and sum."""
        width = self.geometry.value_width + RUN - 1 & -RUN
        start = self.operands.partials.pointer(self.number) + (task * self.rows + row) * (width + RUN)
        return start, start + width, start + width + 1

    def store_partials(self) -> None:
        with self.code.loop(self.rows) as row:
            accumulators, row_max, row_sum = self.partial(self.task.number, row)
            row_max[0], row_sum[0] = self.state(row).max[0], self.state(row).sum[0]
            with self.code.loop(0, self.geometry.value_width, RUN) as column:
                accumulators[column] = self.row(self.params.accumulators, row).vector(column, RUN)

    def join_partials(self) -> None:
        code, tasks = self.code, (self.task.number, self.task.number + self.params.splits)
        with code.loop(self.rows) as row:
            state, own = self.state(row), self.row(self.params.accumulators, row)
            with code.loop(*tasks) as task:
                _, row_max, _ = self.partial(task, row)
                state.max[0] = code.maximum(row_max[0], state.max[0])
            with code.loop(*tasks) as task:
                accumulators, row_max, row_sum = self.partial(task, row)
                decay = exp_nonpositive(code, row_max[0] - finite_max(code, state.max[0]))
                state.sum[0] = code.fma(row_sum[0], decay, state.sum[0])
                with code.loop(0, self.geometry.value_width, RUN) as column:
                    own[column] = code.fma(accumulators.vector(column, RUN), decay, own.vector(column, RUN))

    def finish(self) -> None:
        code, params, width = self.code, self.params, self.geometry.value_width
        self.reorder(params.accumulators, width, deinterleaves=False)
        with code.loop(self.rows) as row:
            state, own = self.state(row), self.row(params.accumulators, row)
            is_empty = state.sum[0] == 0.0
            reciprocal = code.select(is_empty, 0.0, 1.0 / state.sum[0])
            with code.loop(0, width, RUN) as column:
                own[column] = code.select(is_empty, 0.0, own.vector(column, RUN) * reciprocal)
            with code.when(self.operands.statistics != 0):
                self.statistics(row)[0] = finite_max(code, state.max[0])
                self.statistics(row)[1] = reciprocal
        with code.loop(self.geometry.shared) as head:
            out = self.origins.out + head * self.head_strides.out
            accumulators = self.row(params.accumulators, head)
            params.epilogue(OutputBlock(accumulators, out, self.token, self.tokens, 0, width))


def emit_attention(code: Builder, target: Target, accumulator_dtype: DType) -> None:
    with kernel_function(code, _Params, Task) as (params, task):
        _ForwardTask(code, target, accumulator_dtype, params, task, _Operands).run()


class Forward(Plan):
    """`forward(dynamic_params, q, k, v, mask, out, statistics)` on arrays or addresses. `out` is not empty.

    If it `may_round`, bfloat16 values are weighed by probabilities that are rounded likewise, as in PyTorch.
    """

    def __init__(
        self, problem: Problem, workers: Workers, *, may_decode: bool = True, may_round: bool = False
    ) -> None:
        super().__init__(problem)
        self.workers, self.may_round = workers, may_round
        self._programs: dict[int, Callable[..., None]] = {}
        is_adjacent = all(each.strides[-1] == each.dtype.size for each in (problem.k, problem.v))
        self._params = self._lay_out(decodes=may_decode and self.rows <= _DECODING_ROWS and is_adjacent)

    def __call__(self, dynamic_params: tuple[int, ...], *operands: Any) -> None:
        bits = dynamic_params[0].bit_length()
        if (run := self._programs.get(bits)) is None:
            stages = self.stages(1 << bits >> 1)
            run = self._programs[bits] = single(stages, 1 + len(operands), self.workers, self.target)
        run(self.pack_dynamic(*dynamic_params), *operands)

    def stages(self, keys: int) -> list[Stage]:
        """Tuned for up to twice so many keys. Their operands are a call's, with the dynamic params as bytes."""
        task_bytes = self.rows * (round_up(self.value_width, RUN) + RUN) * self.accumulator_dtype.size
        most_splits = min(_ENOUGH_TASKS, _MOST_PARTIAL_BYTES // task_bytes) // self.batch
        splits = max(1, min(keys // _LEAST_SPLIT_KEYS, most_splits)) if self.rows <= _SPLIT_KV_ROWS else 1
        tasks = self.batch * ceil_divide(self.queries, self._params.geometry.token_block) * splits
        partials = Buffer(tasks * task_bytes, is_workspace=True) if splits > 1 else None
        kernel = Kernel(emit_attention, self.accumulator_dtype, self._params._replace(splits=splits))
        cycles = self.cycles_per_key * (keys + 8)
        threads = useful_threads(self.workers.threads, cycles)
        operands = _Operands(dynamic=0, q=1, k=2, v=3, mask=4, out=5, statistics=6, partials=partials)
        return [Stage(kernel, tasks, self.scratch.nbytes, threads, 2 if partials else 1, cycles, operands)]

    def _token_block(self) -> int:
        if self.rows <= _SPLIT_KV_ROWS:
            return self.queries
        rows, threads = self.block_rows, self.workers.threads
        if threads > 1:
            rows = min(rows, max(_SPLIT_KV_ROWS // 2, self.batch * self.rows // (4 * threads)))
        return self.token_block(rows, _STRIP_ROWS)

    def _streamed_values(self, scores: ScratchRows, accumulators: ScratchRows, deinterleaves: bool) -> Kernel:
        """The kernel for P·V that reads the values where they lie: once, in order, and prefetched."""
        size, step = self.problem.v.dtype.size, self.problem.v.strides[-2]
        casts = cast_chain(self.problem.v.dtype, self.accumulator_dtype)
        params = BlockParams(scores.stride, accumulators.stride, step_stride=step)
        if size >= 4:
            # Memory binds, and is fastest in several streams. With narrower values arithmetic does, and tiles win.
            piece = self.target.axpy_shape(self.rows, prefers_even=True)
            spec = AxpyGemv(self.plain, casts, piece, is_alone=self.rows == 1, spreads=True)
            params = params._replace(panel_stride=accumulators.stride, prefetch=Prefetch(STREAM_AHEAD))
            return Kernel(emit_gemv_axpy, spec, params)
        lanes, chunk = self.target.lanes(self.plain.word), _CHUNK_BYTES // size
        rows, vectors = self.target.tile_shape(self.rows)
        while vectors > 1 and vectors * lanes > min(self.value_width, _DEINTERLEAVED_WIDTH):
            vectors //= 2
        prefetch = Prefetch(chunk * step, per_step=step)
        if step == self.value_width * size:
            # Between them the tiles prefetch the next chunk from end to end, which memory serves fastest.
            prefetch = prefetch._replace(per_step=vectors * lanes * size, per_column=(chunk - 1) * size)
        reader = DeinterleavedColumns(lanes) if deinterleaves else in_place(casts, self.plain)
        params = params._replace(panel_stride=reader.width * size, chunk=chunk, prefetch=prefetch)
        micro = MicroKernel(self.plain, reader, rows, vectors, streams="rows")
        return Kernel(emit_macro_kernel, micro, params)

    def _lay_out(self, decodes: bool) -> _Params:
        q, k, v, out = self.problem.q, self.problem.k, self.problem.v, self.problem.out
        scratch, dtype, token_block = self.scratch, self.accumulator_dtype, self._token_block()
        # Packed keys and values take at most half of the second-level cache.
        fitting = host.caches().l2 // 2 // self.row_bytes
        key_block = CHUNK if decodes else min(max(fitting - fitting % 64, 128), CHUNK)
        strip_rows = self.rows if decodes else _STRIP_ROWS
        is_plain = decodes or dtype != FLOAT32
        arithmetic = self.plain if is_plain else densest(self.target, q.dtype, k.dtype, dtype)
        rounds = self.may_round and arithmetic == BFLOAT_PAIRS and v.dtype == BFLOAT16
        weighing = BFLOAT_PAIRS if rounds else self.plain
        queries = scratch.rows(token_block * self.shared, self.width)
        accumulators = scratch.rows(token_block * self.shared, self.value_width)
        scores = scratch.rows(strip_rows, key_block)
        path: dict[str, Any] = {}
        if decodes:
            has_whole_tiles = math.gcd(self.width, self.value_width) % _DEINTERLEAVED_WIDTH == 0
            deinterleaves = has_whole_tiles and k.dtype == v.dtype == BFLOAT16 and dtype == FLOAT32
            dot = DEINTERLEAVED if deinterleaves else self.plain
            path.update(
                deinterleaves=deinterleaves,
                values=scratch.rows(self.rows, self.value_width),
                q_times_k=streaming_gemv_dot(self.target, dot, k, self.rows, queries.stride, scores.stride),
                p_times_v=self._streamed_values(scores, accumulators, deinterleaves),
            )
        else:
            path.update(
                keys=(keys := scratch.panels(key_block, self.width)),
                values=(values := scratch.panels(self.value_width, key_block)),
                pack_keys=row_packer(k, arithmetic, is_right=True),
                pack_values=self.depth_packer(v, weighing),
                q_times_k=self.tiles(arithmetic, queries, keys, scores.stride),
                p_times_v=self.tiles(weighing, scores, values, accumulators.stride),
            )
        strides = EpilogueParams(self.shared * accumulators.stride, out.strides[-2], out.strides[-1])
        return _Params(
            self.geometry(token_block, key_block, strip_rows),
            pack_queries=row_packer(q, arithmetic),
            softmax=self.strip_kernel(emit_softmax, scores.stride, accumulators.stride, rounds),
            epilogue=Kernel(emit_epilogue, Epilogue((dtype, out.dtype), out.has_adjacent_columns), strides),
            queries=queries,
            accumulators=accumulators,
            scores=scores,
            **path,
        )
