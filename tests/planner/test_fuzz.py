"""Damaged configs and hardware files: each gives a plan or a ValueError, and never anything else."""

import json
import math
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matloom.planner import plan
from matloom.planner.hardware import _KEYS
from matloom.planner.models.families import families
from matloom.planner.models.finding import built_in
from matloom.planner.models.towers import TEXT_TYPES

fuzz = settings(derandomize=True, deadline=None, max_examples=100)

CONFIG_KEYS = sorted(
    {key for config in built_in().values() for key in config}
    | {
        "text_config",
        "layer_types",
        "moe_layers",
        "mlp_only_layers",
        "attn_config",
        "architectures",
        "id2label",
    }
)
DEVICE = {"memory_gb": 80, "bandwidth_gb_s": 2000, "tflops": {"bf16": 300}}
scalars = st.one_of(
    st.sampled_from(
        [0, 1, 2, 3, -1, 10**4, 10**6, 10**8, 10**400, 1e-300, 0.5, math.nan, math.inf, True, False]
    ),
    st.sampled_from(["", "8k", "h100", "cpu", "hopper", "Infinity Fabric", "linear_attention", "[bold]"]),
    st.text(max_size=5),
)
values = st.one_of(
    scalars,
    st.lists(scalars | st.just([]), max_size=3),
    st.dictionaries(st.sampled_from([*CONFIG_KEYS, "int8", "fp32"]), scalars, max_size=3),
)
edits = st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 9), st.binary(max_size=4)), max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def damaged(text, changes):
    content = bytearray(text.encode(errors="replace"))
    for start, length, replacement in changes:
        start %= len(content) + 1
        content[start : start + length] = replacement
    return content


def check(model, hardware, task):
    try:
        answer = plan(model, hardware, count=16, batch=4, task=task)
    except ValueError as error:
        assert type(error) is ValueError
        assert 10 < len(str(error)) < 1000
    else:
        assert answer.parameters > 0
        assert all(0 < speed.expected <= speed.bound for speed in answer.speeds.values())
        json.dumps(answer.as_dict(), allow_nan=False)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(item)}" for key, item in value.items()) + "}"
    return repr(value) if isinstance(value, float) else json.dumps(value)


tasks = st.sampled_from(["inference", "training"])


@fuzz
@given(
    st.sampled_from(list(built_in())),
    st.none() | st.sampled_from([*families(), *TEXT_TYPES]),
    st.dictionaries(st.sampled_from(CONFIG_KEYS), st.none() | values, max_size=3),
    tasks,
)
def test_a_config_with_any_values(folder, name, kind, changes, task):
    config = built_in()[name] | ({"model_type": kind} if kind else {}) | changes
    (folder / "config.json").write_text(json.dumps(config))
    check(folder, "h100", task)


@fuzz
@given(st.dictionaries(st.sampled_from(_KEYS), values, max_size=2), tasks)
def test_a_device_with_any_values(folder, changes, task):
    (folder / "device.toml").write_text(f"card = {as_toml(DEVICE | changes)}")
    check("mixtral-8x7b", folder / "device.toml", task)


@fuzz
@given(edits)
def test_files_with_any_bytes_changed(folder, changes):
    (folder / "config.json").write_bytes(damaged(json.dumps(built_in()["gemma-3-27b"]), changes))
    (folder / "device.toml").write_bytes(damaged(f"card = {as_toml(DEVICE)}", changes))
    check(folder, "h100", "inference")
    check("7B", folder / "device.toml", "inference")


def test_the_largest_sizes_take_little_memory(folder):
    sizes = {"num_hidden_layers": 10_000, "num_experts": 100_000, "hidden_size": 64, "intermediate_size": 8}
    (folder / "config.json").write_text(json.dumps(built_in()["mixtral-8x7b"] | sizes))
    tracemalloc.start()
    try:
        plan(folder, "h100", count=8, batch=10**7, prompt=10**8, generate=10**8)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
