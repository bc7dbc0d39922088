"""The timing rules, on stopwatches that are told what to read."""

import contextlib

import pytest

from matloom.bench.timing import Effort, Entrant, fastest_call, median_and_spread, race

THREE_ROUNDS = Effort(turn_seconds=0.01, case_seconds=0, fewest_rounds=3, most_rounds=3)


def told(call, count):
    return sum(call() for _ in range(count))


def run(entrants, first_calls=None):
    return race(entrants, first_calls or [0] * len(entrants), THREE_ROUNDS, threaded=False, stopwatch=told)


def test_entrants_take_turns_in_alternating_order_inside_their_settings():
    log = []

    @contextlib.contextmanager
    def setting():
        log.append("(")
        yield
        log.append(")")

    run(
        [
            Entrant("a", lambda: log.append("a") or 0.02),
            Entrant("b", lambda: log.append("b") or 0.02, setting=setting),
        ]
    )
    assert "".join(log) == "a(b)(b)aa(b)"


def test_a_turn_keeps_its_fastest_call():
    readings = iter([0.004, 0.002, 0.005, 0.001])
    assert fastest_call(lambda: next(readings), 0.01, told) == 0.002


def test_short_calls_are_timed_in_batches():
    counts = []
    assert fastest_call(None, 0.01, lambda _, count: counts.append(count) or count * 1e-6) == pytest.approx(
        1e-6
    )
    assert len(counts) < 60


def test_times_are_for_one_case_whatever_a_call_does():
    times = run([Entrant("rotation", lambda: 0.04, work=4), Entrant("part", lambda: 0.02, work=0.5)])
    assert times == [[0.01] * 3, [0.04] * 3]


def test_a_hopeless_peer_runs_one_round():
    entrants = [Entrant("ours", lambda: 0.02), Entrant("slow", lambda: 2.0)]
    assert list(map(len, run(entrants, [0.02, 2.0]))) == [3, 1]


def test_a_long_first_call_counts_as_a_round():
    assert run([Entrant("alone", None)], [5.0]) == [[5.0]]


def test_one_disturbed_round_moves_neither_median_nor_spread():
    assert median_and_spread([9, 10, 11, 10, 90]) == (10, 0.05)


@pytest.mark.parametrize("delayed", [0, 1])
def test_one_slow_turn_drops_nobody(delayed):
    turns = [iter([5.0 if index == delayed else 0.02, 0.02, 0.02]) for index in range(2)]
    entrants = [Entrant(name, each.__next__) for name, each in zip("ab", turns, strict=True)]
    assert [len(times) for times in run(entrants, [0.02, 0.02])] == [3, 3]
