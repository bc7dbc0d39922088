"""Engines: what each can do, and the named constants that say how near it comes to the hardware's limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from matloom.planner.files import read_data
from matloom.planner.hardware import LOCAL, Device
from matloom.planner.parsing import choose
from matloom.planner.precisions import Precision

Basis = Literal["measured", "related", "bound"]


class Efficiency(NamedTuple):
    """An engine's constants. The defaults are those of a perfect one."""

    compute: float = 1  # share of the peak that matrix products reach
    narrow_compute: float = 1  # what is left of that share each time a narrower format doubles the peak
    expert_compute: float = 1  # and what is left of it in routed experts
    bandwidth: float = 1  # share of the bandwidth at which weights are read
    expert_bandwidth: float = 1  # what is left of that share in routed experts
    attention_compute: float = 1  # share of the peak that attention over a whole prompt reaches
    cache_compute: float = 1  # share of the peak that attention of one token to its cache reaches
    cache_bandwidth: float = 1  # share of the bandwidth at which the cache is read
    link: float = 1  # share of the interconnect's bandwidth
    overlap: float = 100  # arithmetic and reading take the norm of this order: 1 is their sum, ∞ the longer
    unpack_operations: float = 0  # float32 operations to widen a quantized weight, for few rows
    convert_passes: float = 0  # times a quantized weight passes through memory widened, for many rows
    activation_passes: float = 0  # times each activation passes through memory
    score_passes: float = 0  # times each attention score does
    layer_us: float = 0  # launching a layer's kernels
    expert_layer_us: float = 0  # and routing in a layer with experts
    sequence_us: float = 0  # sampling and scheduling one sequence's next token
    hop_us: float = 0  # latency of one stage of a collective
    exposed: float = 0  # share of the transfers beside computation that still delay it
    bubble: float = 0  # share of a plain pipeline's bubble that the schedule leaves


@dataclass(frozen=True)
class Engine:
    name: str
    serves: bool = True
    trains: bool = False
    chunk: int = 8192  # tokens of prompt in one pass
    by_layer: bool = False  # splits only by layers, and keeps one decoding batch in flight
    narrow_cache: bool = False  # keeps the cache in float8 when weights are 8- or 4-bit floats
    unquantized_bits: float = 16  # of the matrices that a checkpoint exempts from quantization


ENGINES = {
    engine.name: engine
    for engine in (
        Engine("tensorrt-llm", narrow_cache=True),
        Engine("vllm", narrow_cache=True),
        Engine("llama.cpp", chunk=512, by_layer=True, unquantized_bits=8.5),
        Engine("mlx-lm", chunk=2048),
        Engine("gpt-fast"),
        Engine("pytorch", trains=True),
        Engine("torchtitan", serves=False, trains=True),
        Engine("llm-foundry", serves=False, trains=True),
        Engine("megatron-core", serves=False, trains=True),
        Engine("matloom", trains=True),
    )
}

_ALIASES = {
    **dict.fromkeys(("trt-llm", "tensorrt", "tensorrt-llm pytorch backend"), "tensorrt-llm"),
    **dict.fromkeys(("megatron", "megatron-lm"), "megatron-core"),
    "mlx": "mlx-lm",
    "torch": "pytorch",
}
# Compiled PyTorch is what these two are made of, so their measurements are its measurements.
_PYTORCH = {False: "gpt-fast", True: "torchtitan"}


def find_engine(name: object, training: bool) -> Engine:
    engine = ENGINES[choose("engine", name, ENGINES, _ALIASES)]
    able = [other.name for other in ENGINES.values() if (other.trains if training else other.serves)]
    if engine.name not in able:
        task = "training" if training else "inference"
        raise ValueError(f"{engine.name} is not an engine for {task}; choose from {', '.join(able)}")
    return engine


def usual_engine(device: Device, precision: Precision, training: bool) -> Engine:
    if device.name == LOCAL:
        return ENGINES["matloom"]
    if training:
        return ENGINES["pytorch"]
    if precision.name.startswith("mlx"):
        return ENGINES["mlx-lm"]
    if precision.name.startswith("q") or device.shared_memory:
        return ENGINES["llama.cpp"]
    return ENGINES[{"NVIDIA": "tensorrt-llm", "AMD": "vllm"}.get(device.vendor, "pytorch")]


def profile(engine: Engine, device: Device, training: bool) -> str:
    """The name of the constants for an engine on a device. llama.cpp has other kernels for Apple's GPUs."""
    if engine.name == "llama.cpp" and device.vendor == "Apple":
        return "llama.cpp-metal"
    return _PYTORCH[training] if engine.name == "pytorch" else engine.name


def adjusted(efficiency: Efficiency, family: Mapping[str, Any]) -> Efficiency:
    """An engine's constants on a family of devices, which scales the shares of its limits."""
    scaled = {name: getattr(efficiency, name) * family[limit] for name, limit in _SCALED_BY.items()}
    return efficiency._replace(**scaled)


_SCALED_BY = {
    "compute": "compute",
    "attention_compute": "attention",
    "bandwidth": "bandwidth",
    "cache_bandwidth": "bandwidth",
    "link": "link",
}


@cache
def fitted() -> dict[str, Any]:
    """What scripts/fit_planner.py wrote."""
    return read_data("fitted")


@cache
def _own() -> dict[str, Any]:
    return read_data("matloom_engine")


def calibration(
    engine: Engine, device: Device, precision: Precision, training: bool
) -> tuple[Efficiency, Basis]:
    """The constants for a job, and how well measurements back them."""
    if engine.name == "matloom" and device.kind == "cpu":
        own = _own()
        constants = own["constants"] | own["precisions"].get(precision.name, {})
        return Efficiency(**constants), "related"
    name = profile(engine, device, training)
    constants, family = fitted()["engines"].get(name), fitted()["families"].get(device.family)
    if constants is None or family is None:
        return Efficiency(), "bound"
    basis: Basis = "measured" if device.name in fitted()["measured"][name] else "related"
    return adjusted(Efficiency(**constants), family), basis


def speed_range(engine: Engine, basis: Basis, phase: str) -> tuple[float, float]:
    """The likely lowest and highest speed, as multiples of the expected one."""
    low, high = _own()["range"] if engine.name == "matloom" else fitted()["ranges"][basis][phase]
    return min(low, 1), max(high, 1)
