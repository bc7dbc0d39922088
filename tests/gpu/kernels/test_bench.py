"""The GPU suites check and record their rows. Under the interpreter their times mean nothing."""

import pytest
from support.gpu import PLACE, torch

from matloom.bench import suites, timing
from matloom.bench.cases import Options
from matloom.bench.checks import WrongResult
from matloom.bench.gpu import device, layers, rungs, sequence
from matloom.bench.harness import Run
from matloom.bench.results import CHARTED_DETAILS


@pytest.fixture(autouse=True)
def _one_short_round(monkeypatch, tmp_path):
    monkeypatch.setenv("MATLOOM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "QUICK", timing.Effort(1e-6, 0, 1, 1))
    monkeypatch.setattr(device, "_PROBE_SECONDS", 1e-6)


def run(suite, **options):
    measuring = Run([suite], Options(threads=(1,), quick=True, device="cuda", **options))
    tables = [table for rows in measuring.groups() for table in suites.tables(rows)]
    assert not measuring.results.failures
    return measuring.results, tables


def test_products_meet_the_vendor_and_the_devices_limits():
    results, (table,) = run("matmul", shapes=((32, 64, 48),), dtypes=("tf32", "bfloat16", "int8"))
    assert [(row.device, len(row.peers)) for row in results.rows] == [("cuda", 2)] * 3
    assert results.limits[0].device == "cuda" and all(row.share for row in results.rows)
    assert f"vs {device.vendor_library()}" in table.headers


def test_a_product_that_the_vendor_refuses_is_timed_without_it(monkeypatch):
    def refuse(*operands, **keywords):
        raise ValueError("two e5m2 matrices are not supported")  # as on a GPU, from torch 2.10 on

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    results, _ = run("matmul", shapes=((32, 64, 48),), dtypes=("float8_e5m2",))
    assert [peer.name for peer in results.rows[0].peers] == [device.DISPATCH]
    assert "two e5m2 matrices" in results.notes[0]


def test_layers_report_their_formats_error():
    results, _ = run("linear", shapes=((2, 64, 32),), dtypes=("float16", "int4"))
    assert results.rows[0].error < 0.002 < 0.03 < results.rows[1].error < 0.15


def test_limits():
    _, (table,) = run("limits")
    assert table.rows[-1][0].startswith("memory bandwidth")


def test_the_ladder_goes_on_from_the_cpu(monkeypatch):
    monkeypatch.setattr("matloom.bench.suites.ladder.SIDE", 128)
    if PLACE == "cpu":
        monkeypatch.setattr(rungs, "LoadedRung", lambda rung, a, b: lambda: a.float() @ b.float())
    results, (_, launches) = run("ladder", only=("textbook", "CUDA naive", "Triton", "cuBLAS", "rocBLAS"))
    assert [row.label for row in results.rows][-2:] == ["Triton", device.vendor_library()]
    if results.rows[1].label == "CUDA naive":
        assert launches.rows[0][:4] == ["CUDA naive", "8×8", "16×16", "16,384"]


def test_a_rung_that_cannot_run_is_left_out_with_its_cause(monkeypatch, capsys):
    def no_compiler(a, b):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("matloom.bench.suites.ladder.SIDE", 128)
    monkeypatch.setattr(rungs.gpu, "matmul", no_compiler)
    results, _ = run("ladder", only=("Triton", "cuBLAS", "rocBLAS"))
    assert [row.label for row in results.rows] == [device.vendor_library()]
    assert "Triton is left out: RuntimeError: Failed to find C compiler" in capsys.readouterr().err


def test_attention_is_checked_before_it_is_timed():
    contest = layers.contest("float16", (1, 2, 20, 16), (1, 1, 20, 16))
    assert all(contest.check(entrant.call()) < 1e-3 for entrant in contest.entrants)


@pytest.mark.parametrize("wrong", [float("nan"), 70.0])
def test_one_wrong_element_fails_a_product(wrong):
    a = torch.ones(64, 64, device=PLACE)
    result = a @ a
    result[3, 5] = wrong
    with pytest.raises(WrongResult):
        device.against_product(a, a, 1e-3)(result)


def test_the_sequence_suite_records_what_the_report_charts(monkeypatch):
    for name, value in (("_TOKENS", (8,)), ("_LSTM_WIDTH", 16), ("_ATTENTION_WIDTH", 32), ("_HEADS", 2)):
        monkeypatch.setattr(sequence, name, value)
    monkeypatch.setattr(sequence, "QUICK", timing.QUICK)
    rows = [row for case in sequence.cases(Options(threads=(1,), quick=True)) for row in case.prepare()]
    assert all(row.details.keys() == CHARTED_DETAILS["sequence"].keys() for row in rows)
    assert [cells[-1] for cells in next(sequence.tables(rows)).rows] == ["8", "1", "16", "2"]


def test_rows_that_a_suite_times_itself_meet_the_runs_own_limits(monkeypatch):
    for name, value in (("_TOKENS", (8,)), ("_LSTM_WIDTH", 16), ("QUICK", timing.QUICK)):
        monkeypatch.setattr(sequence, name, value)
    results, _ = run("sequence", only=("LSTM",))
    (roof,) = results.limits
    assert [row.share for row in results.rows] == [
        row.flops_per_s / roof.peaks["float16"] for row in results.rows
    ]
