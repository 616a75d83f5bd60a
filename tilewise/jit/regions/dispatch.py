"""NumPy's calls within a region. Each is worked out by NumPy as the region starts, or else becomes nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...numpy import vectorized
from ...numpy.arraylike import called
from . import assignment, creation, functions, layouts, selections, sharing, ufuncs
from .tracer import Tracer, is_stand_in, with_keywords
from .trees import leaves, mapped
from .values import Selection, TracedArray, decline, is_number

_TAKE_SEQUENCES = {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select}
_TAKE_NUMBERS = {np.where, np.isclose}
_ENLARGING = {np.tile, np.repeat, np.meshgrid, np.outer, np.pad}


def _is_ufunc(function: Any) -> bool:
    return (type(function) is np.ufunc and function.signature is None) or vectorized.is_vectorized(function)


class Dispatcher(Tracer):
    """Hands each call to NumPy or to its rule."""

    def operate(self, ufunc: Any, python: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if not any(type(x) in (TracedArray, Selection) for x in operands):
            return self.derived(python, *operands)
        if self.is_real(operands) and not self.is_large(operands):
            return self.on_host(python, operands, {})
        if any(type(x) in (list, tuple) for x in operands) and not any(
            map(np.ndim, filter(is_stand_in, operands))
        ):
            decline("a scalar may repeat a list")
        if ufunc is np.power:
            ufuncs.check_power_operator(self, *operands)
        return self.call(ufunc, *operands)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self.depth += 1
        try:
            if _is_ufunc(function) and len(args) > function.nin:
                args, kwargs = args[: function.nin], {**kwargs, "out": args[function.nin :]}
            out = kwargs.pop("out", None)
            if out is None:
                return self._call(function, args, kwargs)
            return assignment.call_into(self, out, function, args, kwargs)
        finally:
            self.depth -= 1

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = list(leaves((args, kwargs)))
        if function in assignment.WRITES:
            return called(function, assignment.WRITES[function], args, kwargs)
        if any(type(x) is Selection for x in given):
            return selections.call(function, args, kwargs)
        if args and type(args[0]) is TracedArray and sharing.may_share(function, args):
            return sharing.call(self, function, args, kwargs)
        if function in creation.FUNCTIONS:
            return called(function, functools.partial(creation.FUNCTIONS[function], self), args, kwargs)
        sized = functions.sized_operands(function, args, given)
        if self.is_real(given) and not self.is_large(sized):
            if function in _ENLARGING or not functions.is_pure(function, args, kwargs):
                decline("its operands are small")
            return self.on_host(function, args, kwargs)
        if _is_ufunc(function):
            found = ufuncs.apply(self, function, *args, **kwargs)
        else:
            is_lone = function in _TAKE_SEQUENCES or (function in _TAKE_NUMBERS and is_number(args[0]))
            operands = args if is_lone else (self.array(args[0]), *args[1:])
            found = called(function, functions.FUNCTIONS.get(function), operands, kwargs)
        return found if self.depth > 1 else self.as_new(found, function, args, kwargs)

    def as_new(self, found: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a rule's results, each with a storage of its own in the layout that NumPy would give it."""
        found = mapped(lambda x: x.detached(x.is_scalar) if type(x) is TracedArray else x, found)
        results = [each for each in leaves(found) if type(each) is TracedArray]
        if any(each.ndim > 1 for each in results):
            for each, layout in zip(
                results, functions.layouts_of(function, args, kwargs, results), strict=True
            ):
                each.storage.layout = layout if each.ndim > 1 else layouts.row_major(each.ndim)
        if type(function) is np.ufunc or function is np.ndarray.astype:
            for each in results if len(results) == 1 and not kwargs else ():
                each.storage.recipe = function, *(x.frozen() if type(x) is TracedArray else x for x in args)
        if function in creation.BLANKS and self.is_real((args, kwargs)):
            found.storage.blank = (with_keywords, function, tuple(kwargs), *args, *kwargs.values())
        return found
