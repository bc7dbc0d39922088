"""What the benchmark knows and records of the machine that it runs on."""

from __future__ import annotations

import platform
from importlib import metadata

import llvmlite.binding as llvm

import matloom
from matloom import jit
from matloom.bench.results import Machine
from matloom.bench.tables import plural

_PACKAGES = ("numpy", "llvmlite", "ml_dtypes", "torch", "triton", "onnxruntime")
_LEAST_UNCACHED_BYTES = 128 << 20


def compiler_target() -> jit.Machine:
    return jit.Machine(
        llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    )


def vector_bytes() -> int:
    return 32


def uncached_bytes() -> int:
    """A size of data that comes from main memory each time it is read through."""
    return _LEAST_UNCACHED_BYTES


def _versions() -> dict[str, str]:
    versions = {"matloom": matloom.__version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def describe() -> Machine:
    return Machine(
        cpu=llvm.get_host_cpu_name(),
        target="native",
        threads=matloom.get_threads(),
        system=f"{platform.system()} {platform.machine()}",
        versions=_versions(),
    )


def one_line(machine: Machine) -> str:
    return f"{machine.cpu}, {machine.target}, {plural(machine.threads, 'thread')}, {machine.system}"
