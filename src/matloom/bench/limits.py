"""Probes for the two limits that no kernel can pass: arithmetic in registers, and reading main memory."""

from __future__ import annotations

import ctypes
import functools
import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from matloom import jit
from matloom.bench import machine, timing
from matloom.bench.results import Roof
from matloom.jit import vectors

ROUNDS = 5

_CHAINS = 12  # independent sums: enough to hide an instruction's latency, few enough for 16 registers
_STEPS = 2_000_000
_LINE = 64
_STREAMS = (1, 2, 4, 8)  # processors differ in how many places they can best read at once
_PREFETCH_BYTES = 1024

Probe = Callable[[int, int], None]  # an address, and a count of steps or bytes


def arithmetic_for(dtype: str) -> str | None:
    """Which peak bounds products of this dtype or weight format, if one is measured."""
    if dtype in ("int8", "uint8", "int4"):
        return "int8"
    if "float" not in dtype:
        return None
    return "float64" if dtype == "float64" else "float32"


def measure(device: str, threads: int, rounds: int = ROUNDS) -> Roof:
    """The best that `threads` threads reach in `rounds` tries at each probe."""
    if device != "cpu":
        raise ValueError(f"no probe measures the limits of {device}")
    share = machine.uncached_bytes() * 2 // threads // 4096 * 4096
    timing.let_pools_sleep()
    with ThreadPoolExecutor(threads) as pool:
        start = threading.Barrier(threads)

        def together(probe: Probe, arrays: list[np.ndarray], count: int) -> float:
            def run(array: np.ndarray) -> tuple[float, float]:
                address = array.ctypes.data + -array.ctypes.data % _LINE
                start.wait()
                began = time.perf_counter()
                probe(address, count)
                return began, time.perf_counter()

            starts, ends = zip(*pool.map(run, arrays), strict=True)
            return max(ends) - min(starts)

        zeros = [np.zeros(4096, np.uint8) for _ in range(threads)]
        # Filled by the pool, so that pages are spread over the memory of the cores that read them.
        memory = list(pool.map(lambda _: np.ones(share + _LINE, np.uint8), range(threads)))
        peaks: dict[str, float] = {}
        bandwidth = 0.0
        for _ in range(rounds):
            for name, (probe, operations) in _arithmetic_probes().items():
                rate = threads * _STEPS * operations / together(probe, zeros, _STEPS)
                peaks[name] = max(peaks.get(name, 0), rate)
            for streams in _STREAMS:
                rate = threads * share / together(_reading_probe(streams), memory, share)
                bandwidth = max(bandwidth, rate)
    return Roof(threads=threads, peaks=peaks, bandwidth=bandwidth)


def _compiled(write_body: Callable[[jit.Builder, jit.Pointer, jit.Value], None]) -> Probe:
    code = jit.Builder()
    with code.function("probe", [jit.PTR, jit.I64]) as (address, count):
        write_body(code, address, count)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return signature(jit.load(code.text(), machine.compiler_target(), "probe"))


def _chains_probe(of: jit.Type, step: Callable[[jit.Builder, jit.Value, jit.Value], jit.Value]) -> Probe:
    """Applies `step(code, sum, factor)` over and over to sums that never leave their registers."""

    def body(code: jit.Builder, address: jit.Pointer, steps: jit.Value) -> None:
        values = address.pointer(of)
        sums = [code.variable(of, values[chain]) for chain in range(_CHAINS)]
        factor = values[_CHAINS]
        with code.loop(steps):
            for total in sums:
                total.value = step(code, total.value, factor)
        for chain, total in enumerate(sums):
            values[chain] = total.value

    return _compiled(body)


@functools.cache
def _arithmetic_probes() -> dict[str, tuple[Probe, int]]:
    """For each precision, a probe and the operations in one of its steps."""
    probes = {}
    for name, element in (("float64", jit.F64), ("float32", jit.F32)):
        lanes = machine.vector_bytes() // element.size
        probe = _chains_probe(element.vector(lanes), lambda code, total, x: code.fma(total, x, x))
        probes[name] = probe, 2 * lanes * _CHAINS
    return probes


@functools.cache
def _reading_probe(streams: int) -> Probe:
    def body(code: jit.Builder, address: jit.Pointer, size: jit.Value) -> None:
        line, length = jit.I32.vector(_LINE // 4), size // streams
        sums = [code.variable(line, 0) for _ in range(min(streams, 4))]
        with code.loop(0, length, _LINE) as offset:
            for stream in range(streams):
                place = address.offset(length * stream + offset)
                place.offset(_PREFETCH_BYTES).prefetch()
                sums[stream % len(sums)].value += place.pointer(line)[0]
        total = functools.reduce(operator.add, (each.value for each in sums))
        address.pointer(jit.I32)[0] = vectors.fold(total, operator.add)

    return _compiled(body)
