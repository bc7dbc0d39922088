"""Seeded random products, to find the kinds of shape that no table thought of."""

from __future__ import annotations

import functools
import math
import random
import statistics
from collections.abc import Iterator

from matloom.bench import operands
from matloom.bench import tables as text
from matloom.bench.cases import Case, Contest, Options, Shape
from matloom.bench.products import FLOAT32_PEERS, SAME_DTYPE_PEERS, label_of, make_operands, product_contest
from matloom.bench.results import Row

_SHAPES, _QUICK_SHAPES = 300, 60
_LARGEST_SIDE = 4096
_DTYPE_WEIGHTS = {"float32": 6, "float64": 1, "float16": 1, "bfloat16": 1, "int8": 1}
_SHORTEST_CALL = 10e-6  # a shorter one measures the interpreter, not the kernel
_WORST = 10


def cases(options: Options) -> Iterator[Case]:
    dtypes = dict.fromkeys(options.dtypes, 1) or _DTYPE_WEIGHTS
    for name in dtypes:
        operands.numpy_dtype(name)
    generator = random.Random(options.seed)
    for _ in range(_QUICK_SHAPES if options.quick and not options.only else _SHAPES):
        # One draw for each choice, so that a seed gives the same shapes whatever the dtypes and threads.
        m, k, n = (int(math.exp(generator.random() * math.log(_LARGEST_SIDE + 1))) for _ in range(3))
        (dtype,) = generator.choices(list(dtypes), list(dtypes.values()))
        (layout,) = generator.choices(("NN", "NT", "TN", "TT"))
        (threads,) = generator.choices(options.threads)
        yield Case(
            group=f"Sweep with seed {options.seed}",
            label=label_of(dtype, (m, k, n), layout),
            threads=threads,
            dtype=dtype,
            prepare=functools.partial(_contest, dtype, (m, k, n), layout, options),
            headline=True,
        )


def _contest(dtype: str, shape: Shape, layout: str, options: Options) -> Contest:
    return product_contest(*make_operands(dtype, shape, layout), options)


def _ratios(rows: list[Row], names: tuple[str, ...]) -> list[float]:
    return [ratio for row in rows if (ratio := row.ratio_to_fastest(names))]


def _mean_and_worst(ratios: list[float]) -> list[str]:
    return [text.times(statistics.geometric_mean(ratios)), text.times(min(ratios))] if ratios else ["", ""]


def tables(rows: list[Row]) -> Iterator[text.Table]:
    if len(rows) <= _WORST:
        yield text.standard_table(rows)
        return
    counted = [row for row in rows if row.seconds > _SHORTEST_CALL]
    summary = []
    for dtype in sorted({row.dtype for row in counted}):
        own = [row for row in counted if row.dtype == dtype]
        same, wide = _ratios(own, SAME_DTYPE_PEERS), _ratios(own, FLOAT32_PEERS)
        summary.append([dtype, str(len(own)), *_mean_and_worst(same), *_mean_and_worst(wide)])
    yield text.Table(
        f"{rows[0].group}: speed over the fastest peer's",
        ["dtype", "shapes", "geometric mean", "worst", "vs float32: mean", "worst"],
        summary,
        note=f"{len(rows) - len(counted)} calls under {text.duration(_SHORTEST_CALL)} are not counted.",
    )
    for title, names in (("in the same dtype", SAME_DTYPE_PEERS), ("in float32", FLOAT32_PEERS)):
        ranked = [row for row in counted if row.ratio_to_fastest(names)]
        ranked.sort(key=lambda row: row.ratio_to_fastest(names) or 0)
        if ranked:
            yield text.standard_table(ranked[:_WORST], title=f"The worst against peers {title}")
