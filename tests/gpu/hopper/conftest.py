"""Hopper's kernel runs on a Hopper GPU if there is one, and else on the CPU with its instructions emulated."""

import ctypes
import dataclasses
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from matloom.gpu import cuda, devices
from matloom.gpu.architectures import SM_90

_ENTRY = """
extern "C" bool launch(const char* bytes, int blocks, int threads, int cluster) {
    Params params;
    memcpy(&params, bytes, sizeof params);
    return emulator::launch(blocks, threads, cluster, [&] { packed_linear(params); });
}
"""


def _tensor_maps(element_bytes, shape, row_bytes, box, swizzled):
    def at(address):
        # What the driver demands of a map.
        assert address % 16 == row_bytes % 16 == box[1] * element_bytes % 16 == 0
        assert min(*shape, *box) > 0 and max(box) <= 256 and row_bytes >= shape[1] * element_bytes
        return struct.pack("8q64x", address, element_bytes, *shape, row_bytes, *box, swizzled)

    return at


def _launcher(library, blocks, threads, cluster, shared_bytes, device):
    assert cluster <= 8 and blocks % cluster == 0 and shared_bytes <= SM_90.shared_bytes

    def start(params):
        library.launch.restype = ctypes.c_bool
        assert library.launch(params, blocks, threads, cluster), "the kernel's threads wait for each other"

    return start


@pytest.fixture(scope="module")
def hopper(tmp_path_factory):
    """The device, with so few multiprocessors that small layers are planned as large ones are."""
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings.nvrtc")
    from matloom.gpu import hopper
    from matloom.gpu.hopper import launch

    gpus = devices.list_devices()
    if gpus and gpus[0].architecture.has_cuda_linear:
        yield dataclasses.replace(gpus[0], processors=4)
        return
    if not shutil.which("g++"):
        pytest.skip("needs a Hopper GPU, or g++")
    libraries = {}

    def load(variant, device):
        if variant not in libraries:
            folder = tmp_path_factory.mktemp("hopper")
            for name, text in hopper.sources().items():
                (folder / name).write_text(text + _ENTRY * name.endswith(".cu"), encoding="utf-8")
            shutil.copy(Path(__file__).with_name("emulated_ptx.h"), folder / "ptx.cuh")
            definitions = [f"-D{name}={value}" for name, value in variant.definitions().items()]
            flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
            subprocess.run(
                ["g++", "-x", "c++", *flags, *definitions, "linear.cu", "-o", "kernel.so"],
                cwd=folder,
                check=True,
            )
            libraries[variant] = ctypes.CDLL(str(folder / "kernel.so"))
        return libraries[variant]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_load", load)
        patch.setattr(cuda, "tensor_maps", _tensor_maps)
        patch.setattr(cuda, "launcher", _launcher)
        patch.setattr(cuda, "enter_context", lambda device: None)
        yield devices.Device("cpu", "an emulator", SM_90, processors=4)
