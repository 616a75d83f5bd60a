"""Engines, which turn plans into kernels and run them. They know plans, and no particular activation."""
