"""Saved results, put together for one page."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from matloom.bench.results import Results
from matloom.bench.storage import load_results


def load_together(paths: Sequence[Path]) -> Results:
    """One machine's results from several files. Where two measure the same thing, the later file wins."""
    runs = [load_results(path) for path in paths]
    for path, run in zip(paths, runs, strict=True):
        if run.machine.cpu != runs[0].machine.cpu:
            raise ValueError(
                f"{paths[0]} and {path} come from different processors "
                f"({runs[0].machine.cpu[:80]!r} and {run.machine.cpu[:80]!r}); a page shows one"
            )
    rows = {
        (row.suite, row.group, row.label, row.device, row.threads): row for run in runs for row in run.rows
    }
    roofs = {(roof.device, roof.threads): roof for run in runs for roof in run.limits}
    return dataclasses.replace(
        runs[-1],
        rows=list(rows.values()),
        limits=list(roofs.values()),
        failures=[failure for run in runs for failure in run.failures],
        notes=[note for run in runs for note in run.notes],
        disturbances=[sign for run in runs for sign in run.disturbances],
    )
