"""The OpenCL engine. It prints kernels as OpenCL C 1.2, and builds and runs them through pyopencl."""
