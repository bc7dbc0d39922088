"""The ways to name a model, and the files that people really save."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planner import SMALL_LLAMA, SMALL_LLAMA_PARAMETERS

from matloom.planner.models.finding import find_model


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = json.dumps(SMALL_LLAMA | {"author": "Zoë"}, indent=1, ensure_ascii=False).replace("\n", newline)
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    for spelling in (tmp_path, str(tmp_path), str(tmp_path / "config.json")):
        assert find_model(spelling).parameters == SMALL_LLAMA_PARAMETERS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b'{"model_type": "llama",', "not valid JSON.*line 1"),
        (b"[1]", "one JSON object"),
        (b'{"a":' * 51 + b"1" + b"}" * 51, "50 levels"),
        (b"[" * 1_000_000, "50 levels"),
        (b"{}" + b" " * 10_000_000, "10 MB"),
    ],
    ids=["empty", "cut", "list", "deep", "very deep", "large"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        find_model(tmp_path)


def test_fifty_levels_are_allowed(tmp_path):
    nested = json.loads("[" * 49 + "]" * 49)
    (tmp_path / "config.json").write_text(json.dumps(SMALL_LLAMA | {"extra": nested}))
    assert find_model(tmp_path).parameters == SMALL_LLAMA_PARAMETERS


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_refused_rather_than_waited_for(tmp_path):
    os.mkfifo(tmp_path / "config.json")
    with pytest.raises(ValueError, match="not a regular file"):
        find_model(tmp_path)


@pytest.mark.parametrize(
    "name",
    ["Llama 3 70B", "llama3-70b", "LLAMA_3_70B_Instruct", "meta-llama/Meta-Llama-3-70B", " llama-3-70b\n"],
)
def test_built_in_names_are_forgiving(name):
    assert find_model(name).name == "llama-3-70b"


def test_an_ambiguous_name_says_which_was_taken():
    assert "taken as gpt-oss-20b; it could also be gpt-oss-120b" in find_model("gpt-oss").notes[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("lama-3-70b", "nearest: llama-3-70b"),
        ("llama-2-13b", "unknown model"),
        ("missing.json", "no file"),
        ("", "must be a name"),
        ("0B", "size must be"),
        ("-7B", "size must be"),
        ("1e30B", "size must be"),
        ("70", "too small"),
    ],
)
def test_what_names_no_model_is_refused(name, cause):
    with pytest.raises(ValueError, match=cause):
        find_model(name)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.floats(0, 9))
def test_a_bare_size_has_exactly_that_many_parameters_in_usual_proportions(exponent):
    millions = int(10**exponent)
    model = find_model(f"{millions}M")
    assert model.parameters == millions * 10**6
    assert model.dense > model.parameters / 2
    assert f"{model.layers} layers of width {model.width}" in model.notes[0]


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        body = json.dumps(SMALL_LLAMA).encode()
        status, code = {"gated": (401, "GatedRepo"), "absent": (404, "RepoNotFound")}.get(
            self.path.split("/")[2], (200, None)
        )
        self.send_response(status)
        self.send_header("Content-Length", str(10**8 if "huge" in self.path else len(body)))
        self.send_header("ETag", '"abc"')
        self.send_header("X-Repo-Commit", "a" * 40)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


ASK = """
import sys
from matloom.planner.models.finding import find_model
for line in sys.stdin:
    try:
        print(find_model(line.strip()).parameters, flush=True)
    except ValueError as error:
        print(" ".join(str(error).split()), flush=True)
"""


def test_hub_models_are_fetched_and_failures_point_to_the_offline_ways(tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine claims to make links, and makes none.
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ASK], env=environment, **pipes) as child:

        def ask(name):
            print(name, file=child.stdin, flush=True)
            return child.stdout.readline().strip()

        try:
            answers = {name: ask(f"owner/{name}") for name in ("open", "gated", "absent", "huge")}
        finally:
            server.shutdown()
            server.server_close()
        cached, unreachable = ask("owner/open"), ask("owner/other")
    assert answers["open"] == cached == str(SMALL_LLAMA_PARAMETERS)
    assert "it is gated" in answers["gated"]
    assert "no such" in answers["absent"]
    assert "10 MB" in answers["huge"]
    assert "unreachable" in unreachable
    assert all("give a config.json" in answer for answer in (answers["gated"], unreachable))
