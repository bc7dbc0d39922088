"""CUDA C through NVRTC and the driver: compiling, loading, tensor maps and launches."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

from matloom.gpu.devices import require
from matloom.jit import cache as disk_cache

TENSOR_MAP_BYTES = 128

# A map takes microseconds to encode. A model's layers share a few layouts, and torch reuses addresses.
_LAYOUTS_KEPT = 256
_ADDRESSES_KEPT = 2048
_STREAMS_KEPT = 64


@cache
def driver() -> ModuleType:
    return require("cuda.bindings.driver", "cuda-bindings")


@cache
def nvrtc() -> ModuleType:
    """NVRTC's bindings, once it is sure that the library behind them is there."""
    module = require("cuda.bindings.nvrtc", "cuda-bindings")
    try:
        module.nvrtcVersion()
    except RuntimeError:
        raise ImportError("CUDA C needs NVRTC, which was not found: pip install 'matloom[gpu]'") from None
    return module


def checked(outcome: tuple[Any, ...]) -> Any:
    """The value that a call of CUDA's returned after its status, if any."""
    status, *values = outcome
    if status:
        raise OSError(f"CUDA reported {getattr(status, 'name', status)}")
    return values[0] if values else None


def compile_source(sources: Mapping[str, str], target: str, options: Sequence[str] = ()) -> tuple[str, bytes]:
    """PTX and machine code for a target such as `sm_90`. It needs no GPU and no driver.

    `sources` are texts by their file names: the first is compiled, and may include the others.
    """
    compiler = nvrtc()
    (name, *header_names), (text, *headers) = (
        [each.encode() for each in part] for part in zip(*sources.items(), strict=True)
    )
    program = checked(compiler.nvrtcCreateProgram(text, name, len(headers), headers, header_names))

    def output(kind: str) -> bytes:
        buffer = bytes(checked(getattr(compiler, f"nvrtcGet{kind}Size")(program)))
        checked(getattr(compiler, f"nvrtcGet{kind}")(program, buffer))
        return buffer

    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={target}", *options)]
        if compiler.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise OSError(f"NVRTC cannot compile {name.decode()} for {target}: {log}")
        return output("PTX").rstrip(b"\0").decode(), output("CUBIN")
    finally:
        compiler.nvrtcDestroyProgram(program)


def machine_code(sources: Mapping[str, str], target: str, options: Sequence[str]) -> bytes:
    """`compile_source`'s machine code, kept in matloom's cache folder."""
    facts = (nvrtc().nvrtcVersion()[1:], dict(sources), target, tuple(options))
    key = "cuda-" + hashlib.sha256(repr(facts).encode()).hexdigest()
    if not (code := disk_cache.read(key)):
        code = compile_source(sources, target, options)[1]
        disk_cache.write(key, code)
    return code


class _Thread(threading.local):
    has_context = False


this_thread = _Thread()


def enter_context(device: int) -> None:
    """Give this thread the context that torch uses on its current device. A new thread has none."""
    api = driver()
    checked(api.cuCtxSetCurrent(checked(api.cuDevicePrimaryCtxRetain(checked(api.cuDeviceGet(device))))))
    this_thread.has_context = True


def load_function(code: bytes, name: str, shared_bytes: int = 0) -> Any:
    """A kernel, in the current context."""
    api = driver()
    function = checked(api.cuModuleGetFunction(checked(api.cuModuleLoadData(code)), name.encode()))
    limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(api.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@lru_cache(_LAYOUTS_KEPT)
def tensor_maps(
    element_bytes: int, shape: tuple[int, int], row_bytes: int, box: tuple[int, int], swizzled: bool
) -> Callable[[int], bytes]:
    """From a matrix's address, the map by which the TMA finds its boxes. Sizes are (rows, columns)."""
    api = driver()
    # The bindings' own function would hand the driver a map that is not aligned as it demands.
    encode = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled
    dtype = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}")
    layout = (
        (ctypes.c_uint64 * 2)(*shape[::-1]),
        (ctypes.c_uint64 * 1)(row_bytes),
        (ctypes.c_uint32 * 2)(*box[::-1]),
        (ctypes.c_uint32 * 2)(1, 1),
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
        getattr(api.CUtensorMapSwizzle, "CU_TENSOR_MAP_SWIZZLE_" + ("128B" if swizzled else "NONE")).value,
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B.value,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
    )

    @lru_cache(_ADDRESSES_KEPT)
    def at(address: int) -> bytes:
        room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        aligned = ctypes.byref(room, -ctypes.addressof(room) % TENSOR_MAP_BYTES)
        checked((api.CUresult(encode(aligned, dtype.value, 2, ctypes.c_void_p(address), *layout)),))
        return ctypes.string_at(aligned, TENSOR_MAP_BYTES)

    return at


def _launch_config(blocks: int, threads: int, cluster: int, shared_bytes: int, stream: int) -> Any:
    api = driver()
    config, early, clustered = api.CUlaunchConfig(), api.CUlaunchAttribute(), api.CUlaunchAttribute()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = stream
    early.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    clustered.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    attributes = [early, clustered] if cluster > 1 else [early]
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def launcher(
    function: Any, blocks: int, threads: int, cluster: int, shared_bytes: int, device: int
) -> Callable[[bytes], None]:
    """What starts a kernel on torch's current stream, given the struct that is its one argument.

    The kernel may start before the one ahead of it has ended, and must wait for that by itself.
    """
    config_on = lru_cache(_STREAMS_KEPT)(partial(_launch_config, blocks, threads, cluster, shared_bytes))
    current_stream = require("torch", "PyTorch")._C._cuda_getCurrentRawStream
    launch = driver().cuLaunchKernelEx

    def start(params: bytes) -> None:
        pointer = ctypes.c_char_p(params)
        outcome = launch(config_on(current_stream(device)), function, ctypes.addressof(pointer), 0)
        if outcome[0]:
            checked(outcome)

    return start
