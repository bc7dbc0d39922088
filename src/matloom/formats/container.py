"""safetensors files, read and written one array at a time, with no second copy and no memory map.

The `safetensors` package judges every file that is read. Its NumPy interface is not used for the data: it has
no float8, does not align what it reads, and needs all arrays at once to write them.
"""

import json
import os
import struct
from collections.abc import Mapping
from typing import BinaryIO

import ml_dtypes
import numpy as np

from matloom.files import open_regular
from matloom.formats.layout import ALIGNMENT, ArraySpec, aligned_empty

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
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
DTYPE_CODES = {dtype.name: code for code, dtype in DTYPES.items()}

_LENGTH = struct.Struct("<Q")
_LOOKALIKES = {
    b"PK\x03\x04": "it is a zip archive, such as torch.save and numpy.savez write",
    b"\x93NUMPY": "it is a NumPy .npy file",
    b"GGUF": "it is a GGUF file",
    b"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull`",
    b"\x1f\x8b": "it is compressed with gzip",
}


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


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


class Reader:
    """A well-formed safetensors file: its `metadata`, the `specs` of its arrays, and their data on demand."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._file = open_regular(path)
        try:
            self._read_header()
        except BaseException as error:
            self._file.close()
            if isinstance(error, ValueError):
                raise ValueError(f"{path}: {error}") from None
            raise

    def _read_header(self) -> None:
        from safetensors import SafetensorError, safe_open

        length = _check_start(self._file.read(ALIGNMENT), os.fstat(self._file.fileno()).st_size)
        try:
            with safe_open(self.path, framework="numpy"):
                pass
        except SafetensorError as error:
            raise ValueError(f"truncated or damaged ({error!s:.200})") from None
        self._file.seek(_LENGTH.size)
        header = json.loads(self._file.read(length))
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        self.specs: dict[str, ArraySpec] = {}
        self._offsets: dict[str, int] = {}
        for name, entry in header.items():
            dtype = entry["dtype"] if isinstance(entry, dict) else None
            if not isinstance(dtype, str) or dtype not in DTYPES:
                raise ValueError(f"{name!r} has the dtype {dtype}; matloom reads {', '.join(DTYPES)}")
            self.specs[name] = ArraySpec(tuple(entry["shape"]), DTYPES[dtype])
            self._offsets[name] = _LENGTH.size + length + entry["data_offsets"][0]

    def read(self, name: str) -> np.ndarray:
        """A new array, aligned for the kernels."""
        try:
            array = aligned_empty(self.specs[name])
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{self.path}: NumPy cannot hold the shape of {name!r}: {error}") from None
        self._file.seek(self._offsets[name])
        if array.size and self._file.readinto(_bytes_of(array)) != array.nbytes:
            raise ValueError(f"{self.path}: truncated while {name!r} was read")
        return array

    def close(self) -> None:
        self._file.close()


class Writer:
    """Writes a header for `specs` at once, and then takes their arrays in any order."""

    def __init__(self, file: BinaryIO, specs: Mapping[str, ArraySpec], metadata: Mapping[str, str]) -> None:
        self._file = file
        self._specs = specs
        self._offsets: dict[str, int] = {}
        end = 0
        # The format allows no gaps, so wide elements go first: then each is aligned for readers that map it.
        for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
            self._offsets[name] = end
            end += specs[name].nbytes
        header: dict[str, object] = {METADATA: metadata}
        for name, spec in specs.items():
            span = [self._offsets[name], self._offsets[name] + spec.nbytes]
            header[name] = {"dtype": DTYPE_CODES[spec.dtype.name], "shape": spec.shape, "data_offsets": span}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-(_LENGTH.size + len(text)) % ALIGNMENT)
        if len(text) > LARGEST_HEADER:
            raise ValueError(f"the names and shapes need a header of over {LARGEST_HEADER:,} bytes")
        self._start = file.write(_LENGTH.pack(len(text)) + text)

    def write(self, name: str, array: np.ndarray) -> None:
        stored = np.asarray(array, DTYPES[DTYPE_CODES[array.dtype.name]], order="C")
        if ArraySpec(stored.shape, stored.dtype) != self._specs[name]:
            raise ValueError(f"{name!r} changed its shape or dtype while it was saved")
        self._file.seek(self._start + self._offsets.pop(name))
        self._file.write(_bytes_of(stored))

    def finish(self) -> None:
        if self._offsets:
            raise ValueError(f"{next(iter(self._offsets))!r} was announced and never written")
