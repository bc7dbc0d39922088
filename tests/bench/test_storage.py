import copy
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.results import made_up_results

from matloom.bench.storage import MAX_FILE_BYTES, load_results, save_results, to_document

RESULTS = made_up_results()
DOCUMENT = to_document(RESULTS)


def test_results_survive_a_round_trip(tmp_path):
    save_results(RESULTS, tmp_path / "r.json")
    assert load_results(tmp_path / "r.json") == RESULTS
    assert os.listdir(tmp_path) == ["r.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, encoding):
    (tmp_path / "r.json").write_text(json.dumps(DOCUMENT, indent=2), encoding=encoding, newline="\r\n")
    assert load_results(tmp_path / "r.json") == RESULTS


def with_first_row(**changes):
    return json.dumps(DOCUMENT | {"rows": [DOCUMENT["rows"][0] | changes]})


REFUSED = {
    "empty": ("", "not JSON"),
    "cut": (json.dumps(DOCUMENT)[:-40], "damaged"),
    "foreign": ('{"rows": []}', "not written by"),
    "list": ("[]", "not written by"),
    "newer": (json.dumps(DOCUMENT | {"version": 2}), "version 2, newer"),
    "deep": ("[" * 100_000, "nested"),
    "huge": (" " * (MAX_FILE_BYTES + 1), "larger than 10 MB"),
    "headless": (json.dumps({"format": "matloom-bench", "version": 1, "created": ""}), "machine is missing"),
    "zero": (with_first_row(seconds=0), r"rows\[0\].seconds must be"),
    "nan": (with_first_row(flops=float("nan")), r"rows\[0\].flops must be"),
    "text": (with_first_row(share="1"), r"rows\[0\].share must be a number"),
    "bool": (with_first_row(threads=True), "threads must be a whole number"),
    "detail": (with_first_row(details={"idea": 3}), r"details.idea must be text"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, name):
    content, cause = REFUSED[name]
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(ValueError, match=f"bad.json: .*{cause}"):
        load_results(tmp_path / "bad.json")


def test_fields_that_a_later_release_adds_are_skipped(tmp_path):
    (tmp_path / "r.json").write_text(with_first_row(joules=3))
    assert load_results(tmp_path / "r.json").rows == RESULTS.rows[:1]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.data(), st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "x", [{}], {}])
)
def test_any_damaged_field_gives_results_or_a_value_error(tmp_path_factory, data, value):
    document = parent = copy.deepcopy(DOCUMENT | {"rows": DOCUMENT["rows"][3:5]})
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (parent[key] and isinstance(parent[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    parent[key] = value
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(document))
    try:
        json.dumps(to_document(load_results(path)), allow_nan=False)
    except ValueError as error:
        assert "damaged.json" in str(error)
