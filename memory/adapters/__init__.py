"""One adapter for each array library. No library but NumPy is imported unless the user has imported it."""
