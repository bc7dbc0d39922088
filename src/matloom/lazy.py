"""Importing on first use, which neither Ctrl-C nor a fork from another thread may leave halfway."""

import os
import sys
from importlib import _bootstrap, import_module
from threading import get_ident
from types import ModuleType

from matloom.jit.guard import shielded

_importing_threads: list[int] = []


def import_late(name: str) -> ModuleType:
    return shielded(lambda: _import(name))


def _import(name: str) -> ModuleType:
    _importing_threads.append(get_ident())
    try:
        return import_module(name)
    finally:
        _importing_threads.remove(get_ident())


def _abandon_imports() -> None:
    """Drops what lost threads were importing, as if it had failed. Nobody would release those modules' locks.

    A fork cannot wait for the import instead: hooks such as `logging`'s hold locks that the import needs.
    """
    lost = set(_importing_threads) - {get_ident()}
    if not lost:
        return
    _importing_threads[:] = [each for each in _importing_threads if each not in lost]
    locks = _bootstrap._module_locks  # type: ignore[attr-defined]
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) in lost:
            del locks[name]
            if getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False):
                del sys.modules[name]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_imports)
