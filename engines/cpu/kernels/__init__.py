"""The CPU's kernels are written here as LLVM IR with explicit vectors.

Each kernel is a step: a function `step(parameters, slots)` that the driver calls once for each tile.
`parameters` is the address of the step's own 64-bit words in the job, which hold its extents and offsets.
`slots` is the address of an array with a word for each operand and then for each buffer, which says where
that starts for the present tile.

A step's class, such as `Compute` or `RowMover`, is the key of its code: a tuple of all that the code depends
on. Shapes and strides are parameters, so one compiled step serves many problems.
"""
