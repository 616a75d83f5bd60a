"""The CUDA engine. It compiles with NVVM and nvJitLink, and launches through the driver on raw pointers."""
