"""The mathematical functions, written in the scalar language, and the catalogue that lists them."""
