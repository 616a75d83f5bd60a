"""The tensor-level IR: the dataflow, a class for each kind of node, index maps, and passes over graphs.

Start with `node.py`, which defines the terms, and then `dataflow.py` and `indexing.py`.
"""
