"""The array functions, which run at once on arrays, and add nodes when they are given values of a graph."""
