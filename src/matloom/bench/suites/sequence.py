"""An LSTM against a causal self-attention layer with as many weights, on one sequence.

The LSTM's steps wait for each other, and each is too small to share among many threads. Attention takes all
tokens at once: it does more arithmetic, but any number of threads can share it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import matloom
from matloom.bench import operands, peers, sequences
from matloom.bench import tables as text
from matloom.bench.cases import PYTORCH, Case, Contest, Options
from matloom.bench.checks import Check, against, tolerance_for
from matloom.bench.results import Row
from matloom.bench.timing import Entrant

_WIDTH, _HEADS, _HEAD_WIDTH = 256, 8, 64
_WEIGHTS = 8 * _WIDTH**2  # In either layer.
_TOKENS = (128, 512, 2048)
_TASKS = {"forward": "Forward pass", "training": "Training step (forward, and the weights' gradients)"}
_TOLERANCE = tolerance_for(np.float32)


class Layer(NamedTuple):
    """The functions take x, as (tokens, 1, width), and the weights."""

    weights: Callable[[], list[np.ndarray]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    check: Callable[..., Check]


def _attention_weights() -> list[np.ndarray]:
    shapes = (3 * _HEADS * _HEAD_WIDTH, _WIDTH), (_WIDTH, _HEADS * _HEAD_WIDTH)
    return [
        operands.random_array(shape, "float32", seed) * np.float32(shape[1] ** -0.5)
        for seed, shape in enumerate(shapes, 1)
    ]


def _self_attention(
    linear: Callable[..., Any], attend: Callable[..., Any], x: Any, w_in: Any, w_out: Any
) -> Any:
    projected = linear(x[:, 0], w_in).reshape(1, len(x), 3 * _HEADS, _HEAD_WIDTH).swapaxes(1, 2)
    mixed = attend(*(projected[:, first : first + _HEADS] for first in range(0, 3 * _HEADS, _HEADS)))
    return linear(mixed.swapaxes(1, 2).reshape(-1, _HEADS * _HEAD_WIDTH), w_out)


def _torch_attention(*arguments: Any) -> Any:
    functional = peers.optional_module("torch").nn.functional
    return _self_attention(
        functional.linear,
        functools.partial(functional.scaled_dot_product_attention, is_causal=True),
        *arguments,
    )


def _attention_check(x: np.ndarray, *weights: np.ndarray) -> Check:
    rows = sequences.spread_rows(len(x))
    attend = functools.partial(sequences.exact_attention, rows=rows, causal=True)
    expected = _self_attention(lambda x, w: x.astype(np.float64) @ w.T, attend, x, *weights)
    return sequences.against_rows(expected, rows, _TOLERANCE)


_LAYERS = {
    "LSTM": Layer(
        functools.partial(sequences.lstm_weights, _WIDTH),
        lambda *arguments: matloom.lstm(*arguments)[0],
        sequences.torch_lstm,
        lambda *arguments: against(sequences.exact_lstm(*arguments), _TOLERANCE),
    ),
    "attention": Layer(
        _attention_weights,
        functools.partial(_self_attention, matloom.linear, functools.partial(matloom.attention, causal=True)),
        _torch_attention,
        _attention_check,
    ),
}


def cases(options: Options) -> Iterator[Case]:
    check = functools.lru_cache(1)(_check)
    for task, name, tokens, threads in itertools.product(_TASKS, _LAYERS, _TOKENS, options.threads):
        yield Case(
            group=_TASKS[task],
            label=f"{name} {task} tokens={tokens}",
            threads=threads,
            headline=tokens == _TOKENS[1],
            prepare=functools.partial(_contest, name, task, tokens, check, options),
        )


def _arrays(name: str, tokens: int) -> list[np.ndarray]:
    return [operands.random_array((tokens, 1, _WIDTH), "float32", seed=0), *_LAYERS[name].weights()]


def _training_step(function: Callable[..., Any], x: Any, *weights: Any) -> Any:
    out = function(x, *(each.requires_grad_() for each in weights))
    return peers.optional_module("torch").autograd.grad(out, weights, x.view_as(out))


def _check(name: str, task: str, tokens: int) -> Check:
    layer, arrays = _LAYERS[name], _arrays(name, tokens)
    if task == "forward":
        return layer.check(*arrays)
    exact = _training_step(layer.theirs, *(peers.as_tensor(each).double() for each in arrays))
    checks = [against(each, _TOLERANCE) for each in exact]
    return lambda results: max(check(result) for check, result in zip(checks, results, strict=True))


def _contest(
    name: str, task: str, tokens: int, check: Callable[..., Check], options: Options
) -> Contest | list[Row]:
    torch, layer, arrays = peers.invited_torch(options), _LAYERS[name], _arrays(name, tokens)
    if not torch and task == "training":
        return []
    placed = [peers.as_tensor(each).clone() for each in arrays] if torch else arrays
    functions = {"matloom": layer.ours} | ({PYTORCH: layer.theirs} if torch else {})
    if task == "training":
        functions = {library: functools.partial(_training_step, each) for library, each in functions.items()}
    flops = 2.0 * tokens * _WEIGHTS
    if name == "attention":
        flops += 2.0 * tokens * (tokens + 1) * _HEADS * _HEAD_WIDTH
    if task == "training":
        # Each product has two gradients, but x needs none.
        flops = 3 * flops - 2.0 * tokens * arrays[1].size
    return Contest(
        entrants=[Entrant(library, functools.partial(each, *placed)) for library, each in functions.items()],
        check=check(name, task, tokens),
        flops=flops,
        bytes=arrays[0].nbytes + sum(each.nbytes for each in arrays),
        details={
            "layer": name,
            "task": task,
            "tokens": tokens,
            "serial_steps": (tokens if name == "LSTM" else 1) * (2 if task == "training" else 1),
        },
        rates={"tokens_per_s": tokens},
    )


def tables(rows: list[Row]) -> Iterator[text.Table]:
    def gain(row: Row) -> str:
        fewest = min((other for other in rows if other.label == row.label), key=lambda other: other.threads)
        return "" if fewest is row else text.times(fewest.seconds / row.seconds)

    columns: list[text.Column] = [
        text.LABEL,
        text.THREADS,
        ("tokens/s", lambda row: text.figure(row.number("tokens_per_s"))),
        ("gain", gain),
        text.SHARE,
        ("serial steps", lambda row: f"{row.number('serial_steps'):,.0f}"),
        *text.peer_columns(rows),
    ]
    note = f"One sequence of width {_WIDTH}; {_WEIGHTS:,} weights a layer. Gain is over the fewest threads."
    yield text.tabulate(rows, columns, note=note)
