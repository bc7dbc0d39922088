"""The layers that have a GPU kernel of ours: attention, beside torch's fastest, for prefill and decoding."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from matloom import gpu
from matloom.bench.cases import PYTORCH, Case, Contest, Options
from matloom.bench.gpu import device
from matloom.bench.timing import Entrant
from matloom.gpu import reference
from matloom.gpu.devices import current_device

_BATCH, _HEADS = 4, 32
# (queries, keys, key heads, width)
_SHAPES = ((1024, 1024, 32, 128), (4096, 4096, 32, 64), (4096, 4096, 32, 128), (1, 16384, 8, 128))


def cases(options: Options) -> Iterator[Case]:
    for dtype in ("bfloat16", "float16"):
        for queries, keys, key_heads, width in _SHAPES:
            shapes = (_BATCH, _HEADS, queries, width), (_BATCH, key_heads, keys, width)
            yield device.gpu_case(
                group=f"Causal attention, batch {_BATCH}, on {current_device().name}",
                label=f"attention {dtype} {queries}x{keys} heads={_HEADS}/{key_heads} width={width}",
                dtype=dtype,
                headline=dtype == "bfloat16" and keys >= 4096,
                prepare=functools.partial(contest, dtype, *shapes),
            )


def contest(dtype: str, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> Contest:
    q, k, v = (
        device.random_tensor(shape, dtype, seed) for seed, shape in enumerate((q_shape, k_shape, k_shape))
    )
    (batch, heads, queries, width), keys = q_shape, k_shape[2]
    with device.float32_precision("ieee"):
        expected = reference.attention(q.float(), k.float(), v.float(), None, True, None)
    attend = torch.nn.functional.scaled_dot_product_attention
    theirs = functools.partial(attend, q, k, v, is_causal=queries > 1, enable_gqa=heads != k_shape[1])
    return device.gpu_contest(
        entrants=[
            Entrant(device.OURS, functools.partial(gpu.attention, q, k, v, causal=True)),
            Entrant(PYTORCH, theirs),
        ],
        check=device.against(expected, 2 * torch.finfo(q.dtype).eps),
        flops=4.0 * batch * heads * width * queries * (keys - (queries - 1) / 2),
        bytes=2 * q.nbytes + 2 * k.nbytes,
        precision=dtype,
        cold=queries == 1,
    )
