"""Machine code on disk. A damaged or unwritable cache costs a compile and nothing else."""

import os
from contextlib import suppress
from pathlib import Path

from matloom.files import open_regular

_DIGEST_BYTES = 32
_LARGEST_ENTRY = 1 << 24


def directory() -> Path:
    """Where matloom keeps what it can make again. It may not exist yet."""
    if chosen := os.environ.get("MATLOOM_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs  # Only here, so that `make test-gpu` runs on hosts that lack it.

    return Path(platformdirs.user_cache_dir("matloom", appauthor=False))


def digest(content: bytes) -> bytes:
    import hashlib  # Loading OpenSSL would be a tenth of `import matloom`.

    return hashlib.sha256(content).digest()


def _checksum(key: str, payload: bytes) -> bytes:
    return digest(key.encode() + payload)


def _is_private(status: os.stat_result) -> bool:
    """Whether nobody else can have written the file: what it holds will be executed."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(key: str) -> bytes | None:
    with suppress(OSError, ValueError), open_regular(directory() / "kernels" / key) as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, payload = file.read(_DIGEST_BYTES), file.read(_LARGEST_ENTRY)
            if checksum == _checksum(key, payload):
                return payload
    return None


def write(key: str, payload: bytes) -> None:
    root = directory()
    draft = root / "kernels" / f"{key}.{os.urandom(6).hex()}.tmp"
    try:
        if not root.is_absolute() and "MATLOOM_CACHE_DIR" not in os.environ:
            return  # There is no home folder, and the working folder is not ours to fill.
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.parent.mkdir(mode=0o700, exist_ok=True)
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(_checksum(key, payload) + payload)
        os.replace(draft, draft.with_name(key))
    except OSError:
        with suppress(OSError):
            draft.unlink()
