"""`fuse` traces a Python function into one graph."""
