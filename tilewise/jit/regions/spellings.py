"""Spells a term's call as a Python expression, where there is one, since a call takes several times as long.

>>> spelling_of(operator.getitem, ["r1", "c2"]), spelling_of(make_tuple, ["r1"]), spelling_of(len, ["r1"])
('r1[c2]', '(r1, )', None)
>>> is_long = Inline("len({0}) >= {1}")
>>> is_long("abc", 2), spelling_of(is_long, ["r1", "c2"])
(True, 'len(r1) >= c2')
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from ...engines.codegen.python import FunctionSource
from .trees import make_list, make_tuple

_OPERATORS: dict[object, str] = {
    operator.getitem: "{0}[{1}]",
    operator.contains: "{1} in {0}",
    operator.is_: "{0} is {1}",
    operator.neg: "-{0}",
    operator.add: "{0} + {1}",
    operator.sub: "{0} - {1}",
    operator.mul: "{0} * {1}",
    operator.truediv: "{0} / {1}",
}


class Inline:
    """An inline function is given as the text of one expression, in which `{0}` is its first argument.

    If it `has_fixed_class`, its results are always of one class, and so need no guard on that.
    """

    def __init__(self, template: str, *, has_fixed_class: bool = False) -> None:
        self.template = template
        self.has_fixed_class = has_fixed_class

    def __call__(self, *args: object) -> Any:
        parameters = [f"x{n}" for n in range(len(args))]
        source = FunctionSource("inline", *parameters)
        source.add(f"return {self.template.format(*parameters)}")
        return source.define()(*args)


get_shape = Inline("{0}.shape", has_fixed_class=True)  # of an array


def spelling_of(function: Callable[..., object], arguments: Sequence[str]) -> str | None:
    """Return an expression that calls a function on some variables, or None if it takes a plain call."""
    if type(function) is Inline:
        return function.template.format(*arguments)
    if function is make_tuple:
        return f"({''.join(f'{argument}, ' for argument in arguments)})"
    if function is make_list:
        return f"[{', '.join(arguments)}]"
    template = _OPERATORS.get(function)
    return template and template.format(*arguments)


def has_fixed_class(function: Callable[..., object]) -> bool:
    """Return whether all the results of a function are of one class."""
    if type(function) is Inline:
        return function.has_fixed_class
    return function is make_tuple or function is make_list or function is slice
