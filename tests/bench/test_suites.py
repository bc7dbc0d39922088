import itertools

import numpy as np
import pytest
from support.bench import shrink

from matloom.bench import onnx_peer, peers, suites, timing
from matloom.bench.cases import NUMPY, PYTORCH, Options
from matloom.bench.harness import Run
from matloom.bench.products import make_operands, product_contest
from matloom.bench.results import CHARTED_DETAILS
from matloom.bench.suites import ladder, linear, sweep
from matloom.planner import local


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    shrink(monkeypatch)


def measured(suite, **options):
    run = Run([suite], Options(**{"threads": (1,)} | options))
    for rows in run.groups():
        for table in suites.tables(rows):
            assert table.rows and all(len(line) == len(table.headers) for line in table.rows)
    assert (run.results.failures, run.results.notes) == ([], [])
    return run.results.rows


@pytest.mark.parametrize(
    ("rung", "side", "threads"),
    [(rung, 32, 1) for _, rung, _ in ladder._ONE_THREAD_RUNGS] + [(ladder.rungs.cache_blocks, 512, 3)],
)
def test_each_rung_multiplies(rung, side, threads):
    a, b = (each.astype(np.float32) for each in make_operands("uint8", (side,) * 3))
    assert np.array_equal(ladder.compile_rung(rung, side, threads)(a, b), a.astype(float) @ b)


def test_the_ladder_climbs_from_the_textbook_to_int8():
    rows = measured("ladder", threads=(1, 2))
    assert [row.threads for row in rows] == [1] * 5 + [2] * 4
    assert (rows[0].label, rows[-1].dtype) == ("textbook", "int8")
    assert all(row.details.keys() == CHARTED_DETAILS["ladder"].keys() for row in rows)


@pytest.mark.parametrize(("threads", "saved"), [(1, False), (2, True)])
def test_limits_are_saved_for_the_planner_when_all_threads_ran(tmp_path, monkeypatch, threads, saved):
    monkeypatch.setattr(local, "limits_path", lambda: tmp_path / "limits.json")
    rows = {row.label: row for row in measured("limits", threads=(threads,), all_threads=2, quick=True)}
    if saved:
        assert local.load_limits().peaks["float32"] == rows["float32 peak"].flops_per_s
        assert local.load_limits().bandwidth == rows["memory bandwidth"].bytes_per_s
    else:
        assert local.load_limits() is None


def test_narrow_products_meet_peers_in_their_dtype_and_in_float32():
    pytest.importorskip("torch")
    rows = measured("matmul", shapes=((33, 40, 24),), dtypes=("float32", "bfloat16", "int8"))
    both = ["NumPy", "PyTorch", "NumPy float32", "PyTorch float32"]
    assert [[peer.name for peer in row.peers] for row in rows] == [both[:2], both, both]
    assert rows[2].error == 0


def test_a_plain_loop_is_timed_on_part_of_the_work():
    contest = product_contest(
        *make_operands("int8", (512, 512, 512)), Options(threads=(1,), libraries=(NUMPY,))
    )
    ours, plain, blas = contest.entrants
    assert (ours.work, blas.work) == (1, 1)
    assert plain.work == len(plain.call()) / 512 < 0.2


def test_a_peer_whose_pool_is_slow_to_wake_is_timed_on_all_of_the_work(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(timing, "fastest_call", lambda *_: 1e-4 if torch.get_num_threads() == 1 else 1.0)
    with peers.equal_threads(2):
        options = Options(threads=(2,), libraries=(PYTORCH,))
        contest = product_contest(*make_operands("bfloat16", (512, 512, 512)), options)
    assert [entrant.work for entrant in contest.entrants] == [1, 1, 1]


def test_a_checked_product_is_not_left_in_memory_for_the_next_entrant():
    contest = product_contest(*make_operands("int8", (30, 1, 40)), Options(threads=(1,), libraries=(NUMPY,)))
    for entrant in contest.entrants:
        result = entrant.call()
        assert result.any() and entrant.check(result) < 1e-6
        assert not result.any()


def test_the_awkward_and_thin_cases_give_right_results():
    chosen = ("broadcast", "4x4x4", "8x8x8", "::-2")
    rows = measured("matmul", only=chosen, libraries=(NUMPY,))
    assert len(rows) == len(chosen)
    assert {"folded", "copying first"} < {peer.name for row in rows for peer in row.peers}


def test_labels_tell_a_suites_cases_apart():
    for name in ("matmul", "linear", "ladder"):
        cases = [(case.label, case.threads) for case in suites.load(name).cases(Options(threads=(1, 2)))]
        assert len(set(cases)) == len(cases)


def test_linear_shows_each_formats_size_and_error():
    rows = measured("linear", shapes=((4, 96, 48),), libraries=(NUMPY,))
    assert all(row.details.keys() == CHARTED_DETAILS["linear"].keys() for row in rows)
    auto = {row.dtype: row for row in rows if row.details["input_format"] == "auto"}
    assert tuple(auto) == linear.FORMATS
    narrowing = [auto[name] for name in ("float32", "float16", "int8", "int4")]
    for wider, narrower in itertools.pairwise(narrowing):
        assert wider.error < narrower.error and wider.number("weight_bytes") > narrower.number("weight_bytes")


def test_linear_times_the_epilogue_and_packing():
    assert len(measured("linear", only=("int4 gelu", "int4 packing"))) == 2


def test_onnx_runtime_is_a_peer_for_integer_weights():
    if not onnx_peer.is_installed():
        pytest.skip("needs onnx and onnxruntime")
    rows = measured("linear", shapes=((3, 70, 20),), dtypes=("int8", "int4"))
    errors = [peer.error for row in rows for peer in row.peers if peer.name == "ONNX Runtime"]
    assert len(errors) == 2 and errors[0] < 0.02 < errors[1] < 0.15


def test_a_seed_fixes_the_sweeps_shapes():
    def shapes(**options):
        return [case.label.split()[1] for case in sweep.cases(Options(threads=(1, 2), **options))]

    assert shapes(seed=1) == shapes(seed=1, dtypes=("int8",)) != shapes(seed=2)
    assert len(shapes()) == 300


def test_the_sweep_reports_the_geometric_mean_and_the_worst_ten(monkeypatch):
    monkeypatch.setattr(sweep, "_SHORTEST_CALL", 0)
    monkeypatch.setattr(sweep, "_QUICK_SHAPES", 14)
    rows = measured("sweep", quick=True, dtypes=("float32",), libraries=(NUMPY,))
    ratios = np.array([row.peers[0].ratio for row in rows])
    summary, worst = sweep.tables(rows)
    assert float(summary.rows[0][2][:-1]) == pytest.approx(np.exp(np.log(ratios).mean()), rel=0.01, abs=0.006)
    assert [line[0] for line in worst.rows] == [rows[i].label for i in ratios.argsort(kind="stable")[:10]]
