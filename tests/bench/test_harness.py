import sys
import types

import numpy as np
import pytest
import threadpoolctl

import matloom
from matloom.bench import limits, peers, suites
from matloom.bench.cases import Case, Contest, Options
from matloom.bench.checks import against
from matloom.bench.harness import Run
from matloom.bench.results import Roof
from matloom.bench.timing import Entrant


@pytest.fixture
def run_of(monkeypatch):
    """Runs a suite of one contest, whose entrants return these values and take these seconds."""

    def run(*entries, **contest):
        entrants = [Entrant(name, lambda value=value: np.array([value])) for name, value, _ in entries]
        seconds = {entrant.call: entry[2] for entrant, entry in zip(entrants, entries, strict=True)}
        settings = {"flops": 1e9, "bytes": 1e8, "stopwatch": lambda call, count: count * seconds[call]}
        prepared = Contest(entrants=entrants, check=against([1.0], 1e-6), **settings | contest)
        case = Case(group="g", label="the case", threads=1, prepare=lambda: prepared)
        monkeypatch.setattr(suites, "load", lambda *_: types.SimpleNamespace(cases=lambda options: [case]))
        roof = Roof(threads=1, peaks={"float32": 100e9}, bandwidth=5e9)
        monkeypatch.setattr(limits, "measure", lambda device, threads: roof)
        running = Run(["made up"], Options(threads=(1,)))
        list(running.groups())
        return running.results

    return run


def test_a_row_has_ratios_and_the_share_of_the_peak(run_of):
    (row,) = run_of(("matloom", 1, 0.04), ("peer", 1, 0.06)).rows
    assert (row.seconds, row.bound, row.share) == (0.04, "compute", pytest.approx(0.25))
    assert [(peer.name, peer.ratio) for peer in row.peers] == [("peer", pytest.approx(1.5))]


def test_bandwidth_binds_operands_that_are_out_of_cache(run_of):
    (row,) = run_of(("matloom", 1, 0.04), cold=True).rows
    assert (row.bound, row.share) == ("bandwidth", pytest.approx(0.5))


@pytest.mark.parametrize("value", [1.01, np.nan])
def test_a_wrong_result_gets_no_speed(run_of, value):
    results = run_of(("matloom", value, 0.04), ("peer", 1, 0.06))
    assert not results.rows
    assert results.failures[0].startswith("the case")


def test_a_wrong_peer_is_left_out_with_a_note(run_of):
    results = run_of(("matloom", 1, 0.04), ("liar", 2, 0.01))
    assert results.rows[0].peers == []
    assert "liar" in results.notes[0]


def test_everybody_gets_the_same_threads_and_then_their_own_back():
    def counts():
        pools = [
            pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"
        ]
        torch = sys.modules.get("torch")
        return [matloom.get_threads(), *pools, *([torch.get_num_threads()] if torch else [])]

    before = counts()
    with peers.equal_threads(1):
        assert set(counts()) == {1}
    assert counts() == before


@pytest.mark.parametrize(
    ("words", "label", "chosen"),
    [
        ("int4 batch=1", "576x576 int4 batch=1", True),
        ("int4 batch=1", "576x576 int4 batch=16", False),
        ("float16", "bfloat16 4x4x4", False),
        ("1024 nt", "float32 1024x1024x1024 NT", True),
        ("nt", "int8 1024x1024x1024", False),
        ("4x4x4", "float32 64x4x4", False),
        ("skinny", "float32 1x4096x4096", True),
        ("[::2", "float32 [::2,::2]", True),
    ],
)
def test_only_matches_whole_words_and_numbers(words, label, chosen):
    case = Case(group="Skinny products", label=label, threads=1, prepare=list)
    assert Options(threads=(1,), only=(words,)).selects(case) is chosen
