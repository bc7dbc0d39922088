"""No command overwrites one of its inputs, or waits on a FIFO that nothing writes to."""

import json
import os
import threading
from pathlib import Path

import huggingface_hub
import pytest
from support.processes import run
from support.results import made_up_results
from support.weights import normal

from matloom import save
from matloom.bench.storage import load_results, save_results
from matloom.cli import main
from matloom.planner.models.finding import built_in

INDEX = "model/model.safetensors.index.json"

posix = pytest.mark.skipif(os.name != "posix", reason="needs links and FIFOs")


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("model")
    save("model/shard.safetensors", {"w": normal(4, 4)})
    save("model/empty.safetensors", {})
    Path(INDEX).write_text(json.dumps({"weight_map": {"w": "shard.safetensors"}}))
    Path("model/config.json").write_text(json.dumps(built_in()["llama-3-8b"]))
    Path("model/tokenizer.json").write_text("{}")
    save_results(made_up_results(), Path("results.json"))


def check_refusal(command, output, capsys):
    before = Path(output).read_bytes()
    assert main([*command.split(), "-o", output]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert Path(output).name in line and "another" in line
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (f"pack {INDEX} --format int4", INDEX),
        (f"pack {INDEX} --format int4", "model/../model/shard.safetensors"),
        ("pack model --format int4", INDEX),
        ("pack model --format int4", "model/config.json"),
        ("pack model/empty.safetensors --format int4", "model/empty.safetensors"),
        ("report --from results.json", "results.json"),
        ("report --from results.json --model model", "model/config.json"),
        ("report --from results.json --model model/config.json", "model/config.json"),
        ("bench model model", "model/shard.safetensors"),
        ("bench model model", "model/tokenizer.json"),
    ],
)
def test_an_input_is_refused_as_the_output(capsys, command, output):
    check_refusal(command, output, capsys)


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_an_input_is_refused(capsys, link):
    link(INDEX, "link")
    check_refusal("pack model --format int4", "link", capsys)


def test_a_cached_models_file_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda _, name: f"model/{name}")
    check_refusal("report --from results.json --model someone/model", "model/config.json", capsys)


@pytest.mark.parametrize("model", ["model", "70 B"])
def test_an_earlier_output_beside_the_inputs_is_replaced(model):
    Path("model/page.html").write_text("older")
    assert (
        main(["report", "--from", "results.json", "--model", model, "-o", "model/page.html", "--no-open"])
        == 0
    )
    assert Path("model/page.html").read_text(encoding="utf-8") != "older"


@posix
@pytest.mark.parametrize(
    "command",
    ["report --from fifo", "pack fifo --format int4 -o out", "plan fifo", "plan 7B --catalogue fifo"],
)
def test_a_fifo_with_no_writer_is_refused(capsys, command):
    os.mkfifo("fifo")
    assert main(command.split()) == 2
    assert "not a regular file" in capsys.readouterr().err


@posix
def test_results_may_come_slowly_through_a_pipe():
    def feed():
        with open(writing, "wb") as pipe:
            pipe.write(Path("results.json").read_bytes())

    reading, writing = os.pipe()
    threading.Timer(0.1, feed).start()
    with open(reading, "rb"):
        assert load_results(Path(f"/dev/fd/{reading}")) == made_up_results()


@posix
def test_fifos_in_the_cache_are_passed_over(tmp_path):
    program = """
        from matloom.jit import cache
        from matloom.planner import local
        cache.write("key", b"old")
        (entry := cache.directory() / "kernels" / "key").unlink()
        os.mkfifo(entry)
        os.mkfifo(local.limits_path())
        print(cache.read("key"), local.load_limits(), cache.write("key", b"new") or cache.read("key"))
    """
    assert run(program, MATLOOM_CACHE_DIR=str(tmp_path / "cache")) == "None None b'new'"
