"""The layers that are products underneath, beside PyTorch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from matloom.bench import convolutions, sequences
from matloom.bench.cases import Case, Options
from matloom.bench.results import Row
from matloom.bench.tables import Table, standard_table


def cases(options: Options) -> Iterator[Case]:
    yield from convolutions.cases(options)
    yield from sequences.cases(options)


def tables(rows: list[Row]) -> Iterable[Table]:
    return convolutions.tables(rows) if convolutions.owns(rows[0]) else [standard_table(rows)]
