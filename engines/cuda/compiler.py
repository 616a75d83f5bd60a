"""From NVVM IR or CUDA C to machine code. It needs no GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from cuda.bindings import nvjitlink, nvrtc, nvvm

from ...memory.errors import DeviceError
from ..codegen import cache
from ..codegen.compile_lock import compiling

_DATA_LAYOUT = (  # the one that the NVVM IR specification gives for 64 bits
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
# Names a kernel's parameter types by their `struct` formats and sizes, which then show in a mangled name.
_PROBE = """
template <class T> struct tilewise_kind { static const char code = 'X'; };
template <class T> struct tilewise_kind<T*> { static const char code = 'P'; };
#define TILEWISE_KIND(T, C) template <> struct tilewise_kind<T> { static const char code = C; };
TILEWISE_KIND(bool, '?') TILEWISE_KIND(float, 'f') TILEWISE_KIND(double, 'd') TILEWISE_KIND(char, 'b')
TILEWISE_KIND(signed char, 'b') TILEWISE_KIND(unsigned char, 'B') TILEWISE_KIND(short, 'h')
TILEWISE_KIND(unsigned short, 'H') TILEWISE_KIND(int, 'i') TILEWISE_KIND(unsigned, 'I')
TILEWISE_KIND(long, 'l') TILEWISE_KIND(unsigned long, 'L') TILEWISE_KIND(long long, 'q')
TILEWISE_KIND(unsigned long long, 'Q')
template <char... C> struct tilewise_codes {};
template <int... N> struct tilewise_sizes {};
template <class C, class N> struct tilewise_parameters {};
template <class... A> __device__ tilewise_parameters<
    tilewise_codes<tilewise_kind<A>::code...>, tilewise_sizes<int(sizeof(A))...>
> tilewise_kinds(void (*)(A...));
template <class T> __global__ void tilewise_probe() {}
"""


@functools.cache
def _versions() -> tuple[Any, ...]:
    try:
        return nvvm.ir_version(), nvjitlink.version()
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA's compiler libraries are missing; install tilewise[cuda] or tilewise[cuda12]: {error}"
        ) from error


def to_ptx(source: str, capability: int) -> bytes:
    version = ", ".join(f"i32 {number}" for number in _versions()[0])
    head = f'target triple = "nvptx64-nvidia-cuda"\ntarget datalayout = "{_DATA_LAYOUT}"\n'
    module = f"{head}{source}!nvvmir.version = !{{!3}}\n!3 = !{{{version}}}\n".encode()
    program = nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, module, len(module), "kernel")
        # Without contraction, every rounding is where the expression puts it.
        nvvm.compile_program(program, 2, [f"-arch=compute_{capability}", "-fma=0"])
        ptx = bytearray(nvvm.get_compiled_result_size(program))
        nvvm.get_compiled_result(program, ptx)
        return bytes(ptx)
    except nvvm.nvvmError as error:
        log = bytearray(nvvm.get_program_log_size(program))
        nvvm.get_program_log(program, log)
        saved, reason = cache.save_source(cache.digest(source), source), log.decode().rstrip("\0")
        if error.status == nvvm.Result.ERROR_INVALID_OPTION:
            toolkit = ".".join(map(str, _versions()[1]))
            raise DeviceError(
                f"CUDA {toolkit} cannot compile for compute capability {capability / 10}; "
                "tilewise[cuda] starts at 7.5, and tilewise[cuda12] at 5.0"
            ) from None
        raise DeviceError(f"a CUDA kernel failed to build; {saved}\n{error}\n{reason}") from None
    finally:
        nvvm.destroy_program(program)


@functools.cache
def _nvvm_release(capability: int) -> bytes:
    """Return the PTX of an empty module. Its header names NVVM's release, which no call of NVVM's gives."""
    return to_ptx("", capability)


def _newest_ptx(toolkit: tuple[int, int]) -> tuple[int, int]:
    """Return the newest version of PTX that a toolkit reads. CUDA 12.6 brought none of its own."""
    major, minor = toolkit
    if major == 12 and minor >= 6:
        minor -= 1
    return major - 4, minor


def _readable_by(ptx: bytes, toolkit: tuple[int, int]) -> bytes:
    """Lower the version that `ptx` declares to one that this toolkit's nvJitLink reads.

    NVVM declares its own release's version, whatever instructions it has used. It is newer than nvJitLink
    once PyTorch has been installed after us, as PyTorch pins only the latter. The assembler still refuses any
    instruction that the lower version lacks.
    """

    def lowered(found: re.Match[bytes]) -> bytes:
        declared = int(found[1]), int(found[2])
        return b".version %d.%d" % min(declared, _newest_ptx(toolkit))

    return re.sub(rb"^\.version (\d+)\.(\d+)", lowered, ptx, count=1, flags=re.MULTILINE)


def _assemble(ptx: bytes, capability: int) -> bytes:
    """The driver could do this itself, but not for PTX from a newer toolkit than its own."""
    ptx = _readable_by(ptx, _versions()[1])
    linker = nvjitlink.create(1, [f"-arch=sm_{capability}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        return bytes(image)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise DeviceError(f"a CUDA kernel failed to assemble: {error}\n{log.decode()}") from None
    finally:
        nvjitlink.destroy(linker)


def to_cubin(source: str, capability: int) -> bytes:
    with compiling():
        key = cache.digest(source, capability, _versions(), _nvvm_release(capability))
        return cache.fetch(key, lambda: _assemble(to_ptx(source, capability), capability))


def compile_c(source: str, name: str, kernel: str, options: Sequence[str], capability: int) -> Any:
    """Return a kernel's machine code, its symbol, and its parameters' kinds and sizes; or None if absent."""
    probe = f"tilewise_probe<decltype(tilewise_kinds({kernel}))>"
    built, _ = _run_nvrtc(source + _PROBE, name, [kernel, probe], options, capability)
    if built is not None:
        image, symbol, mangled = built
        kinds = [chr(int(code)) for code in re.findall(rb"Lc(\d+)E", mangled)]
        sizes = [int(size) for size in re.findall(rb"Li(\d+)E", mangled)]
        return image, symbol, kinds, sizes
    built, log = _run_nvrtc(source, name, [], options, capability)
    if built is None:
        raise DeviceError(f"the source {name!r} failed to build:\n{log}")
    return None


def _run_nvrtc(source: str, name: str, symbols: list[str], options: Sequence[str], capability: int) -> Any:
    from cuda.pathfinder import find_nvidia_header_directory

    flags = [f"-arch=sm_{capability}", *options]
    flags += [f"-I{found}" for found in map(find_nvidia_header_directory, ("cudart", "cccl")) if found]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], [])
    try:
        for symbol in symbols:
            nvrtc.nvrtcAddNameExpression(program, symbol.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status:
            return None, log.decode(errors="replace").rstrip("\0")
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        return (bytes(image), *(nvrtc.nvrtcGetLoweredName(program, s.encode())[1] for s in symbols)), ""
    finally:
        nvrtc.nvrtcDestroyProgram(program)
