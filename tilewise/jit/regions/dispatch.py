"""Sends each NumPy call of a region either to the prologue, where NumPy makes it, or to its rule."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...numpy import vectorized
from ...numpy.arraylike import apply_rule
from . import (
    array_functions,
    assignment,
    counts,
    creation,
    encoded_functions,
    encoded_ufuncs,
    functions,
    layouts,
    selections,
    sharing,
    ufuncs,
)
from .result_layouts import result_layouts
from .tracer import Tracer, call_with_keywords
from .trees import leaves, map_leaves
from .values import (
    ARRAY_STAND_INS,
    NumPyFunction,
    SavedCall,
    Selection,
    Traced,
    TracedArray,
    class_of,
    decline,
    is_number,
    is_stand_in,
)

# The first argument of a function is made an array, unless the function is in one of these two sets.
_TAKES_NO_ARRAY_FIRST = {
    *(np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select, np.einsum)
}
_MAY_TAKE_NUMBER = {np.where, np.isclose}
_ENLARGING = {
    np.tile,
    np.repeat,
    np.meshgrid,
    np.outer,
    np.pad,
    np.einsum,
}  # whose results may be too large for a prologue
# These rules take the arguments as they are, and give results that need nothing more.
COMPLETE_RULES = assignment.WRITES | counts.FUNCTIONS | array_functions.FUNCTIONS


def _is_elementwise_ufunc(function: object) -> bool:
    return (type(function) is np.ufunc and function.signature is None) or vectorized.is_vectorized(function)


class Dispatcher(Tracer):
    """A dispatcher is a tracer that chooses between NumPy and a rule for each call."""

    def operate(self, ufunc: np.ufunc, python: Callable[..., Any], operands: Sequence[Traced]) -> Traced:
        encoded_ufuncs.check_has_units(ufunc, operands)
        if not any(type(operand) in ARRAY_STAND_INS for operand in operands):
            return self.call_on_numbers(python, *operands)
        if self.is_real(operands) and not self.is_large(operands):
            return self.call_in_prologue(python, operands, {})
        has_sequence = any(type(operand) in (list, tuple) for operand in operands)
        if has_sequence and not any(np.ndim(operand) for operand in operands if is_stand_in(operand)):
            decline("a scalar may repeat a list")
        if class_of(operands[0]) is complex and class_of(operands[-1]) is np.float64:
            decline("Python's complex number takes a float64 for a float, and gives no NumPy scalar")
        if ufunc is np.power:
            ufuncs.check_power_operator(self, *operands)
            return self.call(*encoded_ufuncs.power_operator_call(self, *operands))
        return self.call(ufunc, *operands)

    def call(self, function: Any, *args: Traced, **kwargs: Traced) -> Traced:
        self.call_depth += 1
        try:
            if _is_elementwise_ufunc(function) and len(args) > function.nin:  # `out` is given by position.
                kwargs["out"] = args[function.nin :]
                args = args[: function.nin]
            out = kwargs.pop("out", None)
            if out is None:
                return self._dispatch(function, args, kwargs)
            return assignment.call_with_out(self, out, function, args, kwargs)
        finally:
            self.call_depth -= 1

    def _dispatch(self, function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]) -> Traced:
        """Return the result of a call that has no `out`."""
        operands = list(leaves((args, kwargs)))
        has_selection = any(type(operand) is Selection for operand in operands)
        if function in COMPLETE_RULES and (function is operator.setitem or not has_selection):
            return apply_rule(function, COMPLETE_RULES[function], args, kwargs)
        if has_selection:
            return selections.call(function, args, kwargs)
        if args and type(args[0]) is TracedArray and sharing.may_share(function, args):
            return sharing.call(function, args, kwargs)
        if function in creation.FUNCTIONS:
            return apply_rule(function, functools.partial(creation.FUNCTIONS[function], self), args, kwargs)

        sized_operands = functions.sized_operands(function, args, operands)
        if self.is_real(operands) and not self.is_large(sized_operands):
            if function in _ENLARGING or not functions.is_pure(function, args, kwargs):
                decline("its operands are small")
            return self.call_in_prologue(function, args, kwargs)

        result = self._apply_rule(function, args, kwargs)
        is_within_rule = self.call_depth > 1
        return result if is_within_rule else self._as_new_arrays(result, function, args, kwargs)

    def _apply_rule(
        self, function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        if _is_elementwise_ufunc(function):
            return ufuncs.apply(self, function, *args, **kwargs)
        if not (function in _TAKES_NO_ARRAY_FIRST or (function in _MAY_TAKE_NUMBER and is_number(args[0]))):
            args = (self.as_array(args[0]), *args[1:])
        rule = encoded_functions.rule_for(function, args, list(leaves((args, kwargs))))
        return apply_rule(function, rule, args, kwargs)

    def _as_new_arrays(
        self, result: Traced, function: NumPyFunction, args: Sequence[Traced], kwargs: dict[str, Traced]
    ) -> Traced:
        """Return a rule's results, each with a storage of its own in the layout that NumPy would give it."""
        result = map_leaves(lambda x: x.detached(x.is_scalar) if type(x) is TracedArray else x, result)
        arrays = [leaf for leaf in leaves(result) if type(leaf) is TracedArray]
        if any(array.ndim > 1 for array in arrays):
            for array, layout in zip(arrays, result_layouts(function, args, kwargs, arrays), strict=True):
                array.storage.layout = layout if array.ndim > 1 else layouts.row_major(array.ndim)
        is_ufunc = type(function) is np.ufunc and function.signature is None
        is_elementwise = is_ufunc or function is np.ndarray.astype
        if is_elementwise and len(arrays) == 1 and not kwargs:
            snapshots = tuple(arg.snapshot() if type(arg) is TracedArray else arg for arg in args)
            arrays[0].storage.producer = SavedCall(function, snapshots)
        if function in creation.ALLOCATORS and self.is_real((args, kwargs)):
            arguments = (function, tuple(kwargs), *args, *kwargs.values())
            result.storage.allocation = SavedCall(call_with_keywords, arguments)
        return result
