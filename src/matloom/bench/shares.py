"""Holds all rows of a run against the same limits, and tells when those limits moved during the run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from matloom.bench import limits
from matloom.bench.results import Roof, Row
from matloom.bench.tables import figure, plural
from matloom.bench.timing import Occupancy

_BANDWIDTH = "bandwidth"  # a limit's name; the others are precisions
_NOISE = 1.1  # rates within this factor of each other agree
_UNSTEADY_SPREAD = 0.1
_MOST_WAITING = 0.2
_SHORTEST_WATCH = 0.3  # seconds; some systems count a thread's time in ticks of 16 ms

Place = tuple[str, int]  # a device, and a number of threads
Rates = dict[str, float]  # per second, by limit


class Measured(NamedTuple):
    """A row, and the limits that apply to it, as in a `Contest`."""

    row: Row
    precision: str | None = None
    cold: bool = False

    @property
    def place(self) -> Place:
        return self.row.device, self.row.threads

    def rates(self, roof: Roof) -> Rates:
        rates = {self.precision: self.row.flops_per_s} if self.precision in roof.peaks else {}
        # With no peak for its arithmetic, nothing says that bandwidth is what binds a product.
        if self.cold and (rates or not self.row.flops):
            rates[_BANDWIDTH] = self.row.bytes_per_s
        return rates

    def against(self, roof: Roof) -> Row:
        """The row, with its share of the limit that it comes nearest to."""
        shares = {name: rate / _rates(roof)[name] for name, rate in self.rates(roof).items()}
        if not shares:
            return self.row
        nearest = max(shares, key=shares.__getitem__)
        bound = "bandwidth" if nearest == _BANDWIDTH else "compute"
        return dataclasses.replace(self.row, bound=bound, share=shares[nearest])


class Ledger:
    """A run's rows and probes. A limit is the highest rate that any of them reached."""

    def __init__(self) -> None:
        self.measured: list[Measured] = []
        self.occupancy = Occupancy()
        self._probes: dict[Place, list[Roof]] = {}

    def add_probe(self, roof: Roof) -> None:
        self._probes.setdefault((roof.device, roof.threads), []).append(roof)

    def probe_once(self, place: Place) -> None:
        if place not in self._probes:
            self._probes[place] = [limits.measure(*place)]

    def probe_again_where_beaten(self) -> None:
        """A row well above a limit shows that the probes met a slow moment."""
        for place, probes in self._probes.items():
            if len(probes) == 1 and any(self._beaten_limits(place)):
                probes.append(limits.measure(*place))

    def roofs(self) -> list[Roof]:
        return [self._roof(place) for place in self._probes]

    def rows(self) -> list[Row]:
        roofs = dict(zip(self._probes, self.roofs(), strict=True))
        return [
            each.against(roofs[each.place]) if each.place in roofs else each.row for each in self.measured
        ]

    def disturbances(self) -> Iterator[str]:
        for place, probes in self._probes.items():
            first, last = _rates(probes[0]), _rates(probes[-1])
            changes = {
                name: max(first[name] / last[name], last[name] / first[name])
                for name in first
                if name in last
            }
            name = max(changes, key=changes.__getitem__)
            if changes[name] > _NOISE:
                yield (
                    f"{_title(name, place)} was {_speed(name, first[name])} at first, "
                    f"and {_speed(name, last[name])} at the end"
                )
            if place[0] == "cpu":
                yield from self._beaten_limits(place)
        busy = self.occupancy.busy_seconds
        if busy > _SHORTEST_WATCH and (waiting := 1 - self.occupancy.core_seconds / busy) > _MOST_WAITING:
            yield f"matloom waited for a core for {waiting:.0%} of its time"
        spreads = [each.row.spread for each in self.measured]
        unsteady = sum(spread > _UNSTEADY_SPREAD for spread in spreads)
        if 4 * unsteady > len(spreads):
            yield f"times varied by more than ±{_UNSTEADY_SPREAD:.0%} in {unsteady} of {plural(len(spreads), 'row')}"

    def notes(self) -> Iterator[str]:
        """A GPU's probes are the vendor's kernels, which one of ours may beat on a quiet machine."""
        for place in self._probes:
            if place[0] != "cpu":
                yield from self._beaten_limits(place)

    def _probed(self, place: Place) -> Roof:
        return functools.reduce(_raised, map(_rates, self._probes[place]), self._probes[place][0])

    def _rates_of_rows(self, place: Place) -> list[tuple[str, Rates]]:
        roof = self._probed(place)
        return [(each.row.label, each.rates(roof)) for each in self.measured if each.place == place]

    def _roof(self, place: Place) -> Roof:
        return functools.reduce(
            _raised, (rates for _, rates in self._rates_of_rows(place)), self._probed(place)
        )

    def _beaten_limits(self, place: Place) -> Iterator[str]:
        rows = self._rates_of_rows(place)
        for name, probed in _rates(self._probed(place)).items():
            rate, label = max(((rates.get(name, 0), label) for label, rates in rows), default=(0, ""))
            if rate > _NOISE * probed:
                yield (
                    f"{_title(name, place)} was measured at {_speed(name, probed)}, "
                    f"but {label} reached {_speed(name, rate)}, which is taken as the limit"
                )


def _rates(roof: Roof) -> Rates:
    return {**roof.peaks, _BANDWIDTH: roof.bandwidth}


def _raised(roof: Roof, rates: Rates) -> Roof:
    peaks = {name: max(peak, rates.get(name, 0)) for name, peak in roof.peaks.items()}
    return dataclasses.replace(roof, peaks=peaks, bandwidth=max(roof.bandwidth, rates.get(_BANDWIDTH, 0)))


def _title(name: str, place: Place) -> str:
    device, threads = place
    limit = "memory bandwidth" if name == _BANDWIDTH else f"the {name} peak"
    return f"{limit} on {plural(threads, 'thread') if device == 'cpu' else 'the GPU'}"


def _speed(name: str, rate: float) -> str:
    return f"{figure(rate / 1e9)} {'GB/s' if name == _BANDWIDTH else 'GFLOP/s'}"
