"""Forty functions in NumPy as its users write it, with no thought for what a compiler can follow.

`CASES` maps a name to `(function, make)`. `make(rng, n)` gives `(args, kwargs)`, whose main arrays have about
`n` elements. Some functions write to their arguments, so make the arguments anew for each call.
Each module holds the functions of one field.
"""

from . import (
    astronomy,
    bit_fields,
    calibration,
    finance,
    geodesy,
    imaging,
    learning,
    meteorology,
    signals,
    simulation,
)

_FIELDS = (
    geodesy,
    finance,
    imaging,
    simulation,
    bit_fields,
    calibration,
    meteorology,
    astronomy,
    signals,
    learning,
)

CASES = {function.__name__: (function, make) for field in _FIELDS for function, make in field.CASES}
