"""Compiled kernels, kept in memory and on disk."""

from __future__ import annotations

import contextlib
import hashlib
import logging  # noqa: F401  (first, so that a fork takes its lock after ours: compilers need it)
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

MAX_BYTES = 256 << 20
_DIGEST = hashlib.sha256().digest_size


class _CompilerLock:
    """One thread compiles at a time, and Ctrl-C waits until it has finished.

    An interrupt would leave Numba half imported or a library half built, or be lost in a callback from LLVM.
    """

    def __init__(self) -> None:
        self._lock = lock = threading.RLock()
        self._depth = 0
        self._handler: Any = None
        self._interrupted = False
        # A child must not inherit a compiler's locks, so a fork waits too.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if not self._depth and callable(signal.getsignal(signal.SIGINT)):
                with contextlib.suppress(ValueError):  # only the main thread is ever interrupted
                    self._handler = signal.signal(signal.SIGINT, self._postpone)
        except BaseException:
            self._lock.release()
            raise
        self._depth += 1

    def _postpone(self, *_: object) -> None:
        self._interrupted = True

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        handler, self._handler = (None, self._handler) if self._depth else (self._handler, None)
        self._lock.release()
        if handler is not None:
            signal.signal(signal.SIGINT, handler)
            interrupted, self._interrupted = self._interrupted, False
            if interrupted:
                handler(signal.SIGINT, None)


compiling = _CompilerLock()


def directory() -> Path:
    return Path(os.environ.get("TILEWISE_CACHE_DIR") or platformdirs.user_cache_path("tilewise")) / "kernels"


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode()).hexdigest()[:32]


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `key`, or those that `build` makes. Trouble with the disk only costs time."""
    folder = directory()
    with contextlib.suppress(OSError):
        stored = (_private(folder) / key).read_bytes()
        if stored[:_DIGEST] == _checksum(key, stored[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(folder / key)
            return stored[_DIGEST:]
    built = build()
    with contextlib.suppress(OSError):
        _store(folder, key, _checksum(key, built) + built)
        _prune()
    return built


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
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} can be written by other users")
    return folder


def _store(folder: Path, name: str, content: bytes) -> Path:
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
    """Remove the least recently used entries that do not fit."""
    total = 0
    for status, path in sorted(entries(), key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
