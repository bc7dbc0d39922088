"""Makes the benchmark brief, for tests that run it for its results and not for its times."""

from matloom.bench import limits, machine, timing
from matloom.bench.suites import ladder, linear, sweep


def shrink(monkeypatch):
    one_round = timing.Effort(turn_seconds=1e-9, case_seconds=0, fewest_rounds=1, most_rounds=1)
    monkeypatch.setattr(timing, "QUICK", one_round)
    monkeypatch.setattr(timing, "THOROUGH", one_round)
    monkeypatch.setattr(timing, "let_pools_sleep", lambda: None)
    monkeypatch.setattr(machine, "uncached_bytes", lambda: 1 << 16)
    monkeypatch.setattr(limits, "_STEPS", 1000)
    monkeypatch.setattr(limits, "_WAKING_STEPS", 1)
    monkeypatch.setattr(ladder, "SIDE", 64)
    monkeypatch.setattr(linear, "_LAYERS", ((96, 48),))
    monkeypatch.setattr(sweep, "_LARGEST_SIDE", 40)
