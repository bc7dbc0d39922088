"""ONNX Runtime's `MatMulNBits`, in blocks of 32 with int8 activations (accuracy level 4)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from matloom.bench.peers import optional_module

_BLOCK = 32
_INT8_ACTIVATIONS = 4
_ROWS_AT_A_TIME = 64


def is_installed() -> bool:
    return bool(optional_module("onnx") and optional_module("onnxruntime"))


@dataclass(frozen=True)
class BlockWeights:
    """Symmetric codes around the operator's default zero point, and a scale for each block."""

    bits: int
    depth: int
    codes: np.ndarray  # (N, blocks, bytes in a block)
    scales: np.ndarray  # (N, blocks)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes


def quantize(w: np.ndarray, bits: int) -> BlockWeights:
    rows, depth = w.shape
    blocks, zero = -(-depth // _BLOCK), 1 << (bits - 1)
    codes = np.empty((rows, blocks, _BLOCK), np.uint8)
    scales = np.empty((rows, blocks), np.float32)
    for start in range(0, rows, _ROWS_AT_A_TIME):
        part = slice(start, start + _ROWS_AT_A_TIME)
        values = np.pad(w[part], ((0, 0), (0, -depth % _BLOCK))).reshape(-1, blocks, _BLOCK)
        scales[part] = np.maximum(np.abs(values).max(axis=-1), 1e-30) / (zero - 1)
        codes[part] = np.rint(values / scales[part, :, None]) + zero
    if bits == 4:
        codes = codes[..., 0::2] | codes[..., 1::2] << 4
    return BlockWeights(bits, depth, codes, scales)


def layers_in_rotation(
    weights: BlockWeights, copies: int, threads: int
) -> Callable[[np.ndarray], np.ndarray]:
    """One graph that multiplies its input by each of `copies` copies, so that a run is paid for once."""
    onnx, runtime = optional_module("onnx"), optional_module("onnxruntime")
    helper, as_initializer, float32 = onnx.helper, onnx.numpy_helper.from_array, onnx.TensorProto.FLOAT
    outputs = len(weights.codes)
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulNBits",
                ["x", f"codes{copy}", f"scales{copy}"],
                [f"y{copy}"],
                domain="com.microsoft",
                K=weights.depth,
                N=outputs,
                bits=weights.bits,
                block_size=_BLOCK,
                accuracy_level=_INT8_ACTIVATIONS,
            )
            for copy in range(copies)
        ],
        "layers",
        [helper.make_tensor_value_info("x", float32, ["batch", weights.depth])],
        [helper.make_tensor_value_info(f"y{copy}", float32, ["batch", outputs]) for copy in range(copies)],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    for copy in range(copies):
        # ONNX Runtime keeps equal weights once, where they would stay in cache. So all but the last are altered.
        codes = weights.codes.copy()
        codes.reshape(-1)[:4] ^= np.array([copies - 1 - copy], "<u4").view(np.uint8)
        model.graph.initializer.append(as_initializer(codes, f"codes{copy}"))
        model.graph.initializer.append(as_initializer(weights.scales.ravel(), f"scales{copy}"))
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    session = runtime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    last = [f"y{copies - 1}"]  # the whole graph runs, whichever outputs are fetched
    return lambda x: session.run(last, {"x": x})[0]
