"""Turns a run of a function's steps into a *region*: one graph that computes just what NumPy would.

The builder interprets the steps' syntax trees on *stand-ins* (`values.py`), and runs none of the user's code.
A *rule* is a function that does the work of one NumPy function on stand-ins, by adding nodes to the graph.
To *decline* a step is to end the region before it, so that Python runs it. A finished region runs as:

1. its *prologue* (`prologue.py`), which reads its inputs from the frame and checks its guards;
2. the kernels of its graph (`region.py`), if the cost model (`gains.py`) says that they pay;
3. its *epilogue* (`epilogue.py`), which makes the live variables' values from the graph's outputs.

| modules | job |
|---|---|
| `builder` | finds where a region should end |
| `statements`, `expressions`, `scopes`, `objects`, `calls` | interpret Python |
| `tracer`, `operands`, `dispatch` | hold the graph, and send each NumPy call to its rule |
| `ufuncs`, `functions`, `reductions`, `sharing`, `creation`, `assignment`, `selections` | the rules |
| `scatters`, `counts`, `products` | the rules of writes by index, of counts and of sums of products |
| `array_functions` | the rules of Tilewise's own scans and scatters |
| `encodings`, `encoded_ufuncs`, `encoded_functions` | hold complex numbers and times as real tensors |
| `spellings`, `errstate` | keep the code of a prologue quick |
| `labelled` | is the base of the stand-ins for the objects of xarray, pandas and Dask |
| `view_kinds` | says what NumPy does for each view node |
| `layouts`, `sizes`, `samples` | tell the layouts, sizes and mask densities that the rules go by |
"""
