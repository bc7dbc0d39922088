"""Our product kernel beside the vendor's, and beside `matloom.matmul`, which takes the faster."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch

import matloom
from matloom import gpu
from matloom.bench import operands
from matloom.bench import tables as text
from matloom.bench.cases import Case, Contest, Options, Shape
from matloom.bench.gpu import device
from matloom.bench.products import label_of
from matloom.bench.results import Row
from matloom.bench.timing import Entrant
from matloom.gpu import dispatch
from matloom.gpu.devices import current_device

# The error allowed in each dtype. Those of 8 bits give 32-bit results.
TOLERANCES = {
    "float32": 2e-5,
    "tf32": 3e-3,
    "float16": 2e-3,
    "bfloat16": 1.6e-2,
    "float8_e4m3fn": 2e-3,
    "float8_e5m2": 2e-3,
    "int8": 1e-12,
}
_HEADLINE_DTYPES = ("bfloat16", "float8_e4m3fn", "int8")


def cases(options: Options) -> Iterator[Case]:
    if unknown := [name for name in options.dtypes if name not in TOLERANCES]:
        raise ValueError(f"a GPU has no product in {unknown[0]!r}; choose from {', '.join(TOLERANCES)}")

    def case(
        group: str, dtype: str, shape: Shape, layout: str = "NT", stack: int = 0, headline: bool = False
    ) -> Case:
        return device.gpu_case(
            group=f"{group}, on {current_device().name}",
            label=label_of(dtype, shape, layout) + (f" stack={stack}" if stack else ""),
            dtype=dtype,
            headline=headline,
            prepare=functools.partial(product_contest, dtype, shape, layout, stack),
        )

    if options.shapes:
        for dtype in options.dtypes or ("bfloat16",):
            yield from (case("Products", dtype, shape) for shape in options.shapes)
        return
    for dtype in TOLERANCES:
        for side in (1024, 4096, 8192) if dtype in _HEADLINE_DTYPES else (4096,):
            yield case(
                "Dense products", dtype, (side,) * 3, headline=dtype in _HEADLINE_DTYPES and side > 1024
            )
    for dtype, layout in (("bfloat16", "NN"), ("bfloat16", "TN"), ("int8", "NN")):
        yield case("Dense products", dtype, (4096,) * 3, layout)
    yield case("Dense products", "bfloat16", (4099, 4097, 4093))
    for rows in (1, 16, 64):
        for layout in ("NN", "NT"):
            yield case(
                "Skinny products and stacks", "bfloat16", (rows, 8192, 8192), layout, headline=rows == 16
            )
    yield case("Skinny products and stacks", "bfloat16", (512, 128, 512), stack=96)


def product_contest(dtype: str, shape: Shape, layout: str = "NT", stack: int = 0) -> Contest:
    """With few rows, copies of `b` are rotated, so that it comes from memory as a model's weights do."""
    m, k, n = shape
    leading = (stack,) if stack else ()
    stored = "float32" if dtype == "tf32" else dtype

    def operand(rows: int, columns: int, letter: str, seed: int) -> torch.Tensor:
        if letter == "N":
            return device.random_tensor((*leading, rows, columns), stored, seed)
        return device.random_tensor((*leading, columns, rows), stored, seed).mT

    a, b = operand(m, k, layout[0], seed=1), operand(k, n, layout[1], seed=2)
    cold = m <= 64
    copies = [b, *(b.clone() for _ in range(device.copies_to_rotate(b.nbytes) - 1 if cold else 0))]
    sums = torch.int32 if dtype == "int8" else None
    ways = {
        device.OURS: functools.partial(gpu.matmul, dtype=sums),
        device.vendor_library(): device.vendor_product(a, b),
        device.DISPATCH: functools.partial(matloom.matmul if a.is_cuda else dispatch.matmul, dtype=sums),
    }
    setting = functools.partial(device.float32_precision, "tf32" if dtype == "tf32" else "ieee")
    results = math.prod(leading) * m * n
    return device.gpu_contest(
        entrants=[
            Entrant(name, operands.in_rotation(way, a, copies), work=len(copies), setting=setting)
            for name, way in ways.items()
            if way
        ],
        check=device.against_product(a, b, TOLERANCES[dtype]),
        flops=2.0 * results * k,
        bytes=a.nbytes + b.nbytes + results * (a.itemsize if a.itemsize > 1 else 4),
        precision=dtype.replace("e5m2", "e4m3fn"),
        cold=cold,
    )


def tables(rows: list[Row]) -> Iterator[text.Table]:
    yield text.tabulate(rows, [text.LABEL, text.TIME, text.GFLOPS, text.SHARE, *text.peer_columns(rows)])
