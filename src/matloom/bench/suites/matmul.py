"""`matloom.matmul` by dtype, size and layout, and on the inputs that send other libraries to slow loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import matloom
from matloom.bench import operands, peers
from matloom.bench.cases import NUMPY, PYTORCH, Case, Contest, Options, Shape
from matloom.bench.checks import ExactProduct, tolerance_for
from matloom.bench.products import label_of, make_operands, product_contest
from matloom.bench.timing import Entrant

_HEADLINES = {
    *(f"{dtype} 1024x1024x1024" for dtype in ("float64", "float32", "float16", "bfloat16", "int8")),
    "float32 256x256x256",
    "float8_e4m3fn 1024x1024x1024",
    "int32 512x512x512",
    "float32 1x4096x4096 NT",
    "bfloat16 1x4096x4096 NT",
    "float32 16x4096x4096 NT",
    "float32 8x8x8 stack=10000",
    "float32 128x64x128 stack=96",
    "float32 4x4x4",
}

_VIEWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "[::2,::2]": lambda array: array.repeat(2, 0).repeat(2, 1)[::2, ::2],
    "[::-2,::-2]": lambda array: array.repeat(2, 0).repeat(2, 1)[::-2, ::-2],
    "complex.real": lambda array: array.astype(np.complex64).real,
}


def cases(options: Options) -> Iterator[Case]:
    for dtype in options.dtypes:
        operands.numpy_dtype(dtype)
    if options.shapes:
        for dtype in options.dtypes or ("float32",):
            for shape in options.shapes:
                yield from _product(options, "Products", dtype, shape)
        return
    yield from _dense(options)
    yield from _thin_and_small(options)
    yield from _awkward(options)
    yield from _thread_counts(options)


def _at_each_count(
    options: Options, group: str, label: str, prepare: Callable[[], Contest], dtype: str = "float32"
) -> Iterator[Case]:
    for threads in options.threads:
        headline = label.replace(" NN", "") in _HEADLINES and threads == options.threads[-1]
        yield Case(group=group, label=label, threads=threads, prepare=prepare, dtype=dtype, headline=headline)


def _product(
    options: Options,
    group: str,
    dtype: str,
    shape: Shape,
    layout: str = "NN",
    stack: int = 0,
    cold: bool = False,
) -> Iterator[Case]:
    def prepare() -> Contest:
        a, b = make_operands(dtype, shape, layout, (stack,) if stack else ())
        return product_contest(a, b, options, cold=cold)

    label = label_of(dtype, shape, layout) + (f" stack={stack}" if stack else "")
    return _at_each_count(options, group, label, prepare, dtype)


def _cube(side: int) -> Shape:
    return side, side, side


def _dense(options: Options) -> Iterator[Case]:
    group = "Dense products"
    for dtype in ("float32", "float64"):
        for shape in (*map(_cube, (256, 512, 1024, 2048, 4096)), (257, 263, 251), (1001, 1531, 769)):
            yield from _product(options, group, dtype, shape)
        for side in (256, 1024):
            for layout in ("NT", "TN", "TT"):
                yield from _product(options, group, dtype, _cube(side), layout)
    group = "Narrow floats and integers"
    for dtype in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"):
        yield from _product(options, group, dtype, _cube(1024))
    for dtype in ("float16", "bfloat16"):
        yield from _product(options, group, dtype, _cube(2000))
    for dtype in ("int32", "int64"):
        yield from _product(options, group, dtype, _cube(512))
        label, prepare = (
            f"{dtype} 512x512x512 large-numbers",
            functools.partial(_large_numbers, dtype, options),
        )
        yield from _at_each_count(options, group, label, prepare, dtype)


def _large_numbers(dtype: str, options: Options) -> Contest:
    """Numbers too large for matloom to move their product to a narrower arithmetic."""
    a, b = make_operands(dtype, _cube(512))
    return product_contest(a * (513 if dtype == "int32" else 2**33 + 1), b // 8, options)


def _thin_and_small(options: Options) -> Iterator[Case]:
    group = "Skinny products, with weights out of cache"
    for dtype, counts in (("float32", (1, 2, 4, 8, 16)), ("float16", (1, 16)), ("bfloat16", (1, 16))):
        for rows in counts:
            for layout in ("NN", "NT"):
                yield from _product(options, group, dtype, (rows, 4096, 4096), layout, cold=True)
    group = "Stacks and small products"
    yield from _product(options, group, "float32", _cube(8), stack=10_000)
    yield from _product(options, group, "float32", (128, 64, 128), stack=96)
    for side in (4, 16, 64):
        yield from _product(options, group, "float32", _cube(side))


def _awkward(options: Options) -> Iterator[Case]:
    group = "Awkward inputs"
    for name, view in _VIEWS.items():
        label = f"float32 1024x1024x1024 {name}"
        yield from _at_each_count(options, group, label, functools.partial(_strided, view, options))
    yield from _at_each_count(options, group, "float32 48x48x1 broadcast=2048x4", lambda: _broadcast(options))
    yield from _at_each_count(options, group, "float32 Mx64x64 M=1..2000", lambda: _every_height(options))


def _strided(view: Callable[[np.ndarray], np.ndarray], options: Options) -> Contest:
    a, b = map(view, make_operands("float32", _cube(1024)))
    copying = Entrant("copying first", lambda: matloom.matmul(a.copy(), b.copy()))
    return product_contest(a, b, options, others=[copying])


def _broadcast(options: Options) -> Contest:
    a = operands.random_array((4, 48, 48), "float32", seed=1)
    b = operands.random_array((2048, 4, 48, 1), "float32", seed=2)
    columns = b[..., 0].transpose(1, 2, 0).copy()
    check = ExactProduct(a, columns).within(tolerance_for(np.float32))
    return product_contest(
        a, b, options, others=[Entrant("folded", lambda: matloom.matmul(a, columns), check)]
    )


def _every_height(options: Options) -> Contest:
    """A new shape at every call: a library that prepares something for each shape pays for it here."""
    a, b = make_operands("float32", (2000, 64, 64))

    def entrant(name: str, multiply: Callable[[Any, Any], Any], left: Any, right: Any) -> Entrant:
        heights = [left[:rows] for rows in range(1, len(left) + 1)]
        return Entrant(name, operands.in_rotation(lambda w, x: multiply(x, w), right, heights))

    entrants = [entrant("matloom", matloom.matmul, a, b), entrant(NUMPY, np.matmul, a, b)]
    if torch := peers.invited_torch(options):
        entrants.append(entrant(PYTORCH, torch.mm, peers.as_tensor(a), peers.as_tensor(b)))
    rows = len(a) * (len(a) + 1) // 2
    return Contest(
        entrants=entrants,
        check=ExactProduct(a, b).within(tolerance_for(np.float32)),
        flops=2.0 * rows * b.size,
        bytes=2 * rows * a[0].nbytes + len(a) * b.nbytes,
    )


def _thread_counts(options: Options) -> Iterator[Case]:
    most = options.threads[-1]

    def contest(side: int, own: int, other: int, other_name: str) -> Contest:
        alone = product_contest(
            *make_operands("float32", _cube(side)), dataclasses.replace(options, libraries=())
        )
        entrants = [
            dataclasses.replace(
                alone.entrants[0], name=name, setting=functools.partial(peers.own_threads, count)
            )
            for name, count in (("matloom", own), (other_name, other))
        ]
        return dataclasses.replace(alone, entrants=entrants)

    group = "Thread counts"
    for threads in options.threads:
        if threads > 1:
            scaling = functools.partial(contest, 2048, threads, 1, "1 thread")
            yield Case(group=group, label="float32 2048x2048x2048 scaling", threads=threads, prepare=scaling)
    label = "float32 1024x1024x1024 oversubscribed"
    yield Case(
        group=group,
        label=label,
        threads=most,
        prepare=lambda: contest(1024, 4 * most, most, "not oversubscribed"),
    )
