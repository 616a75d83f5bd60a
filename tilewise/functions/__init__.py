"""The array functions, which run at once on arrays, and add nodes when given the values of a graph."""
