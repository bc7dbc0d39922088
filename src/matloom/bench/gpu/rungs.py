"""The ladder's upper rungs: CUDA C, then our Triton kernel, then the vendor's library."""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from matloom import gpu
from matloom.bench import tables as text
from matloom.bench.cases import Case, Contest
from matloom.bench.gpu import device
from matloom.bench.results import Detail, Row
from matloom.bench.timing import Entrant, fastest_call
from matloom.gpu import trials
from matloom.gpu.choices import describe_error
from matloom.gpu.devices import current_device
from matloom.gpu.ladder import RUNGS, LoadedRung, Rung
from matloom.gpu.operations import Matmul

# From the operands, a call and what is known of its launch.
Maker = Callable[[torch.Tensor, torch.Tensor], tuple[Callable[[], torch.Tensor], dict[str, Detail]]]


def cases(group: str, side: int) -> Iterator[Case]:
    def case(label: str, dtype: str, idea: str, make: Maker) -> Case:
        prepare = functools.partial(_contest, label, side, dtype, idea, make)
        return device.gpu_case(group=group, label=label, dtype=dtype, prepare=prepare, headline=True)

    if current_device().architecture.backend == "cuda":
        for rung in RUNGS:
            yield case(
                f"CUDA {rung.name.replace('_', ' ')}", rung.dtype, rung.idea, functools.partial(_cuda, rung)
            )
    yield case("Triton", "float16", "loads that overlap the arithmetic", _triton)
    library = device.vendor_library()
    yield case(
        library, "float16", "the vendor's library", lambda a, b: (functools.partial(torch.mm, a, b), {})
    )


def _launch(grid: tuple[int, ...], block: tuple[int, ...]) -> dict[str, Detail]:
    return {
        "grid": "×".join(map(str, grid)),
        "block": "×".join(map(str, block)),
        "gpu_threads": math.prod(grid) * math.prod(block),
    }


def _cuda(rung: Rung, a: torch.Tensor, b: torch.Tensor) -> tuple[Any, dict[str, Detail]]:
    return LoadedRung(rung, a, b), _launch(rung.grid(len(a), b.shape[1]), rung.block)


def _triton(a: torch.Tensor, b: torch.Tensor) -> tuple[Any, dict[str, Detail]]:
    launch = Matmul(a, b).plan(current_device()).launches[0]
    block = launch.options["num_warps"] * launch.architecture.warp_size
    return functools.partial(gpu.matmul, a, b), _launch(launch.grid[:2], (block, 1))


def _contest(label: str, side: int, dtype: str, idea: str, make: Maker) -> Contest | list[Row]:
    try:
        a, b = (device.random_tensor((side, side), dtype, seed) for seed in (1, 2))
        call, details = make(a, b)
        result = call()
    except Exception as error:  # a full or old GPU, or no C compiler for Triton: the CPU's rungs still stand
        print(f"note: the rung {label} is left out: {describe_error(error)}", file=sys.stderr)
        return []
    on_host = a.cpu(), b.cpu()
    copies: dict[str, Callable[[], Any]] = {
        "upload_seconds": lambda: [operand.to(a.device) for operand in on_host],
        "download_seconds": result.cpu,
    }
    details |= {name: fastest_call(copy, 0.01, trials.seconds_on_stream) for name, copy in copies.items()}
    return device.gpu_contest(
        entrants=[Entrant("rung", call)],
        check=device.against_product(a, b, max(2 * torch.finfo(result.dtype).eps, 1e-4)),
        flops=2.0 * side**3,
        bytes=a.nbytes + b.nbytes + result.nbytes,
        precision=dtype,
        details={"idea": idea, **details},
    )


def launch_table(rows: list[Row]) -> text.Table:
    """How the GPU's rungs are launched, and what their copies cost. `rows` is the whole ladder."""
    one_thread = [row.flops_per_s for row in rows if row.device == "cpu" and row.threads == 1]

    def speedup(row: Row, with_copies: bool) -> str:
        copies = row.number("upload_seconds") + row.number("download_seconds")
        return (
            text.times(row.flops / (row.seconds + with_copies * copies) / max(one_thread))
            if one_thread
            else ""
        )

    columns: list[text.Column] = [
        ("rung", lambda row: row.label),
        ("grid", lambda row: str(row.details.get("grid", ""))),
        ("block", lambda row: str(row.details.get("block", ""))),
        ("threads", lambda row: f"{row.number('gpu_threads'):,.0f}" if "grid" in row.details else ""),
        ("copy in", lambda row: text.duration(row.number("upload_seconds"))),
        ("kernel", lambda row: text.duration(row.seconds)),
        ("copy out", lambda row: text.duration(row.number("download_seconds"))),
        ("speed-up", functools.partial(speedup, with_copies=False)),
        ("with copies", functools.partial(speedup, with_copies=True)),
    ]
    table = text.tabulate(
        [row for row in rows if row.device != "cpu"], columns, title="The ladder on the GPU"
    )
    return dataclasses.replace(table, note="These speed-ups are over the fastest rung on one CPU thread.")
