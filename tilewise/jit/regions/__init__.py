"""Regions: runs of steps that become one graph, under the rules of NumPy."""
