"""The CPU's schedule cuts boxes into tiles, and chooses the kernels that process each tile."""
