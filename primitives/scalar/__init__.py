"""The scalar-level IR, and all that is written in it. Nothing here knows a shape.

expression                    values, the basic operations and recorded programs; start here
composites                    the operations that only some hardware has, in terms of the basic ones
elements                      values that have a data type, and the conversions between types
philox stochastic             random bits, and the conversions that round by them
integers arithmetic overflow  exact arithmetic on integers
functions                     the mathematical functions, and the catalogue that lists them
combiners phases              how a fold merges a row, and in which pass over it
reductions normalization      the catalogue of reductions, and the statistics of the norms
rescaling                     the second pass over a row whose squares overflow or underflow
"""
