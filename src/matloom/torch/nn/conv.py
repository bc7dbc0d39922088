"""`conv2d` and pooling on tensors, and `nn.Conv2d` for `accelerate`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from matloom import shapes
from matloom.shapes import images as image_shapes
from matloom.torch.bridge import FLOATS, autocast, autocast_dtype
from matloom.torch.common import ACTIVATIONS, check_one_device
from matloom.torch.compat import conv_forward
from matloom.torch.ops.base import needs_grad
from matloom.torch.ops.convolution import CONV2D, POOL2D, flat
from matloom.torch.overrides.aten import LAYER_DTYPES
from matloom.torch.registry import Swap

_FEWEST_MULTIPLICATIONS = 1 << 20  # With fewer, the way in through Python is what takes the time.
_MANY_PIXELS = 128  # With fewer, torch loses more by reordering the weights.


def _check_floats(operation: str, **tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{operation}: tensors do not mix with arrays, and {name} is a {type(tensor).__name__}"
            )
        if tensor.dtype not in FLOATS:
            raise TypeError(
                f"{operation}: {name} must have a float dtype of 16 to 64 bits, not {tensor.dtype}"
            )


def _batched(call: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    return call(x, *arguments) if x.ndim == 4 else call(x.unsqueeze(0), *arguments).squeeze(0)


def conv2d(
    x: Any, w: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any, activation: str | None
) -> Tensor:
    _check_floats("conv2d", x=x, w=w, **({} if bias is None else {"bias": bias}))
    shapes.check_activation(activation)
    offsets = None if bias is None else tuple(bias.shape)
    _, sliding = image_shapes.conv2d_shape(
        tuple(x.shape), tuple(w.shape), offsets, stride, padding, dilation, groups
    )
    if autocast_dtype(x):
        x, w, bias = autocast(x, w, bias)
    route = CONV2D.route(x, w, bias)
    if not route:
        check_one_device(x, w, bias)
        w, bias = w.to(x.dtype), None if bias is None else bias.to(x.dtype)
        padding = sliding.before if sliding.before == sliding.after else padding
        return ACTIVATIONS[activation](
            functional.conv2d(x, w, bias, sliding.stride, padding, sliding.dilation, groups)
        )
    call = CONV2D.calls[route]
    if activation is not None and needs_grad(x, w, bias):  # That needs the pre-activations.
        return ACTIVATIONS[activation](_batched(call, x, w, bias, flat(sliding), int(groups), None))
    return _batched(call, x, w, bias, flat(sliding), int(groups), activation)


def pool2d(operation: str, x: Tensor, size: Any, stride: Any, padding: Any) -> Tensor:
    _check_floats(operation, x=x)
    _, size, sliding = image_shapes.pool2d_shape(operation, tuple(x.shape), size, stride, padding)
    route = POOL2D.route(x)
    if not route:
        return getattr(functional, operation)(x, size, sliding.stride, sliding.before)
    return _batched(POOL2D.calls[route], x, list(size), flat(sliding), operation == "max_pool2d")


def is_left_to_torch(x: Tensor, w: Tensor, layer: nn.Conv2d) -> bool:
    """The kinds of convolution in which torch's own is faster."""
    if x.dtype != torch.float32 or x.dtype not in LAYER_DTYPES:
        return x.dtype not in LAYER_DTYPES
    filters, channels, height, width = w.shape
    pixels = x.numel() // max(x.shape[-3], 1) // (layer.stride[0] * layer.stride[1])
    if pixels * w.numel() < _FEWEST_MULTIPLICATIONS:
        return True
    if x.shape[-3] == 1 or x.stride(-3) != 1 or height * width == 1:
        return False
    # With channels last torch reads patches where they lie. Small strided depthwise windows gain nothing, and a few
    # filters do not repay im2col. Other strided layers, which Winograd's method does not serve, gain in the
    # backward pass alone.
    if channels == 1 and layer.groups > 3:
        return height * width <= 9 and layer.stride[1] > 1 and not needs_grad(x, w)
    if layer.groups > 3 and channels in (2, 4, 8) and filters == channels * layer.groups:
        return False  # Indirect convolution reads them in place too.
    if channels < 16 or (channels == 16 and layer.groups > 1):
        return filters <= 32 * layer.groups
    return 1 < layer.stride[1] < width and pixels >= _MANY_PIXELS and not needs_grad(x, w)


class Conv2d(Swap, replaces=["torch.nn.modules.conv.Conv2d"]):
    """Whatever our operator would refuse goes to torch, which has its own words for it."""

    @classmethod
    def accepts(cls, module: Any) -> bool:
        return conv_forward and type(module)._conv_forward is conv_forward

    def forward(self: Any, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self._conv_forward(input, self.weight, self.bias)
        else:
            return _apply_layer(self, input, self.weight, self.bias)


def _apply_layer(layer: nn.Conv2d, x: Any, w: Tensor, bias: Tensor | None) -> Tensor:
    if not (isinstance(x, Tensor) and x.is_cpu and x.ndim in (3, 4)):
        return layer._conv_forward(x, w, bias)
    if autocast_dtype(x):
        x, w, bias = autocast(x, w, bias)
    route = CONV2D.route(x, w, bias)
    agree = x.dtype in FLOATS and w.dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    if not route or not agree or is_left_to_torch(x, w, layer):
        return layer._conv_forward(x, w, bias)
    padded, padding = x, layer.padding
    if layer.padding_mode != "zeros":
        padded = functional.pad(x, layer._reversed_padding_repeated_twice, layer.padding_mode)
        padding = 0, 0
    try:
        options = layer.stride, padding, layer.dilation, layer.groups
        offsets = None if bias is None else tuple(bias.shape)
        _, sliding = image_shapes.conv2d_shape(tuple(padded.shape), tuple(w.shape), offsets, *options)
    except (TypeError, ValueError):
        return layer._conv_forward(x, w, bias)
    return _batched(CONV2D.calls[route], padded, w, bias, flat(sliding), layer.groups, None)
