"""LLVM is used by one thread at a time, and neither Ctrl-C, a fork nor the program's end finds it halfway."""

import _thread
import atexit
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_lock: Any = threading.RLock()


def _locked(work: Callable[[], _Result]) -> _Result:
    with _lock:
        return work()


def _on_another_thread(work: Callable[[], _Result]) -> _Result:
    """A signal handler's exception ends the wait at once, and the work runs on to its end."""
    results: list[_Result] = []
    errors: list[BaseException] = []
    done = threading.Lock()

    def report() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        done.release()

    done.acquire()
    try:
        # `threading.Thread` has locks of its own, which an interruption can leave held.
        _thread.start_new_thread(report, ())
    except RuntimeError:  # No thread is to be had, as in an exit handler from Python 3.12 on.
        return work()
    done.acquire()
    if errors:
        raise errors.pop()
    return results[0]


def shielded(work: Callable[[], _Result]) -> _Result:
    """`work()`, which Ctrl-C does not cut short. Signal handlers run on the main thread alone."""
    if threading.get_ident() == threading.main_thread().ident and not _lock._is_owned():
        return _on_another_thread(work)
    return work()


def guarded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For whatever calls llvmlite, where an exception between two lines leaks a lock or frees an object twice."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return shielded(partial(_locked, partial(function, *arguments, **options)))

    return call


def once(make: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`functools.cache`, guarded: threads that ask together get one result, and an interrupted one is kept."""
    return cache(guarded(cache(make)))  # type: ignore[return-value]


def _take_lock() -> None:
    """Python goes on with a fork or an exit whatever its hooks raise, so this wait must outlast Ctrl-C."""
    while not _lock._is_owned():
        with suppress(BaseException):
            _lock.acquire()


class _ExitHook:
    """Takes the lock for good, since exiting destroys LLVM's globals under any thread that still compiles.

    Other exit handlers may need a thread to compile. Python drops its handlers once all have run, so it is then.
    """

    is_exiting = False  # A child of `multiprocessing` drops them at its start, without running them.

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            _take_lock()


atexit.register(_ExitHook())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_take_lock, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )
