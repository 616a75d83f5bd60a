"""The public records of operations and their attributes, which are a thin layer over `ops`."""
