import pytest


@pytest.fixture(autouse=True)
def _no_line_tables(monkeypatch):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
