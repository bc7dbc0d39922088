"""NumPy's own tests of `matmul`, from its wheel, with ours in its place."""

import importlib.util
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import matloom


def load_their_tests():
    """By path, or pytest would take seconds to rewrite its assertions."""
    path = Path(np.__file__).parent / "_core" / "tests" / "test_multiarray.py"
    if not path.exists():
        pytest.skip("this NumPy comes without its tests", allow_module_level=True)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    # NumPy's own markers change with its version, and we refuse those that we do not know.
    with mock.patch.object(pytest.mark, "_config", None):
        spec.loader.exec_module(module)
    return module


theirs = load_their_tests()


class NumpyWithOurMatmul:
    """Some of the tests call `np.matmul`. NumPy itself must stay as it is, since ours falls back on it."""

    def __getattr__(self, name):
        return matloom.matmul if name == "matmul" else getattr(np, name)


class TestMatmul(theirs.TestMatmul):
    matmul = staticmethod(matloom.matmul)

    @pytest.fixture(autouse=True)
    def with_our_matmul(self, monkeypatch):
        monkeypatch.setattr(theirs, "np", NumpyWithOurMatmul())
