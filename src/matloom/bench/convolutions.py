"""The convolution and pooling rows of `matloom bench layers`."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

import matloom
from matloom.bench import limits, operands, peers
from matloom.bench import tables as text
from matloom.bench.cases import PYTORCH, Case, Contest, Options
from matloom.bench.checks import Check, against, as_float64, compare, tolerance_for
from matloom.bench.results import Row
from matloom.bench.timing import Entrant

LAYOUTS = ("channels-last", "channels-first")
_HALVES = ("float16", "bfloat16")
_MIXTURES = 4
_RESNET_FLOPS = 8.18e9  # In the convolutions for one image.


class Layer(NamedTuple):
    """A convolution of square images, padded by half its kernel."""

    batch: int
    channels: int
    filters: int
    side: int
    kernel: int
    stride: int = 1
    groups: int = 1

    @property
    def name(self) -> str:
        extras = f" stride={self.stride}" * (self.stride > 1) + f" groups={self.groups}" * (self.groups > 1)
        image = f"{self.batch}x{self.channels}x{self.side}x{self.side}"
        return f"{image} to {self.filters}, {self.kernel}x{self.kernel}{extras}"

    @property
    def options(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.kernel // 2, "groups": self.groups}

    @property
    def result_side(self) -> int:
        return (self.side - 1) // self.stride + 1

    @property
    def flops(self) -> float:
        """Of the direct sum, whichever way it is computed."""
        return (
            2.0
            * self.batch
            * self.filters
            * self.channels
            // self.groups
            * (self.kernel * self.result_side) ** 2
        )

    def precision(self, dtype: str) -> str | None:
        """No peak bounds a layer that Winograd's method may take: it does less work than `flops` counts."""
        return None if (self.kernel, self.stride, self.groups) == (3, 1, 1) else limits.arithmetic_for(dtype)

    def operands(self, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        x = operands.random_array((self.batch, self.channels, self.side, self.side), dtype, seed=1)
        shape = self.filters, self.channels // self.groups, self.kernel, self.kernel
        return x, operands.random_array(shape, dtype, seed=2)


def resnet50(batch: int) -> list[Layer]:
    """Each of its distinct convolutions, once."""
    layers, channels, side = [Layer(batch, 3, 64, 224, 7, 2)], 64, 56
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        layers += [
            Layer(batch, channels, width, side, 1),
            Layer(batch, width, width, side, 3, stride),
            Layer(batch, channels, 4 * width, side, 1, stride),
        ]
        channels, side = 4 * width, side // stride
        layers += [
            Layer(batch, width, channels, side, 1),
            Layer(batch, channels, width, side, 1),
            Layer(batch, width, width, side, 3),
        ]
    return list(dict.fromkeys(layers))


_LARGE = Layer(32, 64, 128, 224, 3)
_TYPICAL = (Layer(8, 64, 128, 56, 3), Layer(8, 128, 128, 56, 3, 2), Layer(8, 256, 1024, 14, 1))
_POOLED = Layer(8, 64, 64, 112, 3, 2)
_GROUPED = (
    Layer(1, 144, 144, 56, 3, groups=144),
    Layer(16, 144, 144, 56, 3, 2, groups=144),
    Layer(8, 384, 384, 14, 7, groups=384),
    Layer(8, 128, 128, 56, 3, groups=32),
    Layer(8, 256, 256, 28, 3, groups=32),
    Layer(8, 512, 512, 14, 3, groups=32),
)


def cases(options: Options) -> Iterator[Case]:
    threads = options.threads[-1]

    def forward(group: str, layer: Layer, dtype: str = "float32", headline: bool = False) -> Case:
        prepare = functools.partial(_forward, layer, dtype, options)
        return Case(
            group=group,
            label=f"conv2d {layer.name} {dtype}",
            threads=threads,
            prepare=prepare,
            dtype=dtype,
            headline=headline,
        )

    yield forward("Convolution", _LARGE)
    for layer, dtype in itertools.product(_TYPICAL, ("float32", *_HALVES)):
        yield forward("Convolution", layer, dtype, headline=layer == _TYPICAL[0])
    for layer in _GROUPED:
        yield forward("Convolution", layer)
    for batch in (1, 16):
        for layer in resnet50(batch):
            yield forward(f"ResNet-50 convolutions, batch={batch}", layer)
    for layer, dtype in itertools.product(_TYPICAL, ("float32", "bfloat16")):
        prepare = functools.partial(_backward, layer, dtype, options)
        label = f"conv2d backward {layer.name} {dtype}"
        yield Case(group="Convolution, backward", label=label, threads=threads, prepare=prepare, dtype=dtype)
    for name in ("max_pool2d", "avg_pool2d"):
        pool = functools.partial(_pooling, name, options)
        yield Case(group="Pooling", label=f"{name} {_POOLED.name}", threads=threads, prepare=pool)
    for batch, dtype in itertools.product((1, 16), ("float32", "bfloat16")):
        prepare = functools.partial(_network, batch, dtype, options)
        label = f"ResNet-50 network batch={batch} {dtype}"
        yield Case(group="Whole networks", label=label, threads=threads, prepare=prepare, dtype=dtype)


def _in_layout(array: np.ndarray, layout: str) -> np.ndarray:
    return array if layout == "channels-first" else array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)


def _windows(image: np.ndarray, kernel: int, stride: int, padding: float = 0.0) -> np.ndarray:
    """(channels, rows, columns, kernel, kernel), in float64."""
    margin = (kernel // 2,) * 2
    padded = np.pad(as_float64(image), ((0, 0), margin, margin), constant_values=padding)
    return np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), axis=(1, 2))[
        :, ::stride, ::stride
    ]


def _mixed_check(layer: Layer, x: np.ndarray, w: np.ndarray) -> Check:
    """Against float64, by a few random mixtures of each group's filters: every element takes part."""
    grouped = as_float64(w).reshape(layer.groups, -1, *w.shape[1:])
    mixer = np.random.default_rng(0).choice([-1.0, 1.0], (_MIXTURES, grouped.shape[1]))
    mixed = np.einsum("mk,gkcij->ijgmc", mixer, grouped)

    def exact(image: np.ndarray) -> np.ndarray:
        windows = _windows(image, layer.kernel, layer.stride)
        taps = itertools.product(range(layer.kernel), repeat=2)
        return np.sum(
            [mixed[i, j] @ windows[..., i, j].reshape(layer.groups, w.shape[1], -1) for i, j in taps], axis=0
        )

    expected = np.stack([exact(image) for image in x])

    def check(result: Any) -> float:
        images = [mixer @ as_float64(image).reshape(*grouped.shape[:2], -1) for image in result]
        return compare(np.stack(images), expected, tolerance_for(x.dtype))

    return check


def _entrants(
    make: Callable[[Callable[..., Any], str, str], Callable[[], Any]], name: str, dtype: str, torch: Any
) -> list[Entrant]:
    """matloom and torch in both layouts. `make(function, layout, dtype)` gives a call."""
    ours, theirs = getattr(matloom, name), torch and getattr(torch.nn.functional, name)
    entrants = [Entrant(f"matloom {layout}", make(ours, layout, dtype)) for layout in LAYOUTS]
    if torch:
        entrants += [Entrant(f"{PYTORCH} {layout}", make(theirs, layout, dtype)) for layout in LAYOUTS]
    if dtype != "float32":
        entrants.append(Entrant("matloom float32", make(ours, LAYOUTS[0], "float32")))
        if torch:
            entrants.append(Entrant(f"{PYTORCH} float32", make(theirs, LAYOUTS[0], "float32")))
    return entrants


def _placer(torch: Any, *arrays: np.ndarray) -> Callable[[str, str], list[Any]]:
    """The arrays in a layout and a dtype. With torch they are tensors, so that one allocator serves all."""

    @functools.cache
    def placed(layout: str, dtype: str) -> list[Any]:
        copies = [
            _in_layout(array.astype(operands.numpy_dtype(dtype), copy=False), layout) for array in arrays
        ]
        return [peers.as_tensor(each) for each in copies] if torch else copies

    return placed


def _forward(layer: Layer, dtype: str, options: Options) -> Contest:
    torch, (x, w) = peers.invited_torch(options), layer.operands(dtype)
    placed = _placer(torch, x, w)
    return Contest(
        entrants=_entrants(
            lambda conv2d, *form: functools.partial(conv2d, *placed(*form), **layer.options),
            "conv2d",
            dtype,
            torch,
        ),
        check=_mixed_check(layer, x, w),
        flops=layer.flops,
        bytes=x.nbytes + w.nbytes + x.itemsize * layer.batch * layer.filters * layer.result_side**2,
        precision=layer.precision(dtype),
    )


def _backward(layer: Layer, dtype: str, options: Options) -> Contest | list[Row]:
    """The gradients for both the input and the weights."""
    if not (torch := peers.invited_torch(options)):
        return []
    grad = operands.random_array(
        (layer.batch, layer.filters, layer.result_side, layer.result_side), dtype, seed=3
    )
    arrays = (*layer.operands(dtype), grad)
    placed = _placer(torch, *arrays)

    def make(conv2d: Callable[..., Any], layout: str, dtype: str) -> Callable[[], Any]:
        x, w, grad = placed(layout, dtype)
        out = conv2d(x.requires_grad_(), w.requires_grad_(), **layer.options)
        return functools.partial(torch.autograd.grad, out, (x, w), grad, retain_graph=True)

    exact = make(torch.nn.functional.conv2d, LAYOUTS[1], "float64")()
    checks = [against(each, tolerance_for(grad.dtype)) for each in exact]
    return Contest(
        entrants=_entrants(make, "conv2d", dtype, torch),
        check=lambda results: max(check(result) for check, result in zip(checks, results, strict=True)),
        flops=2 * layer.flops,
        bytes=2 * sum(array.nbytes for array in arrays) - grad.nbytes,
        precision=layer.precision(dtype),
    )


def _pooling(name: str, options: Options) -> Contest:
    torch, x = peers.invited_torch(options), _POOLED.operands("float32")[0]
    size, stride = _POOLED.kernel, _POOLED.stride
    reduce, padding = (np.max, -np.inf) if name == "max_pool2d" else (np.mean, 0.0)
    expected = np.stack([reduce(_windows(image, size, stride, padding), axis=(3, 4)) for image in x])
    placed = _placer(torch, x)
    return Contest(
        entrants=_entrants(
            lambda pool, *form: functools.partial(
                pool, *placed(*form), size, stride=stride, padding=size // 2
            ),
            name,
            "float32",
            torch,
        ),
        check=against(expected, tolerance_for(x.dtype)),
        flops=0,
        bytes=x.nbytes + x.itemsize * expected.size,
        precision=None,
        cold=operands.outgrows_caches(x.nbytes),
    )


def _network(batch: int, dtype: str, options: Options) -> Contest | list[Row]:
    """transformers' ResNet-50 with random weights, against plain float32."""
    torch, transformers = peers.invited_torch(options), peers.optional_module("transformers")
    if not (torch and transformers):
        return []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = transformers.ResNetModel(transformers.ResNetConfig()).eval().requires_grad_(False)
    placed = _placer(torch, operands.random_array((batch, 3, 224, 224), "float32", seed=1))

    def entrant(library: str, layout: str, dtype: str) -> Entrant:
        memory_format = torch.channels_last if layout == LAYOUTS[0] else torch.contiguous_format
        model = copy.deepcopy(network).to(getattr(torch, dtype), memory_format=memory_format)
        if library == "matloom":
            matloom.torch.accelerate(model)
        (x,), suffix = placed(layout, dtype), " float32" * (library == PYTORCH)
        return Entrant(
            f"{library}{suffix} {layout}", lambda: model(x).pooler_output, setting=torch.inference_mode
        )

    entrants = [entrant("matloom", layout, dtype) for layout in LAYOUTS]
    entrants += [entrant(PYTORCH, layout, "float32") for layout in LAYOUTS]
    # Rounding after each of fifty layers adds up.
    tolerance = 8 * tolerance_for(operands.numpy_dtype(dtype))
    return Contest(
        entrants=entrants,
        check=against(entrants[-1].call(), tolerance),
        flops=_RESNET_FLOPS * batch,
        bytes=0,
        precision=None,  # its 3×3 layers take Winograd's method
    )


def _lead(row: Row, layout: str) -> float | None:
    """matloom's speed in a layout, over that of torch in its better one."""
    ratios = {peer.name: peer.ratio for peer in row.peers}
    best = min(
        (ratio for name, ratio in ratios.items() if name.startswith(PYTORCH) and name.endswith(LAYOUTS)),
        default=None,
    )
    own = 1.0 if layout == LAYOUTS[0] else ratios.get(f"matloom {layout}")
    return best and own and best / own


def tables(rows: list[Row]) -> Iterator[text.Table]:
    def lead(layout: str) -> text.Column:
        return layout, lambda row: text.times(ratio) if (ratio := _lead(row, layout)) else ""

    columns = [text.LABEL, text.THREADS, text.TIME, text.GFLOPS, text.ERROR]
    note = "Time is with channels last. GFLOP/s counts the direct sum, which Winograd's method shortens."
    leads = [[_lead(row, layout) for row in rows] for layout in LAYOUTS]
    if all(map(all, leads)):
        columns += map(lead, LAYOUTS)
        means = " and ".join(text.times(geometric_mean(each)) for each in leads)  # type: ignore[arg-type]
        note += f" A layout's column is against PyTorch in its better one: geometric means {means}."
    columns += [column for column in text.peer_columns(rows) if column[0].endswith("float32")]
    yield text.tabulate(rows, columns, note=note)


def owns(row: Row) -> bool:
    return row.label.startswith(("conv2d", "max_pool2d", "avg_pool2d", "ResNet"))
