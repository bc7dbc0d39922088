import runpy
import sys
from pathlib import Path

import pytest
from support.language_model import save_tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def output_of(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def test_every_precision_trains_along_the_same_curve(run):
    _, *curve, seconds = (
        line.split() for line in run("train.py", "--steps", "3", "--width", "64").splitlines()
    )
    losses = [[float(each) for each in line[1:]] for line in curve]
    assert all(step[1:] == pytest.approx([step[0]] * 3, rel=2e-3) for step in losses)
    assert losses[-1][0] < losses[0][0] - 0.1 and len(seconds) == 5


def test_generation_on_lossless_weights_gives_the_plain_text(run, tmp_path):
    options = ["a prompt", "--model", save_tiny_llama(tmp_path), "--tokens", "9", "--precision"]
    ours, plain = (
        run("generate.py", *options, each).split("9 tokens at")[0] for each in ("float32", "plain")
    )
    assert ours == plain and ours.strip()
