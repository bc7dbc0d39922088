"""Timing that holds on a machine whose speed drifts: short rounds in turns, and medians of ratios."""

from __future__ import annotations

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

Call = Callable[[], Any]
Stopwatch = Callable[[Call, int], float]

_SHORTEST_SAMPLE = 200e-6  # faster calls are repeated, so that reading the clock does not count
_LONG_CALL = 1.0  # beside which a warm-up is negligible, so that the first call counts as a round
_HOPELESS = 8  # an entrant this many times slower than the first is not worth a wait in every round
_NAP = 0.011  # longer than the tick at which systems account for other threads' time
_LONGEST_SETTLING = 0.5


@dataclass(frozen=True)
class Entrant:
    """One way to do a case's work."""

    name: str
    call: Call
    check: Callable[[Any], float] | None = None  # a result's error; raises WrongResult. None: the contest's
    work: float = 1.0  # how many times a call does the case's work; under 1 for a part of it
    setting: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext  # held through each turn


@dataclass(frozen=True)
class Effort:
    turn_seconds: float
    case_seconds: float
    fewest_rounds: int
    most_rounds: int


QUICK = Effort(turn_seconds=0.01, case_seconds=0.3, fewest_rounds=3, most_rounds=5)
THOROUGH = Effort(turn_seconds=0.02, case_seconds=1.2, fewest_rounds=3, most_rounds=11)


@dataclass
class Occupancy:
    """How long the calling thread had work, and for how much of that it had a core."""

    busy_seconds: float = 0.0
    core_seconds: float = 0.0

    def watching(self, entrant: Entrant) -> Entrant:
        @contextlib.contextmanager
        def setting() -> Iterator[None]:
            with entrant.setting():
                began, used = time.perf_counter(), time.thread_time()
                yield
                self.core_seconds += time.thread_time() - used
                self.busy_seconds += time.perf_counter() - began

        return replace(entrant, setting=setting)


def wall_clock(call: Call, count: int) -> float:
    """The seconds that `count` calls take."""
    start = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    return time.perf_counter() - start


def let_pools_sleep() -> None:
    """Wait until no thread of this process spins: a pool that does would slow the next entrant."""
    give_up = time.perf_counter() + _LONGEST_SETTLING
    while time.perf_counter() < give_up:
        used = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - used < _NAP / 5:
            return


def fastest_call(call: Call, seconds: float, stopwatch: Stopwatch = wall_clock) -> float:
    """The time of the fastest call among those made in about `seconds`."""
    fastest, spent, count = float("inf"), 0.0, 1
    while spent < seconds:
        sample = max(stopwatch(call, count), 1e-9)
        spent += sample
        fastest = min(fastest, sample / count)
        if sample < _SHORTEST_SAMPLE:
            count *= 4
    return fastest


def race(
    entrants: Sequence[Entrant],
    first_calls: Sequence[float],
    effort: Effort,
    *,
    threaded: bool,
    stopwatch: Stopwatch = wall_clock,
) -> list[list[float]]:
    """Each entrant's seconds for the case's work, round by round. `first_calls` timed the warm-ups."""
    times: list[list[float]] = [[] for _ in entrants]
    if min(first_calls) > _LONG_CALL:
        times = [[seconds / entrant.work] for entrant, seconds in zip(entrants, first_calls, strict=True)]
        if len(entrants) == 1:
            return times

    def dropped_out(index: int) -> bool:
        if index == 0 or not times[index]:
            return False
        # One slow turn may be the host's doing, so the warm-up must agree.
        seconds = min(times[index][0] * entrants[index].work, first_calls[index])
        is_slow = seconds > 4 * effort.turn_seconds
        return is_slow and seconds / entrants[index].work > _HOPELESS * min(times[0])

    # Cores that have slept take a while to come back, and so a turn on several is longer.
    turn_seconds = effort.turn_seconds * (3 if threaded else 1)
    end = time.perf_counter() + effort.case_seconds
    collecting = gc.isenabled()
    gc.disable()
    try:
        while (done := len(times[0])) < effort.most_rounds:
            if done >= effort.fewest_rounds and time.perf_counter() > end:
                break
            # Every other round runs backwards, so that a steady drift favours nobody.
            for index in range(len(entrants))[:: -1 if done % 2 else 1]:
                if dropped_out(index):
                    continue
                entrant = entrants[index]
                if threaded and len(entrants) > 1:
                    let_pools_sleep()
                with entrant.setting():
                    times[index].append(fastest_call(entrant.call, turn_seconds, stopwatch) / entrant.work)
    finally:
        if collecting:
            gc.enable()
    return times


def median_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """The median, and half the interquartile range relative to it."""
    if len(values) == 1:
        return values[0], 0.0
    lower, median, upper = statistics.quantiles(values, method="inclusive")
    return median, (upper - lower) / 2 / median
