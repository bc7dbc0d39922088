import os
import subprocess
import sys
from pathlib import Path

import pytest

from matloom.gpu.devices import interpreting, list_devices


@pytest.mark.skipif(interpreting() or bool(list_devices()), reason="the cases run in this process")
def test_every_kernel_is_right_under_the_interpreter():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        str(Path(__file__).parent / "kernels"),
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    assert " passed" in run.stdout
