import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from matloom.gpu import ladder
from matloom.gpu.devices import list_devices

ROWS, DEPTH, COLUMNS = 67, 72, 136

each_rung = pytest.mark.parametrize("rung", ladder.RUNGS, ids=lambda rung: rung.name)


def operands(rung):
    generator = np.random.default_rng(0)
    depth, columns = (DEPTH, COLUMNS) if rung.dtype == "float16" else (DEPTH - 1, COLUMNS - 3)
    return (generator.normal(size=shape).astype(rung.dtype) for shape in ((ROWS, depth), (depth, columns)))


def assert_product(c, a, b):
    np.testing.assert_allclose(c, a.astype(np.float64) @ b, rtol=0, atol=5e-5)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_each_rung_is_right_on_cpu_threads(tmp_path):
    parts = [Path(__file__).with_name("thread_shim.h").read_text()]
    for rung in ladder.RUNGS:
        element = "Half" if rung.dtype == "float16" else "float"
        parts.append(f"""
            namespace {rung.name}_file {{
            {rung.source()}
            extern "C" void run_{rung.name}({element}* a, {element}* b, float* c, int m, int k, int n) {{
                shim::launch(Index{rung.grid(ROWS, COLUMNS)}, Index{rung.block},
                             [=] {{ {rung.name}(a, b, c, m, k, n); }});
            }}
            }}""")
    command = [
        "g++",
        "-x",
        "c++",
        "-shared",
        "-fPIC",
        "-fno-strict-aliasing",
        "-o",
        tmp_path / "rungs.so",
        "-",
    ]
    subprocess.run(command, input="\n".join(parts).encode(), check=True)
    library = ctypes.CDLL(str(tmp_path / "rungs.so"))
    for rung in ladder.RUNGS:
        a, b = operands(rung)
        # A row of NaN after each matrix shows a read or a write past its end.
        padded = [np.vstack([x, np.full_like(x[:1], np.nan)]) for x in (a, b)]
        c = np.full((ROWS + 1, b.shape[1]), np.nan, np.float32)
        pointers = [ctypes.c_void_p(x.ctypes.data) for x in (*padded, c)]
        library[f"run_{rung.name}"](*pointers, ROWS, *b.shape)
        assert_product(c[:-1], a, b)
        assert np.isnan(c[-1]).all()


@each_rung
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_each_rung_compiles_with_its_sums_in_registers(rung, target):
    pytest.importorskip("cuda.bindings.nvrtc")
    ptx, machine_code = ladder.compile_rung(rung, target)
    assert machine_code.startswith(b"\x7fELF") and f".entry {rung.name}(" in ptx
    assert ("mma.sync" in ptx) == (rung.name == "tensor_cores")
    assert ".local" not in ptx


def test_a_target_that_nvrtc_lacks_is_named():
    pytest.importorskip("cuda.bindings.nvrtc")
    with pytest.raises(OSError, match=r"naive\.cu for sm_1:"):
        ladder.compile_rung(ladder.RUNGS[0], "sm_1")


@each_rung
@pytest.mark.skipif(
    not any(gpu.architecture.backend == "cuda" for gpu in list_devices()), reason="needs an NVIDIA GPU"
)
def test_each_rung_is_right_on_the_gpu(rung):
    import torch

    a, b = operands(rung)
    assert_product(
        ladder.LoadedRung(rung, torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda())().cpu().numpy(), a, b
    )
