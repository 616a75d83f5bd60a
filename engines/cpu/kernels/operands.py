"""How the compute step and the sweep step read their constant operands and their tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ....primitives.scalar.expression import Value
from ....primitives.scalar.program import Operand, Program, Role, TapOffset
from .code import CpuCode
from .lookups import gather
from .nearby import gather_nearby


def load_constant(code: CpuCode, operand: Operand, start: Value, bits: int) -> Value:
    """Return, as a scalar, an element or a counter that is the same in all lanes."""
    return start if operand.role is Role.COUNTER else code.load_element(start, bits)


class TableAccess(NamedTuple):
    """How the lanes of a vector find their entries in a table."""

    table: Operand
    is_contiguous: bool  # whether each lane's own address follows the last lane's, rather than equals it
    is_uniform: bool  # whether all lanes fetch at one distance from their own addresses

    @staticmethod
    def along_row(program: Program, n: int, constant: Sequence[bool]) -> TableAccess:
        """Return the access to the operand `n`, given for each operand whether it is constant along a row."""
        return TableAccess(program.operands[n], not constant[n], program.has_invariant_fetches(n, constant))

    def fetch(self, code: CpuCode, start: Value, distance: Value, tap: TapOffset | None = None) -> Value:
        """Return the entry of each lane. `start` is the first lane's own address."""
        table, bits = self.table, self.table.dtype.bits
        if tap:
            start += code.extract_lane(tap.offset, 0)
        if self.is_uniform and not self.is_contiguous:
            return code.splat(code.load_element(start + code.extract_lane(distance, 0), bits))
        if self.is_uniform and (table.grain > 1 or not table.dtype.is_packed):
            return code.load_elements(start + code.extract_lane(distance, 0), bits)
        if self.is_contiguous:
            distance += code.ramp(start.like(0), table.dtype.width)
        if tap:
            return gather_nearby(code, table, start, distance, tap.hint.advance)
        return gather(code, start, distance, bits)
