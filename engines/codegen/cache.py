"""The cache of compiled kernels on disk, which any number of processes may share.

Each entry is a file that is named by its key, and holds a checksum and then the content. Reading an entry
updates its modification time, so the least recently used can be removed when the cache outgrows `MAX_BYTES`.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from ...memory import system

MAX_BYTES = 256 << 20
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_PRUNES_PER_FILL = 64  # how often the cache is pruned, on average, while MAX_BYTES are written to it


def directory() -> Path:
    """Return the cache's folder, which may not exist yet."""
    return Path(os.environ.get("TILEWISE_CACHE_DIR") or platformdirs.user_cache_path("tilewise")) / "kernels"


def digest(*parts: object) -> str:
    """Return a key that is made from the text of all the parts."""
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def read(key: str) -> bytes | None:
    """Return the bytes that are stored under a key, or None if they are missing or damaged."""
    folder = directory()
    with contextlib.suppress(OSError):
        stored = (_checked_private(folder) / key).read_bytes()
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(key, content):
            with contextlib.suppress(OSError):
                os.utime(folder / key)
            return content
    return None


def write(key: str, content: bytes) -> None:
    """Store some bytes under a key. An error of the disk is ignored, as it only costs a later compile."""
    with contextlib.suppress(OSError):
        checksum = _checksum(key, content)
        _store(directory(), key, checksum + content)
        # Listing a full folder takes longer than several compiles. So a write prunes only by chance, in
        # proportion to its size and with the checksum as the random number. Processes need no shared count.
        if int.from_bytes(checksum) % MAX_BYTES < _PRUNES_PER_FILL * len(content):
            _prune()


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the bytes that are stored under a key, or else store and return those that `build` makes."""
    content = read(key)
    if content is None:
        content = build()
        write(key, content)
    return content


def entries() -> Iterator[tuple[os.stat_result, Path]]:
    """Yield the status and the path of each file in the cache."""
    for path in _checked_private(directory()).iterdir():
        with contextlib.suppress(FileNotFoundError):  # another process has renamed or removed it
            yield path.stat(), path


def save_source(key: str, source: str) -> str:
    """Save the source of a failed build, and return a phrase for the error message that says where."""
    try:
        return f"its source is in {_store(directory(), f'{key}.failed.txt', source.encode())}"
    except OSError as error:
        return f"its source could not be saved: {error}"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _checked_private(folder: Path) -> Path:
    """Return the folder, or raise if other users can write to it: the cache holds code that will run."""
    if not system.is_private(folder):
        raise PermissionError(f"{folder} can be written by other users")
    return folder


def _store(folder: Path, name: str, content: bytes) -> Path:
    """Write a file under a temporary name and then rename it, so that no reader sees only a part of it."""
    import tempfile  # A process that finds all its kernels never needs it.

    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=_checked_private(folder), suffix=".partial")
    try:
        with open(handle, "wb") as file:
            file.write(content)
        os.replace(temporary, folder / name)
    except BaseException:
        os.unlink(temporary)
        raise
    return folder / name


def _prune() -> None:
    """Remove the least recently used entries, until a sixteenth of the limit is free for later writes."""
    total = 0
    for status, path in sorted(entries(), key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES * 15 // 16:
            path.unlink(missing_ok=True)
