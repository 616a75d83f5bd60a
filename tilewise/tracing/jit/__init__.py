"""`jit`: the tracer under NumPy's own rules."""
