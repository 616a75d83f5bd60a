"""Translates NumPy's functions and operators into operations of a graph, for `fuse` and for `jit`.

A **rule** is the Python function that does so for one NumPy function, whose parameters it shares. The two
front ends differ in how they promote and round: `jit` does exactly as NumPy does, and `fuse` does not round
until the end. So most rules are themselves written in NumPy, on traced arrays, and take on the semantics of
whichever front end those belong to. Only `rules.py` is particular to `fuse`'s.
"""
