"""The rewriting of a function's source, so that a region can stand in for any run of its steps."""
