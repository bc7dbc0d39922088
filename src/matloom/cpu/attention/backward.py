"""Flash attention's backward pass, which computes the probabilities P again from each row's max and sum.

Blocks of rows, and blocks of keys, are each dealt out in turn to `parts`. At step s a task takes part p of the
rows and part p + s of the keys. So no two tasks add to one gradient at once, and the order of additions is fixed.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from matloom.cpu.attention.plan import AttentionTask, Geometry, Plan, Problem
from matloom.cpu.attention.softmax import RUN, emit_softmax_gradient
from matloom.cpu.gemm.contract import Block
from matloom.cpu.gemm.subkernels import row_packer
from matloom.cpu.runtime.params import Address, Kernel, ScratchRows, SubKernel, Task, kernel_function
from matloom.cpu.runtime.program import Stage, single, useful_threads
from matloom.cpu.runtime.threads import Workers
from matloom.cpu.simd.access import LINE, load, runs
from matloom.cpu.simd.dtypes import DType
from matloom.cpu.targets import Target
from matloom.jit import Builder, Value, vectors
from matloom.shapes.sizes import ceil_divide

_STRIP_ROWS = 48  # They are the depth of the GEMMs that give the keys' and values' gradients.
_KEY_BLOCK = 128
_ENOUGH_TASKS = 32


class _Operands(NamedTuple):
    """The last four are dense, in the order of the batch, and of the accumulators' dtype. Gradients are added to."""

    dynamic: Address
    q: Any
    k: Any
    v: Any
    mask: Any
    out: Any
    out_gradient: Any
    statistics: Any
    q_gradient: Any
    k_gradient: Any
    v_gradient: Any


class _Params(NamedTuple):
    geometry: Geometry
    parts: Any
    pack_queries: SubKernel
    pack_results: SubKernel
    pack_gradients: SubKernel
    pack_keys: SubKernel
    pack_values: SubKernel
    pack_key_depths: SubKernel
    q_times_k: SubKernel
    to_probabilities: SubKernel
    softmax: SubKernel
    to_queries: SubKernel
    to_keys: SubKernel
    to_values: SubKernel
    queries: ScratchRows
    results: ScratchRows
    gradients: ScratchRows
    keys: ScratchRows
    values: ScratchRows
    key_depths: ScratchRows
    scores: ScratchRows
    score_gradients: ScratchRows


class _BackwardTask(AttentionTask):
    params: _Params

    def run(self) -> None:
        code, parts, key_block = self.code, self.params.parts, self.geometry.key_block
        self.locate(self.task.number // parts)
        part = self.task.number % parts
        first_key = (part + self.task.step) % parts * key_block
        with code.loop(part, self.blocks, parts) as block:
            self.take_block(block)
            with code.when(first_key < self.end):
                self.read_rows()
                with code.loop(first_key, self.end, parts * key_block) as key:
                    self.add_gradients(key)

    def read_rows(self) -> None:
        code, params, value_width = self.code, self.params, self.geometry.value_width
        self.pack_rows(params.pack_queries, "q", self.geometry.width, params.queries)
        self.pack_rows(params.pack_results, "out", value_width, params.results)
        self.pack_rows(params.pack_gradients, "out_gradient", value_width, params.gradients)
        for row, state in self.new_states():
            dot = code.variable(self.number.vector(self.lanes), 0)
            for column, count in runs(code, value_width, self.lanes):
                places = (self.row(each, row) + column for each in (params.results, params.gradients))
                result, gradient = (load(code, self.target, at, self.lanes, count) for at in places)
                dot.value = code.fma(result, gradient, dot.value)
            state.max[0], state.sum[0] = self.statistics(row)[0], self.statistics(row)[1]
            state.shift[0] = vectors.fold(dot.value, Value.__add__)

    def add_gradients(self, key: Value) -> None:
        """Those of the block of rows with a block of keys."""
        params, operands = self.params, self.operands
        width, value_width = self.geometry.width, self.geometry.value_width
        scores, to_scores = self.row(params.scores), self.row(params.score_gradients)
        keys, values, key_depths = map(self.row, (params.keys, params.values, params.key_depths))
        to_k = operands.k_gradient.pointer(self.number) + (self.entry * self.dynamic.keys + key) * width
        to_v = operands.v_gradient.pointer(self.number) + (self.entry * self.dynamic.keys + key) * value_width
        for row, strip, is_first in self.strips(key):
            with self.code.when(is_first):
                self.pack_columns(params.pack_keys, self.origins.k, width, params.keys)
                self.pack_columns(params.pack_values, self.origins.v, value_width, params.values)
                self.pack_depths(params.pack_key_depths, self.origins.k, width, params.key_depths)
            queries, to_out = self.row(params.queries, row), self.row(params.gradients, row)
            to_q = operands.q_gradient.pointer(self.number) + (self.first_row + row) * width
            columns = strip.keys + RUN - 1 & -RUN
            params.q_times_k(Block(queries, keys, scores, strip.rows, columns, width))
            params.to_probabilities(Block(to_out, values, to_scores, strip.rows, columns, value_width))
            params.softmax(strip._replace(other=to_scores))
            params.to_values(Block(scores, to_out, to_v, strip.keys, value_width, strip.rows, accumulate=1))
            params.to_keys(Block(to_scores, queries, to_k, strip.keys, width, strip.rows, accumulate=1))
            params.to_queries(Block(to_scores, key_depths, to_q, strip.rows, width, strip.keys, accumulate=1))


def emit_attention_gradient(code: Builder, target: Target, accumulator_dtype: DType) -> None:
    with kernel_function(code, _Params, Task) as (params, task):
        _BackwardTask(code, target, accumulator_dtype, params, task, _Operands).run()


class Backward(Plan):
    """`backward(dynamic_params, *operands)` for `_Operands`, and the problem's own number of keys.

    q's gradient has the shape `(*item_shape, queries, shared, width)`, and k's `(*item_shape, keys, width)`.
    """

    def __init__(self, problem: Problem, workers: Workers) -> None:
        super().__init__(problem)
        self.item_shape = (*self.leading, self.key_heads, self.group // self.shared)
        keys, token_block = problem.k.shape[-2], self.token_block(self.block_rows, _STRIP_ROWS)
        most_parts = min(ceil_divide(self.queries, token_block), ceil_divide(keys, 2 * _KEY_BLOCK))
        parts = max(1, min(most_parts, _ENOUGH_TASKS // self.batch))
        kernel = Kernel(emit_attention_gradient, self.accumulator_dtype, self._lay_out(token_block, parts))
        cycles = 2.5 * self.cycles_per_key * (keys + 8)
        threads = useful_threads(workers.threads, cycles)
        self.stages = [Stage(kernel, self.batch * parts, self.scratch.nbytes, threads, parts, cycles)]
        self._run = single(self.stages, len(_Operands._fields), workers)

    def __call__(self, dynamic_params: tuple[int, ...], *operands: Any) -> None:
        self._run(self.pack_dynamic(*dynamic_params), *operands)

    def _transposed(self, left: ScratchRows, right: ScratchRows, columns: int) -> Kernel:
        """The macro-kernel in which `left`'s columns meet `right`'s rows as they lie."""
        size = self.accumulator_dtype.size
        kernel = self.tiles(self.plain, left, right, columns * size)
        micro: Any = kernel.spec
        kernel = kernel._replace(spec=replace(micro, is_left_transposed=True))
        kernel = kernel.with_params(left_stride=size, left_step=left.stride)
        return kernel.with_params(panel_stride=LINE, step_stride=right.stride)

    def _lay_out(self, token_block: int, parts: int) -> _Params:
        problem, plain, scratch, rows = self.problem, self.plain, self.scratch, token_block * self.shared
        assert problem.out_gradient
        return _Params(
            queries=(queries := scratch.rows(rows, self.width)),
            results=scratch.rows(rows, self.value_width),
            gradients=(gradients := scratch.rows(rows, self.value_width)),
            keys=(keys := scratch.panels(_KEY_BLOCK, self.width)),
            values=(values := scratch.panels(_KEY_BLOCK, self.value_width)),
            key_depths=(key_depths := scratch.panels(self.width, _KEY_BLOCK)),
            scores=(scores := scratch.rows(_STRIP_ROWS, _KEY_BLOCK)),
            score_gradients=(to_scores := scratch.rows(_STRIP_ROWS, _KEY_BLOCK)),
            geometry=self.geometry(token_block, _KEY_BLOCK, _STRIP_ROWS),
            parts=parts,
            pack_queries=row_packer(problem.q, plain),
            pack_results=row_packer(problem.out, plain),
            pack_gradients=row_packer(problem.out_gradient, plain),
            pack_keys=row_packer(problem.k, plain, is_right=True),
            pack_values=row_packer(problem.v, plain, is_right=True),
            pack_key_depths=self.depth_packer(problem.k, self.plain),
            q_times_k=self.tiles(plain, queries, keys, scores.stride),
            to_probabilities=self.tiles(plain, gradients, values, to_scores.stride),
            softmax=self.strip_kernel(emit_softmax_gradient, scores.stride, to_scores.stride),
            to_queries=self.tiles(plain, to_scores, key_depths, self.width * plain.word.size),
            to_keys=self._transposed(to_scores, queries, self.width),
            to_values=self._transposed(scores, gradients, self.value_width),
        )
