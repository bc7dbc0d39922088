"""The GPU's arithmetic peaks and memory bandwidth."""

import dataclasses
from collections.abc import Iterator

from matloom.bench.cases import Case, Options
from matloom.bench.gpu.device import gpu_case, measure_limits
from matloom.bench.results import Row
from matloom.bench.suites import limits
from matloom.bench.tables import Table
from matloom.gpu.devices import current_device


def cases(options: Options) -> Iterator[Case]:
    group = f"The limits of {current_device().name}"
    yield gpu_case(group=group, label="limits", prepare=lambda: measure_limits(1), headline=True)


def tables(rows: list[Row]) -> Iterator[Table]:
    return (dataclasses.replace(table, headers=["limit", "GPU"]) for table in limits.tables(rows))
