"""Shape rules for convolution and pooling, shared by every back end."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

Shape = tuple[int, ...]
Pair = tuple[int, int]

MOST_SIDE = 2**31 - 1  # Pixels in a padded image's height or width, and in a stride or dilation.


class Sliding(NamedTuple):
    """How a window moves over an image: a pair is for rows and for columns."""

    stride: Pair
    before: Pair  # Padding above and to the left.
    after: Pair
    dilation: Pair = (1, 1)


def _whole(what: str, given: Any) -> int:
    if type(given) is int:
        return given
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{what} takes whole numbers, not {given!r}")
    return operator.index(given)


def _pair(what: str, given: Any, least: int) -> Pair:
    """A whole number for both directions, or one for each."""
    parts = given if isinstance(given, tuple | list) or getattr(given, "ndim", 0) > 0 else (given,)
    if len(parts) in (1, 2):
        rows, columns = _whole(what, parts[0]), _whole(what, parts[-1])
        if least <= rows <= MOST_SIDE and least <= columns <= MOST_SIDE:
            return rows, columns
    raise ValueError(f"{what} must be one or two numbers from {least} to {MOST_SIDE}, not {given!r}")


def _spans(size: Sequence[int], dilation: Pair) -> Pair:
    return (size[0] - 1) * dilation[0] + 1, (size[1] - 1) * dilation[1] + 1


def padding_for(padding: Any, size: Sequence[int], dilation: Pair) -> tuple[Pair, Pair]:
    """The padding before and after an image. Where "same" needs an odd amount, more goes after."""
    if not isinstance(padding, str):
        both = _pair("padding", padding, 0)
        return both, both
    if padding not in ("same", "valid"):
        raise ValueError(f'padding must be a number, a pair, "same" or "valid", not {padding!r}')
    height, width = _spans(size, dilation) if padding == "same" else (1, 1)
    return ((height - 1) // 2, (width - 1) // 2), (height // 2, width // 2)


def result_size(image: Sequence[int], size: Sequence[int], sliding: Sliding) -> Pair:
    """The height and width of the result, for those of the image and of the window."""
    stride, before, after, dilation = sliding
    padded, spans = (image[0] + before[0] + after[0], image[1] + before[1] + after[1]), _spans(size, dilation)
    if spans[0] > padded[0] or spans[1] > padded[1]:
        raise ValueError(f"the kernel spans {spans}, which is larger than the padded image of {padded}")
    if padded[0] > MOST_SIDE or padded[1] > MOST_SIDE:
        raise ValueError(f"the padded image of {padded} has a side of more than {MOST_SIDE}")
    return (padded[0] - spans[0]) // stride[0] + 1, (padded[1] - spans[1]) // stride[1] + 1


def _check_image(x: Shape) -> None:
    if len(x) not in (3, 4):
        raise ValueError("x must be ([batch,] channels, height, width)")


def check_filters(x: Shape, w: Shape, bias: Shape | None, groups: int) -> None:
    if len(w) != 4 or w[2] == 0 or w[3] == 0:
        raise ValueError("w must be (filters, channels / groups, height, width), with a pixel or more")
    if groups < 1 or x[-3] % groups or w[0] % groups:
        raise ValueError(f"groups={groups} does not divide {x[-3]} channels and {w[0]} filters")
    if x[-3] != w[1] * groups:
        raise ValueError(f"x has {x[-3]} channels, but w with groups={groups} takes {w[1] * groups}")
    if bias is not None and bias != w[:1]:
        raise ValueError(f"the bias must have shape {w[:1]}, not {bias}")


def conv2d_shape(
    x: Shape, w: Shape, bias: Shape | None, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[Shape, Sliding]:
    """The result's shape, and the options in full."""
    try:
        _check_image(x)
        check_filters(x, w, bias, _whole("groups", groups))
        stride, dilation = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
        sliding = Sliding(stride, *padding_for(padding, w[2:], dilation), dilation)
        if isinstance(padding, str) and padding == "same" and stride != (1, 1):
            raise ValueError(f'padding="same" needs a stride of 1, not {stride}')
        return (*x[:-3], w[0], *result_size(x[-2:], w[2:], sliding)), sliding
    except (TypeError, ValueError) as error:
        raise type(error)(f"conv2d: x of shape {x} and w of shape {w}: {error}") from None


def pool2d_shape(
    operation: str, x: Shape, size: Any, stride: Any, padding: Any
) -> tuple[Shape, Pair, Sliding]:
    """The result's shape, and the window's size and movement in full."""
    try:
        _check_image(x)
        size, padding = _pair("size", size, 1), _pair("padding", padding, 0)
        if x[-2] == 0 or x[-1] == 0:
            raise ValueError("the image has no pixels")
        if 2 * padding[0] > size[0] or 2 * padding[1] > size[1]:
            raise ValueError(f"the padding of {padding} is more than half the window of {size}")
        sliding = Sliding(size if stride is None else _pair("stride", stride, 1), padding, padding)
        return (*x[:-2], *result_size(x[-2:], size, sliding)), size, sliding
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: x of shape {x}: {error}") from None


def is_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether an image's channels lie closer together than its pixels."""
    pixels = [
        abs(step) for size, step in zip(shape[-2:], strides[-2:], strict=True) if size > 1 and step != 0
    ]
    return shape[-3] > 1 and bool(pixels) and 0 < abs(strides[-3]) < min(pixels)


def dense_strides(shape: Shape, channels_last: bool) -> Shape:
    """Those of a new image, in elements."""
    channels, height, width = (max(size, 1) for size in shape[-3:])
    strides = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return (channels * height * width, *strides)[-len(shape) :]
