"""Lets the objects of xarray, pandas and Dask take part in a region.

A *labelled* object is a DataArray, a Dataset, a Series or a Dask array. It has one or more *fields*, each an
array with named dimensions. Its *structure* is the dimensions, type and layout of each field, and a region is
guarded on that. Its *labels* are the rest: its name, attributes, coordinates and indexes. They may change
from call to call.

The builder makes each call on labelled objects twice. The library makes it on *miniatures*, which are real
objects with the same structure and three elements along each dimension. That gives the result's structure.
A rule then computes each field with NumPy's functions, on the stand-ins of the operands' arrays.

When the region is entered, the library makes the same calls on miniatures that have the operands' labels too,
unless it has met those labels before. The epilogue puts the labels of its results on the kernels' arrays.

| module | job |
|---|---|
| `libraries` | recognises the libraries' objects, and imports an adapter when it first meets one |
| `callbacks` | follows the functions that are passed to `assign` and `pipe` |
| `stand_ins`, `operations` | what the builder holds for a labelled object, and Python's operations on that |
| `labelling` | records the calls on miniatures, and replays them with labels |
| `rules` | what the rules of all the libraries share |
| `chunks`, `tasks` | record the work on Dask's arrays, and run it on each chunk |
| `for_dask`, `for_pandas`, `for_xarray` | the adapters, with `pandas_rules` and `xarray_labels` |
"""
