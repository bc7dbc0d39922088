"""The header of a safetensors file: its metadata, and each tensor's dtype, shape and place.

The `safetensors` package cannot judge it for us: it refuses a whole file for one dtype newer than itself.
"""

import json
import os
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from matloom.formats.layout import ALIGNMENT, ArraySpec

LARGEST_HEADER = 100_000_000  # safetensors' own limit
METADATA = "__metadata__"

DTYPES = {
    "BOOL": np.dtype(np.bool_),
    **{f"U{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
DTYPE_CODES = {dtype.name: code for code, dtype in DTYPES.items()}

_MOST_DIMENSIONS = 64  # NumPy's own limit
_LENGTH = struct.Struct("<Q")
_LOOKALIKES = {
    b"PK\x03\x04": "it is a zip archive, such as torch.save and numpy.savez write",
    b"\x93NUMPY": "it is a NumPy .npy file",
    b"GGUF": "it is a GGUF file",
    b"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip",
}


class OpaqueSpec(NamedTuple):
    """A tensor of a dtype that NumPy lacks, such as two floats a byte. Its data is handled as bytes."""

    shape: tuple[int, ...]
    code: str
    nbytes: int


TensorSpec = ArraySpec | OpaqueSpec


class Header(NamedTuple):
    """`offsets` count from the header's end."""

    metadata: Mapping[str, str]
    specs: Mapping[str, TensorSpec]
    offsets: Mapping[str, int]


def dtype_code(spec: TensorSpec) -> str:
    return spec.code if isinstance(spec, OpaqueSpec) else DTYPE_CODES[spec.dtype.name]


def encode_header(header: Header) -> bytes:
    entries: dict[str, object] = {METADATA: header.metadata}
    for name, spec in header.specs.items():
        span = [header.offsets[name], header.offsets[name] + spec.nbytes]
        entries[name] = {"dtype": dtype_code(spec), "shape": spec.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % ALIGNMENT)
    if len(text) > LARGEST_HEADER:
        raise ValueError(f"the names and shapes need a header of over {LARGEST_HEADER:,} bytes")
    return _LENGTH.pack(len(text)) + text


def read_header(file: BinaryIO) -> Header:
    """Read and check the header of a file just opened, and leave the file at the start of its data."""
    size = os.fstat(file.fileno()).st_size
    length = _check_start(file.read(ALIGNMENT), size)
    file.seek(_LENGTH.size)
    try:
        header = _parse(json.loads(file.read(length).decode()))
        _check_coverage(header, size - _LENGTH.size - length)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"truncated or damaged ({error!s:.200})") from None
    return header


def _check_start(start: bytes, size: int) -> int:
    """The length of the header that a file of `size` bytes announces."""
    if start[_LENGTH.size :].lstrip()[:1] != b"{":
        guesses = (guess for magic, guess in _LOOKALIKES.items() if start.startswith(magic))
        cause = next(guesses, "it is empty" if size == 0 else "it is truncated, or of another kind")
        raise ValueError(f"not a safetensors file: {cause}")
    (length,) = _LENGTH.unpack_from(start)
    if length > LARGEST_HEADER:
        raise ValueError(f"not a safetensors file: its header claims over {LARGEST_HEADER:,} bytes")
    if _LENGTH.size + length > size:
        raise ValueError(f"truncated: its header needs {_LENGTH.size + length:,} bytes, and it has {size:,}")
    return length


def _parse(entries: dict[str, Any]) -> Header:
    metadata = entries.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata must be an object of strings")
    specs = {name: _parse_entry(name, entry) for name, entry in entries.items()}
    return Header(metadata, specs, {name: entry["data_offsets"][0] for name, entry in entries.items()})


def _parse_entry(name: str, entry: object) -> TensorSpec:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]} if (
            len(shape) <= _MOST_DIMENSIONS and all(map(_is_size, (*shape, start, end))) and start <= end
        ):
            if code not in DTYPES:
                return OpaqueSpec(tuple(shape), code, end - start)
            spec = ArraySpec(tuple(shape), DTYPES[code])
            if spec.nbytes != end - start:
                raise ValueError(f"{name!r} has {end - start:,} bytes, which do not fit its dtype and shape")
            return spec
    raise ValueError(f"{name!r} needs a valid dtype, shape and data_offsets")


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


def _check_coverage(header: Header, data_bytes: int) -> None:
    """The tensors must fill the rest of the file, with no gap and no overlap."""
    end = 0
    for start, nbytes, name in sorted(
        (header.offsets[name], spec.nbytes, name) for name, spec in header.specs.items()
    ):
        if start != end:
            raise ValueError(f"{name!r} does not start where the tensor before it ends")
        end += nbytes
    if end != data_bytes:
        raise ValueError(f"its tensors need {end:,} bytes, and it has {data_bytes:,}")
