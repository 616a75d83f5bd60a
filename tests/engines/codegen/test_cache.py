"""The kernel cache on disk."""

import contextlib
import os
import signal
import stat

import pytest
from children import finished, python, script, started

from tilewise.engines.codegen import cache

# Prints how many kernels it compiled.
PROGRAM = """
    import numpy as np
    import tilewise as tw
    from tilewise.engines.cpu import compiler

    compiled, compile = [], compiler._compile
    compiler._compile = lambda *args: compiled.append(args) or compile(*args)
    x = np.arange(-5000, 5000, dtype=np.float32).reshape(100, 100)
    assert np.array_equal(tw.eltwise("relu", x), np.maximum(x, 0))
    assert np.array_equal(tw.reorder(x, dtype="f16"), x.astype(np.float16))
    print(len(compiled))
"""
SMALL_FILES = """
    import resource, signal
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
"""
KERNELS = 3  # with the driver
ENTRIES = 2 * KERNELS  # Each has its machine code, and the name that leads to that.


def compilations(folder, *preludes, **variables):
    out, err = python("-B", "-c", script(*preludes, PROGRAM), TILEWISE_CACHE_DIR=folder, **variables)
    assert err == ""
    return int(out)


def files(folder):
    return sorted((folder / "kernels").iterdir())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_eight_processes_fill_one_cache_and_the_next_compiles_nothing(folder):
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started("-c", script("import os; os.umask(0)", PROGRAM))) for _ in range(8)
        ]
        assert sum(int(finished(process)[0]) for process in processes) >= KERNELS
    assert [stat.S_IMODE(path.stat().st_mode) for path in files(folder)] == [0o600] * ENTRIES
    assert stat.S_IMODE((folder / "kernels").stat().st_mode) == 0o700
    assert compilations(folder) == 0


def test_damaged_entries_are_compiled_again(folder):
    assert compilations(folder) == KERNELS
    cut, empty, swapped = sorted(files(folder), key=lambda path: path.stat().st_size)[-KERNELS:]
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:-100])
    empty.write_bytes(b"")
    assert [compilations(folder), compilations(folder)] == [KERNELS, 0]


def test_a_warm_cache_writes_no_source_and_imports_no_compiler_or_front_end(folder):
    assert compilations(folder) == KERNELS
    without_writing = "from tilewise.engines.codegen import llvm; llvm.LlvmBuilder.__init__ = None"
    out, _ = python("-c", script(without_writing, PROGRAM, "import sys; print(*sys.modules)"))
    count, *modules = out.split()
    unwanted = ("numba", "tilewise.jit.", "tilewise.fuse.", "tilewise.graphs.trace", "tilewise.numpy")
    assert count == "0" and [name for name in modules if name.startswith(unwanted)] == []


def test_a_change_to_a_generator_is_seen(folder):
    """Another version writes the source again, and compiles what has come out differently."""
    assert compilations(folder) == KERNELS
    another_version = "from tilewise.engines.cpu import compiler; compiler.TOOLCHAIN.generators += '1'"
    assert compilations(folder, another_version) == 0
    other_code = """
        from tilewise.engines.cpu.kernels.code import CpuCode
        source, CpuCode.source = CpuCode.source, lambda code: source(code) + "; another"
    """
    assert compilations(folder, another_version, another_version, other_code) == KERNELS


def test_entries_are_keyed_by_target_versions_and_optimisation(folder):
    assert compilations(folder) == KERNELS
    assert compilations(folder, NUMBA_CPU_NAME="generic") == KERNELS
    assert compilations(folder, NUMBA_OPT=0) == KERNELS
    assert compilations(folder, "import llvmlite; llvmlite.__version__ += '.1'") == KERNELS
    assert len(files(folder)) == 4 * ENTRIES


def test_a_process_killed_while_it_writes_leaves_no_entry(folder):
    fatal = "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    python("-B", "-c", script(SMALL_FILES, fatal, PROGRAM), status=-signal.SIGXFSZ)
    assert [(path.suffix, path.stat().st_size) for path in files(folder) if path.suffix] == [
        (".partial", 100)
    ]
    assert all(len(cache.read(path.name)) == 32 for path in files(folder) if not path.suffix)  # only names
    assert compilations(folder) == KERNELS


def test_a_full_disk_costs_only_time(folder):
    assert compilations(folder, SMALL_FILES) == KERNELS
    assert [len(cache.read(path.name)) for path in files(folder)] == [32] * KERNELS  # only their names fit


def test_a_directory_that_cannot_be_made_costs_only_time(folder):
    (folder / "file").touch()
    assert compilations(folder / "file" / "cache") == KERNELS


def test_a_read_only_cache_is_read(folder, monkeypatch):
    def refuse(*args, **options):
        raise OSError(30, "Read-only file system")

    cache.fetch("old", lambda: b"stored")
    for function in ("open", "utime", "mkdir"):  # permissions would not stop root
        monkeypatch.setattr(os, function, refuse)
    assert [cache.fetch(key, lambda: b"built") for key in ("old", "new")] == [b"stored", b"built"]
    assert [path.name for path in files(folder)] == ["old"]


@pytest.mark.parametrize("fault", ["group", "world", "owner"])
def test_a_directory_that_others_can_write_is_not_used(folder, fault, monkeypatch):
    cache.fetch("old", lambda: b"stored")
    if fault == "owner":
        monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder / "kernels").chmod(0o770 if fault == "group" else 0o707)
    assert [cache.fetch(key, lambda: b"built") for key in ("old", "new")] == [b"built"] * 2
    assert [path.name for path in files(folder)] == ["old"]


def test_the_least_recently_used_entries_go_when_the_cache_is_full(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for age, key in enumerate("abc"):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(folder / "kernels" / key, (age, age))
    for key in "ad":
        cache.fetch(key, lambda: bytes(1000))
    assert [path.name for path in files(folder)] == ["a", "c", "d"]


def test_a_full_cache_is_seldom_listed_and_stays_near_its_limit(folder, monkeypatch):
    listings, entries = [], cache.entries
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(cache, "entries", lambda: listings.append(0) or entries())
    for key in range(2500):
        cache.fetch(str(key), lambda: bytes(500))
    assert 20 < len(listings) < 125 and 0.9 < sum(status.st_size for status, _ in entries()) / 2**20 < 1.05
