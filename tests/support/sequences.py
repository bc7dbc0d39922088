"""Attention and the LSTM in float64, from their definitions, and cases for them."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st


def normal(*shape, dtype=np.float32, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def assert_close(actual, expected, tolerance, terms=0.0):
    """Within `tolerance` of the largest expected element. A NaN fails.

    A result of a few elements may cancel by chance, while its rounding errors still go with the size of its `terms`.
    """
    assert actual.shape == expected.shape
    error = np.abs(actual.astype(np.float64) - expected).max(initial=0)
    assert error <= tolerance * max(np.abs(expected).max(initial=0), terms)


def attention_reference(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (each.astype(np.float64) for each in (q, k, v))
    if k.ndim > 2:
        k, v = (each.repeat(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(np.float64)
    if causal:
        queries, keys = scores.shape[-2:]
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


class AttentionCase(NamedTuple):
    q: tuple[int, ...]
    k: tuple[int, ...]
    v: tuple[int, ...]
    mask: tuple[int, ...] | None
    is_boolean: bool
    causal: bool
    scale: float | None

    def arrays(self, dtype=np.float32):
        q, k, v = (normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(self[:3]))
        if self.mask is None:
            return q, k, v, None
        numbers = normal(*self.mask, dtype=dtype, seed=3)
        return (
            q,
            k,
            v,
            np.asarray(numbers > -0.5)
            if self.is_boolean
            else np.where(numbers > -0.5, numbers, -np.inf).astype(dtype),
        )


@st.composite
def attention_cases(draw):
    def broadcasting(shape):
        return tuple(
            draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]
        )

    leading = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    key_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3, 4, 17]))
    queries = draw(st.sampled_from([1, 1, 2, 5, 13, 17, 50, 109]))
    keys = draw(st.sampled_from([1, 2, 7, 16, 33, 109, 129, 300]))
    width, value_width = (draw(st.sampled_from([1, 3, 16, 24, 64, 67])) for _ in range(2))
    scores = (*leading, key_heads * group, queries, keys)
    return AttentionCase(
        (*scores[:-1], width),
        (*broadcasting(leading), key_heads, keys, width),
        (*broadcasting(leading), key_heads, keys, value_width),
        broadcasting(scores) if draw(st.booleans()) else None,
        draw(st.booleans()),
        draw(st.booleans()),
        draw(st.sampled_from([None, None, 0.25, -0.125, 0.0])),
    )


def lstm_operands(tokens, batch, features, hidden, dtype=np.float32):
    """x, w_ih, w_hh, bias, h and c."""
    shapes = (tokens, batch, features), (4 * hidden, features), (4 * hidden, hidden), (4 * hidden,)
    scales = 1, max(features, 1) ** -0.5, max(hidden, 1) ** -0.5, 1, 0.5, 1
    return [
        normal(*shape, dtype=dtype, seed=seed, scale=scales[seed])
        for seed, shape in enumerate((*shapes, (batch, hidden), (batch, hidden)))
    ]


def lstm_reference(x, w_ih, w_hh, bias=None, state=None):
    """(y, h, c)."""

    def sigmoid(sums):
        return (1 + np.tanh(sums / 2)) / 2

    x, w_ih, w_hh = (each.astype(np.float64) for each in (x, w_ih, w_hh))
    y = np.zeros((*x.shape[:2], w_hh.shape[1]))
    h, c = (each.astype(np.float64) for each in state or np.zeros((2, *y.shape[1:])))
    for token, features in enumerate(x):
        sums = features @ w_ih.T + h @ w_hh.T + (0 if bias is None else bias.astype(np.float64))
        admit, keep, candidate, emit = np.split(sums, 4, axis=1)
        c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(candidate)
        y[token] = h = sigmoid(emit) * np.tanh(c)
    return y, h, c


lstm_sizes = st.tuples(
    st.integers(1, 40),
    st.sampled_from([1, 2, 3, 7, 20, 101]),
    st.sampled_from([1, 5, 32]),
    st.sampled_from([1, 7, 16, 33, 70]),
)
