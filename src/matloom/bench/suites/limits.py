"""This machine's arithmetic peaks and memory bandwidth, which are saved for `matloom plan --on local`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator

from matloom.bench import limits, machine
from matloom.bench import tables as text
from matloom.bench.cases import Case, Options
from matloom.bench.results import Roof, Row
from matloom.planner import local

_GROUP = "This machine's limits"


def cases(options: Options) -> Iterator[Case]:
    for threads in options.threads:
        prepare = functools.partial(_measure, threads, options)
        yield Case(group=_GROUP, label="limits", threads=threads, prepare=prepare, headline=True)


def _measure(threads: int, options: Options) -> Roof:
    roof = limits.measure("cpu", threads, rounds=limits.ROUNDS * (1 if options.quick else 4))
    # The planner stands for the whole machine, so a run on fewer threads leaves its figures alone.
    if threads == options.all_threads:
        try:
            figures = roof.peaks, roof.bandwidth, local.interpreter_slowness()
            local.save_limits(local.Limits(machine.describe().cpu, threads, *figures))
        except OSError as error:
            print(f"note: the limits could not be saved for `matloom plan`: {error}", file=sys.stderr)
    return roof


def tables(rows: list[Row]) -> Iterator[text.Table]:
    counts = list(dict.fromkeys(row.threads for row in rows))
    lines: dict[str, list[str]] = {}
    for row in rows:
        name = f"{row.label}, {'GFLOP/s' if row.flops else 'GB/s'}"
        lines.setdefault(name, [name]).append(text.figure((row.flops_per_s or row.bytes_per_s) / 1e9))
    headers = ["limit", *(text.plural(count, "thread") for count in counts)]
    yield text.Table(rows[0].group, headers, list(lines.values()))
