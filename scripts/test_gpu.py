"""Runs the GPU's test cases and benchmarks on a real device, straight from src/, and writes one JSON report.

The steps go from the most important to the least, and go on after a failure. The report is written after each.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
TESTS = ("tests/gpu/kernels", "tests/gpu/test_ladder.py")
SUITES = ("linear", "matmul", "layers", "ladder")

_MOST_WORKERS = 12  # most of the tests' time goes to compiling, which processes can share
_GRACE_SECONDS = 15  # for an interrupted step to write what it has


def run(arguments: list[str], seconds: float) -> str:
    """A module's verdict: passed, failed or out of time."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, ["src", environment.get("PYTHONPATH")]))
    environment.setdefault("MATLOOM_CACHE_DIR", str(ROOT / "build" / "gpu-cache"))
    if seconds <= 0:
        return "out of time"
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=environment) as process:
        try:
            return "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            return "out of time"


def run_tests(file: Path, seconds: float) -> dict[str, Any]:
    workers = [f"--numprocesses={min(os.cpu_count() or 1, _MOST_WORKERS)}"] if find_spec("xdist") else []
    verdict = run(["pytest", "--quiet", "--tb=short", f"--junitxml={file}", *workers, *TESTS], seconds)
    outcomes: dict[str, list[str]] = {"failure": [], "error": [], "skipped": [], "passed": []}
    for case in ElementTree.parse(file).iter("testcase") if file.exists() else ():
        name = f"{case.get('classname')}::{case.get('name')}"
        note = next((child for child in case if child.tag in outcomes), None)
        if note is None:
            outcomes["passed"].append(name)
        else:
            outcomes[note.tag].append(f"{name}: {note.get('message')}")
    return {"verdict": verdict, "cases": outcomes}


def run_suite(suite: str, options: list[str], file: Path, seconds: float) -> dict[str, Any]:
    verdict = run(["matloom", "bench", suite, "--device", "cuda", "--output", str(file), *options], seconds)
    return {"verdict": verdict, "results": json.loads(file.read_bytes()) if file.exists() else None}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu-report.json")
    parser.add_argument("--seconds", type=float, default=480, help="for all the steps together")
    parser.add_argument("--every-row", action="store_true", help="time all rows, not only the headline ones")
    settings = parser.parse_args()
    settings.output.parent.mkdir(parents=True, exist_ok=True)
    end = time.monotonic() + settings.seconds - _GRACE_SECONDS
    steps: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("limits", "tests", *SUITES):
            began, file = time.monotonic(), Path(folder, name)
            # A step that hangs leaves some time to those after it.
            seconds = (end - began) * (1 if name == SUITES[-1] else 0.7)
            if name == "tests":
                step = run_tests(file, seconds)
            else:
                step = run_suite(
                    name, [] if settings.every_row and name != "ladder" else ["--quick"], file, seconds
                )
            steps.append({"name": name, "seconds": round(time.monotonic() - began, 1), **step})
            settings.output.write_text(json.dumps({"steps": steps}, indent=1), encoding="utf-8")
            if step["verdict"] == "failed" and name == "limits" and not step["results"]:
                break  # there is no GPU: the cause has been printed, and the tests would only skip
    print(*(f"{step['name']}: {step['verdict']} ({step['seconds']} s)" for step in steps), sep="\n")
    print(f"The report is in {settings.output}")
    return int(any(step["verdict"] != "passed" for step in steps))


if __name__ == "__main__":
    sys.exit(main())
