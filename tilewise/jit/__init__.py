"""`jit`: Python runs a function, and regions of it run as kernels."""
