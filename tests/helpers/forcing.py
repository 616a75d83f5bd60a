"""Makes small scans and scatters take the paths of large ones. Use these with `harness.preferring`."""

from unittest import mock

from tilewise.primitives.planning import scatters
from tilewise.primitives.scalar.accumulators import FixedPoint

# The constants under which small scatters take each way of laying out their accumulators.
STRATEGIES = {
    "dense": {"_MAX_TARGETS_PER_INDEX": 1 << 40},
    "copies": {"_MAX_TARGETS_PER_INDEX": 1 << 40, "_MIN_INDICES_PER_TARGET": 0, "_MIN_COPY_LENGTH": 2},
    "owners": {"_MAX_TARGETS_PER_INDEX": 0},
}


def strategy(name):
    return mock.patch.multiple(scatters, **STRATEGIES[name])


def as_if_terms(count):
    """Give a sum of floats the accumulators that it would have for so many indices."""
    own = FixedPoint.for_terms
    return mock.patch.object(FixedPoint, "for_terms", lambda register, _: own(register, count))


def short_pieces(engine, length):
    """Cut every block that is longer, unless the engine needs still shorter pieces."""
    own = engine.scan_piece_length

    def piece_length(program, rows):
        return min(own(program, rows) or length, length) if rows.block_length > length else own(program, rows)

    return mock.patch.object(engine, "scan_piece_length", piece_length)
