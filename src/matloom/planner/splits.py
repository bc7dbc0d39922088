"""The ways to divide a model and its batch between devices."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from matloom.planner.hardware import MAX_DEVICES
from matloom.planner.models.shape import Model
from matloom.planner.parsing import choose, show, whole_number

_ALIASES = {
    "dp": "data",
    "attention_dp": "data",
    "fsdp": "sharded",
    "tp": "tensor",
    "pp": "pipeline",
    "layer_split": "pipeline",
    "ep": "expert",
    "cp": "context",
}
# A sequence is not cut into shorter pieces than this unless the user asks.
_SHORTEST_PIECE = 8192


class Split(NamedTuple):
    """Degrees whose product is the number of devices. Along `expert`, all but the experts is replicated."""

    data: int = 1
    sharded: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    context: int = 1

    @property
    def devices(self) -> int:
        return math.prod(self)

    @property
    def replicas(self) -> int:
        """Groups of devices that each take their own sequences."""
        return self.data * self.sharded * self.expert

    def __str__(self) -> str:
        return (
            ",".join(f"{axis}={degree}" for axis, degree in self._asdict().items() if degree > 1) or "whole"
        )


def parse_split(parallel: object, count: int | None, model: Model) -> Split:
    """A mapping, or text such as `tensor=4,pp=2`, checked against the devices and the model."""
    if isinstance(parallel, str):
        pairs = [item.partition("=")[::2] for item in parallel.replace(",", " ").split()]
    elif isinstance(parallel, Mapping):
        pairs = list(parallel.items())
    else:
        raise ValueError(f"parallel must map axes to degrees, as in {{'tensor': 4}}, not {show(parallel)}")
    degrees = {}
    for name, degree in pairs:
        axis = choose("axis of parallelism", name, Split._fields, _ALIASES)
        if axis in degrees:
            raise ValueError(f"parallel gives {axis} twice")
        degrees[axis] = whole_number(f"the {axis} degree", degree, MAX_DEVICES)
    split = Split(**degrees)
    if count and split.devices == count * split.expert:
        # Many engines count the expert degree inside the data-parallel one.
        for axis in ("data", "sharded"):
            if getattr(split, axis) % split.expert == 0:
                split = split._replace(**{axis: getattr(split, axis) // split.expert})
                break
    if split.devices != (count or min(split.devices, MAX_DEVICES)):
        limit = f"count is {count}" if count else f"the limit is {MAX_DEVICES:,}"
        raise ValueError(f"the degrees in parallel multiply to {split.devices:,} devices, but {limit}")
    if model.heads % split.tensor:
        raise ValueError(f"tensor={split.tensor} does not divide the model's {model.heads} attention heads")
    if split.pipeline > model.layers:
        raise ValueError(f"pipeline={split.pipeline} is more than the model's {model.layers} layers")
    if model.experts.count % split.expert:
        experts = model.experts.count if model.experts.layers else "no"
        raise ValueError(f"expert={split.expert} does not suit a model with {experts} experts")
    return split


def splits(count: int, model: Model, length: int, *, training: bool, by_layer: bool) -> Iterator[Split]:
    """The splits of `count` devices that are worth comparing. `by_layer` engines split only layers."""
    for tensor in (1,) if by_layer else _divisors(math.gcd(count, model.heads)):
        for expert in (1,) if by_layer else _divisors(math.gcd(count // tensor, model.experts.count)):
            for context in _divisors(count // tensor // expert):
                if context > 1 and (by_layer or length < context * _SHORTEST_PIECE):
                    break
                rest = count // (tensor * expert * context)
                for pipeline in _divisors(rest):
                    if pipeline > model.layers:
                        break
                    copies = rest // pipeline
                    yield Split(copies, 1, tensor, pipeline, expert, context)
                    if training and copies > 1:
                        yield Split(1, copies, tensor, pipeline, expert, context)


@lru_cache(maxsize=4096)
def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
