"""The processor that code is made for."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import NamedTuple

from ..codegen.compile_lock import compiling


class Target(NamedTuple):
    """The CPU that code is made for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

    triple: str
    cpu: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def permutes_from(self) -> int:
        """The bits of the narrowest element that one instruction moves to any lane of a vector."""
        return 8 if "avx512vbmi" in self.features else 16 if "avx512bw" in self.features else 32

    @property
    def has_half(self) -> bool:
        """Without the instructions, LLVM would call a helper that the process does not have."""
        return "f16c" in self.features or self.is_arm

    @property
    def streams_quickly(self) -> bool:
        """Whether a burst of stores past the cache beats fetching the lines beforehand, behind other work."""
        return self.cpu not in ("skylake-avx512", "cascadelake", "cooperlake")

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86


@functools.cache
def processor() -> tuple[str, str, str]:
    """Return the triple, the name and the features of the processor, as LLVM spells them."""
    with compiling():
        import llvmlite.binding as llvm

        name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
        features = os.environ.get("NUMBA_CPU_FEATURES")
        if features is None and name.lower() != "generic":
            with contextlib.suppress(RuntimeError):  # On some systems LLVM cannot find them.
                features = llvm.get_host_cpu_features().flatten()
        return llvm.get_process_triple(), name, features or ""


@functools.cache
def current_target() -> Target:
    triple, name, features = processor()
    return Target(triple, name, frozenset(each[1:] for each in features.split(",") if each.startswith("+")))
