"""The CPU's kernels are written here as LLVM IR with explicit vectors."""
