"""The suites on a GPU. `--device cuda` takes a suite's cases from the module of its name here, if any.

A suite with no such module reads `options.device` itself, and builds on `device.py`.
"""

import sys

from matloom.gpu import devices

DEVICES = ("cpu", "cuda")


def check_device(name: str) -> None:
    """Refuse, with the cause, a `--device` that cannot be timed."""
    if name not in DEVICES:
        raise ValueError(f"unknown device {name!r}; choose cpu, or cuda for NVIDIA's and AMD's GPUs alike")
    if name == "cuda" and devices.current_device().place == "cpu":
        raise ValueError("with TRITON_INTERPRET set, kernels run on the CPU: unset it to time a GPU")


def is_usable() -> bool:
    """Whether there is a GPU to time. Where there is one but something is missing, a note says what."""
    if not devices.list_devices():
        return False
    try:
        check_device("cuda")
    except (ImportError, OSError, ValueError) as error:
        print(f"note: the GPU is left out: {error}", file=sys.stderr)
        return False
    return True
