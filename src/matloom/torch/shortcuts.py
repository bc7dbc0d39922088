"""Calls that were made before on tensors just like these, found again in a microsecond or two.

Asking each tensor for its shape, strides, dtype and kind costs more than a small product. torch.compile's
guards compare all of that in one native call, and with it whether autocast or inference mode is on.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from matloom.cpu.memo import memo, remember
from matloom.torch.operators import is_watched

_MOST_ALIKE = 12  # Under one key, where they are tried in turn.

_known = memo()


def recall(options: Hashable, tensors: tuple[Any, ...]) -> Callable[..., Tensor] | None:
    """What was kept for these options and for tensors like these, which may be anything."""
    if not is_watched() and type(tensors[0]) is Tensor:
        key = options, len(tensors), tensors[0].numel(), get_num_threads(), is_grad_enabled()
        for matches, call in _known.get(key, ()):
            if matches(*tensors):
                return call
    return None


def keep(
    options: Hashable, tensors: tuple[Tensor, ...], call: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    """Let `recall` find `call`, which must hold no tensor. The tensors are plain, and nothing watches."""
    # Guards see neither autocast's dtype, nor past a tensor that is given twice.
    if torch._C._is_any_autocast_enabled() or len(set(map(id, tensors))) < len(tensors):
        return call
    if type(tensors[0]) is Tensor:
        key = options, len(tensors), tensors[0].numel(), get_num_threads(), is_grad_enabled()
        guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        remember(_known, key, (*_known.get(key, ())[1 - _MOST_ALIKE :], (guards.check, call)))
    return call
