"""An LSTM against a self-attention layer of about as many parameters, as the sequence grows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

import matloom
from matloom.bench import tables as text
from matloom.bench.cases import Case, Options
from matloom.bench.gpu import device
from matloom.bench.results import Row
from matloom.bench.timing import QUICK, THOROUGH, Entrant, median_and_spread, race
from matloom.gpu import trials
from matloom.gpu.devices import current_device

_TOKENS = (64, 512, 4096)
# 8·720² parameters against 4·1024².
_LSTM_WIDTH, _ATTENTION_WIDTH, _HEADS = 720, 1024, 8
_DTYPE = "float16"  # which every vendor's LSTM takes
_TOLERANCE = 1e-2

# A layer's forward pass, its parameters, and the operations of that pass.
Layer = tuple[Callable[[], torch.Tensor], list[torch.Tensor], float]


def cases(options: Options) -> Iterator[Case]:
    group = f"One sequence through an LSTM and through attention, on {current_device().name}"
    for task in ("forward", "training"):
        for tokens in _TOKENS:
            for layer in _LAYERS:
                yield device.gpu_case(
                    group=group,
                    label=f"{layer} {task} tokens={tokens}",
                    dtype=_DTYPE,
                    precision=_DTYPE,
                    headline=task == "forward",
                    prepare=functools.partial(_measure, group, layer, task, tokens, options.quick),
                )


def _lstm(tokens: int) -> Layer:
    x = device.random_tensor((tokens, 1, _LSTM_WIDTH), _DTYPE, seed=1)
    lstm = torch.nn.LSTM(_LSTM_WIDTH, _LSTM_WIDTH, device=x.device, dtype=x.dtype)
    return lambda: lstm(x)[0], list(lstm.parameters()), 16.0 * tokens * _LSTM_WIDTH**2


def _attention(tokens: int) -> Layer:
    width = _ATTENTION_WIDTH
    x = device.random_tensor((tokens, width), _DTYPE, seed=1)
    weights = [device.random_tensor((rows, width), _DTYPE, rows, width**-0.5) for rows in (3 * width, width)]

    def forward(linear: Callable[..., torch.Tensor], attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        q, k, v = linear(x, weights[0]).view(1, tokens, 3, _HEADS, -1).permute(2, 0, 3, 1, 4)
        return linear(attend(q, k, v).transpose(1, 2).reshape(tokens, width), weights[1])

    ours = functools.partial(forward, matloom.linear, matloom.attention)
    device.against(forward(functional.linear, functional.scaled_dot_product_attention).float(), _TOLERANCE)(
        ours()
    )
    return ours, [w.requires_grad_() for w in weights], 8.0 * tokens * width**2 + 4.0 * tokens**2 * width


_LAYERS = {"LSTM": _lstm, "attention": _attention}


def _measure(group: str, layer: str, task: str, tokens: int, quick: bool) -> list[Row]:
    forward, parameters, flops = _LAYERS[layer](tokens)
    training = task == "training"

    def step() -> object:
        return torch.autograd.grad(forward().sum(), parameters) if training else forward()

    with torch.set_grad_enabled(training):
        step()
        effort = QUICK if quick else THOROUGH
        (times,) = race(
            [Entrant(layer, step)], [0.0], effort, threaded=False, stopwatch=trials.seconds_on_stream
        )
    seconds, spread = median_and_spread(times)
    flops *= 3 if training else 1
    row = Row(
        suite="sequence",
        group=group,
        label=f"{layer} {task} tokens={tokens}",
        threads=1,
        device="cuda",
        dtype=_DTYPE,
        seconds=seconds,
        spread=spread,
        flops=flops,
        details={
            "layer": layer,
            "task": task,
            "tokens": tokens,
            "tokens_per_s": tokens / seconds,
            "serial_steps": (tokens if layer == "LSTM" else 1) * (2 if training else 1),
        },
    )
    return [row]


def tables(rows: list[Row]) -> Iterator[text.Table]:
    rate: text.Column = ("tokens/s", lambda row: text.figure(row.number("tokens_per_s")))
    steps: text.Column = ("serial steps", lambda row: f"{row.number('serial_steps'):,.0f}")
    yield text.tabulate(rows, [text.LABEL, text.TIME, rate, text.SHARE, steps])
