"""Compiled kernels, kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from ...memory import system

MAX_BYTES = 256 << 20
_DIGEST = hashlib.sha256().digest_size


def directory() -> Path:
    return Path(os.environ.get("TILEWISE_CACHE_DIR") or platformdirs.user_cache_path("tilewise")) / "kernels"


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def read(key: str) -> bytes | None:
    """Return the bytes that are stored under a key, or None if they are missing or damaged."""
    folder = directory()
    with contextlib.suppress(OSError):
        stored = (_private(folder) / key).read_bytes()
        if stored[:_DIGEST] == _checksum(key, stored[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(folder / key)
            return stored[_DIGEST:]
    return None


def write(key: str, content: bytes) -> None:
    """Store some bytes under a key. Trouble with the disk only costs time."""
    with contextlib.suppress(OSError):
        checksum = _checksum(key, content)
        _store(directory(), key, checksum + content)
        # Listing a full folder takes longer than several compiles. So the checksum draws a lot, by which any
        # number of processes together prune about once for each 64th of the limit that they write.
        if int.from_bytes(checksum) % MAX_BYTES < 64 * len(content):
            _prune()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the bytes that are stored under a key, or else store and return those that `build` makes."""
    content = read(key)
    if content is None:
        content = build()
        write(key, content)
    return content


def entries() -> Iterator[tuple[os.stat_result, Path]]:
    for path in _private(directory()).iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has renamed or removed it
            yield path.stat(), path


def save_source(key: str, source: str) -> str:
    """Keep the source of a failed build, and say where."""
    try:
        return f"its source is in {_store(directory(), f'{key}.failed.txt', source.encode())}"
    except OSError as error:
        return f"its source could not be saved: {error}"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _private(folder: Path) -> Path:
    """The cache holds code that will run, so it is used only if nobody else can write to it."""
    if not system.is_private(folder):
        raise PermissionError(f"{folder} can be written by other users")
    return folder


def _store(folder: Path, name: str, content: bytes) -> Path:
    import tempfile  # A process that finds all its kernels never needs it.

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=_private(folder), suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(partial, folder / name)
    except BaseException:
        os.unlink(partial)
        raise
    return folder / name


def _prune() -> None:
    """Remove the least recently used entries that do not fit, and leave room until the next time."""
    total = 0
    for status, path in sorted(entries(), key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES * 15 // 16:
            path.unlink(missing_ok=True)
