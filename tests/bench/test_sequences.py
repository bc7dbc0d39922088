import numpy as np
import pytest
from support.bench import shrink

import matloom
from matloom.bench import sequences, suites
from matloom.bench.cases import PYTORCH, Options
from matloom.bench.harness import Run
from matloom.bench.results import CHARTED_DETAILS
from matloom.bench.sequences import Attention
from matloom.bench.suites import sequence

WITH_AND_WITHOUT_TORCH = pytest.mark.parametrize("libraries", [(), (PYTORCH,)])


@pytest.fixture(autouse=True)
def small(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(
        sequences, "_prefill", lambda tokens: Attention(1, 4, 2, tokens // 32, tokens // 32, 16)
    )
    monkeypatch.setattr(sequences, "_DECODING", Attention(1, 8, 2, 1, 100, 16, causal=False))
    monkeypatch.setattr(sequences, "_STEPS", 3)
    monkeypatch.setattr(sequence, "_TOKENS", (8, 40))


def measure(suite, libraries=(), **options):
    if libraries:
        pytest.importorskip("torch")
    run = Run([suite], Options(libraries=libraries, **{"threads": (1,)} | options))
    tables = [table for rows in run.groups() for table in suites.tables(rows)]
    return run.results, tables


@WITH_AND_WITHOUT_TORCH
def test_each_kind_of_row_is_checked_beside_its_peers(libraries):
    results, _ = measure(
        "layers", libraries, only=("attention 32x32", "attention 1x100", "lstm width=256 batch=1")
    )
    assert not results.failures and not results.notes
    assert len(results.rows) == (9 if libraries else 7)
    assert all((row.ratio_to_fastest([PYTORCH]) is not None) == bool(libraries) for row in results.rows)


def test_a_wrong_result_is_not_timed(monkeypatch):
    attention = matloom.attention
    monkeypatch.setattr(matloom, "attention", lambda *operands, causal: attention(*operands))
    results, _ = measure("layers", only=("attention 32x32 float32",))
    assert len(results.failures) == 1 and not results.rows


def test_the_two_layers_have_as_many_weights():
    counts = [
        sum(each.size for each in layer.weights() if each.ndim == 2) for layer in sequence._LAYERS.values()
    ]
    assert counts == [sequence._WEIGHTS] * 2


@WITH_AND_WITHOUT_TORCH
def test_sequence_rows_have_what_the_report_charts(libraries):
    results, tables = measure("sequence", libraries, threads=(1, 2), quick=True)
    assert not results.failures and not results.notes and len(tables) == 1 + len(libraries)
    assert all(row.details.keys() == CHARTED_DETAILS["sequence"].keys() for row in results.rows)
    assert np.allclose([row.number("tokens_per_s") * row.seconds for row in results.rows], 40)
    steps = [row.number("serial_steps") for row in results.rows if row.threads == 2]
    assert steps == [40, 1, 80, 2][: 4 if libraries else 2]
