"""The GPU's kernels are written here, against the interface that CUDA and OpenCL implement."""
