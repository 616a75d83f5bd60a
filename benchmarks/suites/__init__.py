"""A suite is a module with `measure(options)`, which gives a result, and `present(result)`."""
