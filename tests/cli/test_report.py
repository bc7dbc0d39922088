import dataclasses
import os
import webbrowser
from pathlib import Path

import pytest
from support.bench import shrink
from support.results import made_up_results

from matloom.bench.storage import save_results
from matloom.bench.suites import matmul
from matloom.cli import main
from matloom.planner import local

RESULTS = made_up_results()
PAGE = Path("matloom-report.html")


@pytest.fixture(autouse=True)
def opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BROWSER", raising=False)
    for suite in ("ladder", "scaling"):
        rows = [row for row in RESULTS.rows if row.suite == suite]
        save_results(dataclasses.replace(RESULTS, rows=rows), Path(f"{suite}.json"))
    addresses = []
    monkeypatch.setattr(webbrowser, "open", addresses.append)
    return addresses


def test_a_short_benchmark_fills_the_measured_sections(tmp_path, monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(matmul, "_HEADLINES", {"float32 4x4x4"})
    monkeypatch.setattr(local, "limits_path", lambda: tmp_path / "limits.json")
    assert main(["report"]) == 0
    page = PAGE.read_text(encoding="utf-8")
    unfilled = [
        suite for suite in ("limits", "ladder", "linear", "sequence") if f"matloom bench {suite}" in page
    ]
    assert unfilled == ["sequence"] and "wrong result" not in page


def test_several_files_and_a_model_make_one_page(opened):
    assert main(["report", "--from", "ladder.json", "--from", "scaling.json", "--model", "llama-3-70b"]) == 0
    page = PAGE.read_text(encoding="utf-8")
    assert "320×" in page and "3.70×" in page and "llama-3-70b needs 132 GiB" in page
    assert not opened


def test_the_page_opens_where_there_is_a_browser(opened, monkeypatch):
    monkeypatch.setenv("BROWSER", "any")
    assert main(["report", "--from", "ladder.json", "--no-open"]) == 0
    assert main(["report", "--from", "ladder.json"]) == 0
    assert opened == [PAGE.resolve().as_uri()]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--from absent.json", "absent.json"),
        ("--from cut.json", "cut.json: it is damaged"),
        ("--from ladder.json --from other.json", "different processors"),
        ("--from ladder.json -o ladder.json", "one of the results files"),
        ("--model 0B", "0B"),
        ("-o absent/page.html", "No such file"),
        ("-o .", "not a regular file"),
    ],
)
def test_a_failed_run_says_why_and_leaves_the_old_page_whole(capsys, arguments, cause):
    PAGE.write_text("older")
    Path("cut.json").write_text(Path("ladder.json").read_text()[:-9])
    other = dataclasses.replace(RESULTS, machine=dataclasses.replace(RESULTS.machine, cpu="another"))
    save_results(other, Path("other.json"))
    before = sorted(os.listdir())
    assert main(["report", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert (PAGE.read_text(), sorted(os.listdir())) == ("older", before)
