"""The shape rules of attention and of the LSTM, shared by every back end."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from matloom.shapes import Shape, broadcast


def with_heads(shape: Sequence[int]) -> Shape:
    """(tokens, width) stands for one head."""
    return (1, *shape) if len(shape) == 2 else tuple(shape)


def attention_shape(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], mask: Sequence[int] | None
) -> Shape:
    """The result's shape, or a ValueError that names the operands'."""
    shapes = f"q {tuple(q)}, k {tuple(k)} and v {tuple(v)}"
    if min(len(q), len(k), len(v)) < 2:
        raise ValueError(f"attention takes (..., heads, tokens, width), not {shapes}")
    axes = max(len(q), len(k), len(v))
    q, k, v = with_heads(q), with_heads(k), with_heads(v)
    if q[-1] != k[-1] or k[-3:-1] != v[-3:-1]:
        raise ValueError(
            f"attention needs q and k of one width, k and v of the same heads and tokens: {shapes}"
        )
    if q[-3] % k[-3] if k[-3] else q[-3]:
        raise ValueError(f"attention: the key heads do not divide the query heads in {shapes}")
    stack = broadcast(q[:-3], k[:-3])
    if stack is None or (stack := broadcast(stack, v[:-3])) is None:
        raise ValueError(f"attention: the leading dimensions of {shapes} do not broadcast")
    rows = (*stack, *q[-3:-1])[1 - axes :]
    scores = (*rows, k[-2])
    if mask is not None and broadcast(mask, scores) != scores:
        raise ValueError(
            f"attention: a mask of {tuple(mask)} does not broadcast to the scores, {scores}, of {shapes}"
        )
    return (*rows, v[-1])


def attention_scale(scale: object, width: int) -> float:
    """What the scores are multiplied by."""
    if scale is None:
        return 1 / math.sqrt(width or 1)
    if not isinstance(scale, Real):
        raise TypeError(f"attention: scale must be a number, not {type(scale).__name__}")
    if not abs(float(scale)) < math.inf:  # torch.compile cannot follow `math.isfinite`.
        raise ValueError(f"attention: scale must be finite, not {scale}")
    return float(scale)


def lstm_state(state: object) -> tuple[Any, ...]:
    """(h, c), which are both None for no state."""
    if state is None:
        return None, None
    if not isinstance(state, tuple | list) or len(state) != 2 or any(each is None for each in state):
        raise TypeError("lstm: state must be a pair (h, c), as a call returns it")
    return tuple(state)


def lstm_shape(
    x: Sequence[int],
    w_ih: Sequence[int],
    w_hh: Sequence[int],
    bias: Sequence[int] | None,
    h: Sequence[int] | None,
    c: Sequence[int] | None,
) -> Shape:
    """(tokens, batch, hidden), or a ValueError that names the operands' shapes."""
    x, w_ih, w_hh = tuple(x), tuple(w_ih), tuple(w_hh)
    if len(x) != 3:
        raise ValueError(f"lstm: x must be (tokens, batch, features), not {x}")
    if len(w_hh) != 2 or w_hh[0] != 4 * w_hh[1]:
        raise ValueError(f"lstm: w_hh must be (4 * hidden, hidden), not {w_hh}")
    wanted = {
        "w_ih": (w_ih, (w_hh[0], x[2])),
        "bias": (bias, w_hh[:1]),
        "h": (h, (x[1], w_hh[1])),
        "c": (c, (x[1], w_hh[1])),
    }
    for name, (given, right) in wanted.items():
        if given is not None and tuple(given) != right:
            raise ValueError(f"lstm: for x {x} and w_hh {w_hh}, {name} must be {right}, not {tuple(given)}")
    return (*x[:2], w_hh[1])
