"""`matloom.linear` in each weight format, from batch 1, where bandwidth binds, to 512, where compute does."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import matloom
from matloom.bench import limits, onnx_peer, operands, peers
from matloom.bench import tables as text
from matloom.bench.cases import NUMPY, ONNX_RUNTIME, PYTORCH, Case, Contest, Options
from matloom.bench.checks import ExactProduct, against, tolerance_for
from matloom.bench.results import Row
from matloom.bench.timing import Entrant

FORMATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "int8", "int4")
_FORMATS_ON_REQUEST = ("int6", "int5")

# (inputs, outputs): those of an 8B Llama, then SmolLM2-135M's.
_LAYERS = ((4096, 4096), (4096, 14336), (576, 576), (576, 192), (576, 1536), (1536, 576))
_BATCHES = (1, 4, 16, 128, 512)
_EPILOGUE_BATCH = 128
_MANY_ROWS = 128  # From here on arithmetic binds, as in a prompt.
_INTEGER_BITS = {"int8": 8, "int6": 6, "int5": 5, "int4": 4}
_ROUNDED_INPUT_TOLERANCE = 0.012
_ONNX_TOLERANCE = {8: 0.02, 4: 0.15}  # against the weights before they were quantized


class _Layer:
    """One layer's weights in the forms that its cases share. Only the latest format's are kept."""

    def __init__(self, inputs: int, outputs: int) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.name = f"{inputs}x{outputs}"
        self._arrays: list[np.ndarray] = []
        self._format = ""
        self._forms: dict[Any, Any] = {}

    @functools.cached_property
    def w(self) -> np.ndarray:
        values = operands.random_array((self.outputs, self.inputs), "float32", seed=2)
        values *= np.float32(self.inputs**-0.5)
        return values

    def flops(self, batch: int) -> float:
        return 2.0 * batch * self.inputs * self.outputs

    def arrays(self, batch: int) -> list[np.ndarray]:
        self._arrays = self._arrays or [self.w]
        return self._rotation(self._arrays, batch)

    def packed(self, format: str, batch: int) -> list[Any]:
        return self._rotation(self._kept(format, "packed", lambda: [matloom.pack(self.w, format)]), batch)

    def unpacked(self, format: str) -> np.ndarray:
        return self._kept(format, "unpacked", lambda: self.packed(format, 1)[0].unpack())

    def onnx(self, format: str, batch: int, threads: int) -> tuple[Callable[[np.ndarray], np.ndarray], int]:
        weights = self._kept(format, "blocks", lambda: onnx_peer.quantize(self.w, _INTEGER_BITS[format]))
        count = operands.copies_to_rotate(weights.nbytes, self.flops(batch))
        if self._forms.get("session for") != (count, threads):
            self._forms["session for"] = (count, threads)
            self._forms["session"] = onnx_peer.layers_in_rotation(weights, count, threads)
        return self._forms["session"], count

    def _kept(self, format: str, form: str, make: Callable[[], Any]) -> Any:
        if format != self._format:
            self._format, self._forms = format, {}
        if form not in self._forms:
            self._forms[form] = make()
        return self._forms[form]

    def _rotation(self, copies: list[Any], batch: int) -> list[Any]:
        count = operands.copies_to_rotate(copies[0].nbytes, self.flops(batch))
        copies += [copy.deepcopy(copies[0]) for _ in range(count - len(copies))]
        return copies[:count]


def cases(options: Options) -> Iterator[Case]:
    known = (*FORMATS, *_FORMATS_ON_REQUEST)
    if unknown := [name for name in options.dtypes if name not in known]:
        raise ValueError(f"unknown format {unknown[0]!r}; choose from {', '.join(known)}")
    formats = [name for name in known if name in FORMATS or name in options.dtypes]
    wanted: dict[tuple[int, int], list[int]] = {}
    for batch, inputs, outputs in options.shapes:
        wanted.setdefault((inputs, outputs), []).append(batch)
    for sizes, batches in (wanted or {sizes: list(_BATCHES) for sizes in _LAYERS}).items():
        layer = _Layer(*sizes)
        for format in formats:
            for threads in options.threads:
                case = functools.partial(Case, group=f"Layer {layer.name}", threads=threads, dtype=format)
                for exact in (False, True) if format in _INTEGER_BITS else (False,):
                    for batch in batches:
                        yield case(
                            label=f"{layer.name} {format} batch={batch}" + " exact" * exact,
                            prepare=functools.partial(_product, layer, format, batch, exact, options),
                            headline=sizes == _LAYERS[0] and threads == options.threads[-1] and not exact,
                        )
                # Without instructions for it, PyTorch would take minutes.
                for batch in batches if format == limits.arithmetic_for(format) == "bfloat16" else ():
                    prepare = functools.partial(_in_bfloat16, layer, batch, options)
                    yield case(label=f"{layer.name} {format} batch={batch} throughout", prepare=prepare)
                if not wanted:
                    label = f"{layer.name} {format}"
                    epilogue = functools.partial(_epilogue, layer, format)
                    yield case(label=f"{label} bias+gelu", prepare=epilogue)
                    yield case(label=f"{label} packing", prepare=functools.partial(_packing, layer, format))


def _ours(layer: _Layer, format: str, x: np.ndarray, exact: bool) -> Contest:
    """matloom alone. It is checked against the values that its weights stand for."""
    copies = layer.packed(format, len(x))
    rounded = format in _INTEGER_BITS and not exact
    linear = functools.partial(matloom.linear, input_format="exact") if exact else matloom.linear
    original = ExactProduct(x, layer.w.T)
    stored = original if format == "float32" else ExactProduct(x, layer.unpacked(format).T)

    def check(result: np.ndarray) -> float:
        stored.error(result, _ROUNDED_INPUT_TOLERANCE if rounded else tolerance_for(np.float32))
        return original.error(result, math.inf)

    return Contest(
        entrants=[Entrant("matloom", operands.in_rotation(linear, x, copies), check, len(copies))],
        check=original.within(tolerance_for(np.float32)),
        flops=layer.flops(len(x)),
        bytes=copies[0].nbytes + x.nbytes + 4 * len(x) * layer.outputs,
        precision=limits.arithmetic_for(format) if rounded else "float32",
        cold=operands.outgrows_caches(len(copies) * copies[0].nbytes),
        details={
            "layer": layer.name,
            "batch": len(x),
            "input_format": "exact" if exact else "auto",
            "weight_bytes": copies[0].nbytes,
        },
    )


def _product(layer: _Layer, format: str, batch: int, exact: bool, options: Options) -> Contest:
    x = operands.random_array((batch, layer.inputs), "float32", seed=1)
    contest = _ours(layer, format, x, exact)
    entrants = list(contest.entrants)
    arrays = layer.arrays(batch)
    if NUMPY in options.libraries:
        call = operands.in_rotation(np.matmul, x, [w.T for w in arrays])
        entrants.append(Entrant(f"{NUMPY} float32", call, work=len(arrays)))
    if torch := peers.invited_torch(options):
        tensors = [torch.from_numpy(w) for w in arrays]
        call = operands.in_rotation(torch.nn.functional.linear, torch.from_numpy(x), tensors)
        entrants.append(Entrant(f"{PYTORCH} float32", call, work=len(arrays), setting=torch.inference_mode))
    if (
        _INTEGER_BITS.get(format) in _ONNX_TOLERANCE
        and not exact
        and ONNX_RUNTIME in options.libraries
        and onnx_peer.is_installed()
    ):
        run, count = layer.onnx(format, batch, matloom.get_threads())
        check = ExactProduct(x, layer.w.T).within(_ONNX_TOLERANCE[_INTEGER_BITS[format]])
        entrants.append(Entrant(ONNX_RUNTIME, functools.partial(run, x), check, count))
    if format in _INTEGER_BITS and not exact and batch >= _MANY_ROWS:
        entrants.append(_plain_int8(layer, batch))
    return dataclasses.replace(contest, entrants=entrants)


def _plain_int8(layer: _Layer, batch: int) -> Entrant:
    """The same shape with no scales to apply, which bounds a prompt."""
    x = operands.random_array((batch, layer.inputs), "int8", seed=1)
    w = operands.random_array((layer.outputs, layer.inputs), "int8", seed=2).T
    copies = [w.copy("K") for _ in range(operands.copies_to_rotate(w.nbytes, layer.flops(batch)))]
    call = operands.in_rotation(functools.partial(matloom.matmul, dtype=np.int32), x, copies)
    return Entrant("plain int8", call, ExactProduct(x, w).within(tolerance_for(np.int32)), len(copies))


def _in_bfloat16(layer: _Layer, batch: int, options: Options) -> Contest:
    """Inputs and results in bfloat16 too, as a model in that dtype has them."""
    x = operands.random_array((batch, layer.inputs), "bfloat16", seed=1)
    copies, w = layer.packed("bfloat16", batch), layer.w.astype(x.dtype)
    arrays = [w.copy() for _ in copies]
    entrants = [
        Entrant(name, operands.in_rotation(matloom.linear, x, weights), work=len(copies))
        for name, weights in (("matloom", copies), ("unpacked", arrays))
    ]
    if torch := peers.invited_torch(options):
        call = operands.in_rotation(
            torch.nn.functional.linear, peers.as_tensor(x), [*map(peers.as_tensor, arrays)]
        )
        entrants.append(Entrant(PYTORCH, call, work=len(copies), setting=torch.inference_mode))
    return Contest(
        entrants=entrants,
        check=ExactProduct(x, w.T).within(tolerance_for(x.dtype)),
        flops=layer.flops(batch),
        bytes=w.nbytes + x.nbytes + x.itemsize * batch * layer.outputs,
        precision="bfloat16",
        cold=operands.outgrows_caches(len(copies) * w.nbytes),
        details={"layer": layer.name, "batch": batch, "input_format": "bfloat16", "weight_bytes": w.nbytes},
    )


def _epilogue(layer: _Layer, format: str) -> Contest:
    x = operands.random_array((_EPILOGUE_BATCH, layer.inputs), "float32", seed=1)
    bias = operands.random_array((layer.outputs,), "float32", seed=3)
    contest = _ours(layer, format, x, exact=False)
    plain = dataclasses.replace(contest.entrants[0], name="no epilogue")
    before = plain.call().astype(np.float64) + bias
    gelu = before / 2 * (1 + np.vectorize(math.erf, otypes=[float])(before / math.sqrt(2)))
    linear = functools.partial(matloom.linear, bias=bias, activation="gelu")
    call = operands.in_rotation(linear, x, layer.packed(format, len(x)))
    fused = Entrant("matloom", call, against(gelu, tolerance_for(np.float32)), plain.work)
    return dataclasses.replace(contest, entrants=[fused, plain], details={"epilogue": "bias+gelu"})


def _packing(layer: _Layer, format: str) -> Contest:
    probe = operands.random_array((8, layer.inputs), "float32", seed=1)
    original = ExactProduct(probe, layer.w.T)
    return Contest(
        entrants=[Entrant("matloom", functools.partial(matloom.pack, layer.w, format))],
        check=lambda weights: original.error(probe @ weights.unpack().T, _ONNX_TOLERANCE[4]),
        flops=0,
        bytes=layer.w.nbytes + layer.packed(format, 1)[0].nbytes,
        precision=None,
        details={"packed_weights": layer.w.size},
    )


def _format_of(row: Row) -> str:
    return row.dtype + "".join(word for word in (" exact", " throughout") if row.label.endswith(word))


def tables(rows: list[Row]) -> Iterator[text.Table]:
    format: text.Column = ("format", _format_of)
    batch: text.Column = ("batch", lambda row: str(row.details["batch"]))
    weights: text.Column = ("weights", lambda row: text.size(row.number("weight_bytes")))
    rate: text.Column = (
        "million weights/s",
        lambda row: text.figure(row.number("packed_weights") / row.seconds / 1e6),
    )
    for threads in sorted({row.threads for row in rows}):
        title = f"{rows[0].group}, {text.plural(threads, 'thread')}"
        products, epilogues, packings = (
            [row for row in rows if row.threads == threads and detail in row.details]
            for detail in ("batch", "epilogue", "packed_weights")
        )
        if products:
            products.sort(key=lambda row: row.number("batch"))
            columns = [format, batch, text.TIME, text.GFLOPS, text.BANDWIDTH, text.SHARE, weights, text.ERROR]
            yield text.tabulate(products, [*columns, *text.peer_columns(products)], title=title)
        if epilogues:
            columns = [format, text.TIME, *text.peer_columns(epilogues)]
            yield text.tabulate(
                epilogues, columns, title=f"{title}: bias and GELU at batch {_EPILOGUE_BATCH}"
            )
        if packings:
            yield text.tabulate(packings, [format, text.TIME, rate, text.ERROR], title=f"{title}: packing")
