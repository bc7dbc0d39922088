"""Results as versioned JSON: written atomically, and validated field by field when read."""

from __future__ import annotations

import dataclasses
import errno
import functools
import json
import os
import types
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from matloom.bench.results import CHARTED_DETAILS, Results
from matloom.files import open_stream, replace_atomically

FORMAT = "matloom-bench"
VERSION = 1
MAX_FILE_BYTES = 10_000_000

# Products and quotients of numbers in this range stay finite.
_SMALLEST, _LARGEST = 1e-30, 1e30
_NEVER_ZERO = {"seconds", "ratio", "threads", "bandwidth", "peaks"}
_KIND_NAMES = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_fields_of = functools.cache(get_type_hints)


def to_document(results: Results) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(results)}


def save_results(results: Results, path: Path) -> None:
    write_text(path, json.dumps(to_document(results), indent=1, allow_nan=False) + "\n")


def load_results(path: Path) -> Results:
    """Read a results file in UTF-8, 16 or 32. A ValueError names the file and what is wrong in it."""
    with open_stream(path) as file:
        content = file.read(MAX_FILE_BYTES + 1)
    try:
        if not content and not path.is_file():
            raise ValueError("it is not a regular file, and gave no data")
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
        return _from_document(json.loads(content.rstrip(b"\x1a")))
    except RecursionError:
        cause = "it is nested too deeply"
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = f"it is damaged, or is not JSON ({error})"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"cannot read results from {path}: {cause}")


def _from_document(document: Any) -> Results:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError("it was not written by `matloom bench`")
    version = _convert(document.get("version"), int, "version", positive=True)
    if version > VERSION:
        raise ValueError(f"its format is version {version}, newer than version {VERSION}; upgrade matloom")
    results: Results = _convert(document, Results, "")
    for index, row in enumerate(results.rows):
        for name, kind in CHARTED_DETAILS.get(row.suite, {}).items():
            if name in row.details:
                _convert(row.details[name], kind, f"rows[{index}].details.{name}")
    return results


def _convert(value: Any, kind: Any, where: str, *, positive: bool = False) -> Any:
    """`value` as the annotation `kind`. Unknown fields are skipped, so a version may gain fields."""
    container, parts = get_origin(kind), get_args(kind)
    if container is types.UnionType:
        if value is None and type(None) in parts:
            return None
        return _convert(value, type(value) if type(value) in parts else _fallback(parts), where)
    if container is list:
        _require(isinstance(value, list), where, "a list")
        return [_convert(item, parts[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if container is dict:
        _require(isinstance(value, dict), where, "an object")
        return {k: _convert(v, parts[1], f"{where}.{k[:40]}", positive=positive) for k, v in value.items()}
    if dataclasses.is_dataclass(kind):
        return _convert_record(value, kind, where)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    _require(type(value) is kind or (kind is float and type(value) is int), where, _KIND_NAMES[kind])
    if kind in (int, float):
        in_range = _SMALLEST <= value <= _LARGEST or (value == 0 and not positive)
        _require(in_range, where, f"{'' if positive else '0, or '}from {_SMALLEST:g} to {_LARGEST:g}")
    return value


def _fallback(choices: tuple[Any, ...]) -> Any:
    return float if float in choices else choices[0]


def _convert_record(value: Any, record: Any, where: str) -> Any:
    _require(isinstance(value, dict), where, "an object")
    fields = {}
    for field in dataclasses.fields(record):
        place = f"{where}.{field.name}".lstrip(".")
        if field.name in value:
            kind = _fields_of(record)[field.name]
            fields[field.name] = _convert(value[field.name], kind, place, positive=field.name in _NEVER_ZERO)
        elif field.default is field.default_factory:  # both MISSING: the field is required
            raise ValueError(f"{place} is missing")
    return record(**fields)


def _require(holds: bool, where: str, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{where} must be {wanted}")


def check_writable(path: Path) -> None:
    """Raise now the error that writing to `path` would raise after minutes of measuring."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: not a regular file")
    if not folder.is_dir():
        code = errno.ENOENT
    elif not os.access(folder, os.W_OK):
        code = errno.EACCES
    else:
        return
    raise OSError(code, os.strerror(code), str(path))


def write_text(path: Path, text: str) -> None:
    """Replace the file at `path`, whole or not at all."""
    with replace_atomically(str(path)) as file:
        file.write(text.encode("utf-8", "replace"))
