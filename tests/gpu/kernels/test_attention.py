import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.gpu import PLACE, assert_rounds_to, fenced, needs_gpu, random_tensor, torch

from matloom import gpu
from matloom.gpu import reference
from matloom.gpu.operations import Attention

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def check_attention(q, k, v, mask=None, causal=False, scale=None):
    """Our kernel, and torch's way that stands in for it, against the definition in float64."""
    keys, values = k.double(), v.double()
    if q.ndim > 2:
        keys, values = (x.repeat_interleave(q.shape[-3] // k.shape[-3], dim=-3) for x in (keys, values))
    scores = q.double() @ keys.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.double()
    if causal:
        queries, count = scores.shape[-2:]
        ahead = (
            torch.arange(count, device=PLACE) - torch.arange(queries, device=PLACE)[:, None] > count - queries
        )
        scores = scores.masked_fill(ahead, -math.inf)
    weights = scores.softmax(-1).nan_to_num(0)
    # The weights are rounded to the operands' dtype for the second product.
    error = max(torch.finfo(q.dtype).eps / 2, 1e-5)
    result = gpu.attention(q, k, v, mask=mask, causal=causal, scale=scale)
    assert result.dtype == q.dtype
    assert_rounds_to(result, weights @ values, weights @ values.abs(), error)
    theirs = reference.attention(q, k, v, mask, causal, scale)
    assert_rounds_to(theirs, weights @ values, weights @ values.abs(), 4 * error)


def operands(dtype, heads, key_heads, queries, keys, width, v_width=None, batch=()):
    shapes = ((heads, queries, width), (key_heads, keys, width), (key_heads, keys, v_width or width))
    return [fenced(random_tensor((*batch, *shape), dtype, seed)) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys", "width", "causal"),
    [(131, 131, 64, True), (130, 300, 128, True), (200, 70, 24, True), (70, 129, 256, False)],
)
def test_each_tile_matches_float64(dtype, queries, keys, width, causal):
    check_attention(*operands(dtype, 2, 1, queries, keys, width), causal=causal)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys", "width", "v_width", "causal"),
    [(torch.float16, 257, 391, 40, 24, True), (torch.bfloat16, 300, 259, 128, 72, False)],
    ids=str,
)
def test_long_keys_come_through_the_copy_engine(as_on, dtype, queries, keys, width, v_width, causal):
    q, k, v = operands(dtype, 2, 1, queries, keys, width, v_width, batch=(2,))
    device = as_on()
    assert ("streamed" in Attention(q, k, v).plan(device).summary) == (device.architecture.name == "sm_90")
    check_attention(q, k, v, causal=causal)
    assert "streamed" not in Attention(q, k[:1], v[:1]).plan(device).summary  # it takes no stride of 0


@pytest.mark.parametrize(
    ("dtype", "queries"), [(torch.float32, 1), (torch.float16, 3), (torch.bfloat16, 17)], ids=str
)
def test_a_few_queries_share_out_a_long_cache(as_on, dtype, queries):
    q, k, v = operands(dtype, 6, 1 if dtype == torch.float32 else 2, queries, 531, 32, 20)
    assert "segments" in Attention(q, k, v).plan(as_on()).summary
    check_attention(q, k, v, causal=True)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(40, 90), (2, 600)])
def test_a_row_with_nothing_to_attend_to_gives_zeros(additive, queries, keys):
    mask = random_tensor((queries, keys), torch.float16) > 0
    mask[0], mask[1, : keys * 3 // 4] = False, False
    if additive:
        mask = random_tensor(mask.shape, torch.float16).masked_fill(~mask, -math.inf)
    q, k, v = operands(torch.float16, 2, 2, queries, keys, 16)
    check_attention(q, k, v, mask)
    assert not gpu.attention(q, k, v, mask=mask)[:, 0].any()


@st.composite
def any_attention(draw):
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    key_heads, sharing = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    queries, keys, width = draw(st.integers(0, 20)), draw(st.integers(0, 70)), draw(st.sampled_from([5, 16]))
    q, k, v = operands(torch.float16, key_heads * sharing, key_heads, queries, keys, width, batch=batch)
    if draw(st.booleans()):
        q, k = q.transpose(-3, -2).contiguous().transpose(-3, -2), k.mT.contiguous().mT
    if batch and draw(st.booleans()):
        k, v = k[..., :1, :, :, :], v[..., :1, :, :, :]
    sizes = [size if draw(st.booleans()) else 1 for size in (*q.shape[:-1], keys)][draw(st.integers(0, 2)) :]
    noise = random_tensor(sizes, torch.float32)
    mask = draw(st.sampled_from([None, noise, noise > -1]))
    return q, k, v, mask, draw(st.booleans()), draw(st.sampled_from([None, 0.0, -0.3]))


@settings(max_examples=20, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(any_attention())
def test_any_shapes_strides_and_masks(arguments):
    check_attention(*arguments)


def test_one_head_needs_no_axis():
    check_attention(*(x[0] for x in operands(torch.float32, 1, 1, 19, 35, 7)), causal=True)


def test_extreme_scores_give_no_nan():
    q = torch.tensor([[100.0], [-100.0]], device=PLACE)
    v = torch.tensor([[1.0], [3.0]], device=PLACE)
    assert gpu.attention(q, q, v).tolist() == [[1.0], [3.0]]
    least = torch.full((2, 2), torch.finfo(torch.float32).min, device=PLACE)
    assert gpu.attention(q, q, v, mask=least).tolist() == [[2.0], [2.0]]


@needs_gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("queries", [1, 4096])
def test_full_size(width, queries):
    check_attention(*operands(torch.bfloat16, 8, 2, queries, 4096, width, batch=(1,)), causal=True)
