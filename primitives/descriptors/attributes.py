"""Attributes of an operation: scales, zero points and post-ops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ...memory.desc import MemoryDesc, integer
from ...memory.errors import InvalidArguments
from ..graph.indexing import as_block
from ..graph.promotion import NUMBERS, as_number
from ..scalar.functions.catalogue import binary_name, parameters, unary_name

DescOrNumber = MemoryDesc | float  # a tensor that is passed to execute, or a constant


def tensor(value: Any, name: str) -> MemoryDesc:
    if not isinstance(value, MemoryDesc):
        raise InvalidArguments(f"{name} must be a tensor, given as a MemoryDesc or an array, not {value!r}")
    if value.layout == "any":
        raise InvalidArguments(f"{name} has the layout 'any', which only a destination may have")
    return value


def term(value: Any, name: str) -> Any:
    if isinstance(value, NUMBERS):
        return as_number(value, name)
    return tensor(value, name)


def settle(value: object, /, **fields: Any) -> None:
    """Set the checked form of a frozen dataclass's fields."""
    vars(value).update(fields)


def _spelled(value: Any) -> str:
    """`repr`, but valid Python for infinities and NaN too."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))}{',' * (len(value) == 1)})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _comparable(value: Any) -> Any:
    """2 and 2.0, or 0.0 and -0.0, may give different results, so they are unequal. NaN equals itself."""
    if isinstance(value, tuple):
        return tuple(map(_comparable, value))
    return repr(value) if isinstance(value, int | float) else value


class Record:
    """A frozen dataclass that compares, prints and pickles as the arguments of its constructor."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def _key(self) -> Any:
        return type(self), _comparable(tuple(self.__getstate__().values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        words = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING:
                words.append(_spelled(value))
            elif _comparable(value) != _comparable(field.default):
                words.append(f"{field.name}={_spelled(value)}")
        return f"{type(self).__name__}({', '.join(words)})"


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Record):
    """How a tensor is quantised: the real number is `(stored - zero_point) * value`.

    A number is a constant. A MemoryDesc is a tensor that is passed to `execute`: a vector along `axis`,
    one value for each `block`, or else an array that broadcasts.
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
        settle(
            self,
            value=term(self.value, "scale"),
            zero_point=None if self.zero_point is None else term(self.zero_point, "zero_point"),
            axis=None if self.axis is None else integer(self.axis, "axis"),
            block=block,
        )


@dataclass(frozen=True, eq=False, repr=False)
class PostOp(Record):
    """One step applied to a result before it is stored. Make one with the methods below."""

    kind: str
    name: str
    terms: tuple[Any, ...]

    @staticmethod
    def eltwise(name: str, alpha: float | None = None, beta: float | None = None) -> PostOp:
        given = parameters(name, as_number(alpha, "alpha"), as_number(beta, "beta"))
        return PostOp("eltwise", unary_name(name), given)

    @staticmethod
    def binary(name: str, operand: DescOrNumber) -> PostOp:
        """`name(result, operand)`, where the operand broadcasts to the result."""
        return PostOp("binary", binary_name(name), (term(operand, "a post-op's operand"),))

    @staticmethod
    def sum(scale: float | None = None, zero_point: float | None = None) -> PostOp:
        """Add `(dst - zero_point) * scale`, from what the destination held before."""
        return PostOp("sum", "", (as_number(scale, "scale"), as_number(zero_point, "zero_point")))

    def __repr__(self) -> str:
        arguments = (self.name, *self.terms) if self.name else self.terms
        return f"PostOp.{self.kind}({', '.join(map(_spelled, arguments))})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attr(Record):
    """Dequantise the sources, run the operation and then the post-ops in order, and quantise the result.

    `src` is the Scale of the first source, or a sequence with a Scale or None for each source.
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
        settle(self, src=src if any(src) else (), post_ops=tuple(self.post_ops))
