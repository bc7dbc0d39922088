"""`enabled`: torch's own operators run on matloom for a while."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from matloom.torch.registry import OVERRIDES

_lock = threading.RLock()
_libraries: list[torch.library.Library] = []  # The one that holds the overrides, once for each open block.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _or_torch(kernel: Callable[..., Any], original: Any) -> Callable[..., Any]:
    def either(keys: Any, /, *arguments: Any, **options: Any) -> Any:
        result = kernel(*arguments, **options)
        return original.call_boxed(keys, *arguments, **options) if result is NotImplemented else result

    return either


def _install() -> torch.library.Library:
    kernels = [
        (name, _or_torch(kernel, torch.library.get_kernel(f"aten::{name}", key)), key)
        for name, keys, kernel in OVERRIDES
        for key in keys
    ]
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel, key in kernels:
                library.impl(name, kernel, key, with_keyset=True, allow_override=True)
    except BaseException:
        library._destroy()
        raise
    return library


@contextmanager
def enabled() -> Iterator[None]:
    """Run torch's own CPU products on matloom, in the dtypes where it is faster, until the block ends.

    It holds for every thread of the process, and for backward passes that run inside it. Blocks may nest.
    """
    with _lock:
        _libraries.append(_libraries[0] if _libraries else _install())
    try:
        yield
    finally:
        with _lock:
            library = _libraries.pop()
            if not _libraries:
                library._destroy()
