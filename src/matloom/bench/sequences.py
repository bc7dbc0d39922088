"""The attention and LSTM rows of `matloom bench layers`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import matloom
from matloom.bench import limits, operands, peers
from matloom.bench.cases import PYTORCH, Case, Contest, Options
from matloom.bench.checks import Check, WrongResult, against, as_float64, compare, tolerance_for
from matloom.bench.results import Row
from matloom.bench.timing import Entrant

_CHECKED_QUERIES = 48
_STEPS = 256


class Attention(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    causal: bool = True

    @property
    def name(self) -> str:
        heads = f"{self.heads}" + f"/{self.key_heads}" * (self.key_heads != self.heads)
        extras = f" batch={self.batch}" * (self.batch > 1) + " causal" * self.causal
        return f"{self.queries}x{self.keys} heads={heads} width={self.width}{extras}"

    @property
    def flops(self) -> float:
        """Of the scores that are not masked."""
        keys = self.keys - (self.queries - 1) / 2 * self.causal
        return 4.0 * self.batch * self.heads * self.queries * keys * self.width

    def operands(self, dtype: str) -> list[np.ndarray]:
        """q, k, v, and a gradient for the result."""
        q, k = (self.heads, self.queries), (self.key_heads, self.keys)
        return [
            operands.random_array((self.batch, *shape, self.width), dtype, seed)
            for seed, shape in enumerate((q, k, k, q))
        ]


def _prefill(tokens: int) -> Attention:
    return Attention(1, 12, 12, tokens, tokens, 64)


_DECODING = Attention(1, 32, 8, 1, 4096, 128, causal=False)
_OTHERS = (Attention(8, 12, 12, 197, 197, 64, causal=False), Attention(1, 32, 8, 1024, 1024, 128))


def cases(options: Options) -> Iterator[Case]:
    def case(
        group: str,
        label: str,
        contest: Callable[..., Any],
        layer: Any,
        dtype: str = "float32",
        headline: bool = False,
    ) -> Case:
        prepare = functools.partial(contest, layer, dtype, options)
        return Case(
            group=group,
            label=f"{label} {dtype}",
            threads=options.threads[-1],
            prepare=prepare,
            dtype=dtype,
            headline=headline,
        )

    for layer in (*map(_prefill, (512, 1024, 2048, 4096)), *_OTHERS):
        is_typical = layer == _prefill(1024)
        for dtype in ("float32", "float16", "bfloat16")[: 3 if is_typical else 1]:
            yield case("Attention", f"attention {layer.name}", _forward, layer, dtype, is_typical)
    for dtype in ("float32", "float16", "bfloat16"):
        yield case(
            "Attention, decoding",
            f"attention {_DECODING.name}",
            _forward,
            _DECODING,
            dtype,
            dtype == "float32",
        )
    for layer, dtype in itertools.product((_prefill(1024), _OTHERS[0]), ("float32", "bfloat16")):
        yield case("Attention, backward", f"attention backward {layer.name}", _backward, layer, dtype)
    for width, batch in (*itertools.product((256, 1024), (1, 32)), (384, 24)):
        yield case(
            "LSTM",
            f"lstm width={width} batch={batch} steps={_STEPS}",
            _lstm,
            (batch, width),
            headline=width == 256,
        )


def exact_attention(q: Any, k: Any, v: Any, rows: np.ndarray, causal: bool) -> np.ndarray:
    """The results of some queries, in float64."""
    *_, heads, queries, width = q.shape
    results = []
    for head in range(heads):
        keys, values = (as_float64(each[..., head * k.shape[-3] // heads, :, :]) for each in (k, v))
        scores = as_float64(q[..., head, rows, :]) @ keys.swapaxes(-1, -2) / width**0.5
        if causal:
            scores[..., np.arange(-k.shape[-2], 0) > rows[:, None] - queries] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        results.append(weights @ values / weights.sum(-1, keepdims=True))
    return np.stack(results, axis=-3)


def exact_lstm(x: Any, w_ih: Any, w_hh: Any, bias: Any) -> np.ndarray:
    sums, w_hh = as_float64(x) @ as_float64(w_ih).T + as_float64(bias), as_float64(w_hh)
    y = np.zeros((len(sums) + 1, sums.shape[1], w_hh.shape[1]))
    c = y[0]
    for step, inputs in enumerate(sums):
        gates = np.split(inputs + y[step] @ w_hh.T, 4, axis=1)
        admit, keep, _, emit = (1 / (1 + np.exp(-each)) for each in gates)
        c = keep * c + admit * np.tanh(gates[2])
        y[step + 1] = emit * np.tanh(c)
    return y[1:]


def spread_rows(count: int, most: int = _CHECKED_QUERIES) -> np.ndarray:
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def against_rows(expected: np.ndarray, rows: np.ndarray, tolerance: float) -> Check:
    """Compares these rows, on the last axis but one. The others must be finite."""

    def check(result: Any) -> float:
        whole = as_float64(result)
        if not np.isfinite(whole).all():
            raise WrongResult("it holds NaN or infinity")
        return compare(whole[..., rows, :], expected, tolerance)

    return check


def _attenders(layer: Attention, dtype: str, torch: Any) -> list[tuple[str, Callable[..., Any], str]]:
    """Each entrant's name, function of q, k and v, and dtype."""
    ours: Callable[..., Any] = functools.partial(matloom.attention, causal=layer.causal)
    libraries = [("matloom", ours)]
    if torch:
        sdpa, is_grouped = torch.nn.functional.scaled_dot_product_attention, layer.heads != layer.key_heads

        def theirs(q: Any, k: Any, v: Any) -> Any:
            if layer.queries == 1:  # Its fastest way: a group's heads as the queries of one.
                return sdpa(q.view(layer.batch, layer.key_heads, -1, layer.width), k, v).view(q.shape)
            return sdpa(q, k, v, is_causal=layer.causal, enable_gqa=is_grouped)

        libraries.append((PYTORCH, theirs))
    entrants = [(name, function, dtype) for name, function in libraries]
    return entrants + [
        (f"{name} float32", function, "float32") for name, function in libraries if dtype != "float32"
    ]


def _placed(array: np.ndarray, dtype: str, torch: Any) -> Any:
    """A copy. Where torch takes part it is a tensor, so that one allocator serves all."""
    copy = array.astype(operands.numpy_dtype(dtype))
    return peers.as_tensor(copy).clone() if torch else copy


def _forward(layer: Attention, dtype: str, options: Options) -> Contest:
    torch, (q, k, v, _), rows = (
        peers.invited_torch(options),
        layer.operands(dtype),
        spread_rows(layer.queries),
    )
    # A decoder comes back to a layer's cache only after it has read those of all the others.
    copies = operands.copies_to_rotate(2 * k.nbytes, layer.flops) if layer.queries == 1 else 1

    @functools.cache
    def placed(dtype: str) -> tuple[Any, list[Any]]:
        return _placed(q, dtype, torch), [
            [_placed(each, dtype, torch) for each in (k, v)] for _ in range(copies)
        ]

    def entrant(name: str, function: Callable[..., Any], dtype: str) -> Entrant:
        return Entrant(
            name, operands.in_rotation(lambda q, cache: function(q, *cache), *placed(dtype)), work=copies
        )

    return Contest(
        entrants=[entrant(*each) for each in _attenders(layer, dtype, torch)],
        check=against_rows(exact_attention(q, k, v, rows, layer.causal), rows, tolerance_for(q.dtype)),
        flops=layer.flops,
        bytes=2 * q.nbytes + 2 * k.nbytes,
        precision=limits.arithmetic_for(dtype),
        cold=layer.queries == 1 and operands.outgrows_caches(copies * 2 * k.nbytes),
    )


def _backward(layer: Attention, dtype: str, options: Options) -> Contest | list[Row]:
    """The gradients of q, k and v. Counted are five products, since the scores are computed again."""
    if not (torch := peers.invited_torch(options)):
        return []
    arrays, attenders = layer.operands(dtype), _attenders(layer, dtype, torch)

    def gradients(function: Callable[..., Any], dtype: str) -> Callable[[], Any]:
        *tensors, grad = (_placed(each, dtype, torch) for each in arrays)
        out = function(*(each.requires_grad_() for each in tensors))
        return functools.partial(torch.autograd.grad, out, tensors, grad, retain_graph=True)

    # Gradients start from the rounded result.
    checks = [
        against(each, 2 * tolerance_for(arrays[0].dtype)) for each in gradients(attenders[1][1], "float64")()
    ]
    return Contest(
        entrants=[Entrant(name, gradients(*rest)) for name, *rest in attenders],  # type: ignore[arg-type]
        check=lambda results: max(check(result) for check, result in zip(checks, results, strict=True)),
        flops=2.5 * layer.flops,
        bytes=2 * sum(each.nbytes for each in arrays),
        precision=limits.arithmetic_for(dtype),
    )


def lstm_weights(width: int) -> list[np.ndarray]:
    """w_ih, w_hh and the bias."""
    shapes = (4 * width, width), (4 * width, width), (4 * width,)
    return [
        operands.random_array(shape, "float32", seed) * np.float32(width**-0.5)
        for seed, shape in enumerate(shapes, 1)
    ]


def torch_lstm(x: Any, w_ih: Any, w_hh: Any, bias: Any) -> Any:
    """What `nn.LSTM` calls."""
    torch, state = peers.optional_module("torch"), x.new_zeros(1, x.shape[1], w_hh.shape[1])
    weights = [w_ih, w_hh, bias, torch.zeros_like(bias)]
    with torch.set_grad_enabled(w_ih.requires_grad):
        return torch.lstm(x, (state, state), weights, True, 1, 0.0, w_ih.requires_grad, False, False)[0]


def _lstm(sizes: tuple[int, int], dtype: str, options: Options) -> Contest:
    torch, (batch, width) = peers.invited_torch(options), sizes
    x, weights, rows = (
        operands.random_array((_STEPS, *sizes), dtype, seed=0),
        lstm_weights(width),
        spread_rows(batch, 2),
    )
    placed = [_placed(each, dtype, torch) for each in (x, *weights)]
    entrants = [Entrant("matloom", lambda: matloom.lstm(*placed)[0])]
    if torch:
        entrants.append(Entrant(PYTORCH, functools.partial(torch_lstm, *placed)))
    return Contest(
        entrants=entrants,
        check=against_rows(exact_lstm(x[:, rows], *weights), rows, tolerance_for(x.dtype)),
        flops=16.0 * _STEPS * batch * width**2,
        bytes=2 * x.nbytes + sum(each.nbytes for each in weights),
        precision=limits.arithmetic_for(dtype),
    )
