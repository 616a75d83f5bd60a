"""The mathematical functions, written in basic operations. `catalogue` lists them, and says how to add one.

Each function of floats is written once for f32 and f64. Its error bound is in the catalogue.
"""
