"""The GPU's kernels, written once against the interface in `code` that CUDA and OpenCL implement.

`VectorKernel` (in `vectors`), `TransposeKernel` (in `transposes`) and `SweepKernel` (in `sweeps`) run
elementwise programs, and `ReductionKernel` (in `teams`) runs programs with folds. `ScanKernel` and
`ScatterKernel` are in `scans` and `scatters`. Blocks, threads, warps and shared memory have CUDA's names, on
OpenCL too.
"""
