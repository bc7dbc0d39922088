import numpy as np
import pytest
from support.bench import shrink

import matloom
from matloom.bench import convolutions, suites
from matloom.bench.cases import LIBRARIES, Options
from matloom.bench.checks import WrongResult
from matloom.bench.convolutions import Layer
from matloom.bench.harness import Run


def test_resnet_50_has_23_distinct_convolutions():
    layers = convolutions.resnet50(1)
    assert len(layers) == 23 and layers[-1] == Layer(1, 512, 512, 7, 3)


@pytest.mark.parametrize("libraries", [LIBRARIES, ()])
def test_rows_are_checked_and_laid_out(monkeypatch, libraries):
    if libraries:
        pytest.importorskip("torch")
    shrink(monkeypatch)
    monkeypatch.setattr(convolutions, "_TYPICAL", (Layer(3, 16, 24, 11, 3, 2),))
    monkeypatch.setattr(convolutions, "_POOLED", Layer(3, 16, 16, 11, 3, 2))
    run = Run(
        ["layers"], Options(threads=(1,), only=("3x16x11x11",), dtypes=("float32",), libraries=libraries)
    )
    for rows in run.groups():
        (table,) = suites.tables(rows)
        assert ("channels-first" in table.headers) == bool(libraries)
    assert (run.results.failures, run.results.notes) == ([], [])
    assert len(run.results.rows) == (4 if libraries else 3)


@pytest.mark.parametrize("wrong", [np.nan, 0.5])
def test_one_wrong_element_fails_the_check(wrong):
    layer = Layer(2, 12, 8, 9, 3, groups=2)
    x, w = layer.operands("float32")
    result, check = matloom.conv2d(x, w, **layer.options), convolutions._mixed_check(layer, x, w)
    assert check(result) < 1e-6
    result[1, 5, 8, 0] += wrong
    with pytest.raises(WrongResult):
        check(result)
