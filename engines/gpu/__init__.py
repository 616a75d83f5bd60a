"""What the CUDA and OpenCL engines share: kernels, their schedule, and the runtime for users' own kernels."""
