"""First calls on an empty kernel cache, cut short by the end of the program or by Ctrl-C.

Each scenario needs a process of its own: `python -m support.cold SCENARIO SEED`.
"""

import faulthandler
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import matloom

HANG_SECONDS = 120
DTYPES = "fdeiqb"


def multiply(rows, dtype):
    a, b = np.ones((rows, 100), dtype), np.ones((100, 60), dtype)
    assert (matloom.matmul(a, b) == 100).all()


def multiply_every_kind():
    for dtype in DTYPES:
        for rows in (200, 7, 1):
            multiply(rows, dtype)


def exit_during_first_calls(rng):
    for _ in range(2):
        threading.Thread(target=multiply_every_kind, daemon=True).start()
    time.sleep(rng.uniform(0, 0.5))


def interrupt_first_calls(rng):
    """Then another thread must be able to compile, and the program ends straight after a last interruption."""

    def interrupted_call(dtype):
        try:
            signal.setitimer(signal.ITIMER_REAL, 10 ** rng.uniform(-4, -1.7))
            multiply(rng.choice([1, 7, 200]), dtype)
            while True:
                time.sleep(0.001)
        except KeyboardInterrupt:
            pass

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(200):
        interrupted_call(rng.choice(DTYPES))
    other = threading.Thread(target=multiply, args=(7, "h"))
    other.start()
    other.join()
    multiply(200, "f")
    interrupted_call("H")


SCENARIOS = {"exit": exit_during_first_calls, "interrupt": interrupt_first_calls}


def failure(scenario, seed):
    """What went wrong in a new process, if anything."""
    with tempfile.TemporaryDirectory() as cache:
        path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
        ended = subprocess.run(
            [sys.executable, "-m", "support.cold", scenario, str(seed)],
            env={**os.environ, "MATLOOM_CACHE_DIR": cache, "PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        drafts = [file.name for file in Path(cache).rglob("*.tmp")]
    if ended.returncode or ended.stderr or drafts:
        return f"cold {scenario} {seed}: status {ended.returncode}, left {drafts}\n{ended.stderr}"
    return None


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    SCENARIOS[sys.argv[1]](random.Random(int(sys.argv[2])))
