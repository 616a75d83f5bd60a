"""All that differs between Linux, macOS and Windows."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from .cpython import NUMPY_ASKS_FOR_HUGE_PAGES

_WINDOWS = sys.platform == "win32"
# The C functions that native code calls, each without arguments and for a 32-bit result.
YIELD, PROCESS_ID = ("SwitchToThread", "GetCurrentProcessId") if _WINDOWS else ("sched_yield", "getpid")
CUDA_DRIVER = "nvcuda.dll" if _WINDOWS else "libcuda.so.1"
# The advice that asks for huge pages, or 0 where NumPy would not ask, as under NUMPY_MADVISE_HUGEPAGE=0.
HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0) if NUMPY_ASKS_FOR_HUGE_PAGES else 0
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process
_FLAGS_FIELD = 6  # their position in /proc/self/stat, counted from the field after the command's name
_WRITABLE_BY_OTHERS = 0o022


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """Advise the system to back new memory with huge pages, as NumPy does for its own large arrays.

    New pages of 4 KiB are mapped at a sixth of the speed.
    """
    if HUGE_PAGES:
        skipped = -address % mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped), HUGE_PAGES)


def at_fork(**handlers: Callable[[], object]) -> None:
    """Do as `os.register_at_fork` does, on the systems that can fork."""
    if not _WINDOWS:
        os.register_at_fork(**handlers)


def is_forked() -> bool:
    """Return whether this process was forked from another, and has not started a new program since."""
    with contextlib.suppress(OSError):
        _, _, fields = Path("/proc/self/stat").read_bytes().rpartition(b")")
        if int(fields.split()[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC:
            return True
    import multiprocessing

    return (
        bool(multiprocessing.parent_process())
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
    )


def is_private(folder: Path) -> bool:
    """Return whether no other user can write to a folder.

    On Windows, that is so by default inside the user's profile.
    """
    status = folder.stat()
    if _WINDOWS:
        return folder.resolve().is_relative_to(Path.home().resolve())
    return status.st_uid == os.getuid() and not status.st_mode & _WRITABLE_BY_OTHERS


def global_symbols() -> ctypes.CDLL | None:
    """Return the symbols that take precedence in every library, such as preloaded ones. Windows has none."""
    return None if _WINDOWS else _libc()


class CacheSizes(NamedTuple):
    """The bytes of a core's first two data caches, and of the last one, which cores may share."""

    first: int = 32 << 10
    second: int = 512 << 10
    last: int = 32 << 20


def cache_sizes(root: Path = Path("/")) -> CacheSizes:
    """Return the sizes that Linux reports for the first CPU. Elsewhere they are those of a common one."""
    sizes = {}  # by level
    for cache in (root / "sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with contextlib.suppress(OSError, ValueError):  # A virtual machine may leave some of them out.
            level, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                sizes[int(level)] = kibibytes << 10
    return CacheSizes(sizes[1], sizes[2], sizes[max(sizes)]) if {1, 2} <= sizes.keys() else CacheSizes()


def usable_cpus(pinned_cpus: int = 0) -> int:
    """Count the CPUs that the calling thread may run on, within the container's quota.

    If a team of threads is pinned over `pinned_cpus`, those count, as the caller has only one member's share.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([max(allowed, pinned_cpus), *cpu_quotas(Path("/"))])


def cpu_quotas(root: Path) -> Iterator[int]:
    """Yield the CPUs' worth of time that each control group around this process allows, rounded up.

    A container sees its own group at the top of the mount, whatever path it is told, so each level is tried.
    """
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            if controllers:  # version 1 of control groups
                mount = root / "sys/fs/cgroup/cpu"
                files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                mount = root / "sys/fs/cgroup"
                files = ["cpu.max"]
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # with no quota, version 2 has "max"
                    text = " ".join((mount / level / name).read_text() for name in files)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)
