"""The table of all rules.

A **rule** translates one ATen operation. It takes an `AtenBuilder` and then the operation's own arguments,
in which each tensor is an `AtenValue`, and returns the result. It raises `Unimplemented` for a case that must
stay with PyTorch. ATen passes some arguments by keyword, so a rule's parameters for those have ATen's names.

A rule may decline for a type, a rank or a constant, but never for an extent. It is tried once, on the traced
sizes, and its region is then called with every size that PyTorch's own guards let through.
"""

from __future__ import annotations

import operator

from ..memory.adapters import torch_internals
from .arithmetic import POINTWISE, REDUCTIONS
from .dropout import DROPOUT
from .movement import CONSTANTS, COPIES, VIEWS
from .pooling import POOLS
from .resampling import RESAMPLINGS
from .row_products import ROW_PRODUCTS
from .scans import SCANS
from .scatters import LOOKUP_GRADIENTS, SCATTERS, SCATTERS_IN_PLACE

# The operations that write to their first argument. Each rule gives the new value of that.
WRITES = SCATTERS_IN_PLACE | {"copy_": COPIES["copy"]}
RULES = POINTWISE | REDUCTIONS | VIEWS | CONSTANTS | COPIES
RULES |= SCATTERS | LOOKUP_GRADIENTS | ROW_PRODUCTS | WRITES
RULES |= POOLS | RESAMPLINGS | SCANS | DROPOUT


def rule_name(target: object) -> str | None:
    """Return the key in `RULES` for the target of an FX node, or None if it has no rule.

    A key names all the overloads of an operation, as "add" and "prims.fma" do, or one, as "max.default" does.
    """
    if target is operator.getitem:
        return "getitem"
    if not isinstance(target, torch_internals.OpOverload):
        return None
    overload = str(target).removeprefix("aten.")
    operation, _, _ = overload.rpartition(".")
    rules = WRITES if torch_internals.schema_of(target).is_mutable else RULES
    return next((name for name in (overload, operation) if name in rules), None)
