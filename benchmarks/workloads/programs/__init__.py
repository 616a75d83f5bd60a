"""Thirty whole programs in plain NumPy, written as scientists write them and with no thought for a compiler.

`PROGRAMS[name].function(*PROGRAMS[name].make(rng, "cache"))` runs one. Each module holds one kind of program.
"""

from . import library_calls, long_formulas, masks_and_bins, nothing_to_gain, sweeps, time_steps
from .program import SIZES, Program

__all__ = ["PROGRAMS", "SIZES", "Program"]

PROGRAMS: dict[str, Program] = {
    program.function.__name__: program
    for module in (time_steps, sweeps, library_calls, long_formulas, masks_and_bins, nothing_to_gain)
    for program in module.PROGRAMS
}
