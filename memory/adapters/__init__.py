"""Arrays in and out: one adapter for each array library. None of them is imported before the user has."""
