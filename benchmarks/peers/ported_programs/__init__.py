"""The benchmark programs that do whole-array work, ported to `numba.njit(parallel=True)`.

Each port takes its program's arguments and gives its results. It is what a competent user would write in an
afternoon: array expressions stay where Numba supports them, `prange` loops replace the rest, and library
calls stay outside in Python. None uses fastmath.
"""

from collections.abc import Callable

from . import library_calls, long_formulas, masks_and_bins, sweeps, time_steps

PORTS: dict[str, Callable] = {
    port.__name__: port
    for module in (time_steps, sweeps, library_calls, long_formulas, masks_and_bins)
    for port in module.PORTS
}
