import sys

import pytest

from matloom.cpu import host


@pytest.mark.skipif(sys.platform == "win32", reason="it has no control groups")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "5000\n"}, 5000),
        ({"job/memory.max": "3000", "job/step/memory.max": "max"}, 3000),
        ({"memory/job/step/memory.limit_in_bytes": "7000"}, 7000),
        ({"memory.max": "max", "memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_memory_is_the_least_that_any_control_group_allows(tmp_path, files, expected):
    physical = host.memory_bytes(tmp_path, tmp_path / "membership")
    for name, text in {**files, "membership": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert physical > 2**28
    assert host.memory_bytes(tmp_path, tmp_path / "membership") == (expected or physical)
