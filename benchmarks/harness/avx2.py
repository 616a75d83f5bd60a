"""Limits Tilewise and all its peers to AVX2, so that a machine with AVX-512 can time that code too."""

import os

import platformdirs

_MARK = "TILEWISE_BENCHMARKS_AVX2"
_WIDER_FEATURES = "avx512", "avx10", "amx", "evex512", "avxvnni", "avxifma", "avxneconvert", "gfni"


def is_limited() -> bool:
    return _MARK in os.environ


def environment() -> dict[str, str]:
    """Return the variables that set the limit. Each library reads its own as it is loaded."""
    import llvmlite.binding as llvm
    from numpy._core._multiarray_umath import __cpu_dispatch__

    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(_WIDER_FEATURES)})
    return {
        _MARK: "1",
        "NUMBA_CPU_FEATURES": features.flatten(),  # Our kernels and Numba's own follow it.
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        # Inductor would otherwise load this code in a run with wider vectors, and give wrong results.
        "TORCHINDUCTOR_CACHE_DIR": str(platformdirs.user_cache_path("tilewise") / "inductor-avx2"),
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": " ".join(n for n in __cpu_dispatch__ if "AVX512" in n or n == "X86_V4"),
        "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CNL,AVX512-CLX,AVX512-ICL",
        "OPENCV_IPP": "avx2",
    }
