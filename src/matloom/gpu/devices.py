"""Which GPUs there are, or why there are none. Importing it needs neither torch nor Triton."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from matloom.gpu.architectures import SM_90, Architecture, nearest_architecture

_GET_TORCH = "install a CUDA or ROCm build of PyTorch (https://pytorch.org/get-started)"


class GpuUnavailableError(OSError):
    """There is no GPU, no driver for it, or none that is new enough."""


@dataclass(frozen=True, eq=False)
class Device:
    """A place to run kernels. `place` is its name in torch, such as `cuda:0`."""

    place: str
    name: str
    architecture: Architecture
    processors: int
    memory_bytes: int = 0
    cache_bytes: int = 0

    def __str__(self) -> str:
        memory = f"{self.memory_bytes / 2**30:.0f} GiB"
        return f"{self.name} ({self.architecture.name}, {self.processors} processors, {memory})"


# With so few processors, products that the interpreter can afford reach every kind of tile.
_INTERPRETER = Device("cpu", "Triton's interpreter", SM_90, processors=4)


def require(module: str, name: str) -> ModuleType:
    """Import a part of the `gpu` extra, or say in one line what is missing."""
    try:
        return import_module(module)
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
        state = "is not installed" if absent else f"does not import ({' '.join(str(error).split())})"
        # Each build of PyTorch brings the Triton that suits it, and PyPI's would overwrite ROCm's.
        advice = _GET_TORCH if module == "triton" else "pip install 'matloom[gpu]'"
        raise ImportError(f"the GPU back end needs {name}, which {state}: {advice}") from None


def interpreting() -> bool:
    """Whether Triton runs kernels in its interpreter, on the CPU."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")
    return True


def _why_no_gpu(torch: ModuleType) -> str:
    cpu_only = not (torch.version.cuda or torch.version.hip)
    if not _has_driver():
        advice = f", then {_GET_TORCH}" if cpu_only else ""
        return (
            f"no GPU driver was found: on a machine with a GPU, install NVIDIA's driver or AMD's ROCm{advice}"
        )
    if cpu_only:
        return f"PyTorch {torch.__version__} was built without GPU support: {_GET_TORCH}"
    return (
        "no GPU was found: check nvidia-smi or rocm-smi, CUDA_VISIBLE_DEVICES, "
        f"and that the driver is new enough for PyTorch {torch.__version__}"
    )


@cache
def _describe(index: int) -> Device:
    facts = import_module("torch").cuda.get_device_properties(index)
    amd_name = getattr(facts, "gcnArchName", "").partition(":")[0]
    name = amd_name if amd_name.startswith("gfx") else f"sm_{facts.major}{facts.minor}"
    return Device(
        f"cuda:{index}",
        facts.name,
        nearest_architecture(name),
        facts.multi_processor_count,
        facts.total_memory,
        getattr(facts, "L2_cache_size", 0),
    )


def current_device() -> Device:
    """torch's current GPU, or the interpreter if it is switched on. Raises what is missing for either."""
    torch = require("torch", "PyTorch")
    require("triton", "Triton")
    if interpreting():
        return _INTERPRETER
    if not torch.cuda.is_available():
        raise GpuUnavailableError(_why_no_gpu(torch))
    return _describe(torch.cuda.current_device())


def device_of(tensor: Any) -> Device:
    """The device that a tensor lies on."""
    if tensor.is_cuda:
        return _describe(tensor.get_device())
    device = current_device()
    if device.place != str(tensor.device):
        raise ValueError(
            f"matloom.gpu takes tensors on a GPU or NumPy arrays, not a tensor on {tensor.device}"
        )
    return device


def list_devices() -> list[Device]:
    """Every GPU that torch sees. Without a driver, torch is not even imported."""
    if not _has_driver():
        return []
    try:
        torch = import_module("torch")
    except ImportError:
        return []
    return [
        _describe(index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]
