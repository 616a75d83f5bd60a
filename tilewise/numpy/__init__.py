"""What NumPy's spellings mean, for `jit` and for `fuse`."""
