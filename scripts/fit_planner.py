"""Fit the planner's efficiency constants to published measurements, and report the cross-validated error.

    python scripts/fit_planner.py ../shared/planner            # the errors
    python scripts/fit_planner.py ../shared/planner --write    # and src/matloom/planner/data/fitted.toml

The folder holds measured.csv and configs/. The loss is robust, on the logarithm of time, and each constant
is drawn toward a value that was set beforehand, so one that few rows inform stays near it.
"""

from __future__ import annotations

import argparse
import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from matloom.planner import engines
from matloom.planner.engines import Efficiency, adjusted, profile
from matloom.planner.hardware import find_device
from matloom.planner.job import Job
from matloom.planner.request import make_request
from matloom.planner.search import best_job
from matloom.planner.speed import bound_seconds, modelled_seconds
from matloom.planner.work import Work, phases

TASKS = ("prefill", "decode", "generate", "train")
OUTPUT = Path(engines.__file__).parent / "data" / "fitted.toml"

# For each constant: its prior value, the prior's spread in natural logarithms, and its limits.
PRIORS = {
    "compute": (0.75, 0.3, 0.05, 1),
    "narrow_compute": (0.9, 0.2, 0.3, 1),
    "expert_compute": (0.7, 0.5, 0.05, 1),
    "bandwidth": (0.85, 0.2, 0.2, 1),
    "expert_bandwidth": (0.9, 0.3, 0.2, 1),
    "attention_compute": (0.45, 0.7, 0.01, 1),
    "cache_compute": (0.2, 1.5, 0.001, 1),
    "cache_bandwidth": (0.8, 0.4, 0.05, 1),
    "link": (0.7, 0.5, 0.05, 1),
    "overlap": (2.5, 0.5, 1, 8),
    "stream_operations": (5, 1.5, 0.01, 200),
    "unpack_operations": (2, 1.5, 0.01, 100),
    "convert_passes": (0.3, 1.5, 0.01, 10),
    "activation_passes": (2, 1, 0.1, 50),
    "dispatch_passes": (4, 1, 0.1, 50),
    "ring_overhead": (0.5, 1, 0.01, 2),
    "score_passes": (0.1, 2.5, 0.001, 50),
    "layer_us": (60, 1, 1, 2000),
    "expert_layer_us": (40, 1, 1, 2000),
    "sequence_us": (5, 1.5, 0.01, 5000),
    "hop_us": (6, 1, 0.5, 200),
    "exposed": (0.4, 1, 0.01, 1),
    "bubble": (0.7, 0.7, 0.05, 1),
}
FAMILY_PRIORS = {
    "compute": (1, 0.2, 0.3, 1.5),
    "attention": (1, 0.3, 0.3, 2),
    "bandwidth": (1, 0.1, 0.5, 1.2),
    "link": (1, 0.4, 0.1, 1.4),
}
KINSHIP = {False: 0.3, True: 0.7}  # correlation between engines that serve, and between those that train
FAMILY_KINSHIP = 0.45
NOISE = 0.08  # errors well above this count as outliers
ITERATIONS = 25


@dataclass(frozen=True)
class Row:
    """A measurement, as the seconds that the work of its phases took."""

    task: str
    model: str
    job: Job
    works: tuple[Work, Work]
    seconds: float

    @property
    def profile(self) -> str:
        return profile(self.job.engine, self.job.device, self.job.training)

    @property
    def pair(self) -> tuple[str, str]:
        return self.model, self.job.device.name


def plan_keywords(record: dict[str, str]) -> dict[str, object]:
    """The arguments of `matloom.plan` for a row of measured.csv."""
    training = record["task"] == "train"
    recompute = re.search(r"recompute=(\w+)", record["note"])
    return {
        "task": "training" if training else "inference",
        "engine": record["engine"].split()[0],
        "precision": record["precision"],
        "count": int(record["count"]),
        "parallel": record["parallelism"] or None,
        "batch": int(record["batch"]) if record["batch"] else None,
        "prompt": max(1, int(record["input_len"])),
        "generate": max(1, int(record["output_len"] or 200)),  # gpt-fast's default
        "recompute": recompute[1] if recompute else None,
    }


def read_rows(folder: Path) -> Iterator[Row]:
    with (folder / "measured.csv").open(newline="", encoding="utf-8-sig") as file:
        records = [record for record in csv.DictReader(file) if "suspect" not in record["note"]]
    for record in records:
        request = make_request(folder / "configs" / f"{record['model']}.json", **plan_keywords(record))
        job = best_job(request.job(find_device(record["hardware"])[0]), request.choices)
        task, metric, value, work = record["task"], record["metric"], float(record["value"]), phases(job)
        tokens = job.batch * (job.prompt if task in ("prefill", "train") else job.generate)
        if metric.endswith(("_ms", "latency_s")):
            seconds = value / 1000 if metric.endswith("_ms") else value
        else:
            seconds = tokens / value / (job.split.devices if metric.endswith("per_device") else 1)
        works = (work["prefill"], work["decode"]) if task == "generate" else (work[task], Work())
        yield Row(task, record["model"], job, works, seconds)


class Problem:
    """All rows at once. The unknowns are logarithms: each engine's constants, then each family's factors."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.engines = sorted({row.profile for row in rows})
        self.families = sorted({str(row.job.device.family) for row in rows})
        priors = [*PRIORS.values()] * len(self.engines) + [*FAMILY_PRIORS.values()] * len(self.families)
        prior, _, lowest, highest = np.array(priors, dtype=float).T
        self.prior, self.limits = np.log(prior), (np.log(lowest), np.log(highest))
        self.precision = np.linalg.inv(self._covariance())
        # For each row, the places of its engine's constants and its family's factors among the unknowns.
        self.places = np.array([self._places(row.profile, str(row.job.device.family)) for row in rows])
        self.works = [Work(*np.array([row.works[i] for row in rows]).T) for i in range(2)]
        self.bounds = [np.array([bound_seconds(row.works[i]) for row in rows]) for i in range(2)]
        self.serving = np.array([not row.job.training for row in rows])
        self.measured = np.log([row.seconds for row in rows])
        # Many rows of one sweep share their quirks, so they say less than as many separate ones.
        sweeps = Counter((row.profile, row.pair, row.task) for row in rows)
        self.weights = np.array([min(1, 4 / sweeps[row.profile, row.pair, row.task]) ** 0.5 for row in rows])

    def _covariance(self) -> np.ndarray:
        """Of the priors. Engines for the same task are alike, and so are families that share a word."""
        trains = {row.profile: row.job.training for row in self.rows}
        by_engine = [
            [1 if a == b else KINSHIP[trains[a]] * (trains[a] == trains[b]) for a in self.engines]
            for b in self.engines
        ]
        words = [set(family.split("-")) for family in self.families]
        by_family = [[1 if a == b else FAMILY_KINSHIP * len(a & b) for a in words] for b in words]
        first, second = (
            np.kron(kinship, np.diag([spread**2 for _, spread, _, _ in priors.values()]))
            for kinship, priors in ((by_engine, PRIORS), (by_family, FAMILY_PRIORS))
        )
        apart = np.zeros((len(first), len(second)))
        return np.block([[first, apart], [apart.T, second]])

    def _places(self, engine: str, family: str) -> list[int]:
        first = self.engines.index(engine) * len(PRIORS)
        second = len(self.engines) * len(PRIORS) + self.families.index(family) * len(FAMILY_PRIORS)
        return [*range(first, first + len(PRIORS)), *range(second, second + len(FAMILY_PRIORS))]

    def residuals(self, unknowns: np.ndarray, nudge: np.ndarray | float = 0) -> np.ndarray:
        """The logarithm of expected over measured time."""
        values = np.moveaxis(np.exp(unknowns[self.places] + nudge), -1, 0)
        constants = Efficiency(**dict(zip(PRIORS, values, strict=False)))
        family = dict(zip(FAMILY_PRIORS, values[len(PRIORS) :], strict=True))
        efficiency = adjusted(constants, family, self.serving)
        parts = zip(self.works, self.bounds, strict=True)
        seconds = sum(np.maximum(modelled_seconds(work, efficiency), bound) for work, bound in parts)
        return np.log(seconds) - self.measured

    def fit(self, used: np.ndarray) -> np.ndarray:
        """Gauss-Newton from the priors, with reweighting for a Cauchy loss that tightens as it goes."""
        unknowns, step = self.prior.copy(), 1e-5
        nudges = step * np.eye(self.places.shape[1])[:, None, :]
        for iteration in range(ITERATIONS):
            residuals = self.residuals(unknowns)
            slopes = np.zeros((len(self.rows), len(unknowns)))
            np.put_along_axis(slopes, self.places, (self.residuals(unknowns, nudges) - residuals).T / step, 1)
            noise = max(NOISE, 0.5 * 0.8**iteration)
            weights = used * self.weights / (noise**2 + residuals**2)
            gradient = slopes.T @ (weights * residuals) + self.precision @ (unknowns - self.prior)
            curvature = (slopes.T * weights) @ slopes + self.precision
            free = np.where(gradient > 0, unknowns > self.limits[0], unknowns < self.limits[1])
            change = np.linalg.solve(curvature[np.ix_(free, free)], gradient[free])
            unknowns[free] -= np.clip(change, -0.5, 0.5)
            unknowns = np.clip(unknowns, *self.limits)
        return unknowns

    def cross_validate(self, group: Callable[[Row], object], folds: int | None) -> np.ndarray:
        """Each row's residual under a fit that saw nothing of its group."""
        groups = list(dict.fromkeys(group(row) for row in self.rows))
        fold = np.array([groups.index(group(row)) for row in self.rows]) % (folds or len(groups))
        residuals = np.zeros(len(self.rows))
        for left_out in set(fold):
            residuals[fold == left_out] = self.residuals(self.fit(fold != left_out))[fold == left_out]
        return residuals

    def by_task(self, residuals: np.ndarray) -> dict[str, np.ndarray]:
        return {task: residuals[[row.task == task for row in self.rows]] for task in TASKS}


def median_error(residuals: np.ndarray) -> float:
    """Of expected against measured tokens per second."""
    return float(np.median(np.abs(np.expm1(-residuals))))


def as_toml(problem: Problem, unknowns: np.ndarray, left_out: dict[str, np.ndarray]) -> str:
    values = iter(np.exp(unknowns))
    tables: dict[str, dict[str, object]] = {}
    for kind, names, keys in (
        ("engines", problem.engines, PRIORS),
        ("families", problem.families, FAMILY_PRIORS),
    ):
        for name in names:
            tables[f'{kind}."{name}"'] = {key: float(f"{next(values):.4g}") for key in keys}
    tables["measured"] = {
        f'"{name}"': sorted({row.job.device.name for row in problem.rows if row.profile == name})
        for name in problem.engines
    }
    for basis, residuals in left_out.items():
        tables[f"ranges.{basis}"] = {
            task: np.exp(np.quantile(errors, [0.1, 0.9])).round(3).tolist()
            for task, errors in problem.by_task(residuals).items()
        }
    header = (
        "# Written by scripts/fit_planner.py; engines.py explains the constants. A range holds the 10th and\n"
        "# 90th percentiles of measured over expected speed, on rows that were left out of the fit.\n"
    )
    return header + "".join(
        f"\n[{title}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for title, table in tables.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the planner's constants")
    parser.add_argument("--folds", type=int, help="fewer and larger folds, instead of one for each group")
    arguments = parser.parse_args()
    problem = Problem(list(read_rows(arguments.folder)))
    unknowns = problem.fit(np.ones(len(problem.rows)))
    pairs = problem.cross_validate(lambda row: row.pair, arguments.folds)
    devices = problem.cross_validate(lambda row: row.job.device.name, arguments.folds)
    print(f"{'median error':24}", *(f"{task:>9}" for task in TASKS))
    print(f"{'rows':24}", *(f"{len(rows):9}" for rows in problem.by_task(pairs).values()))
    for title, residuals in (
        ("in the fit", problem.residuals(unknowns)),
        ("model and device unseen", pairs),
        ("device unseen", devices),
    ):
        print(
            f"{title:24}", *(f"{median_error(errors):9.1%}" for errors in problem.by_task(residuals).values())
        )
    if arguments.write:
        OUTPUT.write_text(
            as_toml(problem, unknowns, {"measured": pairs, "related": devices}), encoding="utf-8"
        )


if __name__ == "__main__":
    main()
