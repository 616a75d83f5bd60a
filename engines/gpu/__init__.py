"""What the CUDA and OpenCL engines share: kernels, launch geometry and the custom-kernel runtime."""
