"""A part of the page that is made from data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from matloom.bench.results import CHARTED_DETAILS, Results, Row
from matloom.bench.tables import Table, plural
from matloom.report.charts import Figure

MOST_ROWS = 120  # in one section, which keeps the page small whatever the results hold


@dataclass(frozen=True)
class Findings:
    sentence: str
    figures: Sequence[Figure]
    table: Table


def charted_rows(results: Results, suite: str, *positive: str) -> list[Row]:
    """The suite's rows that have every detail which its charts read, and these ones above zero."""
    return [
        row
        for row in results.rows
        if row.suite == suite
        and CHARTED_DETAILS[suite].keys() <= row.details.keys()
        and all(row.number(name) > 0 for name in positive)
    ]


def workers(row: Row) -> str:
    """What a row ran on: "2 threads", or a GPU's name in torch."""
    return plural(row.threads, "thread") if row.device == "cpu" else row.device


def strength(row: Row) -> tuple[bool, int]:
    """Orders rows by the hardware that they ran on."""
    return row.device != "cpu", row.threads
