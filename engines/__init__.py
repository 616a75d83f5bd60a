"""Engines, which turn plans into kernels and run them. Knows plans, not activations."""
