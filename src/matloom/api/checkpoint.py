"""Packing a whole checkpoint, with one tensor in memory at a time."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from matloom.api.pack import pack
from matloom.files import is_among
from matloom.formats import Weights, get_format
from matloom.formats.checkpoint import open_checkpoint
from matloom.formats.container import Reader
from matloom.formats.file import Spec, create
from matloom.formats.header import OpaqueSpec, TensorSpec
from matloom.formats.weights import WeightsSpec

# A checkpoint's float8 and integer matrices are quantized already, and mean nothing without their scales.
_UNQUANTIZED = ("float64", "float32", "float16", "bfloat16")
_OTHER_ROLES = re.compile(r"(^|[._])(bias(es)?|scales?|scale_inv|mask|(cos|sin)_cached)$")
_TRUSTED_SUMS = (1e-20, 1e30)


class TensorReport(NamedTuple):
    """What became of one tensor. One that was kept has no `format`, and no error."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    format: str | None
    source_bytes: int
    packed_bytes: int
    error: float


def _dtype_name(spec: TensorSpec) -> str:
    return spec.code if isinstance(spec, OpaqueSpec) else spec.dtype.name


def _is_weight_matrix(name: str, spec: TensorSpec) -> bool:
    if isinstance(spec, OpaqueSpec):
        return False
    return len(spec.shape) == 2 and spec.dtype.name in _UNQUANTIZED and not _OTHER_ROLES.search(name)


def _matching(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """The names of which a pattern matches all, or some of the parts between dots."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            raise ValueError(f"no tensor's name matches {pattern!r}")
        found |= matches
    return found


def _sums_of_squares(values: np.ndarray, original: np.ndarray, dtype: type) -> tuple[float, float]:
    exact: np.ndarray = original.astype(dtype, copy=False)
    difference = values - exact
    if dtype is np.float64 and not (finite := np.isfinite(exact)).all():
        difference, exact = np.where(finite, difference, 0), np.where(finite, exact, 0)
    lost, whole = (np.einsum("ij,ij->i", each, each).sum(dtype=np.float64) for each in (difference, exact))
    return float(lost), float(whole)


def relative_error(weights: Weights, original: np.ndarray) -> float:
    """The norm of what packing changed over the norm of `original`, both without infinities and NaNs."""
    total = np.zeros(2)
    with np.errstate(all="ignore"):
        for start, values in weights._unpack_blocks():
            rows = original[start : start + len(values)]
            sums = _sums_of_squares(values, rows, np.float64 if rows.itemsize == 8 else np.float32)
            if not _TRUSTED_SUMS[0] < sums[1] < _TRUSTED_SUMS[1]:
                sums = _sums_of_squares(values, rows, np.float64)
            total += sums
    return math.sqrt(total[0] / total[1]) if total[1] else 0.0


def _convert(name: str, reader: Reader, spec: Spec, write: Callable[[str, object], None]) -> TensorReport:
    array = reader.read(name)
    source = reader.specs[name]
    report = TensorReport(name, source.shape, _dtype_name(source), None, array.nbytes, array.nbytes, 0.0)
    if not isinstance(spec, WeightsSpec):
        write(name, array)
        return report
    try:
        weights = pack(array, spec.format.name)
    except ValueError as error:
        raise ValueError(f"{reader.path}: {name!r}: {error}") from None
    write(name, weights)
    error_left = relative_error(weights, array)
    return report._replace(format=weights.format, packed_bytes=weights.nbytes, error=error_left)


def pack_checkpoint(
    source: str, output: str, format: str, skip: Sequence[str], announce: Callable[[str, float], None]
) -> list[TensorReport]:
    """Write `source` to `output` with its weight matrices packed, but for those that `skip` matches.

    `announce` hears each tensor's name before its turn, with the share of the work that is done.
    """
    scheme = get_format(format)
    with open_checkpoint(source) as readers:
        if is_among(output, readers.files):
            raise ValueError(
                f"{output}: is the source or a part of it, and would be lost; name another output"
            )
        originals = {name: reader.specs[name] for name, reader in readers.items()}
        kept = _matching(originals, skip)
        specs: dict[str, Spec] = {
            name: WeightsSpec.parse(scheme.name, spec.shape)
            if name not in kept and _is_weight_matrix(name, spec)
            else spec
            for name, spec in originals.items()
        }
        total, done = sum(spec.nbytes for spec in originals.values()), 0
        reports = []
        with create(output, specs) as write:
            for name, spec in specs.items():
                announce(name, done / max(total, 1))
                reports.append(_convert(name, readers[name], spec, write))
                done += originals[name].nbytes
    return reports
