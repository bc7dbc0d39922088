"""Compiling beside Ctrl-C, a fork and the program's end."""

import os
import signal
import textwrap

import pytest
from support import cold
from support.processes import run

from matloom import jit

needs_signals = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers that signal")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

# `slowly` stands for a compile, and says how far it got.
SLOWLY = """
    import signal
    has_started = threading.Event()
    @matloom.jit.once
    def slowly(meanwhile=lambda: None):
        has_started.set()
        print("started", flush=True)
        meanwhile()
        time.sleep(0.3)
        print("finished", flush=True)
    def press_ctrl_c():
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def words_of(program):
    return run(textwrap.dedent(SLOWLY) + textwrap.dedent(program)).split()


@pytest.mark.parametrize("scenario", ["exit", pytest.param("interrupt", marks=needs_signals)])
def test_first_calls_on_an_empty_cache(scenario):
    assert cold.failure(scenario, seed=5) is None


def test_the_exit_waits_for_a_daemon_threads_compile():
    program = """
        threading.Thread(target=slowly, daemon=True).start()
        has_started.wait()
    """
    assert words_of(program) == ["started", "finished"]


@needs_signals
def test_ctrl_c_ends_the_wait_and_the_work_is_kept():
    program = """
        has_left = threading.Event()
        def meanwhile():
            press_ctrl_c()
            has_left.wait()
        try:
            slowly(meanwhile)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        has_left.set()
        slowly(meanwhile)
    """
    assert words_of(program) == ["started", "interrupted", "finished"]


@needs_fork
def test_a_fork_waits_for_a_compile_in_spite_of_ctrl_c():
    program = """
        is_forking = threading.Event()
        os.register_at_fork(before=is_forking.set)
        threading.Thread(target=slowly, args=(lambda: is_forking.wait() and press_ctrl_c(),)).start()
        has_started.wait()
        if (child := os.fork()) == 0:
            print(matloom.jit.once(str)("child"), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert words_of(program) == ["started", "finished", "child"]


@needs_fork
@pytest.mark.parametrize("name", ["matmul", "linear"])
def test_a_child_imports_again_what_another_thread_had_left_halfway(name):
    program = f"""
        import importlib.machinery
        parent, has_forked = os.getpid(), threading.Event()
        class Halfway:
            def find_spec(name, *_):
                if name == "matloom.cpu.gemm.blocked" and os.getpid() == parent:
                    spec = importlib.machinery.PathFinder.find_spec(name, *_)
                    run = spec.loader.exec_module
                    spec.loader.exec_module = lambda it: [has_started.set(), has_forked.wait(), run(it)]
                    return spec
        sys.meta_path.insert(0, Halfway)
        ones = np.ones((30, 30), np.float32)
        threading.Thread(target=lambda: matloom.{name}(ones, ones)).start()
        assert has_started.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            print(matloom.{name}(ones, ones).sum(), flush=True)
            os._exit(0)
        has_forked.set()
        os.waitpid(child, 0)
    """
    assert words_of(program) == ["27000.0"]


@needs_signals
def test_ctrl_c_does_not_cut_a_first_import_short():
    program = """
        class Halfway:
            def find_spec(name, *_):
                if name == "matloom.cpu.gemm.blocked":
                    press_ctrl_c()
                    time.sleep(0.1)
                    print("resumed", flush=True)
        sys.meta_path.insert(0, Halfway)
        try:
            matloom.matmul
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        print(matloom.matmul(np.ones(3), np.ones(3)))
    """
    assert sorted(words_of(program)) == ["3.0", "interrupted", "resumed"]


def test_exit_handlers_may_compile_on_any_thread():
    program = """
        import atexit, importlib, queue
        requests, answers = queue.Queue(), queue.Queue()
        def serve():
            request = requests.get()
            answers.put(guard.once(str)(request))
        threading.Thread(target=serve, daemon=True).start()
        # Registered before the guard's own handler, so they run after it.
        atexit.register(lambda: print(requests.put(1) or answers.get(timeout=60), guard.once(str)(2)))
        guard = importlib.reload(matloom.jit.guard)
    """
    assert run(program) == "1 2"


def test_dropping_the_exit_handlers_is_no_exit():
    program = """
        import atexit
        atexit._clear()
        threading.Thread(target=matloom.jit.once(print), args=("compiled",)).start()
    """
    assert run(program) == "compiled"


def test_llvm_is_never_called_on_the_main_thread(tmp_path):
    """Nor by the garbage collector, which runs on any thread and outside the guard."""
    program = """
        import gc, llvmlite.binding
        threads = set()
        llvmlite.binding.ffi.register_lock_callback(lambda: threads.add(threading.get_ident()), lambda: None)
        gc.disable()
        matloom.matmul(np.ones((1, 5), np.float32), np.ones((5, 8), np.float32))
        gc.collect()
        print(bool(threads), threading.get_ident() in threads)
    """
    assert run(program, MATLOOM_CACHE_DIR=str(tmp_path)) == "True False"


def test_errors_reach_the_caller_and_are_not_kept():
    answers = iter(["none", "3"])
    read = jit.once(lambda: int(next(answers)))
    with pytest.raises(ValueError, match="none"):
        read()
    assert read() == read() == 3


def test_work_goes_on_where_no_thread_can_start(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr("_thread.start_new_thread", refuse)
    assert jit.once(int)("3") == 3
