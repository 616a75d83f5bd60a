"""The CPU's runtime runs kernels on threads, and keeps the memory of large results."""
