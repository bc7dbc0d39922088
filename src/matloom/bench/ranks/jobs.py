"""The measurements. Every rank runs each, also those that have no part in it and only wait."""

from __future__ import annotations

import dataclasses
import statistics
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from matloom.bench import checks
from matloom.bench.ranks import costs
from matloom.bench.ranks.strategies import Trainer, trainer
from matloom.bench.ranks.team import TIMEOUT
from matloom.bench.ranks.workload import Workload

_TOLERANCES = {"float32": 2e-5, "bfloat16": 3e-2}
_ROUND_BYTES, _MOST_CALLS = 1 << 23, 50


class Entry(NamedTuple):
    ranks: int
    accelerated: bool = True
    apart: bool = False  # each rank trains on its share of the batch, and tells the others nothing


class Measured(NamedTuple):
    seconds: list[float]  # of the slowest rank, round by round
    communication_share: float
    peak_bytes: float  # of the fullest rank
    error: float


def all_reduce(size: int, device: str, rounds: int) -> list[float]:
    """The seconds that a sum of `size` bytes over all ranks takes, round by round."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    message = torch.full((size // 4,), rank + 1.0, device=device)
    dist.all_reduce(message)
    if costs.combined([float((message != ranks * (ranks + 1) / 2).any())], dist.ReduceOp.MAX)[0]:
        raise checks.WrongResult("the sum over the ranks is wrong")
    message.zero_()
    calls = min(max(_ROUND_BYTES // size, 1), _MOST_CALLS)

    def repeat() -> None:
        for _ in range(calls):
            dist.all_reduce(message)

    return [
        costs.combined([costs.timed(repeat, device)[0] / calls], dist.ReduceOp.MAX)[0] for _ in range(rounds)
    ]


@lru_cache(maxsize=1)
def _reference(work: Workload) -> dict[str, Tensor]:
    return trainer(dataclasses.replace(work, dtype="float32"), "", None, accelerated=False).first_gradients()


def _checked(own: Trainer | None, work: Workload) -> float:
    """The worst error of a gradient on any rank, against plain PyTorch in one process."""
    expected, error = _reference(work), 0.0
    for name, gradient in own.first_gradients().items() if own else ():
        try:
            error = max(error, checks.against(expected[name], _TOLERANCES[work.dtype])(gradient))
        except checks.WrongResult:
            error = float("inf")
    if (error := costs.combined([error], dist.ReduceOp.MAX)[0]) > _TOLERANCES[work.dtype]:
        raise checks.WrongResult("its gradients are not those of plain PyTorch in one process")
    return error


def _peak_bytes(own: Trainer | None) -> float:
    peak = 0
    if own:
        moments = [each for state in own.optimizer.state.values() for each in state.values()]
        peak = costs.peak_bytes(own.step, [*own.model.parameters(), *moments])
    return costs.combined([peak], dist.ReduceOp.MAX)[0]


class _Ready(NamedTuple):
    """An entry after its first steps. A rank that has no part in it has no trainer."""

    own: Trainer | None
    error: float = 0.0
    peak_bytes: float = 0.0


def _ready(entry: Entry, work: Workload, strategy: str = "") -> _Ready:
    group = dist.new_group(list(range(entry.ranks)), TIMEOUT) if strategy else None
    own = None
    if dist.get_rank() < entry.ranks:
        mesh = None if group is None else DeviceMesh.from_group(group, work.device)
        share = dataclasses.replace(work, tokens=work.tokens // entry.ranks) if entry.apart else work
        own = trainer(share, strategy, mesh, accelerated=entry.accelerated)
    if entry.apart:
        if own:
            own.step()
        return _Ready(own)
    # The peak is that of the second step, in which DistributedDataParallel also rearranges its buckets.
    return _Ready(own, _checked(own, work), _peak_bytes(own))


@lru_cache(maxsize=1)
def _without_strategy(entries: tuple[Entry, ...], work: Workload) -> dict[Entry, _Ready]:
    """These are the same under every strategy."""
    return {entry: _ready(entry, work) for entry in entries}


def _turn(own: Trainer | None, entry: Entry, device: str) -> tuple[float, float]:
    """A step's seconds, and the share of them for which the average rank does not compute."""
    costs.combined([0], dist.ReduceOp.MAX)
    seconds, computing = costs.timed(own.step, device) if own else (0.0, 0.0)
    if own and device == "cuda":
        computing = costs.computing_seconds_on_gpu(own.step, seconds)
    (seconds,), (computing,) = map(
        costs.combined, ([seconds], [computing]), (dist.ReduceOp.MAX, dist.ReduceOp.SUM)
    )
    return seconds, min(max(1 - computing / entry.ranks / seconds, 0.0), 1.0) if entry.ranks > 1 else 0.0


def train(
    work: Workload, strategy: str, entries: list[Entry], threads: int, rounds: int
) -> dict[Entry, Measured]:
    """Check each entry, and time them in turns."""
    torch.set_num_threads(threads)
    shared = _without_strategy(tuple(entry for entry in entries if entry.apart or entry.ranks == 1), work)
    ready = {entry: shared.get(entry) or _ready(entry, work, strategy) for entry in entries}
    turns: dict[Entry, list[tuple[float, float]]] = {entry: [] for entry in entries}
    for index in range(rounds):
        # Every other round runs backwards, so that a steady drift favours nobody.
        for entry in entries[:: -1 if index % 2 else 1]:
            turns[entry].append(_turn(ready[entry].own, entry, work.device))
    return {
        entry: Measured(
            [seconds for seconds, _ in own],
            statistics.median(share for _, share in own),
            ready[entry].peak_bytes,
            ready[entry].error,
        )
        for entry, own in turns.items()
    }
