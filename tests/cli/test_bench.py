import json
import sys

import pytest
from support.bench import shrink

import matloom
from matloom.bench import peers
from matloom.bench.storage import load_results
from matloom.cli import main

OWN_CASE = ["bench", "--shape", "33x40x24", "--threads", "1"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    shrink(monkeypatch)
    monkeypatch.setattr(peers, "optional_module", lambda name: None)


def test_a_users_own_case_is_printed_beside_numpy_without_torch(capsys):
    assert main([*OWN_CASE, "--dtype", "BF16"]) == 0
    text = capsys.readouterr().out
    assert "bfloat16 33x40x24" in text and "vs NumPy float32" in text and "PyTorch" not in text


def test_json_and_the_saved_file_hold_the_same_results(tmp_path, capsys):
    assert main([*OWN_CASE, "--json", "-o", str(tmp_path / "r.json")]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document == json.loads((tmp_path / "r.json").read_text())
    assert (document["format"], document["version"]) == ("matloom-bench", 1)
    assert load_results(tmp_path / "r.json").rows[0].flops == 2 * 33 * 40 * 24


def test_a_wrong_result_is_named_and_exits_1(monkeypatch, capsys):
    monkeypatch.setattr(matloom, "matmul", lambda a, b: a @ b + 1)
    assert main(OWN_CASE) == 1
    printed = capsys.readouterr()
    assert "WRONG RESULT" in printed.err and "33x40x24" not in printed.out


def test_an_interrupted_run_leaves_older_results_whole(tmp_path, monkeypatch):
    def interrupted(a, b):
        if len(a) == 5:
            raise KeyboardInterrupt
        return a @ b

    monkeypatch.setattr(matloom, "matmul", interrupted)
    (tmp_path / "r.json").write_text("older")
    assert main([*OWN_CASE, "--shape", "5x5x5", "-o", str(tmp_path / "r.json")]) == 130
    assert (tmp_path / "r.json").read_text() == "older"


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(OWN_CASE) == 0
    assert "33x40x24" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench matmull", "choose from limits, ladder, matmul"),
        ("bench --shape 3x4", "three positive sizes"),
        ("bench --shape 3x0x4", "three positive sizes"),
        ("bench --shape 9999999x9999999x1", "this machine has"),
        ("bench --shape 3x3x3 --dtype float33", "choose from float64"),
        ("bench matmul --dtype float33", "choose from float64"),
        ("bench linear --dtype float64", "choose from float32"),
        ("bench --threads 0", "from 1 to"),
        ("bench ladder --shape 3x3x3", "takes no --shape"),
        ("bench matmul gpt2", "takes no NAME"),
        ("bench matmul --only nothing", "no row of matmul"),
        ("bench -o /no/such/folder/r.json", "No such file"),
        ("bench --fast", "--fast"),
        ("asm matmul --target z80", "sm_90"),
        ("asm convolve", "matmul"),
        ("asm matmul --dtype int3", "float32"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_wrong_use_exits_2_with_one_line(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out
