"""The CPU engine runs a plan as native code, which it writes as LLVM IR and compiles in this process.

A box is cut into tiles, pieces that fit in the cache. A step is one native function that is run on a tile.
`schedule/` chooses the tiles and their steps, and packs them into a table called a job. `kernels/` writes the
code of the steps, and `runtime/` has the native driver that runs a job on several threads.

A stage is "large" if its data is too big for the cache and so comes from memory. The steps of a large stage
prefetch their inputs, and may write with streaming (non-temporal) stores, which bypass the cache.
"""
