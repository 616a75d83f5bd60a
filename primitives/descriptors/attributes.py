"""The attributes of an operation, which are scales, zero points and post-ops, and the base of all records."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ...memory.checks import integer
from ...memory.desc import MemoryDesc
from ...memory.errors import InvalidArguments
from ..graph.indexing import as_block
from ..graph.promotion import NUMBERS, as_number
from ..scalar.functions.catalogue import binary_name, checked_parameters, unary_name

DescOrNumber = MemoryDesc | float  # a tensor that is passed to execute, or a constant


def checked_tensor(value: object, name: str) -> MemoryDesc:
    """Return the argument `name`, having checked that it describes a tensor that can be read."""
    if not isinstance(value, MemoryDesc):
        raise InvalidArguments(f"{name} must be a tensor, given as a MemoryDesc or an array, not {value!r}")
    if value.layout == "any":
        raise InvalidArguments(f"{name} has the layout 'any', which only a destination may have")
    return value


def checked_operand(value: object, name: str) -> DescOrNumber:
    """Return the argument `name` as a plain Python number, or as the descriptor of a tensor to read."""
    if isinstance(value, NUMBERS):
        return as_number(value, name)
    return checked_tensor(value, name)


def set_frozen_fields(record: Record, /, **fields: object) -> None:
    """Replace some fields of a frozen record by their validated forms, while it is being constructed."""
    vars(record).update(fields)


def _as_python(value: object) -> str:
    """Return a value's `repr`, but written as valid Python for infinities and NaN too."""
    if isinstance(value, tuple):
        items = ", ".join(map(_as_python, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _comparable(value: object) -> Hashable:
    """Return the form in which a field is compared and hashed, in which a number is its `repr`.

    2 and 2.0, or 0.0 and -0.0, may give different results, so they must be unequal. NaN must equal itself.
    """
    if isinstance(value, tuple):
        return tuple(map(_comparable, value))
    return repr(value) if isinstance(value, int | float) else value


class Record:
    """The base of frozen dataclasses that compare, print and pickle as the arguments of their constructors.

    Unpickling calls the constructor with the fields as keywords. Pickles must open in every later release,
    so a field can never be renamed.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def _key(self) -> tuple[type, Hashable]:
        return type(self), _comparable(tuple(self.__getstate__().values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        arguments = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING:
                arguments.append(_as_python(value))
            elif _comparable(value) != _comparable(field.default):
                arguments.append(f"{field.name}={_as_python(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Record):
    """How a tensor is quantised: the real number is `(stored - zero_point) * value`.

    `value` and `zero_point` are each a number, which is a constant, or the `MemoryDesc` of a further tensor
    that is passed to `execute`. Such a tensor is a vector along `axis`, or has one element for each `block`,
    or with neither broadcasts to the quantised tensor. A block that is shorter than the rank applies to the
    last axes, and a size of -1 spans a whole axis.
    """

    value: DescOrNumber = 1.0
    zero_point: DescOrNumber | None = None
    _: KW_ONLY
    axis: int | None = None
    block: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        block = as_block(self.block)
        if block is not None and self.axis is not None:
            raise InvalidArguments(f"block {block} does not go with axis")
        set_frozen_fields(
            self,
            value=checked_operand(self.value, "scale"),
            zero_point=None if self.zero_point is None else checked_operand(self.zero_point, "zero_point"),
            axis=None if self.axis is None else integer(self.axis, "axis"),
            block=block,
        )


@dataclass(frozen=True, eq=False, repr=False)
class PostOp(Record):
    """A step that is applied to an operation's result before it is stored.

    Make one with `PostOp.eltwise`, `PostOp.binary` or `PostOp.sum`, and list it in `Attr(post_ops=...)`.
    """

    kind: str  # the name of the method that made it
    name: str  # of the function, or "" for a sum
    terms: tuple[DescOrNumber | None, ...]  # that method's other arguments, with None for any that is absent

    @staticmethod
    def eltwise(name: str, alpha: float | None = None, beta: float | None = None) -> PostOp:
        """Apply the function `name` to the result, as `tw.eltwise` does."""
        alpha_and_beta = checked_parameters(name, as_number(alpha, "alpha"), as_number(beta, "beta"))
        return PostOp("eltwise", unary_name(name), alpha_and_beta)

    @staticmethod
    def binary(name: str, operand: DescOrNumber) -> PostOp:
        """Compute `name(result, operand)`. The operand is a number, or broadcasts to the result."""
        return PostOp("binary", binary_name(name), (checked_operand(operand, "a post-op's operand"),))

    @staticmethod
    def sum(scale: float | None = None, zero_point: float | None = None) -> PostOp:
        """Add `(dst - zero_point) * scale` to the result, where `dst` is what the destination held before."""
        return PostOp("sum", "", (as_number(scale, "scale"), as_number(zero_point, "zero_point")))

    def __repr__(self) -> str:
        arguments = (self.name, *self.terms) if self.name else self.terms
        return f"PostOp.{self.kind}({', '.join(map(_as_python, arguments))})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attr(Record):
    """The steps that are fused around an operation, which every operation takes as `attr=`.

    The sources are dequantised by `src`, the operation and then the `post_ops` run in order, and the result
    is quantised by `dst`. Nothing is narrowed in between.

    `src` is the `Scale` of the first source, or a sequence with a `Scale` or None for each source.
    """

    src: Scale | Sequence[Scale | None] = ()
    dst: Scale | None = None
    post_ops: Sequence[PostOp] = ()

    def __post_init__(self) -> None:
        src = tuple(self.src) if isinstance(self.src, Sequence) else (self.src,)
        if not all(isinstance(scale, Scale | None) for scale in (*src, self.dst)):
            raise InvalidArguments("the src and dst of an Attr take tw.Scale objects")
        if not isinstance(self.post_ops, Sequence) or not all(isinstance(p, PostOp) for p in self.post_ops):
            raise InvalidArguments("post_ops must be a sequence of tw.PostOp")
        set_frozen_fields(self, src=src if any(src) else (), post_ops=tuple(self.post_ops))
