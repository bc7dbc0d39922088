"""What is said when something is missing."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from matloom.cli import main
from matloom.gpu import devices


def pretend_torch(monkeypatch, *, driver, cuda, facts=None):
    gpus = SimpleNamespace(
        is_available=lambda: bool(facts),
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_properties=lambda index: facts,
    )
    torch = SimpleNamespace(__version__="2.11.0", version=SimpleNamespace(cuda=cuda, hip=None), cuda=gpus)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace())
    monkeypatch.setattr(devices, "_has_driver", lambda: driver)
    monkeypatch.setattr(devices, "_describe", devices._describe.__wrapped__)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize(
    ("driver", "cuda", "words"),
    [
        (False, "13.0", "no GPU driver"),
        (True, None, "built without GPU support"),
        (True, "13.0", "no GPU was found"),
    ],
)
def test_one_line_says_why_there_is_no_gpu(monkeypatch, capsys, driver, cuda, words):
    pretend_torch(monkeypatch, driver=driver, cuda=cuda)
    assert devices.list_devices() == []
    assert main(["bench", "matmul", "--device", "cuda"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("module", "name", "advice"),
    [
        ("torch", "PyTorch", r"pip install 'matloom\[gpu\]'"),
        ("triton", "Triton", "install a CUDA or ROCm build"),
    ],
)
def test_a_missing_package_says_what_brings_it(monkeypatch, module, name, advice):
    pretend_torch(monkeypatch, driver=True, cuda="13.0")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {name}, which is not installed: {advice}"):
        devices.current_device()


@pytest.mark.parametrize(
    ("amd_name", "target"), [("NVIDIA H100", "sm_90"), ("gfx942:sramecc+:xnack-", "gfx942")]
)
def test_info_lists_gpus(monkeypatch, capsys, amd_name, target):
    facts = SimpleNamespace(
        name="Some GPU",
        gcnArchName=amd_name,
        major=9,
        minor=0,
        multi_processor_count=132,
        total_memory=80 << 30,
    )
    pretend_torch(monkeypatch, driver=True, cuda="13.0", facts=facts)
    assert main(["info"]) == 0
    assert f"Some GPU ({target}, 132 processors, 80 GiB)" in capsys.readouterr().out


def test_the_gpu_extra_leaves_triton_to_pytorch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))[
        "project"
    ]
    assert not any("triton" in requirement for requirement in project["optional-dependencies"]["gpu"])


def test_an_unknown_device_is_refused(capsys):
    assert main(["bench", "matmul", "--device", "tpu"]) == 2
    assert "choose cpu, or cuda" in capsys.readouterr().err
