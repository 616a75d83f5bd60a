"""Graphs: their values, the trace that builds one, and the compiled graph that runs it."""
