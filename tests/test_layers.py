"""Imports go one way."""

import ast
from pathlib import Path

import pytest
from support.processes import run

import matloom

SOURCE = Path(matloom.__file__).parent
TOP_DOWN = [
    "cli",
    "server",
    "report",
    "bench",
    "planner",
    "ufunc",
    "api",
    "torch",
    "gpu",
    "torch.shortcuts",
    "torch.common",
    "torch.compat",
    "lm",
    "cpu",
    "formats",
    "shapes",
    "lazy",
    "jit",
    "files",
]


def layer_of(path):
    """A few modules of torch/ are layers of their own, which gpu/ builds on too."""
    module = ".".join(path[:2])
    return module if module in TOP_DOWN else path[0]


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            names = [f"{node.module}.{name}" for name in names]
        yield from (layer_of(name.split(".")[1:]) for name in names if name.startswith("matloom."))


@pytest.mark.parametrize("layer", TOP_DOWN)
def test_a_package_imports_only_from_those_below_it(layer):
    files = [
        file
        for file in SOURCE.rglob("*.py")
        if layer_of(file.relative_to(SOURCE).with_suffix("").parts) == layer
    ]
    above = set(TOP_DOWN[: TOP_DOWN.index(layer)])
    assert files
    assert [(file.name, name) for file in files for name in imported_packages(file) if name in above] == []


def test_every_package_has_its_place():
    packages = {layer.split(".")[0] for layer in TOP_DOWN}
    assert {path.stem for path in SOURCE.iterdir() if path.name[0] != "_"} == {*packages, "py"}


def test_importing_matloom_imports_nothing_heavy():
    heavy = "{'torch', 'triton', 'typer', 'rich', 'huggingface_hub', 'tokenizers', 'matloom.planner', 'matloom.lm'}"
    assert run(f"print({heavy} & set(sys.modules))") == "set()"
