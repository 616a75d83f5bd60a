"""The processor that code is made for."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import NamedTuple

from ...memory import system
from ..codegen.compile_lock import compiling

CACHES = system.cache_sizes()  # They shape tiles, and no kernel's code.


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
        """The size of a vector register."""
        if "avx512bw" in self.features:
            return 64
        return 32 if "avx2" in self.features else 16

    @property
    def min_permute_bits(self) -> int:
        """The bits of the narrowest element that one instruction moves to any lane of a vector."""
        if "avx512vbmi" in self.features:
            return 8
        return 16 if "avx512bw" in self.features else 32

    @property
    def has_f16_conversions(self) -> bool:
        """Whether instructions convert f16. Without them, LLVM would call a helper that the process lacks."""
        return "f16c" in self.features or self.is_arm

    @property
    def has_fast_streaming_stores(self) -> bool:
        """Whether streaming stores beat cached stores whose lines were prefetched during other work."""
        return self.cpu not in ("skylake-avx512", "cascadelake", "cooperlake")

    @property
    def has_fast_gathers(self) -> bool:
        """Whether a gather beats a load for each lane. AMD's are long sequences of microcode."""
        return not self.cpu.startswith("znver")

    @property
    def reads_ahead_into_first_cache(self) -> bool:
        """Whether a loop that only reads is quicker if it prefetches into the first-level cache."""
        return self.cpu.startswith("znver")

    @property
    def has_fast_masked_stores(self) -> bool:
        return "avx512bw" in self.features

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
    """Return the target for which this process compiles its kernels."""
    triple, name, features = processor()
    enabled = frozenset(feature[1:] for feature in features.split(",") if feature.startswith("+"))
    return Target(triple, name, enabled)
