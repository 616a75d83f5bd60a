"""`jit` lets Python run a user's function, and runs the whole-array work within it as kernels.

- `python/` cuts each statement into *steps* of one operation, and compiles the function's *twin*: a rewritten
  copy that can hand any run of steps over to a region. A *gate* is the twin's quick test of whether a
  statement has an array that is large enough for that.
- `regions/` turns a run of steps into one graph. What it builds for a step is a *variant*: a region, or the
  decision to have none, with the guards under which that holds.
- `labels/` lets the objects of xarray, pandas and Dask take part in a region.
- The modules here join those. `function.py` is the entry, `prepared.py` caches twins and variants, and
  `frames.py` is what a twin calls as it runs.
"""
