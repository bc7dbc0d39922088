"""Fused attention with an online softmax: scores live in registers, a block of keys at a time."""

import triton
import triton.language as tl

from matloom.gpu.kernels.common import await_previous_kernel, grouped_position, multiply_add, narrow, widen

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _exponential(x, ADDITIVE: tl.constexpr):
    # Scores are kept in units of ln 2, unless a mask is added to them: its least number would overflow.
    return tl.exp2(x * LOG2_E) if ADDITIVE else tl.exp2(x)


@triton.jit
def _load_tile(pointers, key_wanted, feature, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    """A (keys, features) tile, with no mask where none is needed."""
    if feature.shape[1] != WIDTH:
        tile = tl.load(
            pointers, mask=(key_wanted & (feature < WIDTH)) if EDGE else feature < WIDTH, other=0.0
        )
    elif EDGE:
        tile = tl.load(pointers, mask=key_wanted, other=0.0)
    else:
        tile = tl.load(pointers)
    return widen(tile, pointers.dtype.element_ty)


@triton.jit
def _load_keys(source, head, first, stop, WIDTH: tl.constexpr, KEYS: tl.constexpr, EDGE: tl.constexpr):
    """A block of keys or values, through pointers to it, or through a descriptor and the `head`'s place in it."""
    if len(head) == 0:
        key = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)[:, None]
        return _load_tile(source, key < stop, tl.arange(0, source.shape[1])[None, :], WIDTH, EDGE)
    else:
        block = source.load([head[0], head[1], first, 0])
        return widen(block.reshape(KEYS, block.shape[3]), source.dtype)


@triton.jit
def _attend(
    state, q, k, v, head, mask, start, stop, last_key, scale, k_step, v_step, mask_step,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, ADDITIVE: tl.constexpr,
    KEYS: tl.constexpr, DTYPE: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Take keys `start` to `stop` into the running state. Only EDGE blocks can hold keys to leave out."""
    sums, largest, total = state
    block = tl.arange(0, KEYS)
    if len(head) == 0:
        k += (start + block[:, None]).to(tl.int64) * k_step
        v += (start + block[:, None]).to(tl.int64) * v_step
    for first in range(start, stop, KEYS):
        key = tl.multiple_of(first, KEYS) + block
        keys = _load_keys(k, head, first, stop, WIDTH, KEYS, EDGE)
        scores = multiply_add(q, keys.T, tl.zeros((q.shape[0], KEYS), tl.float32), "ieee")
        if mask is None and not EDGE:
            # The scale is positive, so it can wait and join the subtraction in one instruction.
            peak = tl.maximum(largest, tl.max(scores, 1) * scale)
            shift = tl.where(peak == -float("inf"), 0.0, peak)
            weights = tl.exp2(scores * scale - shift[:, None])
        else:
            scores *= scale
            if mask is not None:
                entries = tl.load(
                    mask + key[None, :].to(tl.int64) * mask_step, mask=key[None, :] < stop, other=0
                )
                if ADDITIVE:
                    scores += widen(entries, tl.float32)
                else:
                    scores = tl.where(entries != 0, scores, -float("inf"))
            if EDGE:
                scores = tl.where(key[None, :] <= last_key, scores, -float("inf"))
            peak = tl.maximum(largest, tl.max(scores, 1))
            shift = tl.where(peak == -float("inf"), 0.0, peak)
            weights = _exponential(scores - shift[:, None], ADDITIVE)
        decay = _exponential(largest - shift, ADDITIVE)
        total = total * decay + tl.sum(weights, 1)
        largest = peak
        values = _load_keys(v, head, first, stop, V_WIDTH, KEYS, EDGE)
        rounded = widen(narrow(weights, DTYPE), DTYPE)
        sums = multiply_add(rounded, values, sums * decay[:, None], "ieee")
        if len(head) == 0:
            k += KEYS * tl.cast(k_step, tl.int64)
            v += KEYS * tl.cast(v_step, tl.int64)
    return sums, largest, total


@triton.jit(do_not_specialize=["heads", "queries", "sharing", "diagonal"])
def attention_kernel(
    out, statistics, q, k, v, mask,
    heads, queries, keys, sharing, together, diagonal, segment_keys, scale,
    q_batch_step, q_head_step, q_step, q_feature_step, k_batch_step, k_head_step, k_step, k_feature_step,
    v_batch_step, v_head_step, v_step, v_feature_step,
    mask_batch_step, mask_head_step, mask_row_step, mask_step,
    WIDTH: tl.constexpr, V_WIDTH: tl.constexpr, PADDED: tl.constexpr, V_PADDED: tl.constexpr,
    ADDITIVE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    STREAMED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """Query i sees the keys up to i + diagonal. `sharing` heads use each key head.

    A tile's rows are the queries of `together` such heads, so that decoding reads each key once. With
    `statistics`, a program takes one segment of the keys and leaves its running state to `combine_kernel`.
    If STREAMED, `k` and `v` are tensor descriptors of (batch, key heads, keys, width).
    """
    tiles = tl.cdiv(queries * together, ROWS)
    # Under a causal mask the last queries have the most work, so they start first.
    bundle, from_last = grouped_position(tl.program_id(0), tl.num_programs(0) // tiles, tiles)
    tile, first_head = tiles - 1 - from_last, bundle.to(tl.int64) * together
    batch, first_head = first_head // heads, first_head % heads
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    wanted = row < queries * together
    query, head = tl.minimum(row // together, queries - 1), first_head + row % together
    feature, v_feature = tl.arange(0, PADDED)[None, :], tl.arange(0, V_PADDED)[None, :]

    q += batch * q_batch_step + head * q_head_step + query.to(tl.int64) * q_step
    DTYPE: tl.constexpr = q.dtype.element_ty
    await_previous_kernel(DEPENDENT)
    q = _load_tile(q + feature.to(tl.int64) * q_feature_step, wanted, feature, WIDTH, False)
    key_head = first_head // sharing
    if STREAMED:
        head_place = (batch.to(tl.int32), key_head.to(tl.int32))
    else:
        head_place = ()
        spread = tl.zeros((KEYS, 1), tl.int64)
        k += batch * k_batch_step + key_head * k_head_step + (spread + feature) * k_feature_step
        v += batch * v_batch_step + key_head * v_head_step + (spread + v_feature) * v_feature_step
    if mask is not None:
        mask += batch * mask_batch_step + head * mask_head_step + query.to(tl.int64) * mask_row_step

    start = tl.program_id(1) * segment_keys
    end = tl.minimum(keys, start + segment_keys)
    first_query, last_query = tile * ROWS // together, (tile * ROWS + ROWS - 1) // together
    seen_by_all = tl.maximum(start, tl.minimum(end, first_query + diagonal + 1)) // KEYS * KEYS
    seen_by_any = tl.minimum(end, tl.cdiv(tl.maximum(last_query + diagonal + 1, 0), KEYS) * KEYS)
    last_key = tl.minimum(query + diagonal, end - 1)

    state = (
        tl.zeros((ROWS, V_PADDED), tl.float32),
        tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    state = _attend(
        state, q, k, v, head_place, mask, start, seen_by_all, last_key, scale, k_step, v_step, mask_step,
        WIDTH, V_WIDTH, ADDITIVE, KEYS, DTYPE, False,
    )  # fmt: skip
    sums, largest, total = _attend(
        state, q, k, v, head_place, mask, seen_by_all, seen_by_any, last_key, scale, k_step, v_step, mask_step,
        WIDTH, V_WIDTH, ADDITIVE, KEYS, DTYPE, True,
    )  # fmt: skip

    place = ((batch * heads + head) * queries + query) * tl.num_programs(1) + tl.program_id(1)
    if statistics is None:
        sums = narrow(sums * (1.0 / tl.where(total == 0.0, 1.0, total))[:, None], out.dtype.element_ty)
    else:
        tl.store(statistics + 2 * place, largest[:, None], mask=wanted)
        tl.store(statistics + 2 * place + 1, total[:, None], mask=wanted)
    tl.store(out + place * V_WIDTH + v_feature, sums, mask=wanted & (v_feature < V_WIDTH))


@triton.jit(do_not_specialize=["segments"])
def combine_kernel(
    out, partial, statistics, segments,
    V_WIDTH: tl.constexpr, V_PADDED: tl.constexpr, ADDITIVE: tl.constexpr, MOST_SEGMENTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """One row of the result, from the states that its segments of keys left."""
    row = tl.program_id(0).to(tl.int64)
    segment, feature = tl.arange(0, MOST_SEGMENTS), tl.arange(0, V_PADDED)
    place, wanted = row * segments + segment, segment < segments
    await_previous_kernel(DEPENDENT)
    largest = tl.load(statistics + 2 * place, mask=wanted, other=-float("inf"))
    totals = tl.load(statistics + 2 * place + 1, mask=wanted, other=0.0)
    within = wanted[:, None] & (feature[None, :] < V_WIDTH)
    sums = tl.load(partial + place[:, None] * V_WIDTH + feature[None, :], mask=within, other=0.0)
    peak = tl.max(largest, 0)
    weights = _exponential(largest - tl.where(peak == -float("inf"), 0.0, peak), ADDITIVE)
    total = tl.sum(totals * weights, 0)
    result = tl.sum(sums * weights[:, None], 0) / tl.where(total == 0.0, 1.0, total)
    tl.store(out + row * V_WIDTH + feature, narrow(result, out.dtype.element_ty), mask=feature < V_WIDTH)
