import errno
import os

import pytest
from support.processes import finish, run, start

from matloom.jit import cache

PRODUCT = "print(matloom.matmul(np.ones((1, 5), np.float32), np.ones((5, 8), np.float32)).sum())"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MATLOOM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def test_eight_processes_start_on_an_empty_cache_and_a_ninth_compiles_nothing(folder):
    assert [finish(process) for process in [start(PRODUCT) for _ in range(8)]] == ["40.0"] * 8
    assert not list(folder.glob("*.tmp"))
    assert run("matloom.jit.compiler._optimized = None\n" + PRODUCT) == "40.0"
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert run(PRODUCT) == "40.0"


def test_damaged_misplaced_and_shared_entries_are_passed_over(folder):
    cache.write("key", b"machine code")
    whole = (folder / "key").read_bytes()
    assert cache.read("key") == b"machine code"
    (folder / "other").write_bytes(whole)
    assert cache.read("other") is None
    for damaged in (b"", whole[:-1], whole[:-1] + b"!"):
        (folder / "key").write_bytes(damaged)
        assert cache.read("key") is None
    if os.name == "posix":
        assert folder.stat().st_mode & 0o777 == 0o700
        (folder / "key").write_bytes(whole)
        (folder / "key").chmod(0o666)
        assert cache.read("key") is None


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    cache.write("key", b"machine code")
    assert list(folder.iterdir()) == []


def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert (
        run(PRODUCT, HOME=str(tmp_path / "file" / "home"), MATLOOM_CACHE_DIR=None, XDG_CACHE_HOME=None)
        == "40.0"
    )
