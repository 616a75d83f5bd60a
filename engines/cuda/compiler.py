"""Compiles NVVM IR or CUDA C to machine code, which needs no GPU.

A generated kernel goes from NVVM IR through NVVM to PTX, and from that through nvJitLink to a *cubin*, which
the driver can load. A user's CUDA C goes to a cubin through NVRTC. A `capability` is a compute capability
times ten: 90 for 9.0.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from cuda.bindings import nvjitlink, nvrtc, nvvm

from ...memory.errors import DeviceError
from ..codegen import cache

_DATA_LAYOUT = (  # the one that the NVVM IR specification gives for 64 bits
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)
_MAX_SPILLED_BYTES = 32  # of a thread, for the sake of more threads
# NVRTC does not tell the types of a kernel's parameters, but it does give mangled names. So this is appended
# to a user's source, to put each parameter's kind and size into the name of an instance of `tilewise_probe`.
# For `(float*, int)` that name contains Lc80E and Lc105E, for 'P' and 'i', and then Li8E and Li4E.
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


class CompiledC(NamedTuple):
    """A `CompiledC` is a user's kernel, compiled from CUDA C."""

    image: bytes  # the cubin
    symbol: bytes  # the kernel's name there
    parameter_kinds: list[str]  # see `gpu.user_kernels`
    parameter_sizes: list[int]  # in bytes


class _Assembled(NamedTuple):
    image: bytes  # the cubin
    registers: int  # of a thread
    spilled_bytes: int


class _NvrtcResult(NamedTuple):
    image: bytes | None  # None if the source failed to compile
    mangled_names: list[bytes]
    log: str


@functools.cache
def _versions() -> tuple[tuple[int, ...], tuple[int, int]]:
    """Return the version of NVVM's IR, and the release of the toolkit that nvJitLink is from."""
    try:
        return nvvm.ir_version(), nvjitlink.version()
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA's compiler libraries are missing; install tilewise[cuda] or tilewise[cuda12]: {error}"
        ) from error


def to_ptx(source: str, capability: int) -> bytes:
    """Compile NVVM IR, which lacks only the module's header, to PTX that ends in a zero byte."""
    ir_version, toolkit = _versions()
    version = ", ".join(f"i32 {number}" for number in ir_version)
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
        saved = cache.save_source(cache.digest(source), source)
        reason = log.decode().rstrip("\0")
        if error.status == nvvm.Result.ERROR_INVALID_OPTION:
            release = ".".join(map(str, toolkit))
            raise DeviceError(
                f"CUDA {release} cannot compile for compute capability {capability / 10}; "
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
    """Return the newest version of PTX that a toolkit reads.

    CUDA 12.4 reads PTX 8.4, and 13.0 reads 9.0. CUDA 12.6 brought no version of its own, so 12.8 reads 8.7.
    """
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

    def lowered(match: re.Match[bytes]) -> bytes:
        declared = int(match[1]), int(match[2])
        return b".version %d.%d" % min(declared, _newest_ptx(toolkit))

    return re.sub(rb"^\.version (\d+)\.(\d+)", lowered, ptx, count=1, flags=re.MULTILINE)


def _assemble(ptx: bytes, capability: int) -> _Assembled:
    """Assemble PTX to a cubin. The driver could too, but not PTX from a newer toolkit than its own."""
    _, toolkit = _versions()
    ptx = _readable_by(ptx, toolkit)
    options = [f"-arch=sm_{capability}", "-Xptxas=-v"]
    if toolkit >= (12, 6):  # A cached result would have no log. Older toolkits refuse the option.
        options.append("-no-cache")
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(linker)
        image = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, image)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
        registers, spilled = (
            max(map(int, re.findall(pattern, log)), default=0)
            for pattern in (rb"Used (\d+) registers", rb"(\d+) bytes spill stores")
        )
        return _Assembled(bytes(image), registers, spilled)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise DeviceError(f"a CUDA kernel failed to assemble: {error}\n{log.decode()}") from None
    finally:
        nvjitlink.destroy(linker)


def to_cubin(source: str, capability: int, register_limits: Sequence[int] = ()) -> bytes:
    """Compile NVVM IR to a cubin. Several threads may be here.

    The assembler spends registers freely, to start loads early. A thread is held to the first of the
    `register_limits` at which hardly any values are spilled to memory, if there is one.
    """
    ptx = to_ptx(source, capability)
    unlimited = _assemble(ptx, capability)
    for limit in register_limits:
        if unlimited.registers <= limit:
            break
        if unlimited.registers > limit * 3 // 2:  # So many would surely spill.
            continue
        limited = _assemble(ptx.replace(b".maxntid", b".maxnreg %d\n.maxntid" % limit, 1), capability)
        if limited.spilled_bytes <= _MAX_SPILLED_BYTES:
            return limited.image
    return unlimited.image


def releases(capability: int) -> tuple[object, ...]:
    """Return what tells one release of the compiler libraries from another."""
    return _versions(), _nvvm_release(capability)


def compile_c(
    source: str, source_name: str, kernel_name: str, options: Sequence[str], capability: int
) -> CompiledC | None:
    """Compile one kernel of a source in CUDA C, or return None if the source has no kernel of that name."""
    probe = f"tilewise_probe<decltype(tilewise_kinds({kernel_name}))>"
    probed = _run_nvrtc(source + _PROBE, source_name, [kernel_name, probe], options, capability)
    if probed.image is not None:
        symbol, probe_name = probed.mangled_names
        kinds = [chr(int(code)) for code in re.findall(rb"Lc(\d+)E", probe_name)]
        sizes = [int(size) for size in re.findall(rb"Li(\d+)E", probe_name)]
        return CompiledC(probed.image, symbol, kinds, sizes)
    # Either the source has an error or it has no such kernel. Compiling it alone tells which.
    alone = _run_nvrtc(source, source_name, [], options, capability)
    if alone.image is None:
        raise DeviceError(f"the source {source_name!r} failed to build:\n{alone.log}")
    return None


def _run_nvrtc(
    source: str, source_name: str, expressions: list[str], options: Sequence[str], capability: int
) -> _NvrtcResult:
    """Compile CUDA C, and find the mangled name of the function that each of `expressions` denotes."""
    from cuda.pathfinder import find_nvidia_header_directory

    flags = [f"-arch=sm_{capability}", *options]
    flags += [f"-I{folder}" for folder in map(find_nvidia_header_directory, ("cudart", "cccl")) if folder]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), source_name.encode(), 0, [], [])
    try:
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status:
            return _NvrtcResult(None, [], log.decode(errors="replace").rstrip("\0"))
        image = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, image)
        names = [nvrtc.nvrtcGetLoweredName(program, expression.encode())[1] for expression in expressions]
        return _NvrtcResult(bytes(image), names, "")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
