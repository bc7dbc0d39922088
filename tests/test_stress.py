import os
import sys
from pathlib import Path

import pytest
from support.processes import run


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_a_short_stress_run():
    program = "sys.argv[1:] = ['--seconds', '12']\nfrom support.stress import main\nsys.exit(main())"
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    summary = run(program, PYTHONPATH=path, OPENBLAS_NUM_THREADS="1")
    assert int(summary.split()[0]) >= 8


def test_numba_in_the_same_process():
    pytest.importorskip("numba")
    program = """
        import numba
        total = numba.njit(lambda a: a.sum())
        ones = np.ones((64, 64), np.float32)
        print(total(ones), total(matloom.matmul(ones, ones)), total(matloom.matmul(ones[0], ones)))
    """
    assert run(program) == "4096.0 262144.0 4096.0"
